"""Ridge Cox regression, fitted by lifelines. It maximises the summed log likelihood less alpha / 2 * |beta|^2."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from lifelines.exceptions import ConvergenceError, ConvergenceWarning
from lifelines.fitters.coxph_fitter import SemiParametricPHFitter

from ...core.arrays import Floats
from .statistics import Outcomes, breslow

_CONSTANT_WITHIN = 1e-10
# A fit that lifelines gives up on only warns. Its other warnings are of low variance, which the penalty takes care of.
_GAVE_UP = "Newton-Raphson failed|The log-likelihood is getting"
_NEWTON = {"step_size": 1.0, "precision": 1e-11, "r_precision": 1e-14, "max_steps": 60}


class _Fitter(SemiParametricPHFitter):  # type: ignore[misc]
    """What `CoxPHFitter` hands its work to."""

    def _compute_central_values_of_raw_training_data(self, *_: Any) -> None:
        """Only plots use them. They make a fit three times as slow, and eight times with ten strata."""


@dataclass(frozen=True)
class Cox:
    alpha: float
    centre: Floats
    """The columns' means in training. A missing value counts as that."""
    coefficients: Floats
    covariance: Floats | None = None
    """The inverse of the penalised likelihood's curvature: the posterior's, if the penalty is read as a prior."""

    def risks(self, columns: Floats) -> Floats:
        """Log hazard ratios to the mean patient."""
        return np.nan_to_num(columns - self.centre) @ self.coefficients


def fit_cox(columns: Floats, outcomes: Outcomes, alphas: Sequence[float]) -> list[Cox]:
    """With Efron's ties. One model for each alpha, from the largest down to the last at which the fit converges."""
    centre = np.nansum(columns, axis=0) / np.maximum((~np.isnan(columns)).sum(axis=0), 1)
    centred = np.nan_to_num(columns - centre)
    spread = centred.std(axis=0, ddof=1)
    # A constant column halts lifelines, and its ridge coefficient is 0.
    used = np.flatnonzero(spread > _CONSTANT_WITHIN)
    frame = pd.DataFrame(centred[:, used]).add_prefix("x").assign(time=outcomes.times, event=outcomes.events)
    options: dict[str, Any] = {"batch_mode": True, "fit_options": _NEWTON}
    if len(set(outcomes.strata)) > 1:
        frame["stratum"], options["strata"] = np.unique(outcomes.strata, return_inverse=True)[1], ["stratum"]

    models: list[Cox] = []
    for alpha in sorted(alphas, reverse=True):
        coefficients, covariance = np.zeros(len(centre)), np.eye(len(centre)) / alpha
        if len(used):
            # lifelines penalises each patient's likelihood, on standardised columns.
            fitter = _Fitter(penalizer=alpha / (len(frame) * spread[used] ** 2))
            start = (models[-1].coefficients * spread)[used] if models else None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", _GAVE_UP, ConvergenceWarning)
                try:
                    fitter.fit(frame, "time", "event", initial_point=start, **options)
                except (ConvergenceError, ConvergenceWarning):
                    break
            coefficients[used], covariance[np.ix_(used, used)] = fitter.params_, fitter.variance_matrix_
        models.append(Cox(alpha, centre, coefficients, covariance))
    return models


@dataclass(frozen=True)
class BaselineHazard:
    """Breslow's log cumulative hazard at the horizon. A stratum that training lacked gets that of all patients."""

    of_strata: dict[str, float]
    of_all: float

    @classmethod
    def fit(cls, risks: Floats, outcomes: Outcomes, horizon: float) -> "BaselineHazard":
        own = {str(outcomes.strata[at][0]): breslow(risks[at], outcomes[at], horizon) for at in outcomes.each_stratum()}
        return cls(own, breslow(risks, outcomes, horizon))

    def survival(self, risks: Floats, strata: Sequence[str] | np.ndarray) -> Floats:
        logs = np.array([self.of_strata.get(str(stratum), self.of_all) for stratum in strata], float)
        with np.errstate(over="ignore"):
            return np.exp(-np.exp(risks + logs))
