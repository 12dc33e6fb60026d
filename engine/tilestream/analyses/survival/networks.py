"""The two survival heads of the attention network."""

from abc import abstractmethod
from typing import Self

import torch
from torch import nn

from ..common.mil.network import AttentionMil
from ..common.mil.settings import NetworkSettings
from .hazards import DiscreteHazards, ProportionalHazards, SurvivalTargets

_NETWORK = NetworkSettings(hidden=128, attention_hidden=64)


class SurvivalMil(AttentionMil):
    """Its targets are [B, 2] bins and events. It predicts the risk, and the probability of no event by the horizon."""

    @classmethod
    @abstractmethod
    def for_patients(cls, width: int, train: SurvivalTargets, horizon: int) -> Self:
        """A new model, which gives the same prediction for every patient."""

    def calibrate(self, outputs: torch.Tensor, train: SurvivalTargets, horizon: int) -> None:
        """Completes a trained model with its `outputs` for the training patients."""


class DeepSurvMil(SurvivalMil):
    def __init__(self, width: int, outputs: int, settings: NetworkSettings, members: int = 1) -> None:
        super().__init__(width, outputs, settings, members)
        self.log_hazard = nn.Buffer(torch.zeros(members, dtype=torch.float64))

    @classmethod
    def for_patients(cls, width: int, train: SurvivalTargets, horizon: int) -> Self:
        model = cls(width, 1, _NETWORK)
        model.start_from(ProportionalHazards.initial_outputs)
        return model

    def calibrate(self, outputs: torch.Tensor, train: SurvivalTargets, horizon: int) -> None:
        """The loss ignores a shift of all risks, so they are centred to make those of different folds alike."""
        mean = outputs.mean()
        self.head.bias.data -= float(mean)
        self.log_hazard[:] = float(ProportionalHazards.log_hazard(horizon, outputs - mean, train))

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return ProportionalHazards.loss(outputs, *_unpacked(targets))

    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        risks = outputs.double()
        return torch.cat([risks, (-(self.log_hazard + risks).exp()).exp()], dim=1)


class NnSurvMil(SurvivalMil):
    def __init__(self, width: int, outputs: int, settings: NetworkSettings, members: int = 1) -> None:
        super().__init__(width, outputs, settings, members)
        self.horizon = nn.Buffer(torch.ones(members, dtype=torch.int64))

    @classmethod
    def for_patients(cls, width: int, train: SurvivalTargets, horizon: int) -> Self:
        initial_outputs = DiscreteHazards(train, horizon).initial_outputs
        model = cls(width, len(initial_outputs), _NETWORK)
        model.start_from(initial_outputs)
        model.horizon[:] = horizon
        return model

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return DiscreteHazards.loss(outputs, *_unpacked(targets))

    def predictions(self, outputs: torch.Tensor) -> torch.Tensor:
        outputs = outputs.double()
        return torch.cat(
            [DiscreteHazards.risk(outputs)[:, None], DiscreteHazards.curves(outputs)[:, self.horizon - 1]], 1
        )


NETWORKS: dict[str, type[SurvivalMil]] = {"deepsurv-mil": DeepSurvMil, "nnsurv-mil": NnSurvMil}


def _unpacked(targets: torch.Tensor) -> SurvivalTargets:
    return SurvivalTargets(targets[:, 0], targets[:, 1] > 0, torch.ones(len(targets), device=targets.device))
