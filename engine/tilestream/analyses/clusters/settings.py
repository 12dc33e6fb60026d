"""The options of `cluster`."""

from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, require
from ...tiling.settings import RegionSettings
from ..common.clustering.settings import ClusterSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP, SPLITS_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class PictureSettings:
    maps: int = option(24, "Draw the clusters on at most this many slides, chosen evenly from the run.")
    umap: int = option(10_000, "The number of tiles in the UMAP plot. 0 skips the plot.")

    def __post_init__(self) -> None:
        require(self, "maps", self.maps >= 0, "0 or more")
        require(self, "umap", 0 <= self.umap <= 200_000, "from 0 to 200,000")


@dataclass(frozen=True)
class ClusterConfig(JobConfig, ClusterSettings, PictureSettings, CohortSettings, RegionSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    split: int | None = option(None, "Fit on the training patients of the split with this number. The default is 0.")
    model: StrPath | None = option(None, "Apply the clusters of this earlier result instead of fitting new ones.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if self.split is not None and not self.splits:
            raise InputError("--split chooses a split in a split file; give --splits too")
        if self.model:
            self.refuse("the clusters of --model are already fitted", ClusterSettings, "splits")
