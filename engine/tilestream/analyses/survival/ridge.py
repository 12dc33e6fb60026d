"""One fold's Cox model: fitted on its training patients, with the penalty that suits its validation patients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Floats
from ...core.errors import InputError
from .cox import BaselineHazard, Cox, fit_cox
from .fold_metrics import Judge, Prediction
from .statistics import Outcomes, concordance, partial_likelihood


@dataclass(frozen=True)
class FoldFit:
    alpha: float
    losses: dict[float, float]
    """On validation, for each alpha at which the fit converged."""
    val_c_index: float
    risks: Floats
    """Of every patient."""
    survival: Floats


def fit_fold(columns: Floats, judge: Judge, fold: int, alphas: Sequence[float]) -> FoldFit:
    outcomes, train, val = judge.outcomes, judge.folds.train[fold], judge.folds.val[fold]
    models = {model.alpha: model for model in converged(columns[train], outcomes[train], alphas)}
    losses = {alpha: -partial_likelihood(each.risks(columns[val]), outcomes[val]) for alpha, each in models.items()}
    alpha = best_alpha([losses])
    risks = models[alpha].risks(columns)
    survival = BaselineHazard.fit(risks[train], outcomes[train], judge.horizon).survival(risks, outcomes.strata)
    return FoldFit(alpha, losses, float(concordance(risks[val], outcomes[val])), risks, survival)


def converged(columns: Floats, outcomes: Outcomes, alphas: Sequence[float]) -> list[Cox]:
    if not (models := fit_cox(columns, outcomes, alphas)):
        cause = f"the Cox model of {len(outcomes)} patients does not converge at alpha {max(alphas):g}"
        raise InputError(f"{cause}; raise --alpha, or lower --k")
    return models


def best_alpha(losses: Sequence[dict[float, float]]) -> float:
    """By the sum over folds. Of equals, as when validation holds no event, the strongest."""
    shared = sorted(set.intersection(*map(set, losses)), reverse=True)
    return min(shared, key=lambda alpha: round(sum(each[alpha] for each in losses), 9))


def prediction_of(fits: Sequence[FoldFit]) -> Prediction:
    return Prediction(np.array([fit.risks for fit in fits]), np.array([fit.survival for fit in fits]))
