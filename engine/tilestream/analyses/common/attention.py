"""Gated attention pooling (Ilse et al. 2018) over bags of tiles, for one model or a stack of models."""

import math

import torch
from torch import nn
from torch.nn import functional


def dropout(values: torch.Tensor, rate: float, is_training: bool) -> torch.Tensor:
    """On the CPU, each random 64-bit word decides four values, which is five times as fast as PyTorch's dropout."""
    if not (values.is_cpu and is_training and rate):
        return functional.dropout(values, rate, is_training)
    words = torch.empty(math.ceil(values.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    is_kept = words.view(torch.int16)[: values.numel()].view(values.shape) >= int(rate * 2**16) - 2**15
    return (values * is_kept.view(torch.uint8).to(values.dtype)).div_(1 - rate)


class StackedLinear(nn.Module):
    """A linear layer for each of several `members`. The input's first axis is divided evenly among them."""

    def __init__(self, inputs: int, outputs: int, members: int = 1, parts: int = 1) -> None:
        """The weights are Xavier-normal, as if the outputs belonged to `parts` separate layers."""
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * math.sqrt(2 / (inputs + outputs / parts)))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        members, inputs, outputs = self.weight.shape
        rows = values.reshape(members, -1, inputs)
        return torch.baddbmm(self.bias, rows, self.weight).view(*values.shape[:-1], outputs)


class GatedAttention(nn.Module):
    """One model takes any number of bags. With several `members`, bag i goes to member i."""

    def __init__(
        self, width: int, hidden: int = 256, branches: int = 1, dropout: float = 0.0, members: int = 1
    ) -> None:
        super().__init__()
        self.content, self.gate = StackedLinear(width, hidden, members), StackedLinear(width, hidden, members)
        self.score = StackedLinear(hidden, branches, members)
        self.dropout = dropout

    def forward(self, tiles: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the pooled features [bags, branches, width] and the `scores` of `tiles` [bags, N, width].

        `mask` [bags, N] is false for padding, which must be finite. Each bag needs a tile.
        """
        scores = self.scores(tiles, mask)
        return scores.softmax(dim=-1) @ tiles, scores

    def scores(self, tiles: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The attention [bags, branches, N] before the softmax. It is minus infinity for padding."""
        gated = self.content(tiles).tanh() * self.gate(tiles).sigmoid()
        # Dropout on each factor is the same as one draw that keeps their product.
        gated = dropout(gated, 1 - (1 - self.dropout) ** 2, self.training)
        scores = self.score(gated).mT.float()
        return scores if mask is None else scores.masked_fill(~mask[:, None], -math.inf)
