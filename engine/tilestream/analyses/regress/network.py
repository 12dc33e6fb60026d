"""The regression head of the attention network."""

import torch
from torch import nn

from ...core.arrays import Floats
from ..common.mil.network import AttentionMil
from ..common.mil.settings import NetworkSettings


class Regressor(AttentionMil):
    """Its one output is the standardised target, and its loss is the squared error."""

    def __init__(self, width: int, outputs: int, settings: NetworkSettings, members: int = 1) -> None:
        super().__init__(width, outputs, settings, members)
        # In float32, a target with a large mean and a small spread would lose its digits.
        self.target_mean = nn.Buffer(torch.zeros(members, dtype=torch.float64))
        self.target_std = nn.Buffer(torch.ones(members, dtype=torch.float64))

    @classmethod
    def for_targets(cls, width: int, settings: NetworkSettings, training_targets: Floats) -> "Regressor":
        """A new model, which predicts the mean of the training patients."""
        model = cls(width, 1, settings)
        model.target_mean[:], model.target_std[:] = float(training_targets.mean()), float(training_targets.std())
        model.start_from(torch.zeros(1))
        return model

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs[:, 0] - ((targets - self.target_mean) / self.target_std).float()).square().mean()

    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.target_mean + self.target_std * outputs.double()
