"""k-means: greedy k-means++ and Lloyd's algorithm on a sample, and then Lloyd's algorithm on all rows."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .matrix import ChunkedMatrix

_SAMPLES_PER_CLUSTER, _MAX_SAMPLED_VALUES = 1000, 1 << 27
_MAX_STEPS, _TOLERANCE = 300, 1e-4


@dataclass(frozen=True)
class Centroids:
    means: Tensor
    """[k, width], in float64."""

    def values_per_row(self) -> int:
        return 4 * sum(self.means.shape)

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's squared distance to its nearest centroid, and the index of that centroid."""
        origin = self.means.mean(0).to(rows.dtype)
        distances, labels = _squared_distances(rows - origin, (self.means - origin).to(rows.dtype)).min(1)
        return distances, labels

    def posteriors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one-hot memberships [N, k], and a score of how typical each row is of its cluster."""
        distances, labels = self.nearest(rows)
        return _one_hot(labels, len(self.means)).to(rows.dtype), -distances


@dataclass(frozen=True)
class KMeansFit:
    centroids: Centroids
    counts: Tensor
    inertia: float
    """The mean squared distance of a row to its centroid."""
    steps: int
    converged: bool


def fit_kmeans(rows: ChunkedMatrix, k: int, rng: np.random.Generator, max_steps: int = _MAX_STEPS) -> KMeansFit:
    return _lloyd(rows, initial_centroids(rows, k, rng), max_steps)


def initial_centroids(rows: ChunkedMatrix, k: int, rng: np.random.Generator, refine: bool = True) -> Centroids:
    """Runs k-means++ on a sample and, with `refine`, Lloyd's algorithm too. There must be at least k rows."""
    size = min(len(rows), max(k, min(_SAMPLES_PER_CLUSTER * k, _MAX_SAMPLED_VALUES // rows.width)))
    sample = rows.take(np.sort(rng.choice(len(rows), size, replace=False)))
    centroids = _kmeans_plus_plus(sample, k, rng)
    return _lloyd(ChunkedMatrix.of(sample), centroids, _MAX_STEPS).centroids if refine else centroids


def _kmeans_plus_plus(sample: Tensor, k: int, rng: np.random.Generator) -> Centroids:
    """Each centroid is the best of a few rows, which are drawn by their squared distance from the earlier ones."""
    centred = sample - sample.mean(0)
    norms = centred.square().sum(1)
    draws = torch.from_numpy(rng.random((k, 2 + int(math.log(k))))).to(sample.device)
    chosen, closest = [], torch.full_like(norms, torch.inf)
    for number, draw in enumerate(draws):
        cumulative = (closest if number else torch.ones_like(closest)).cumsum(0, dtype=torch.float64)
        trials = torch.searchsorted(cumulative, draw * cumulative[-1]).clamp_(max=len(sample) - 1)
        distances = torch.addmm(norms + norms[trials, None], centred[trials], centred.T, alpha=-2)
        distances = torch.minimum(distances.clamp_(min=0), closest)
        best = distances.sum(1).argmin(0, keepdim=True)
        chosen.append(trials[best])
        closest = distances[best][0]
    return Centroids(sample[torch.cat(chosen)].double())


def _lloyd(rows: ChunkedMatrix, centroids: Centroids, max_steps: int) -> KMeansFit:
    """Stops when a step lowers the inertia by less than `_TOLERANCE` of it. A centroid without rows does not move."""
    inertia, steps, converged = math.inf, 0, False
    while steps < max_steps and not converged:
        means = centroids.means.to(rows.dtype)
        sums, counts = torch.zeros_like(centroids.means), torch.zeros_like(centroids.means[:, 0])
        total = counts.new_zeros(())
        for chunk in rows.chunks(centroids.values_per_row()):
            distances, labels = centroids.nearest(chunk)
            # A matrix product is reproducible on a GPU, and a scattered sum is not.
            members = _one_hot(labels, len(means)).to(rows.dtype)
            sums += members.T @ (chunk - means[labels])
            counts += members.sum(0)
            total += distances.sum(dtype=torch.float64)
        centroids = Centroids(means + sums / counts.clamp(min=1)[:, None])
        previous, inertia = inertia, float(total) / len(rows)
        converged = previous - inertia <= _TOLERANCE * inertia
        steps += 1
    return KMeansFit(centroids, counts, inertia, steps, converged)


def _squared_distances(rows: Tensor, centroids: Tensor) -> Tensor:
    distances = torch.addmm(centroids.square().sum(1), rows, centroids.T, alpha=-2)
    return distances.add_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).square()).clamp_(min=0)


def _one_hot(labels: Tensor, k: int) -> Tensor:
    return labels[:, None] == torch.arange(k, device=labels.device)
