"""What a network's outputs mean for survival, as DeepSurv's log risk or as NN-Surv's hazards.

Times are bins from 1. Whoever is censored in a bin has survived it, as in a Kaplan-Meier curve.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

_OWN_PACE = 0.1


class Outcomes(NamedTuple):
    """[N] each."""

    bins: torch.Tensor
    events: torch.Tensor
    weights: torch.Tensor

    def of(self, rows: torch.Tensor) -> "Outcomes":
        return Outcomes(*(column[rows] for column in self))


class ProportionalHazards:
    """DeepSurv (Katzman et al. 2018): one output, and Cox's partial likelihood with Efron's ties."""

    start = torch.zeros(1)
    """The outputs of a network that knows nothing of the patient."""

    def loss(self, outputs: torch.Tensor, *outcomes: torch.Tensor) -> torch.Tensor:
        """For each event, and 0 if there is none."""
        known = Outcomes(*outcomes)
        weights = known.weights * known.events
        return (weights * (_log_at_risk(outputs, known) - outputs[:, 0])).sum() / weights.sum().clamp(min=1e-9)

    def risk(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]

    def survival(self, outputs: torch.Tensor, horizon: int, trained: torch.Tensor, known: Outcomes) -> torch.Tensor:
        """The baseline hazard comes from the outputs for the training patients."""
        counted = known.events & (known.bins <= horizon)
        log_hazard = (known.weights.log() - _log_at_risk(trained, known))[counted].logsumexp(0)
        return (-(log_hazard + outputs[:, 0]).exp()).exp()


class DiscreteHazards:
    """NN-Surv (Gensheimer and Narasimhan 2019): for each bin, the log odds of an event in it if none came before.

    They are the sum of an output that all bins share and one of the bin's own, which learns slowly from its few events.
    """

    def __init__(self, known: Outcomes, horizon: int) -> None:
        at_risk, events = _by_bin(known, max(horizon, int(known.bins.max())))
        # A little of the overall hazard keeps bins without events, or without patients, finite.
        overall = (events.sum() + 0.5) / (at_risk.sum() + 1)
        hazards = (events.sum(0) + overall) / (at_risk.sum(0) + 1)
        self.start = functional.pad(hazards.logit() / _OWN_PACE, (1, 0))

    def loss(self, outputs: torch.Tensor, *outcomes: torch.Tensor) -> torch.Tensor:
        known, logits = Outcomes(*outcomes), _log_odds(outputs)
        at_risk, events = _by_bin(known, logits.shape[1])
        losses = functional.binary_cross_entropy_with_logits(logits, events.to(logits), reduction="none")
        return (known.weights[:, None] * losses * at_risk).sum() / known.weights.sum()

    def risk(self, outputs: torch.Tensor) -> torch.Tensor:
        """Minus the bins that a patient may expect to pass without an event."""
        return -self.curves(outputs).sum(1)

    def curves(self, outputs: torch.Tensor) -> torch.Tensor:
        """[N, bins] the chance of no event up to the end of each."""
        return functional.logsigmoid(-_log_odds(outputs)).cumsum(1).exp()


SurvivalHead = ProportionalHazards | DiscreteHazards


def _log_odds(outputs: torch.Tensor) -> torch.Tensor:
    return outputs[:, :1] + _OWN_PACE * outputs[:, 1:]


def _by_bin(known: Outcomes, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[N, count] who is at risk in each bin, and whose event it holds."""
    bins, own = torch.arange(1, count + 1, device=known.bins.device), known.bins[:, None]
    return bins <= own, (bins == own) & known.events[:, None]


def _log_at_risk(outputs: torch.Tensor, known: Outcomes) -> torch.Tensor:
    """Efron's denominator for each row: the j-th of d tied events sees each of them less j / d."""
    tied = (known.bins == known.bins[:, None]) & known.events
    gone = tied.tril(-1).sum(1, keepdim=True) / tied.sum(1, keepdim=True).clamp(min=1).to(outputs)
    shares = ((known.bins >= known.bins[:, None]).to(outputs) - tied * gone) * known.weights
    return (outputs[:, 0] + shares.log()).logsumexp(1)
