"""The options of `search`."""

from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require
from ...tiling.settings import RegionSettings
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    count: int = option(20, "The number of tiles or slides to find.")
    other_patients: bool = option(False, "Leave out all slides of the patient whose tile or slide is given.")

    def __post_init__(self) -> None:
        require(self, "count", 1 <= self.count <= 100_000, "from 1 to 100,000")


@dataclass(frozen=True)
class SearchConfig(JobConfig, SearchSettings, CohortSettings, RegionSettings):
    reads = ("pool",)

    run: StrPath = argument(RUN_HELP)
    slide: str = argument("The id of the slide, or of the slide that holds the tile.")
    x: int | None = argument("The x coordinate of any point in the tile, in level-0 pixels.", None)
    y: int | None = argument("The y coordinate of that point.", None)
    _: KW_ONLY
    method: str = option(
        "mean", "The slide vectors to compare: mean, FILE.py:FUNCTION, or a method or folder of `pool`."
    )
    table: Tables | None = option(None, TABLE_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)

    def validate(self) -> None:
        if (self.x is None) != (self.y is None):
            raise InputError("give both x and y to search for a tile, or neither to search for a slide")
        if self.x is not None:
            self.refuse("tiles are compared by their own features", "method")
