"""Metrics of the test patients with bootstrap intervals, and the linear models that they are compared with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import kruskal, rankdata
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


def regression_metrics(targets: Floats, predicted: Floats) -> dict[str, Floats]:
    """Each metric along the last axis. It is not finite where it is undefined, as for constant predictions."""
    errors = predicted - targets
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "pearson": _correlation(targets, predicted),
            "spearman": _correlation(rankdata(targets, axis=-1), rankdata(predicted, axis=-1)),
            "r2": 1 - np.square(errors).mean(axis=-1) / targets.var(axis=-1),
            "mae": np.abs(errors).mean(axis=-1),
        }


def _correlation(first: Floats, second: Floats) -> Floats:
    # Subtracting a member, and not the mean, makes equal values exactly zero.
    first, second = first - first[..., :1], second - second[..., :1]
    covariance = (first * second).mean(axis=-1) - first.mean(axis=-1) * second.mean(axis=-1)
    return np.clip(covariance / (first.std(axis=-1) * second.std(axis=-1)), -1, 1)


@dataclass(frozen=True)
class RegressionScores:
    rounds: dict[str, Floats]
    """For each metric, its value in the cohort itself and then in each bootstrap sample."""

    @classmethod
    def of(cls, targets: Floats, predicted: Floats, folds: FoldMasks) -> Self:
        """`predicted` has each patient's held-out prediction. The same patients are always resampled in one way."""
        tested = np.flatnonzero(folds.test.any(axis=0))
        counts = np.vstack([np.ones(len(tested)), resampled_counts(np.zeros(len(tested)))]).astype(int)
        drawn = np.array([np.repeat(tested, each) for each in counts])
        rounds = regression_metrics(targets[drawn], predicted[drawn])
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
