"""Measures how well the tiles' scores match their labels. Every patient has the same weight in each class."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ...core.arrays import BoolArray, Floats, Indices
from ...core.bootstrap import interval, resampled_counts
from ..common.classification_metrics import auc

# Each patient's scores are reduced to a histogram. Ties within a bin change an AUC by about 1 / (2 x bins).
_BINS = 1024


@dataclass(frozen=True)
class TileMetric:
    value: float
    interval: tuple[float, float]


class TilesByPatient:
    """`patients` gives each tile's patient as a number from 0, without gaps."""

    def __init__(self, logits: NDArray[np.floating], is_tumour: BoolArray, patients: Indices, seed: int = 0) -> None:
        self._patient_count = count = int(patients.max()) + 1
        self._logits, self._groups = logits, 2 * patients + is_tumour
        self.tile_counts = self._sums(None)
        """[patients, 2] the numbers of normal tiles and of tumour tiles."""
        self._has_class = self.tile_counts > 0

        edges = np.unique(np.quantile(logits, np.linspace(0, 1, _BINS), method="nearest"))
        cells = self._groups * len(edges) + np.searchsorted(edges, logits)
        counts = np.bincount(cells, minlength=2 * count * len(edges)).reshape(count, 2, -1)
        self._histograms = (counts / np.maximum(self.tile_counts, 1)[..., None]).reshape(count, -1)
        self._class_of_bin, self._rank_of_bin = np.indices((2, len(edges))).reshape(2, -1)

        # The first row weights the patients as they are, and the others are bootstrap rounds.
        self._weights = np.ones((1, count))
        # A class with only one patient would be the same in every round, so it gets no interval.
        if self._has_class.sum(axis=0).min() > 1:
            # Patients with only normal tiles, only tumour tiles and both kinds are resampled separately.
            strata = self._has_class[:, 0] + 2 * self._has_class[:, 1]
            self._weights = np.vstack([self._weights, resampled_counts(strata, seed=seed)])

    def auc(self) -> TileMetric:
        """The AUC of the tiles."""
        return _with_interval(auc(self._rank_of_bin, self._class_of_bin, self._weights @ self._histograms))

    def patient_aucs(self) -> Floats:
        """The AUC within each patient, or NaN for a patient who has only one class."""
        return auc(self._rank_of_bin, self._class_of_bin, self._histograms)

    def auc_of_means(self) -> TileMetric:
        """The AUC of each patient's mean probability in each class."""
        means = self._sums(expit(self._logits.astype(float)))[self._has_class] / self.tile_counts[self._has_class]
        patients, classes = np.nonzero(self._has_class)
        return _with_interval(auc(means, classes, self._weights[:, patients]))

    def fraction(self, flags: BoolArray, of_tumour: bool) -> TileMetric:
        """The fraction of one class's tiles that are flagged."""
        column = int(of_tumour)
        of_patients = self._sums(flags)[:, column] / np.maximum(self.tile_counts[:, column], 1)
        with np.errstate(invalid="ignore"):
            return _with_interval(self._weights @ of_patients / (self._weights @ self._has_class[:, column]))

    def roc(self) -> tuple[Floats, Floats]:
        """The fractions of normal tiles and of tumour tiles that each threshold keeps."""
        from sklearn.metrics import roc_curve

        normal, tumour, _ = roc_curve(self._class_of_bin, self._rank_of_bin, sample_weight=self._histograms.sum(axis=0))
        return normal, tumour

    def _sums(self, values: Floats | BoolArray | None) -> Floats:
        """[patients, 2] the sum of the tiles' values in each class."""
        return np.bincount(self._groups, values, 2 * self._patient_count).astype(float).reshape(-1, 2)


def _with_interval(values: Floats) -> TileMetric:
    return TileMetric(float(values[0]), interval(values[1:]))
