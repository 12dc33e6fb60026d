"""A cluster model of tiles: it is fitted on some slides, stored, and applied to any slides."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NotRequired, Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....core.arrays import Floats, Indices
from ....core.devices import Device
from ....core.errors import InputError
from ....core.tensor_files import read_facts, read_tensors, write_tensors
from ....runs.pixels import RunPixels
from ....runs.results.writer import Draft
from ....runs.run import Run
from ....runs.signature import Signature, require_same_features, signature
from ....slides.reader import WHITE
from ..figures import save_picture, shown_tile_size, tile_sheet
from ..run_tiles import TileNumbering, finite_features, read_available_tiles
from .gaussians import COVARIANCE_TYPES, ExpectationMaximisation, Gaussians
from .kmeans import Centroids, fit_kmeans, initial_centroids
from .matrix import ChunkedMatrix, Projection, fit_pca
from .settings import ClusterSettings

_TYPICAL_PER_CLUSTER, _TYPICAL_PER_SLIDE = 10, 2


class TileFeatures(TileNumbering):
    """The features of some slides as one matrix. It is read and projected on every pass unless it is cached."""

    def __init__(
        self, run: Run, slide_ids: Sequence[str], device: Device, projection: Projection | None = None
    ) -> None:
        super().__init__(run, slide_ids)
        self.device = device
        self._project(projection)

    @classmethod
    def for_fitting(cls, run: Run, slide_ids: Sequence[str], pca: int, device: Device) -> Self:
        """Projects the features onto their own principal components and caches them, for any number of fits."""
        tiles = cls(run, slide_ids, device)
        if 0 < pca < tiles.rows.width and len(tiles.rows):
            tiles._project(fit_pca(tiles.rows, pca))
        tiles.rows.keep()
        return tiles

    def _project(self, projection: Projection | None) -> None:
        self.projection = projection
        width = projection.axes.shape[1] if projection else self.run.encoder["width"]
        # A bound method would make a reference cycle, which would keep the cached rows in memory for too long.
        read = partial(_read_slide, self.run, self.slide_ids, self.counts)
        self.rows = ChunkedMatrix(self.counts.tolist(), width, read, self.device, convert=projection)


def _read_slide(run: Run, slide_ids: list[str], counts: Indices, number: int) -> Tensor:
    return torch.from_numpy(finite_features(run, slide_ids[number], expected_count=counts[number]))


@dataclass(frozen=True)
class TypicalTiles:
    """The most typical tiles, sorted by cluster and then from the most typical. A cluster may have few or none."""

    clusters: Indices
    slide_ids: list[str]
    coords: Indices


@dataclass(frozen=True)
class ClusterAssignment:
    slide_ids: list[str]
    proportions: Floats
    """[slides, k] cluster proportions, which are mean posteriors. They are NaN for a slide without tiles."""
    tiles: Indices
    """The number of tiles of each slide."""
    labels: NDArray[np.int16]
    """The most likely cluster of every tile, one slide after another."""
    best: TypicalTiles

    def labels_by_slide(self) -> list[NDArray[np.int16]]:
        return np.split(self.labels, np.cumsum(self.tiles)[:-1])


class Convergence(TypedDict):
    """How a fit ended. A mixture has `log_likelihood`, and k-means has `inertia`."""

    steps: int
    converged: bool
    log_likelihood: NotRequired[float]
    inertia: NotRequired[float]


class ClusterFit(Convergence):
    slides: list[str]
    tiles: int


@dataclass(frozen=True)
class ClusterModel:
    """Clusters are numbered from 0, starting with the one that has the most training tiles."""

    settings: ClusterSettings
    signature: Signature
    fit: ClusterFit
    projection: Projection | None
    clusters: Gaussians | Centroids
    device: Device

    def tiles_of(self, run: Run, slide_ids: Sequence[str]) -> TileFeatures:
        require_same_features(self.signature, run)
        return TileFeatures(run, slide_ids, self.device, self.projection)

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
        clusters: Gaussians | Centroids
        if settings.method == "gmm":
            clusters = COVARIANCE_TYPES[settings.covariance](stored["weights"], stored["means"], stored["covariances"])
        else:
            clusters = Centroids(stored["means"])
        projection = Projection(stored["pca_mean"], stored["pca_axes"], pca["explained"]) if pca else None
        return cls(settings, facts["signature"], facts["fit"], projection, clusters, device)


def fit_cluster_model(
    tiles: TileFeatures, settings: ClusterSettings, show_status: Callable[[str], object] = lambda _: None
) -> ClusterModel:
    """`tiles` must come from `TileFeatures.for_fitting`, with the `pca` of these settings."""
    rows, rng = tiles.rows, np.random.default_rng(settings.seed)
    if len(rows) < settings.k:
        raise InputError(f"{len(rows):,} tiles are too few for {settings.k} clusters; lower --k, or give more slides")
    clusters: Gaussians | Centroids
    if settings.method == "kmeans":
        kmeans = fit_kmeans(rows, settings.k, rng, settings.iterations)
        clusters = Centroids(kmeans.centroids.means[kmeans.counts.argsort(descending=True, stable=True)])
        end = Convergence(steps=kmeans.steps, converged=kmeans.converged, inertia=kmeans.inertia)
    else:
        em = ExpectationMaximisation(rows, settings.covariance, prior_rows=settings.prior * rows.width)
        mixture = em.run(
            em.start(initial_centroids(rows, settings.k, rng)),
            settings.iterations,
            on_step=lambda step, likelihood: show_status(f"step {step}: log likelihood {likelihood:.3f}"),
        )
        fitted, likelihoods = mixture.gaussians, mixture.likelihoods
        order = fitted.weights.argsort(descending=True, stable=True)
        clusters = COVARIANCE_TYPES[settings.covariance](
            fitted.weights[order], fitted.means[order], fitted.covariances[order]
        )
        end = Convergence(steps=len(likelihoods), converged=mixture.converged, log_likelihood=likelihoods[-1])
    fit: ClusterFit = {"slides": tiles.slide_ids, "tiles": len(rows), **end}
    return ClusterModel(settings, signature(tiles.run), fit, tiles.projection, clusters, tiles.device)


def assign(
    tiles: TileFeatures, clusters: Gaussians | Centroids, on_chunk: Callable[[Tensor, Tensor], object] | None = None
) -> ClusterAssignment:
    """Assigns every tile to a cluster. `on_chunk` gets the posteriors and the labels of each chunk, in order."""
    slides = torch.from_numpy(np.repeat(np.arange(len(tiles.counts)), tiles.counts)).to(tiles.device.memory)
    labels, scores = torch.empty_like(slides, dtype=torch.int16), torch.empty_like(slides, dtype=torch.float32)
    sums, start = clusters.means.new_zeros(len(tiles.counts), len(clusters.means)), 0
    for chunk in tiles.rows.chunks(clusters.values_per_row()):
        span = slice(start, start + len(chunk))
        posteriors, scores[span] = clusters.posteriors(chunk)
        labels[span] = posteriors.argmax(1)
        # Unlike index_add_, this sums in a fixed order on a GPU.
        sums.index_put_((slides[span],), posteriors.double(), accumulate=True)
        if on_chunk:
            on_chunk(posteriors, labels[span])
        start = span.stop
    indices = _most_typical(labels, scores, slides).cpu().numpy()
    proportions, host_labels = (sums / sums.sum(1, keepdim=True)).cpu().numpy(), labels.cpu().numpy()
    typical = TypicalTiles(host_labels[indices].astype(np.int64), *tiles.locate(indices))
    return ClusterAssignment(tiles.slide_ids, proportions, tiles.counts, host_labels, typical)


def _most_typical(labels: Tensor, scores: Tensor, slides: Tensor) -> Tensor:
    """Takes two tiles from every slide before a third from any, so that one patient does not represent a cluster."""
    chosen = [slides[:0]]
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        members = members[scores[members].argsort(descending=True, stable=True)]
        grouped, order = slides[members].sort(stable=True)
        rank_in_slide = torch.empty_like(order)
        rank_in_slide[order] = torch.arange(len(order), device=order.device) - torch.searchsorted(grouped, grouped)
        chosen.append(members[(rank_in_slide // _TYPICAL_PER_SLIDE).argsort(stable=True)[:_TYPICAL_PER_CLUSTER]])
    return torch.cat(chosen)


def draw_atlas(draft: Draft, pixels: RunPixels, typical: TypicalTiles) -> list[str]:
    """Writes the typical tiles of cluster N to `atlas/N.jpg`. Returns a note if some slides cannot be read.

    A tile that cannot be read leaves a gap, so that the report can tell where the others lie.
    """
    size = shown_tile_size(pixels.run)
    images, notes = read_available_tiles(pixels, typical.slide_ids, typical.coords, size)
    blank = np.full((size, size, 3), WHITE, np.uint8)
    for cluster in np.unique(typical.clusters):
        members = np.flatnonzero(typical.clusters == cluster).tolist()
        if images.keys() & members:
            save_picture(
                draft.file(f"atlas/{cluster}.jpg"), tile_sheet([[images.get(each, blank) for each in members]])
            )
    return notes
