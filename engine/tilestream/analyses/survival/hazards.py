"""The losses and predictions of DeepSurv and NN-Surv, for any network.

Times are bin numbers from 1. A patient who is censored in a bin has survived it, as in a Kaplan-Meier curve.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

# A bin has few events, so its own output is scaled down and learns more slowly than the output that all bins share.
_BIN_OUTPUT_SCALE = 0.1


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
