"""The paper's neural baselines: DeepSurv and NN-Surv, each on tiles and on bags of embeddings."""

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.errors import InputError
from ...training.early_stopping import EarlyStopping
from ...training.loop import DivergedError
from ..common.supervised import fit
from .neural_bags import OnBags
from .neural_heads import DiscreteHazards, Outcomes, ProportionalHazards, SurvivalHead
from .neural_task import Task
from .neural_tiles import OnTiles


def neural_scores(name: str, task: Task) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each test patient's risk, where higher is worse, and chance of no event up to the end of the horizon's bin."""
    method, _, source = name.partition("-")
    train, val, horizon_bin, settings, device = task.train, task.val, task.horizon_bin, task.settings, task.device
    head: SurvivalHead = ProportionalHazards() if method == "deepsurv" else DiscreteHazards(train.outcomes, horizon_bin)
    torch.manual_seed(task.seed)
    learner = (OnTiles if source == "tiles" else OnBags)(task, head.start)

    def validation_loss() -> float:
        # Without an event, any model that promises none would win.
        return float(head.loss(learner.val_outputs(), *val.outcomes)) if np.any(val.events) else 0.0

    stopping = EarlyStopping(settings.baseline_epochs, settings.baseline_patience)
    known = Outcomes(*(column.to(device.memory) for column in train.outcomes))
    try:
        fit(learner.network, head.loss, lambda: learner.epoch(known), validation_loss, learner.rate, stopping, device)
        outputs = learner.test_outputs().double()
    except DivergedError:
        outputs = torch.tensor(torch.nan)
    if not outputs.isfinite().all():
        raise InputError("its training diverged; lower --baseline-learning-rate")
    if isinstance(head, DiscreteHazards):
        survival = head.curves(outputs)[:, horizon_bin - 1]
    else:
        survival = head.survival(outputs, horizon_bin, learner.train_outputs().double(), train.outcomes)
    return head.risk(outputs).numpy(), survival.numpy()
