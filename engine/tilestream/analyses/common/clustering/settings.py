"""The settings of a cluster model."""

from dataclasses import dataclass
from typing import Literal

from ....core.settings import check_choices, option, require

_MAX_CLUSTERS = 1000


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The settings that determine the fitted clusters."""

    k: int = option(50, "The number of clusters.")
    method: Literal["gmm", "kmeans"] = option("gmm", "Fit a Gaussian mixture (gmm) or k-means.")
    pca: int = option(128, "Reduce the features to this many dimensions first. 0 keeps all of them.")
    covariance: Literal["full", "diag"] = option("full", "The covariance type of the mixture's components.")
    prior: float = option(
        1.0, "Shrink each covariance toward the pooled one, with the weight of this many tiles per dimension."
    )
    iterations: int = option(100, "The maximum number of passes over the tiles.")
    seed: int = option(0, "The random seed. Another seed gives other clusters.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "k", 2 <= self.k <= _MAX_CLUSTERS, f"from 2 to {_MAX_CLUSTERS}")
        require(self, "prior", 0 <= self.prior < float("inf"), "0 or more")
        require(self, "iterations", self.iterations >= 1, "1 or more")
        for name in ("pca", "seed"):
            require(self, name, getattr(self, name) >= 0, "0 or more")
