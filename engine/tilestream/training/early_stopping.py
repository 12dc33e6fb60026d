"""Trains for whole epochs until the validation loss stops falling."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ..core.tensor_files import Tensors
from .loop import DivergedError, StepInputs
from .stepper import Stepper


@dataclass
class EarlyStopping:
    """Tracks one model's validation loss and keeps its best weights. An equal loss counts as an improvement."""

    epochs: int
    """The maximum number of epochs."""
    patience: int
    min_epochs: int = 0
    losses: list[float] = field(default_factory=list, init=False)
    best_epoch: int = field(default=0, init=False)
    """Epochs are counted from 1."""
    best_loss: float = field(default=math.inf, init=False)
    best_weights: Tensors = field(default_factory=dict, init=False, repr=False)

    def observe(self, loss: float, weights: Tensors) -> None:
        """Record one epoch. Without validation patients, pass a constant loss to keep the last epoch's weights."""
        self.losses.append(loss)
        if math.isfinite(loss) and loss <= self.best_loss:
            self.best_epoch, self.best_loss = len(self.losses), loss
            self.best_weights = {name: value.detach().clone() for name, value in weights.items()}
        if not self.best_epoch:
            raise DivergedError(f"the validation loss is {loss} after one epoch; lower --learning-rate")

    @property
    def is_done(self) -> bool:
        finished = len(self.losses)
        return finished >= self.epochs or (finished >= self.min_epochs and finished - self.best_epoch >= self.patience)


def train_until_stopped(
    stepper: Stepper,
    batches: Callable[[], Iterable[StepInputs]],
    validation_loss: Callable[[], float],
    learning_rate: float,
    stopping: EarlyStopping,
) -> None:
    """`batches()` gives one epoch. The stepper's model is left with its best weights, in evaluation mode."""
    model = stepper.model
    while not stopping.is_done:
        model.train()
        for inputs in batches():
            stepper(inputs, learning_rate)
        model.eval()
        with torch.no_grad():
            stopping.observe(validation_loss(), model.state_dict())
    model.load_state_dict(stopping.best_weights)
