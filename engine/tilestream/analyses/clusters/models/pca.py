"""Principal components, from one pass over the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .rows import Rows


@dataclass(frozen=True)
class Projection:
    mean: Tensor
    axes: Tensor
    """[width, dimensions], by falling variance."""
    explained: float
    """The share of the variance that they keep."""

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.axes


def fit_pca(rows: Rows, dimensions: int) -> Projection:
    total = torch.zeros(rows.width, dtype=torch.float64, device=rows.device)
    scatter, origin = torch.outer(total, total), total
    for number, chunk in enumerate(rows.chunks(8 * rows.width)):
        # About a point among the rows, so that an offset costs no digits.
        origin = origin if number else chunk.mean(0)
        centred = chunk - origin
        total += centred.sum(0)
        scatter += centred.T @ centred
    shift = total / len(rows)
    variances, axes = torch.linalg.eigh(scatter / len(rows) - torch.outer(shift, shift))
    axes = axes[:, -dimensions:].flip(1)
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # each library has its own signs
    explained = float((variances[-dimensions:].sum() / variances.sum()).nan_to_num(1))
    return Projection((origin + shift).to(rows.dtype), axes.to(rows.dtype).contiguous(), explained)
