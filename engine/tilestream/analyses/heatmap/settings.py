from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import SlideInputs
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require
from ...tiling.settings import RegionSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP


@dataclass(frozen=True, kw_only=True)
class HeatmapSettings:
    classifier: StrPath | None = option(
        None, "A result of classify, regress or survival. By default, the first of these that the run holds."
    )
    model_name: str | None = option(None, "For a result of survival that has both: deepsurv-mil or nnsurv-mil.")
    top: int = option(5, "How many top tiles, and how many random tiles, to take from each slide.")
    best: int | None = option(
        None, "How many of the best folds give top tiles. By default 3, but at most half of the folds."
    )
    only: list[str] | None = option(None, "Draw only this slide's map.")
    overlap: float = option(0.0, "Embed extra tiles that overlap by this fraction, to draw finer maps.")
    encoder: str | None = option(None, "For --overlap: the run's encoder, if it cannot be loaded by name.")
    weights: StrPath | None = option(None, "For --overlap: that encoder's weights, if they came from a file.")
    no_geojson: bool = option(False, "Do not write the files for QuPath, which take about 300 bytes a tile.")
    seed: int = option(0, "The seed of the random tiles.")

    def __post_init__(self) -> None:
        require(self, "top", self.top >= 1, "at least 1")
        require(self, "best", self.best is None or self.best >= 1, "at least 1")
        require(self, "overlap", 0 <= self.overlap <= 0.9, "a fraction from 0 to 0.9 (0.5 for a half)")
        require(self, "seed", self.seed >= 0, "0 or more")


@dataclass(frozen=True)
class HeatmapConfig(JobConfig, HeatmapSettings, RegionSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)
    reads = ("classify", "regress", "survival")
