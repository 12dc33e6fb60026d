"""Clusters of tiles: fitted on some slides, stored, and applied to any."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from ...core.devices import Device
from ...core.errors import InputError
from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...runs.run import Run
from ...runs.signature import Signature, require_same_features, signature
from .assignment import ClusterAssignment, assign
from .models.em import Em
from .models.gaussians import KINDS, Gaussians
from .models.kmeans import Centres, fit_kmeans, rough_centres
from .models.pca import Projection
from .settings import ClusterSettings
from .tiles import TileRows


@dataclass(frozen=True)
class ClusterModel:
    """Clusters are numbered from 0, by falling share of the tiles that they were fitted on."""

    settings: ClusterSettings
    signature: Signature
    fit: dict[str, Any]
    """`slides`, `tiles`, `steps`, `converged`, and `log_likelihood` or `inertia`."""
    projection: Projection | None
    clusters: Gaussians | Centres
    device: Device

    def tiles_of(self, run: Run, slide_ids: Sequence[str]) -> TileRows:
        require_same_features(self.signature, run)
        return TileRows(run, slide_ids, self.device, self.projection)

    def assign(self, run: Run, slide_ids: Sequence[str]) -> ClusterAssignment:
        return assign(self.tiles_of(run, slide_ids), self.clusters)

    def save(self, path: Path) -> None:
        tensors = {"means": self.clusters.means}
        if isinstance(self.clusters, Gaussians):
            tensors |= {"weights": self.clusters.weights, "covariances": self.clusters.covariances}
        facts = {"settings": asdict(self.settings), "signature": self.signature, "fit": self.fit}
        if self.projection:
            tensors |= {"pca_mean": self.projection.mean, "pca_axes": self.projection.axes}
            facts["pca"] = {"explained": self.projection.explained}
        write_tensors(path, {name: each.cpu().contiguous() for name, each in tensors.items()}, {"clusters": facts})

    @classmethod
    def load(cls, path: Path, device: Device) -> Self:
        facts = read_facts(path, "clusters")
        stored = {name: each.to(device.memory) for name, each in read_tensors(path).items()}
        settings, pca = ClusterSettings(**facts["settings"]), facts.get("pca")
        clusters: Gaussians | Centres = Centres(stored["means"])
        if settings.method == "gmm":
            clusters = KINDS[settings.covariance](stored["weights"], stored["means"], stored["covariances"])
        projection = Projection(stored["pca_mean"], stored["pca_axes"], pca["explained"]) if pca else None
        return cls(settings, facts["signature"], facts["fit"], projection, clusters, device)


def fit_clusters(run: Run, slide_ids: Sequence[str], settings: ClusterSettings, device: Device) -> ClusterModel:
    """Sees no other slide."""
    return fit_cluster_model(TileRows.for_fitting(run, slide_ids, settings.pca, device), settings)


def fit_cluster_model(tiles: TileRows, settings: ClusterSettings, tell: Callable[[str], object] = str) -> ClusterModel:
    """`tiles` come from `TileRows.for_fitting`, with the same `pca`."""
    rows, rng = tiles.rows, np.random.default_rng(settings.seed)
    if len(rows) < settings.k:
        raise InputError(f"{len(rows):,} tiles are too few for {settings.k} clusters; lower --k, or give more slides")
    fit: dict[str, Any] = {"slides": tiles.slide_ids, "tiles": len(rows)}
    clusters: Gaussians | Centres
    if settings.method == "kmeans":
        found = fit_kmeans(rows, settings.k, rng, settings.iterations)
        clusters = Centres(found.centres.means[_by_size(found.counts)])
        fit |= {"steps": found.steps, "converged": found.converged, "inertia": found.inertia}
    else:
        em = Em(rows, settings.covariance, prior_rows=settings.prior * rows.width)
        mixture = em.run(
            em.start(rough_centres(rows, settings.k, rng)),
            settings.iterations,
            tell=lambda step, likelihood: tell(f"step {step}: log likelihood {likelihood:.3f}"),
        )
        best, order = mixture.gaussians, _by_size(mixture.gaussians.weights)
        clusters = KINDS[settings.covariance](best.weights[order], best.means[order], best.covariances[order])
        fit |= {"steps": len(mixture.likelihoods), "converged": mixture.converged}
        fit["log_likelihood"] = mixture.likelihoods[-1]
    return ClusterModel(settings, signature(tiles.run), fit, tiles.projection, clusters, tiles.device)


def _by_size(sizes: Tensor) -> Tensor:
    return sizes.argsort(descending=True, stable=True)
