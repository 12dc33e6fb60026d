"""k-means: greedy k-means++ and Lloyd's steps on a sample, then Lloyd's steps on all rows."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....core.errors import InputError
from .rows import Rows

_SAMPLE_A_CLUSTER, _MOST_SAMPLED_VALUES = 1000, 1 << 27
_MOST_STEPS, _TOLERANCE = 300, 1e-4


@dataclass(frozen=True)
class Centres:
    means: Tensor
    """[k, width] float64"""

    def values_a_row(self) -> int:
        return 4 * sum(self.means.shape)

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's squared distance to its nearest centre, and that centre."""
        origin = self.means.mean(0).to(rows.dtype)
        distances, labels = _squared_distances(rows - origin, (self.means - origin).to(rows.dtype)).min(1)
        return distances, labels

    def posteriors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[N, k] ones and zeros, and how typical each row is of its cluster."""
        distances, labels = self.nearest(rows)
        return _one_hot(labels, len(self.means)).to(rows.dtype), -distances


@dataclass(frozen=True)
class KMeansFit:
    centres: Centres
    counts: Tensor
    inertia: float
    """The mean squared distance of a row to its centre."""
    steps: int
    converged: bool


def fit_kmeans(rows: Rows, k: int, rng: np.random.Generator, most_steps: int = _MOST_STEPS) -> KMeansFit:
    return _lloyd(rows, rough_centres(rows, k, rng), most_steps)


def rough_centres(rows: Rows, k: int, rng: np.random.Generator, refined: bool = True) -> Centres:
    """Those of a sample. Unless `refined`, they are k-means++'s."""
    if len(rows) < k:
        raise InputError(f"{len(rows):,} rows are too few for {k} clusters; ask for fewer")
    size = min(len(rows), max(k, min(_SAMPLE_A_CLUSTER * k, _MOST_SAMPLED_VALUES // rows.width)))
    sample = rows.take(np.sort(rng.choice(len(rows), size, replace=False)))
    centres = _spread_out(sample, k, rng)
    return _lloyd(Rows.of(sample), centres, _MOST_STEPS).centres if refined else centres


def _spread_out(sample: Tensor, k: int, rng: np.random.Generator) -> Centres:
    """Each next centre is the best of a few rows, drawn by their squared distance from the earlier ones."""
    centred = sample - sample.mean(0)
    lengths = centred.square().sum(1)
    draws = torch.from_numpy(rng.random((k, 2 + int(math.log(k))))).to(sample.device)
    chosen, closest = [], torch.full_like(lengths, torch.inf)
    for number, draw in enumerate(draws):
        odds = (closest if number else torch.ones_like(closest)).cumsum(0, dtype=torch.float64)
        trials = torch.searchsorted(odds, draw * odds[-1]).clamp_(max=len(sample) - 1)
        distances = torch.addmm(lengths + lengths[trials, None], centred[trials], centred.T, alpha=-2)
        distances = torch.minimum(distances.clamp_(min=0), closest)
        best = distances.sum(1).argmin(0, keepdim=True)
        chosen.append(trials[best])
        closest = distances[best][0]
    return Centres(sample[torch.cat(chosen)].double())


def _lloyd(rows: Rows, centres: Centres, most_steps: int) -> KMeansFit:
    """Until a step gains under `_TOLERANCE` of the inertia. A centre that loses its rows stays where it is."""
    before = math.inf
    for step in range(1, most_steps + 1):  # noqa: B007
        anchors = centres.means.to(rows.dtype)
        sums, counts = torch.zeros_like(centres.means), torch.zeros_like(centres.means[:, 0])
        total = counts.sum()
        for chunk in rows.chunks(centres.values_a_row()):
            distances, labels = centres.nearest(chunk)
            # A product, since a GPU's scattered sums differ from run to run.
            members = _one_hot(labels, len(anchors)).to(rows.dtype)
            sums += members.T @ (chunk - anchors[labels])
            counts += members.sum(0)
            total += distances.sum(dtype=torch.float64)
        centres, inertia = Centres(anchors + sums / counts.clamp(min=1)[:, None]), float(total) / len(rows)
        if converged := before - inertia <= _TOLERANCE * inertia:
            break
        before = inertia
    return KMeansFit(centres, counts, inertia, step, converged)


def _squared_distances(rows: Tensor, centres: Tensor) -> Tensor:
    distances = torch.addmm(centres.square().sum(1), rows, centres.T, alpha=-2)
    return distances.add_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).square()).clamp_(min=0)


def _one_hot(labels: Tensor, k: int) -> Tensor:
    return labels[:, None] == torch.arange(k, device=labels.device)
