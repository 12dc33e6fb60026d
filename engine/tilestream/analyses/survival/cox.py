"""Ridge Cox regression with strata and Efron's ties.

A fit maximises the summed log partial likelihood minus alpha / 2 * |beta|^2, as scikit-survival does. `survival`
needs hundreds of fits, and lifelines computes tables for plots in each one, so this module has its own Newton solver.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Floats
from ...core.errors import InputError
from .evaluation import FoldEvaluator, FoldPredictions
from .statistics import Outcomes, RiskSets, breslow, concordance

_MAX_NEWTON_STEPS, _MAX_STEP_HALVINGS = 100, 30
_NEWTON_DECREMENT_TOLERANCE = 1e-9
# Sums of the reciprocals of this value stay finite.
_SMALLEST_DENOMINATOR = 1e-290


@dataclass(frozen=True)
class CoxModel:
    alpha: float
    centre: Floats
    """The mean of each column in training. It also replaces missing values."""
    coefficients: Floats
    covariance: Floats | None = None
    """The inverse of the penalised information matrix. A stored model does not keep it."""

    def risks(self, columns: Floats) -> Floats:
        """Log hazard ratios relative to the mean training patient."""
        return np.nan_to_num(columns - self.centre) @ self.coefficients


class _EfronLikelihood:
    """The log partial likelihood of one stratum. The j-th of d tied events sees j / d of each of them removed."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._sets, self._is_event = RiskSets(outcomes), outcomes.events
        self._time_of_event = times = np.sort(self._sets.time_index[outcomes.events])
        self._removed = (np.arange(len(times)) - np.searchsorted(times, times)) / self._sets.events[times]

    def value(self, risks: Floats) -> float:
        risks = risks - risks.max()
        return float(risks[self._is_event].sum() - np.log(self._denominators(np.exp(risks))).sum())

    def derivatives(self, columns: Floats, risks: Floats) -> tuple[Floats, Floats]:
        """The gradient and the information matrix with respect to the coefficients of `columns`."""
        hazards = np.exp(risks - risks.max())
        denominators = self._denominators(hazards)
        means = self._risk_set_sums(hazards[:, None] * columns) / denominators[:, None]
        # A patient's weight is the sum of their probabilities in all the risk sets that hold them.
        count, own_time = len(self._sets.times), self._sets.time_index
        whole = np.bincount(self._time_of_event, 1 / denominators, count).cumsum()
        removed = np.bincount(self._time_of_event, self._removed / denominators, count)
        weights = hazards * (whole[own_time] - self._is_event * removed[own_time])
        return (self._is_event - weights) @ columns, (columns.T * weights) @ columns - means.T @ means

    def _denominators(self, hazards: Floats) -> Floats:
        return np.maximum(self._risk_set_sums(hazards[:, None])[:, 0], _SMALLEST_DENOMINATOR)

    def _risk_set_sums(self, values: Floats) -> Floats:
        """[events, columns] the sums of `values` [patients, columns] over each event's risk set."""
        at_risk = self._sets.sum_at_risk(values)[self._time_of_event]
        tied = self._sets.sum_at(values * self._is_event[:, None])[self._time_of_event]
        return at_risk - self._removed[:, None] * tied


def partial_likelihood(risks: Floats, outcomes: Outcomes) -> float:
    """Cox's log partial likelihood, summed over the strata."""
    return sum(_EfronLikelihood(outcomes[rows]).value(risks[rows]) for rows in outcomes.stratum_masks())


def fit_cox(columns: Floats, outcomes: Outcomes, alphas: Sequence[float]) -> list[CoxModel]:
    """Returns one model for each alpha, from the largest down to the last one at which the fit converges."""
    centre = np.nansum(columns, axis=0) / np.maximum((~np.isnan(columns)).sum(axis=0), 1)
    centred = np.nan_to_num(columns - centre)
    strata = [(centred[rows], _EfronLikelihood(outcomes[rows])) for rows in outcomes.stratum_masks()]
    models: list[CoxModel] = []
    coefficients = np.zeros(len(centre))
    for alpha in sorted(alphas, reverse=True):
        if (solution := _newton(strata, alpha, coefficients)) is None:
            break
        coefficients, information = solution
        models.append(CoxModel(alpha, centre, coefficients, np.linalg.inv(information).astype(float)))
    if not models:
        cause = f"the Cox model of {len(outcomes)} patients does not converge at alpha {max(alphas):g}"
        raise InputError(f"{cause}; raise --alpha, or lower --k")
    return models


def _newton(
    strata: Sequence[tuple[Floats, _EfronLikelihood]], alpha: float, coefficients: Floats
) -> tuple[Floats, Floats] | None:
    """Returns the best coefficients and the penalised information matrix, or None if they do not converge."""

    def objective(beta: Floats) -> float:
        return sum(likelihood.value(columns @ beta) for columns, likelihood in strata) - alpha / 2 * float(beta @ beta)

    for _ in range(_MAX_NEWTON_STEPS):
        gradient, information = -alpha * coefficients, alpha * np.eye(len(coefficients))
        for columns, likelihood in strata:
            stratum_gradient, stratum_information = likelihood.derivatives(columns, columns @ coefficients)
            gradient += stratum_gradient
            information += stratum_information
        step = np.linalg.solve(information, gradient)
        if abs(gradient @ step) < _NEWTON_DECREMENT_TOLERANCE:
            return coefficients + step, information
        current = objective(coefficients)
        candidates = (coefficients + step / 2**halvings for halvings in range(_MAX_STEP_HALVINGS))
        if (better := next((each for each in candidates if objective(each) > current), None)) is None:
            break
        coefficients = better
    return None


@dataclass(frozen=True)
class BaselineHazard:
    """Breslow's log cumulative hazard at the horizon. A stratum that was not in training gets that of all patients."""

    of_strata: dict[str, float]
    of_all: float

    @classmethod
    def fit(cls, risks: Floats, outcomes: Outcomes, horizon: float) -> Self:
        of_strata = {
            str(outcomes.strata[rows][0]): breslow(risks[rows], outcomes[rows], horizon)
            for rows in outcomes.stratum_masks()
        }
        return cls(of_strata, breslow(risks, outcomes, horizon))

    def survival(self, risks: Floats, strata: NDArray[np.str_]) -> Floats:
        """The probability of no event up to the horizon."""
        log_hazards = np.array([self.of_strata.get(str(stratum), self.of_all) for stratum in strata], float)
        with np.errstate(over="ignore"):
            return np.exp(-np.exp(risks + log_hazards))


@dataclass(frozen=True)
class CoxFoldFit:
    alpha: float
    losses: dict[float, float]
    """The validation loss for each alpha at which the fit converged."""
    val_c_index: float
    risks: Floats
    """For every patient, in any part of the fold."""
    survival: Floats


def fit_fold(columns: Floats, evaluator: FoldEvaluator, fold: int, alphas: Sequence[float]) -> CoxFoldFit:
    """Fits on a fold's training patients, with the alpha that has the lowest loss on its validation patients."""
    outcomes, train, val = evaluator.outcomes, evaluator.folds.train[fold], evaluator.folds.val[fold]
    models = {model.alpha: model for model in fit_cox(columns[train], outcomes[train], alphas)}
    losses = {alpha: -partial_likelihood(model.risks(columns[val]), outcomes[val]) for alpha, model in models.items()}
    alpha = best_alpha([losses])
    risks = models[alpha].risks(columns)
    survival = BaselineHazard.fit(risks[train], outcomes[train], evaluator.horizon).survival(risks, outcomes.strata)
    return CoxFoldFit(alpha, losses, float(concordance(risks[val], outcomes[val])), risks, survival)


def best_alpha(losses_by_fold: Sequence[dict[float, float]]) -> float:
    """The alpha with the lowest summed loss. In a tie, as when validation has no event, the largest one wins."""
    alphas = sorted(set.intersection(*map(set, losses_by_fold)), reverse=True)
    return min(alphas, key=lambda alpha: round(sum(losses[alpha] for losses in losses_by_fold), 9))


def predictions_of(fits: Sequence[CoxFoldFit]) -> FoldPredictions:
    return FoldPredictions(np.array([fit.risks for fit in fits]), np.array([fit.survival for fit in fits]))
