"""Survival models judged across folds. Risks of different folds' models are never compared with each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from ...core.arrays import Floats
from ..common.bootstrap import ROUNDS, interval, resampled_counts
from ..common.classification_metrics import nan_mean
from .statistics import Outcomes, brier_terms, concordance


@dataclass(frozen=True)
class Folds:
    """[folds, patients] who is in each part."""

    train: NDArray[np.bool_]
    val: NDArray[np.bool_]
    test: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.test)


@dataclass(frozen=True)
class Prediction:
    """[folds, patients] by each fold's model. NaN where it was not asked."""

    risks: Floats
    survival: Floats
    """At the horizon."""


@dataclass(frozen=True)
class Estimate:
    """A mean over the folds in which the statistic exists."""

    of_folds: Floats
    rounds: Floats
    """That mean in each bootstrap round."""
    variance_factor: float = 1

    @property
    def value(self) -> float:
        return float(nan_mean(self.of_folds))

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.value + (self.rounds - self.value) * np.sqrt(self.variance_factor))


@dataclass(frozen=True)
class Scores:
    c_index: Estimate
    brier: Estimate

    def less(self, other: "Scores") -> "Scores":
        """Paired: both were scored on the same resampled patients."""
        both = (self.c_index, other.c_index)
        spreads = [nan_mean((each.rounds - each.value) ** 2) + 1e-12 for each in both]
        factor = float(np.average([each.variance_factor for each in both], weights=spreads))
        pairs = (both, (self.brier, other.brier))
        return Scores(*(Estimate(one.of_folds - two.of_folds, one.rounds - two.rounds, factor) for one, two in pairs))


class Judge:
    """Scores every model on the same resampled patients, drawn once for all folds, since test sets may overlap."""

    def __init__(self, outcomes: Outcomes, folds: Folds, horizon: float, seed: int = 0, rounds: int = ROUNDS) -> None:
        self.outcomes, self.folds, self.horizon = outcomes, folds, horizon
        self._seed, self._rounds = seed, rounds

    @cached_property
    def _weights(self) -> list[Floats]:
        """For each fold's test patients: a row of ones, then the rounds."""
        counts = resampled_counts(np.zeros(len(self.outcomes)), self._rounds, self._seed)
        return [np.vstack([np.ones(test.sum()), counts[:, test]]) for test in self.folds.test]

    def scores(self, prediction: Prediction, factor: float | None = None) -> Scores:
        """`factor` replaces the C-index's `variance_factor`."""
        c_indices, briers = [], []
        for fold, (test, weights) in enumerate(zip(self.folds.test, self._weights, strict=True)):
            tested, train = self.outcomes[test], self.outcomes[self.folds.train[fold]]
            c_indices.append(concordance(prediction.risks[fold, test], tested, weights))
            terms = brier_terms(prediction.survival[fold, test], tested, train, self.horizon)
            with np.errstate(invalid="ignore"):
                briers.append(weights @ terms / weights.sum(axis=1))
        c_index, brier = ((each[:, 0], nan_mean(each[:, 1:])) for each in map(np.array, (c_indices, briers)))
        return Scores(Estimate(*c_index, factor or variance_factor(prediction.risks, self.folds)), Estimate(*brier))


def variance_factor(risks: Floats, folds: Folds) -> float:
    """By how much a bootstrap of fixed predictions understates the variance of a score across folds: from 1 to 2.

    Two patients who are alike by chance each train the model that tests the other, so that one accident counts twice.
    That holds for the share of such pairs that are mutual, and for the share of the risks that is fitted noise.
    """
    train, test = folds.train.astype(float), folds.test.astype(float)
    shared, crossed = train @ train.T, test @ train.T
    if len(folds) < 2 or not (crossed * crossed.T).any():
        return 1.0
    mutual = (crossed * crossed.T).sum() / (test @ test.T * shared).sum()
    # Models of pure noise agree as far as their training sets overlap, and models of pure signal entirely.
    pairs, sizes = np.triu_indices(len(folds), 1), np.sqrt(shared.diagonal())
    with np.errstate(invalid="ignore", divide="ignore"):
        noise = (1 - np.atleast_2d(np.corrcoef(risks))[pairs].mean()) / (
            1 - (shared / np.outer(sizes, sizes))[pairs].mean()
        )
    return float(1 + mutual * np.clip(np.nan_to_num(noise, nan=1), 0, 1))


def risk_halves(risks: Floats, outcomes: Outcomes, folds: Folds) -> NDArray[np.bool_]:
    """[folds, patients] whether a test patient is in the upper half of their fold and stratum."""
    is_high = np.zeros(risks.shape, bool)
    for fold, test in enumerate(folds.test):
        for rows in (test & stratum for stratum in outcomes.each_stratum()):
            is_high[fold, rows] = rankdata(risks[fold, rows]) > (rows.sum() + 1) / 2
    return is_high


def first_tests(outcomes: Outcomes, folds: Folds) -> tuple[tuple[NDArray[np.intp], NDArray[np.intp]], Outcomes]:
    """Each tested patient once: the index of their first fold and of them, and outcomes with the folds as strata."""
    patients = np.flatnonzero(folds.test.any(axis=0))
    first, strata = folds.test.argmax(axis=0)[patients], np.unique(outcomes.strata, return_inverse=True)[1]
    own = outcomes[patients]
    return (first, patients), Outcomes(own.times, own.events, strata[patients] * len(folds) + first)
