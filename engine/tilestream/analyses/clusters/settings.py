from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, check_choices, option, require
from ...tiling.settings import RegionSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP, SPLITS_HELP, TABLE_HELP

MOST_CLUSTERS = 1000


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """What decides the model."""

    k: int = option(50, "How many clusters.")
    method: Literal["gmm", "kmeans"] = option("gmm", "A Gaussian mixture, or k-means.")
    pca: int = option(128, "Reduce the features to so many dimensions first. 0 keeps them as they are.")
    covariance: Literal["full", "diag"] = option("full", "The shape of the mixture's components.")
    prior: float = option(
        1.0, "Steadies small clusters: tiles for each dimension that the pooled covariance counts as."
    )
    iterations: int = option(100, "The most passes over the tiles.")
    seed: int = option(0, "Another seed gives other clusters.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "k", 2 <= self.k <= MOST_CLUSTERS, f"from 2 to {MOST_CLUSTERS}")
        require(self, "prior", 0 <= self.prior < float("inf"), "0 or more")
        require(self, "iterations", self.iterations >= 1, "1 or more")
        for name in ("pca", "seed"):
            require(self, name, getattr(self, name) >= 0, "0 or more")


@dataclass(frozen=True, kw_only=True)
class PictureSettings:
    maps: int = option(24, "Draw the clusters on at most so many slides, spread over the run.")
    umap: int = option(10_000, "How many tiles the UMAP shows. 0 skips it.")

    def __post_init__(self) -> None:
        require(self, "maps", self.maps >= 0, "0 or more")
        require(self, "umap", 0 <= self.umap <= 200_000, "from 0 to 200,000")


@dataclass(frozen=True)
class ClusterConfig(JobConfig, ClusterSettings, PictureSettings, CohortSettings, RegionSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    split: int | None = option(None, "Fit on the training patients of this split. By default 0.")
    model: StrPath | None = option(None, "Apply the clusters of this earlier result, and fit none.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if self.split is not None and not self.splits:
            raise InputError("--split is a number in a split file; give --splits too")
        if self.model:
            self.refuse("--model is fitted already", ClusterSettings, "splits")
