"""How well tiles' scores match their labels, where it is patients that count."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Floats, Indices
from ..common.bootstrap import interval, resampled_counts
from ..common.classification_metrics import auc

# Millions of tiles become a histogram for each patient. A level's ties move an AUC by 1 / (2 x levels) or so.
_LEVELS = 1024


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]


class TilesByPatient:
    """Within each class every patient weighs the same. `patients` numbers each tile's from 0, and skips none."""

    def __init__(self, logits: NDArray[np.floating], is_positive: BoolArray, patients: Indices, seed: int = 0) -> None:
        self._count = count = int(patients.max()) + 1
        self._cells = cells = 2 * patients + is_positive
        self.tiles = self._sums(None)
        """[patients, 2] negative and positive."""
        self._has, self._logits = self.tiles > 0, logits
        edges = np.unique(np.quantile(logits, np.linspace(0, 1, _LEVELS), method="nearest"))
        counts = np.bincount(cells * len(edges) + np.searchsorted(edges, logits), minlength=2 * count * len(edges))
        self._shares = counts.reshape(count, 2, -1) / np.maximum(self.tiles, 1)[..., None]
        # A class of one patient would be the same in every round.
        rounds = resampled_counts(self._has @ (1, 2), seed=seed)[: None if self._has.sum(axis=0).min() > 1 else 0]
        self._rounds = np.vstack([np.ones(count), rounds])

    def auc(self) -> Estimate:
        """Of tiles."""
        return _estimate(self._auc(self._rounds @ self._shares.reshape(len(self._shares), -1)))

    def own_aucs(self) -> Floats:
        """NaN for a patient with one class."""
        return self._auc(self._shares.reshape(len(self._shares), -1))

    def auc_of_means(self) -> Estimate:
        """Of each patient's mean probability in each class."""
        means = self._sums(probabilities(self._logits))[self._has] / self.tiles[self._has]
        patients, classes = np.nonzero(self._has)
        return _estimate(auc(means, classes, self._rounds[:, patients]))

    def share(self, flags: BoolArray, of_positive: bool) -> Estimate:
        """The share of a class's tiles that are flagged."""
        side = int(of_positive)
        own = self._sums(flags)[:, side] / np.maximum(self.tiles[:, side], 1)
        with np.errstate(invalid="ignore"):
            return _estimate(self._rounds @ own / (self._rounds @ self._has[:, side]))

    def roc(self) -> Floats:
        """[2, points] the shares of negative and of positive tiles above each score."""
        above = np.pad(self._shares.sum(axis=0)[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
        return above / above[:, -1:]

    def _sums(self, values: Floats | BoolArray | None) -> Floats:
        return np.bincount(self._cells, values, 2 * self._count).astype(float).reshape(-1, 2)

    def _auc(self, weights: Floats) -> Floats:
        classes, levels = np.indices(self._shares.shape[1:]).reshape(2, -1)
        return auc(levels, classes, weights)


def probabilities(logits: NDArray[np.floating]) -> Floats:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _estimate(rounds: Floats) -> Estimate:
    """The first round is the patients as they are."""
    return Estimate(float(rounds[0]), interval(rounds[1:]))
