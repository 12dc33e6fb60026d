"""The survival heads of the neural networks, and their losses."""

from abc import abstractmethod
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from ..common.mil.network import AttentionMil
from ..common.mil.settings import NetworkSettings

# A bin has few events, so its own output is scaled down and learns more slowly than the output that all bins share.
_BIN_OUTPUT_SCALE = 0.1

_NETWORK = NetworkSettings(hidden=128, attention_hidden=64)


class SurvivalTargets(NamedTuple):
    """Each tensor has one entry for each patient or tile."""

    bins: torch.Tensor
    events: torch.Tensor
    weights: torch.Tensor

    def take(self, rows: torch.Tensor) -> "SurvivalTargets":
        return SurvivalTargets(self.bins[rows], self.events[rows], self.weights[rows])


class ProportionalHazards:
    """DeepSurv (Katzman et al. 2018): one output, trained on Cox's partial likelihood with Efron's ties."""

    initial_outputs = torch.zeros(1)

    @staticmethod
    def loss(outputs: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        """The mean over the events, or 0 if there is none. `columns` are those of `SurvivalTargets`."""
        targets = SurvivalTargets(*columns)
        weights = targets.weights * targets.events
        return (weights * (_log_risk_set(outputs, targets) - outputs[:, 0])).sum() / weights.sum().clamp(min=1e-9)

    @staticmethod
    def risk(outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]

    def survival(
        self, outputs: torch.Tensor, horizon: int, train_outputs: torch.Tensor, train: SurvivalTargets
    ) -> torch.Tensor:
        return (-(self.log_hazard(horizon, train_outputs, train) + outputs[:, 0]).exp()).exp()

    @staticmethod
    def log_hazard(horizon: int, train_outputs: torch.Tensor, train: SurvivalTargets) -> torch.Tensor:
        """The log of the cumulative baseline hazard at the horizon, estimated from the training patients."""
        is_counted = train.events & (train.bins <= horizon)
        return (train.weights.log() - _log_risk_set(train_outputs, train))[is_counted].logsumexp(0)


def _log_risk_set(outputs: torch.Tensor, targets: SurvivalTargets) -> torch.Tensor:
    """The log of Efron's denominator for each row. The j-th of d tied events sees j / d of each of them removed."""
    tied = (targets.bins == targets.bins[:, None]) & targets.events
    removed = tied.tril(-1).sum(1, keepdim=True) / tied.sum(1, keepdim=True).clamp(min=1).to(outputs)
    weights = ((targets.bins >= targets.bins[:, None]).to(outputs) - tied * removed) * targets.weights
    return (outputs[:, 0] + weights.log()).logsumexp(1)


class DiscreteHazards:
    """NN-Surv (Gensheimer and Narasimhan 2019): the log odds of an event in each bin, given none before it.

    Each log odds is the sum of the first output, which all bins share, and an output for that bin.
    """

    def __init__(self, train: SurvivalTargets, horizon: int) -> None:
        at_risk, events = _by_bin(train, max(horizon, int(train.bins.max())))
        # Smoothing towards the overall hazard keeps the log odds finite in bins without events or patients.
        overall = (events.sum() + 0.5) / (at_risk.sum() + 1)
        hazards = (events.sum(0) + overall) / (at_risk.sum(0) + 1)
        self.initial_outputs = functional.pad(hazards.logit() / _BIN_OUTPUT_SCALE, (1, 0))

    @staticmethod
    def loss(outputs: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        targets, logits = SurvivalTargets(*columns), _log_odds(outputs)
        at_risk, events = _by_bin(targets, logits.shape[1])
        losses = functional.binary_cross_entropy_with_logits(logits, events.to(logits), reduction="none")
        return (targets.weights[:, None] * losses * at_risk).sum() / targets.weights.sum()

    @staticmethod
    def risk(outputs: torch.Tensor) -> torch.Tensor:
        """Minus the expected number of bins without an event."""
        return -DiscreteHazards.curves(outputs).sum(1)

    @staticmethod
    def curves(outputs: torch.Tensor) -> torch.Tensor:
        """[N, bins] the probability of no event up to the end of each bin."""
        return functional.logsigmoid(-_log_odds(outputs)).cumsum(1).exp()


def _log_odds(outputs: torch.Tensor) -> torch.Tensor:
    return outputs[:, :1] + _BIN_OUTPUT_SCALE * outputs[:, 1:]


def _by_bin(targets: SurvivalTargets, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[N, count] whether each row is at risk in each bin, and whether its event is in that bin."""
    bins, last_bin = torch.arange(1, count + 1, device=targets.bins.device), targets.bins[:, None]
    return bins <= last_bin, (bins == last_bin) & targets.events[:, None]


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
