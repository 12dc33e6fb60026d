"""Metrics of the test patients with bootstrap intervals, and the linear models that they are compared with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import kruskal
from sklearn.base import TransformerMixin, clone
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline

from ...core.arrays import Floats
from ...core.bootstrap import interval, resampled_counts
from ..common.confounders import Strings
from ..common.fold_masks import FoldMasks, variance_factor
from .result import METRICS, RegressionMetricSummary

_CORRELATIONS = ("pearson", "spearman")
_PENALTIES = np.logspace(-2, 6, 17)
# Fisher's z of a perfect correlation is infinite.
_ALMOST_ONE = 1 - 1e-12
_VALUES_AT_ONCE = 1 << 16


def regression_metrics(targets: Floats, predicted: Floats) -> dict[str, float]:
    """A metric is not finite where it is undefined, as for constant predictions."""
    metrics = _resampled_metrics(targets, predicted, np.ones((1, len(targets))))
    return {name: float(values[0]) for name, values in metrics.items()}


def _resampled_metrics(targets: Floats, predicted: Floats, counts: Floats) -> dict[str, Floats]:
    """Each metric in each sample. `counts` [samples, patients] says how often each patient was drawn."""
    errors, target_ties, predicted_ties = predicted - targets, _Ties(targets), _Ties(predicted)
    correlations = []
    # Small blocks stay in the CPU's cache, and keep the memory low for a large cohort.
    for block in np.array_split(counts, min(len(counts), 1 + counts.size // _VALUES_AT_ONCE)):
        ranks = target_ties.ranks(block), predicted_ties.ranks(block)
        correlations.append([*_correlation(targets, predicted, block), _correlation(*ranks, block)[0]])
    pearson, total_squares, spearman = np.concatenate(correlations, axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        r2 = 1 - counts @ np.square(errors) / total_squares
    return {"pearson": pearson, "spearman": spearman, "r2": r2, "mae": counts @ np.abs(errors) / len(errors)}


class _Ties:
    """Sorts the patients once, so that their ranks in any sample need no more sorting."""

    def __init__(self, values: Floats) -> None:
        _, self._groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        self._order, self._ends = np.argsort(self._groups), sizes.cumsum()

    def ranks(self, counts: Floats) -> Floats:
        """Each patient's rank in each sample. Equal values share the mean of their ranks."""
        up_to = np.pad(counts.take(self._order, axis=1).cumsum(axis=1).take(self._ends - 1, axis=1), ((0, 0), (1, 0)))
        return ((up_to[:, :-1] + up_to[:, 1:] + 1) / 2).take(self._groups, axis=1)


def _correlation(first: Floats, second: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """The correlation in each sample, and the sum of the squared deviations of `first`."""

    def centred(values: Floats) -> Floats:
        # Subtracting a member of the sample first makes equal values exactly zero.
        values = np.broadcast_to(values, counts.shape)
        values = values - np.take_along_axis(values, counts.argmax(axis=1)[:, None], axis=1)
        return values - np.einsum("ij,ij->i", counts, values)[:, None] / counts.shape[1]

    x, y = centred(first), centred(second)
    xx, xy, yy = (np.einsum("ij,ij,ij->i", counts, *pair) for pair in ((x, x), (x, y), (y, y)))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.clip(xy / np.sqrt(xx * yy), -1, 1), xx


@dataclass(frozen=True)
class RegressionScores:
    rounds: dict[str, Floats]
    """For each metric, its value in the cohort itself and then in each bootstrap sample."""

    @classmethod
    def of(cls, targets: Floats, predicted: Floats, folds: FoldMasks) -> Self:
        """`predicted` has each patient's held-out prediction. The same patients are always resampled in one way."""
        tested = np.flatnonzero(folds.test.any(axis=0))
        counts = np.vstack([np.ones(len(tested)), resampled_counts(np.zeros(len(tested)))])
        rounds = _resampled_metrics(targets[tested].astype(float), predicted[tested].astype(float), counts)
        # A network fits its training patients closely, so the folds' agreement cannot show that less would do.
        widening = np.sqrt(variance_factor(np.full(folds.test.shape, np.nan), folds))
        for name in _CORRELATIONS:
            z = np.arctanh(rounds[name].clip(-_ALMOST_ONE, _ALMOST_ONE))
            rounds[name][1:] = np.tanh(z[0] + widening * (z[1:] - z[0]))
        return cls(rounds)

    def minus(self, other: "RegressionScores") -> "RegressionScores":
        """The paired differences."""
        with np.errstate(invalid="ignore"):
            return RegressionScores({name: self.rounds[name] - other.rounds[name] for name in METRICS})

    def summary(self) -> RegressionMetricSummary:
        return {
            "pearson": self.rounds["pearson"][0],
            "spearman": self.rounds["spearman"][0],
            "r2": self.rounds["r2"][0],
            "mae": self.rounds["mae"][0],
            "intervals": {name: list(interval(values[1:])) for name, values in self.rounds.items()},
        }


def ridge_predictions(scaler: TransformerMixin, inputs: Floats, targets: Floats, folds: FoldMasks) -> Floats:
    """Each patient's mean prediction in the folds that test them, or NaN if none does.

    A fold fits the `scaler` and the regression on its other patients, and chooses the penalty by leaving one out.
    """
    totals = np.zeros(len(targets))
    for fitted, test in zip(folds.train | folds.val, folds.test, strict=True):
        model = make_pipeline(clone(scaler), RidgeCV(_PENALTIES)).fit(inputs[fitted], targets[fitted])
        totals[test] += model.predict(inputs[test])
    with np.errstate(invalid="ignore"):
        return totals / folds.test.sum(axis=0)


def batch_table(factors: Mapping[str, Strings], targets: Floats) -> pd.DataFrame:
    """The median target in each site, scanner and so on, with the p-value of a Kruskal-Wallis test of the factor."""
    rows = []
    for factor, groups in factors.items():
        values = {group: targets[groups == group] for group in np.unique(groups).tolist()}
        p = kruskal(*values.values()).pvalue
        rows += [(factor, group or "unknown", len(own), np.median(own), p) for group, own in values.items()]
    return pd.DataFrame(rows, columns=["factor", "group", "patients", "median", "p"])
