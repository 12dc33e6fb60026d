"""Survival statistics with strata and bootstrap weights, which SciPy and lifelines do not offer.

A higher risk means an earlier event. Patients are compared only within their stratum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import CensoredData, chi2, ecdf

from ...core.arrays import BoolArray, Floats

_RISKS_TIED_WITHIN = 1e-8


@dataclass(frozen=True)
class Outcomes:
    """One entry for each patient. A patient who is censored at the time of an event counts as having outlived it."""

    times: NDArray[Any]
    events: BoolArray
    strata: NDArray[Any]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: NDArray[Any]) -> "Outcomes":
        return Outcomes(self.times[rows], self.events[rows], self.strata[rows])

    def binned(self, bin_days: float) -> "Outcomes":
        """Turns times in days into bin numbers, which start at 1."""
        return Outcomes((self.times // bin_days).astype(np.int64) + 1, self.events, self.strata)

    def stratum_masks(self) -> Iterator[BoolArray]:
        return (self.strata == stratum for stratum in np.unique(self.strata))

    def stratum_or_all(self, stratum: Any) -> BoolArray:
        """A mask of the patients in a stratum, or of all patients if the stratum has none here."""
        mask = self.strata == stratum
        return mask if mask.any() else np.ones(len(self), bool)


class RiskSets:
    """The number of events and of patients at risk at each distinct time. It ignores strata."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.times, self.time_index = np.unique(outcomes.times, return_inverse=True)
        self.events = self.sum_at(outcomes.events)
        self.at_risk = self.sum_at_risk(np.ones(len(outcomes)))

    def sum_at(self, values: NDArray[Any]) -> Floats:
        """For each time, the sum of `values` [patients, ...] over the patients whose follow-up ends then."""
        sums = np.zeros((len(self.times), *values.shape[1:]))
        np.add.at(sums, self.time_index, values)
        return sums

    def sum_at_risk(self, values: NDArray[Any]) -> Floats:
        """For each time, the sum of `values` [patients, ...] over the patients who are still followed."""
        return self.sum_at(values)[::-1].cumsum(axis=0)[::-1]

    def survival_at(self, curve: ArrayLike, times: ArrayLike) -> Floats:
        """Evaluates a survival curve that starts at 1 and has one step at each distinct time."""
        return np.r_[1, curve][np.searchsorted(self.times, times, "right")]


def kaplan_meier(outcomes: Outcomes, times: ArrayLike) -> Floats:
    """The probability of no event up to and including each time."""
    return ecdf(CensoredData.right_censored(outcomes.times, ~outcomes.events)).sf.evaluate(times)


def breslow(risks: Floats, outcomes: Outcomes, time: float) -> float:
    """Breslow's log cumulative hazard at `time`, for a patient whose risk (a log hazard ratio) is 0."""
    sets, highest = RiskSets(outcomes), risks.max()
    with np.errstate(divide="ignore"):
        hazards = sets.events / np.maximum(sets.sum_at_risk(np.exp(risks - highest)), np.finfo(float).tiny)
        return float(np.log(hazards[sets.times <= time].sum()) - highest)


def concordance(risks: Floats, outcomes: Outcomes, weights: ArrayLike | None = None) -> Floats:
    """Harrell's C-index for each row of `weights` [..., patients], or NaN where no pair is comparable.

    A pair with tied risks counts as half concordant.
    """
    counts = np.ones(len(outcomes)) if weights is None else np.asarray(weights, float)
    with_event = outcomes[outcomes.events]
    event_times = with_event.times[:, None]
    is_later = (outcomes.times > event_times) | ((outcomes.times == event_times) & ~outcomes.events)
    comparable = is_later & (outcomes.strata == with_event.strata[:, None])
    difference = risks[outcomes.events, None] - risks
    concordant = comparable * np.where(abs(difference) <= _RISKS_TIED_WITHIN, 0.5, difference > 0)

    def weighted_count(pairs: NDArray[Any]) -> Floats:
        return (counts[..., outcomes.events] @ pairs * counts).sum(axis=-1)

    with np.errstate(invalid="ignore"):
        return weighted_count(concordant) / weighted_count(comparable)


def brier_terms(survival: Floats, outcomes: Outcomes, train: Outcomes, horizon: float) -> Floats:
    """Each patient's squared error at the horizon, weighted by the inverse probability of censoring in `train`.

    Their mean is the Brier score. All terms are NaN if follow-up does not pass the horizon.
    """
    is_event_free = outcomes.times > horizon
    uncensored = np.empty(len(outcomes))
    for rows in outcomes.stratum_masks():
        reference = train[train.stratum_or_all(outcomes.strata[rows][0])]
        sets = RiskSets(reference)
        curve = np.cumprod(1 - sets.sum_at(~reference.events) / np.maximum(sets.at_risk - sets.events, 1))
        uncensored[rows] = sets.survival_at(curve, np.minimum(outcomes.times[rows], horizon))
        if not (is_event_free.any() and sets.survival_at(curve, horizon) > 0):
            return np.full(len(outcomes), np.nan)
    return (survival - is_event_free) ** 2 * (is_event_free | outcomes.events) / uncensored


@dataclass(frozen=True)
class LogRankTest:
    observed: Floats
    """The number of events in each group, in the order of the groups' sorted names."""
    expected: Floats
    chi_square: float
    degrees_of_freedom: int

    def p(self, variance_factor: float = 1) -> float:
        """NaN if the groups cannot be compared."""
        return float(chi2.sf(self.chi_square / variance_factor, self.degrees_of_freedom))


def log_rank(groups: ArrayLike, outcomes: Outcomes) -> LogRankTest:
    """The stratified log-rank test of whether the groups' hazards differ."""
    names, group = np.unique(groups, return_inverse=True)
    membership = np.eye(len(names))[group]
    expected, covariance = np.zeros(len(names)), np.zeros((len(names), len(names)))
    for rows in outcomes.stratum_masks():
        sets = RiskSets(outcomes[rows])
        fractions = sets.sum_at_risk(membership[rows]).T / sets.at_risk
        variance = sets.events * (sets.at_risk - sets.events) / np.maximum(sets.at_risk - 1, 1)
        expected += fractions @ sets.events
        covariance += np.diag(fractions @ variance) - (fractions * variance) @ fractions.T
    observed = outcomes.events @ membership
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    used = eigenvalues > 1e-9
    chi_square = (((observed - expected) @ eigenvectors[:, used]) ** 2 / eigenvalues[used]).sum()
    return LogRankTest(observed, expected, float(chi_square), int(used.sum()))
