"""Statistics of times to an event. A higher risk means an earlier event, and patients meet only within a stratum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...core.arrays import Floats

_TIED_WITHIN = 1e-8


@dataclass(frozen=True)
class Outcomes:
    """One entry a patient. One who is censored at the time of another's event is taken to have outlasted it."""

    times: NDArray[Any]
    events: NDArray[np.bool_]
    strata: NDArray[Any]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: NDArray[Any]) -> "Outcomes":
        return Outcomes(self.times[rows], self.events[rows], self.strata[rows])

    def each_stratum(self) -> Iterator[NDArray[np.bool_]]:
        return (self.strata == stratum for stratum in np.unique(self.strata))

    def peers_of(self, stratum: Any) -> NDArray[np.bool_]:
        """Those in a stratum, or everyone if it has nobody here."""
        return same if (same := self.strata == stratum).any() else ~same


class RiskSets:
    """At each distinct time: the events, and the patients who are still followed. Strata are not told apart."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.times, self._step = np.unique(outcomes.times, return_inverse=True)
        self.events, self.at_risk = self.at(outcomes.events), self.from_on(np.ones(len(outcomes)))

    def at(self, values: ArrayLike) -> Floats:
        """The sum of the patients' values at each time."""
        return np.bincount(self._step, np.asarray(values, float), len(self.times)).astype(float)

    def from_on(self, values: ArrayLike) -> Floats:
        return self.at(values)[::-1].cumsum()[::-1]

    def value_at(self, curve: ArrayLike, times: ArrayLike, before: float = 1) -> Floats:
        """Of a curve that steps at each time."""
        return np.r_[before, curve][np.searchsorted(self.times, times, "right")]


def kaplan_meier(outcomes: Outcomes, times: ArrayLike) -> Floats:
    """The share without an event up to and including each time."""
    sets = RiskSets(outcomes)
    return sets.value_at(np.cumprod(1 - sets.events / sets.at_risk), times)


def breslow(risks: Floats, outcomes: Outcomes, time: float) -> float:
    """The log of the cumulative hazard, by this time, of a patient whose risk (a log hazard ratio) is 0."""
    sets, top = RiskSets(outcomes), risks.max()
    with np.errstate(divide="ignore"):
        hazards = sets.events / np.maximum(sets.from_on(np.exp(risks - top)), np.finfo(float).tiny)
        return float(np.log(hazards[sets.times <= time].sum()) - top)


def partial_likelihood(risks: Floats, outcomes: Outcomes) -> float:
    """Cox's, as a log, with Efron's rule for ties."""
    total = 0.0
    for rows in outcomes.each_stratum():
        sets, events, own = RiskSets(outcomes[rows]), outcomes.events[rows], risks[rows] - risks[rows].max()
        step = np.repeat(np.arange(len(sets.times)), sets.events.astype(int))
        gone = (np.arange(len(step)) - np.searchsorted(step, step)) / sets.events[step]
        left = sets.from_on(np.exp(own))[step] - gone * sets.at(np.exp(own) * events)[step]
        total += own[events].sum() - np.log(np.maximum(left, np.finfo(float).tiny)).sum()
    return float(total)


def concordance(risks: Floats, outcomes: Outcomes, weights: ArrayLike | None = None) -> Floats:
    """Harrell's C, for each row of `weights` [..., N]. Tied risks count half. NaN where no pair can be ordered."""
    counts = np.ones(len(outcomes)) if weights is None else np.asarray(weights, float)
    first = outcomes[outcomes.events]
    is_later = (outcomes.times > first.times[:, None]) | ((outcomes.times == first.times[:, None]) & ~outcomes.events)
    pairs = is_later & (outcomes.strata == first.strata[:, None])
    lead = risks[outcomes.events, None] - risks
    wins = pairs * np.where(abs(lead) <= _TIED_WITHIN, 0.5, lead > 0)
    won, compared = ((counts[..., outcomes.events] @ each * counts).sum(axis=-1) for each in (wins, pairs))
    with np.errstate(invalid="ignore"):
        return won / compared


def brier_terms(survival: Floats, outcomes: Outcomes, train: Outcomes, horizon: float) -> Floats:
    """Each patient's squared error at the horizon, over the chance in `train` of being followed that long.

    Their mean is the Brier score. All are NaN where follow-up does not pass the horizon.
    """
    is_free = outcomes.times > horizon
    followed = np.empty(len(outcomes))
    for rows in outcomes.each_stratum():
        peers = train[train.peers_of(outcomes.strata[rows][0])]
        sets = RiskSets(peers)
        curve = np.cumprod(1 - sets.at(~peers.events) / np.maximum(sets.at_risk - sets.events, 1))
        followed[rows] = sets.value_at(curve, np.minimum(outcomes.times[rows], horizon))
        if not (is_free.any() and sets.value_at(curve, horizon) > 0):
            return np.full(len(outcomes), np.nan)
    return (survival - is_free) ** 2 * (is_free | outcomes.events) / followed


@dataclass(frozen=True)
class LogRank:
    observed: Floats
    """Events in each group, by the groups' sorted names."""
    expected: Floats
    chi_square: float
    freedom: int

    def p(self, variance_factor: float = 1) -> float:
        from scipy.special import chdtrc

        return float(chdtrc(self.freedom, self.chi_square / variance_factor)) if self.freedom else np.nan


def log_rank(groups: ArrayLike, outcomes: Outcomes) -> LogRank:
    """Whether the groups' hazards differ, within the strata."""
    names, group = np.unique(groups, return_inverse=True)
    expected, variance = np.zeros(len(names)), np.zeros((len(names), len(names)))
    for rows in outcomes.each_stratum():
        sets = RiskSets(outcomes[rows])
        shares = np.array([sets.from_on(group[rows] == each) for each in range(len(names))]) / sets.at_risk
        spread = sets.events * (sets.at_risk - sets.events) / np.maximum(sets.at_risk - 1, 1)
        expected += shares @ sets.events
        variance += np.diag(shares @ spread) - (shares * spread) @ shares.T
    observed = np.bincount(group, outcomes.events, len(names)).astype(float)
    sizes, directions = np.linalg.eigh(variance)
    used = sizes > 1e-9
    chi_square = (((observed - expected) @ directions[:, used]) ** 2 / sizes[used]).sum()
    return LogRank(observed, expected, float(chi_square), int(used.sum()))
