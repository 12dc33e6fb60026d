"""The options of `search`."""

from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require
from ...tiling.settings import RegionSettings
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    count: int = option(20, "The number of tiles to find.")
    other_patients: bool = option(False, "Leave out the tile's own slide, and its patient's other slides.")

    def __post_init__(self) -> None:
        require(self, "count", 1 <= self.count <= 100_000, "from 1 to 100,000")


@dataclass(frozen=True)
class SearchConfig(JobConfig, SearchSettings, CohortSettings, RegionSettings):
    run: StrPath = argument(RUN_HELP)
    slide: str = argument("The id of the slide that holds the tile.")
    x: int = argument("The x coordinate of any point in the tile, in level-0 pixels.")
    y: int = argument("The y coordinate of that point.")
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
