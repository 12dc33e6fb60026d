"""What the clusters are measured against, on the same patients and splits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...core.devices import Device
from ...core.errors import InputError
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ..common.confounders import Strings
from .covariates import Covariates
from .fold_metrics import Judge, Prediction
from .neural import neural_scores
from .neural_task import Labelled, Task
from .neural_tiles import network_for
from .patients import Patients
from .ridge import fit_fold, prediction_of
from .settings import CLINICAL, STAGE, BaselineSettings, NeuralSettings
from .statistics import kaplan_meier


def possible_baselines(settings: BaselineSettings, covariates: Covariates, notes: list[str]) -> list[str]:
    """Those for which the tables have columns. One that was asked for by name must have them."""
    has_stage = any(covariates.stage)
    has_others = any(covariates.sex) or np.isfinite(covariates.age).any()
    lacking = [name for name, has in ((STAGE, has_stage), (CLINICAL, has_stage or has_others)) if not has]
    if named := [name for name in lacking if name in settings.listed]:
        raise InputError(f"the tables hold no stages for the baseline {named[0]}; give --stage-column")
    if STAGE in lacking and STAGE in settings.wanted:
        notes.append("The tables hold no stages, so nothing is compared with stage. --stage-column names their column.")
    return [name for name in settings.wanted if name not in lacking]


def require_tile_model(names: list[str], run: Run, settings: NeuralSettings) -> None:
    """So that a wrong name or weights file is refused before the clustering."""
    if any(name.endswith("-tiles") for name in names):
        network_for(run, settings, torch.zeros(1))


def quick_baseline(name: str, covariates: Covariates, judge: Judge, alphas: Sequence[float]) -> Prediction:
    if name == STAGE:
        return by_stage(covariates.stage, judge)
    columns = covariates.clinical() if name == CLINICAL else covariates.batch()
    return prediction_of([fit_fold(columns, judge, fold, alphas) for fold in range(len(judge.folds))])


def by_stage(stages: Strings, judge: Judge) -> Prediction:
    """By the Kaplan-Meier curve of the stage's training patients, or of all if it is unknown or has none.

    The risk is the area above the curve. Its last point alone would often put the stages out of order by chance.
    """
    outcomes, (risks, survival) = judge.outcomes, np.empty((2, *judge.folds.train.shape))
    for fold, train in enumerate(judge.folds.train):
        for stratum, stage in set(zip(outcomes.strata, stages, strict=True)):
            peers = np.flatnonzero(train)[outcomes[train].peers_of(stratum)]
            alike = peers[stages[peers] == stage] if stage else peers
            curve = kaplan_meier(outcomes[alike if len(alike) else peers], np.arange(judge.horizon) + 1)
            rows = (outcomes.strata == stratum) & (stages == stage)
            risks[fold, rows], survival[fold, rows] = 1 - curve.mean(), curve[-1]
    return Prediction(risks, survival)


def neural_baseline(
    name: str,
    pixels: Sequence[RunPixels],
    patients: Patients,
    judge: Judge,
    settings: NeuralSettings,
    device: Device,
    seed: int,
    tell: Callable[[str], object],
) -> Prediction:
    """`pixels` has one for each split."""
    folds, outcomes = judge.folds, judge.outcomes
    risks, survival = np.full((2, *folds.test.shape), np.nan)
    for fold, test in enumerate(folds.test):
        tell(f"split {fold}: training the baseline {name}")
        train, val = (
            Labelled(patients[rows].slides, outcomes.times[rows], outcomes.events[rows])
            for rows in (folds.train[fold], folds.val[fold])
        )
        task = Task(pixels[fold], train, val, patients[test].slides, int(judge.horizon), settings, device, seed + fold)
        risks[fold, test], survival[fold, test] = neural_scores(name, task)
    return Prediction(risks, survival)
