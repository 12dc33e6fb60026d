"""One fold's model, with its samples and its early stopping."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from ....core.arrays import Indices
from ....core.tensor_files import Tensors
from ....training.early_stopping import EarlyStopping
from .loader import BagLoader
from .network import AttentionMil
from .settings import MilTrainingSettings

Model = TypeVar("Model", bound=AttentionMil)

Sampler = Callable[[Indices, np.random.Generator], Indices]
"""Draws an epoch from the training bags: [steps] bag numbers, or [steps, bags] if a step takes several."""


def each_once(train: Indices, rng: np.random.Generator) -> Indices:
    return rng.choice(train, len(train), replace=False)


class MilFold(Generic[Model]):
    """`train` and `val` are bag numbers. After training, `model` has the best weights."""

    def __init__(
        self, model: Model, train: Indices, val: Indices, sampler: Sampler, settings: MilTrainingSettings, seed: int
    ) -> None:
        self.model, self.train, self.val, self._sampler = model, train, val, sampler
        self.stopping = EarlyStopping(settings.epochs, settings.patience, settings.min_epochs)
        self._rng = np.random.default_rng(seed)
        self.draw_epoch()

    def draw_epoch(self) -> None:
        """Sets `pending` to the bags of the next epoch."""
        self.pending = self._sampler(self.train, self._rng)

    @property
    def val_loss(self) -> float:
        """The validation loss of the best epoch. It is NaN without validation bags."""
        return self.stopping.best_loss if len(self.val) else np.nan

    def progress(self) -> dict[str, Any]:
        """All that has changed in training, apart from the weights, as plain values."""
        return {"pending": self.pending.tolist(), "rng": self._rng.bit_generator.state, "losses": self.stopping.losses}

    def restore(self, progress: dict[str, Any], best_weights: Tensors) -> None:
        self.pending, self._rng.bit_generator.state = np.array(progress["pending"]), progress["rng"]
        for loss in progress["losses"]:
            self.stopping.observe(loss, {})
        self.stopping.best_weights = best_weights


def make_folds(
    bags: BagLoader,
    parts: Sequence[tuple[Indices, Indices]],
    make_model: Callable[[Indices], Model],
    sampler: Sampler,
    settings: MilTrainingSettings,
    seed: int,
) -> list[MilFold[Model]]:
    """Makes a fold for each pair of training and validation bags. This also seeds the dropout.

    `make_model` gets the fold's training bags.
    """
    folds = []
    for number, (train, val) in enumerate(parts):
        fold_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        torch.manual_seed(fold_seed)
        model = make_model(train).to(bags.device.memory).eval()
        if not model.settings.no_standardise:
            model.centre[:], model.scale[:] = bags.centre_and_scale(train)
        folds.append(MilFold(model, train, val, sampler, settings, fold_seed))
    return folds
