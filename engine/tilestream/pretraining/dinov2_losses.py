"""The losses of DINOv2 (Oquab et al. 2024): the teacher's targets, the cross-entropy, and the terms that spread.

A step can have billions of logits. The teacher's are held once, and are turned into targets in place. The student's
exist only for a few rows at a time.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import log_softmax, normalize

from ..core.devices import Device
from ..training.ranks import reduce_over_ranks

STUDENT_TEMPERATURE = 0.1

_SINKHORN_ITERATIONS = 3
_CENTRE_MOMENTUM = 0.9
_LOGITS_AT_A_TIME = {"gpu": 1 << 27, "cpu": 1 << 23}
_TINY = 1e-30


class SinkhornTargets(nn.Module):
    """Gives probabilities [N, K] in which the samples of all ranks use each prototype about equally."""

    def forward(self, embeddings: torch.Tensor, prototypes: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
        scores = _logits(embeddings / temperature, prototypes)
        # This prevents an overflow. It does not change the result, because each column is normalised first.
        scores.sub_(reduce_over_ranks(scores.amax(dim=0), "MAX")).exp_()
        # Each iteration only rescales rows and columns, so it is enough to update their factors.
        rows = scores.new_ones(len(scores))
        for _ in range(_SINKHORN_ITERATIONS):
            columns = 1 / reduce_over_ranks(rows @ scores).clamp(min=_TINY)
            rows = 1 / (scores @ columns).clamp(min=_TINY)
        return scores.mul_(columns).mul_(rows[:, None])


class CentredTargets(nn.Module):
    """Gives the softmax [N, K] of the logits, less a moving average of the logits of all ranks."""

    def __init__(self, prototypes: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(prototypes))

    def forward(self, embeddings: torch.Tensor, prototypes: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
        logits = _logits(embeddings, prototypes)
        count = reduce_over_ranks(logits.new_full((), len(logits)))
        mean = reduce_over_ranks(logits.sum(dim=0)) / count
        for rows in logits.split(_rows_at_a_time(prototypes)):
            rows.copy_(rows.sub_(self.centre).div_(temperature).softmax(dim=1))
        self.centre.lerp_(mean, 1 - _CENTRE_MOMENTUM)
        return logits


def dino_loss(embeddings: torch.Tensor, prototypes: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean cross-entropy of all pairs of a student's crop and a different crop of the teacher.

    `embeddings` is [crops x tiles, D], with the two global crops first. `targets` is [2 x tiles, K].
    """
    first, second = targets.chunk(2)
    tiles = len(first)
    local_crops = len(embeddings) // tiles - 2
    # The cross-entropy is linear in the target, so a local crop's two pairs are one pair with twice the weight.
    paired = torch.cat([second, first, *[(first + second) / 2] * local_crops])
    weights = embeddings.new_full((len(embeddings),), 1 / (tiles * 2 * (local_crops + 1)))
    weights[2 * tiles :] *= 2
    return cross_entropy(embeddings, prototypes, paired, weights)


def cross_entropy(
    embeddings: torch.Tensor, prototypes: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum over rows of the cross-entropy of the student's logits with `targets`."""
    return _LinearCrossEntropy.apply(embeddings / STUDENT_TEMPERATURE, prototypes, targets, weights)


def koleo_loss(tokens: torch.Tensor) -> torch.Tensor:
    """Return minus the mean log distance of each normalised token to its nearest neighbour."""
    unit = normalize(tokens)
    with torch.no_grad():
        nearest = (unit @ unit.T).fill_diagonal_(-2).argmax(dim=1)
    return -((unit - unit.index_select(0, nearest)).norm(dim=1) + 1e-8).log().mean()


def kde_loss(tokens: torch.Tensor, concentration: float) -> torch.Tensor:
    """Return the mean log density of the normalised tokens. Unlike KoLeo, it stays bounded for equal tiles."""
    unit = normalize(tokens)
    return (concentration * unit @ unit.T).logsumexp(dim=1).mean()


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients during the forward pass, so that no logits are kept for the backward pass."""

    @staticmethod
    def forward(
        context: Any, embeddings: torch.Tensor, prototypes: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        dtype, count = prototypes.dtype, _rows_at_a_time(prototypes)
        loss, embedding_gradients = embeddings.new_zeros(()), torch.empty_like(embeddings)
        prototype_gradients = torch.zeros_like(prototypes, dtype=embeddings.dtype)
        for start in range(0, len(embeddings), count):
            rows = slice(start, start + count)
            logs = log_softmax(embeddings[rows].to(dtype) @ prototypes.T, dim=1, dtype=embeddings.dtype)
            loss -= torch.einsum("nk,nk->n", targets[rows], logs) @ weights[rows]
            errors = logs.exp_().sub_(targets[rows]).to(dtype)
            embedding_gradients[rows] = (errors @ prototypes) * weights[rows, None]
            weighted = (embeddings[rows] * weights[rows, None]).to(dtype)
            if dtype == prototype_gradients.dtype:
                prototype_gradients.addmm_(errors.T, weighted)
            else:
                prototype_gradients += errors.T @ weighted
        context.save_for_backward(embedding_gradients, prototype_gradients)
        return loss

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        embedding_gradients, prototype_gradients = context.saved_tensors
        return gradient * embedding_gradients, gradient * prototype_gradients, None, None


def _logits(embeddings: torch.Tensor, prototypes: torch.Tensor) -> torch.Tensor:
    """The product is computed in the type of the prototypes, and stored in that of the embeddings."""
    if embeddings.dtype == prototypes.dtype:
        return embeddings @ prototypes.T
    logits, count = embeddings.new_empty(len(embeddings), len(prototypes)), _rows_at_a_time(prototypes)
    for rows, own in zip(logits.split(count), embeddings.split(count), strict=True):
        rows.copy_(own.to(prototypes.dtype) @ prototypes.T)
    return logits


def _rows_at_a_time(prototypes: torch.Tensor) -> int:
    return max(1, Device.of(prototypes.device).choose(**_LOGITS_AT_A_TIME) // len(prototypes))
