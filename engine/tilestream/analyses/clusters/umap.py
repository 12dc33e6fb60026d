"""UMAP (McInnes et al. 2018) of a sample of rows, for a picture.

umap-learn compiles for a minute when it is first imported after an install. This needs no compiler.
"""

from importlib.util import find_spec

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .models.pca import fit_pca
from .models.rows import Rows

NEIGHBOURS = 15

# Of the similarity 1 / (1 + a d^2b), for UMAP's usual min_dist of 0.1.
_A, _B = 1.577, 0.895
_EPOCHS, _NEGATIVES_AN_EDGE, _NEGATIVES_A_POINT, _LARGEST_FORCE = 300, 5, 20, 4


def umap(rows: Tensor, seed: int) -> NDArray[np.float32]:
    """[N, 2] of more than `NEIGHBOURS` rows. By cuML, where that is installed and the rows are on a GPU."""
    if rows.is_cuda and find_spec("cuml"):
        from cuml import UMAP

        with torch.cuda.device(rows.device):
            torch.cuda.empty_cache()  # cuML cannot use what PyTorch has set aside
            return UMAP(n_neighbors=NEIGHBOURS, random_state=seed).fit_transform(rows.cpu().numpy())
    generator = torch.Generator().manual_seed(seed)
    start = torch.zeros(len(rows), 2)
    start[:, : rows.shape[1]] = fit_pca(Rows.of(rows), 2)(rows)
    start = 10 * start / start.abs().max().clamp(min=1e-30) + 1e-3 * torch.randn(start.shape, generator=generator)
    return _laid_out(start.T.contiguous(), *_fuzzy_graph(rows), generator).T.numpy()


def _fuzzy_graph(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[2, E] edges, each in both directions, and their weights."""
    centred = rows - rows.mean(0)
    found = [torch.cdist(part, centred).topk(NEIGHBOURS, largest=False) for part in centred.split(512)]
    distances, neighbours = (torch.cat(each)[:, 1:].cpu() for each in zip(*found, strict=True))
    excess = distances - distances[:, :1]
    # Each row's scale is such that its weights sum to log2 of their number. Bisects on its logarithm.
    scales = excess.mean(1, keepdim=True).clamp(min=1e-20)
    for step in range(-2, 14):
        is_short = (-excess / scales).exp().sum(1, keepdim=True) < np.log2(NEIGHBOURS)
        scales *= torch.where(is_short, 1.0, -1.0).mul(2.0**-step).exp()
    heads, tails = torch.arange(len(rows)).repeat_interleave(NEIGHBOURS - 1), neighbours.flatten()
    edges, which = torch.cat([heads * len(rows) + tails, tails * len(rows) + heads]).unique(return_inverse=True)
    absent = torch.ones(len(edges)).scatter_reduce_(0, which, 1 - (-excess / scales).exp().flatten().repeat(2), "prod")
    return torch.stack([edges // len(rows), edges % len(rows)]), 1 - absent


def _laid_out(places: Tensor, edges: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
    """[2, N]. All points move at once, by Adam."""
    count = places.shape[1]
    repulsion = torch.bincount(edges[0], weights, count) * (_NEGATIVES_AN_EDGE / _NEGATIVES_A_POINT)
    mean, square = torch.zeros_like(places), torch.zeros_like(places)
    for epoch in range(_EPOCHS):
        heads, tails = edges[:, torch.rand(len(weights), generator=generator) < weights]
        gaps = places.index_select(1, heads) - places.index_select(1, tails)
        lengths, far = _separation(gaps)
        pulls = (gaps * (-2 * _B * far / (lengths * (1 + far)))).clamp_(-_LARGEST_FORCE, _LARGEST_FORCE)
        others = torch.randint(count, (_NEGATIVES_A_POINT * count,), generator=generator)
        gaps = places[:, None] - places.index_select(1, others).view(2, -1, count)
        lengths, far = _separation(gaps)
        pushes = (gaps * (2 * _B / ((lengths + 1e-3) * (1 + far)))).clamp_(-_LARGEST_FORCE, _LARGEST_FORCE)
        forces = (pushes.sum(1) * repulsion).index_add_(1, heads, pulls, alpha=2)
        mean.lerp_(forces, 0.25)
        square.lerp_(forces.square(), max(0.1, 1 / (epoch + 1)))
        places.addcdiv_(mean, square.sqrt() + 1e-7, value=1 - epoch / _EPOCHS)
    return places


def _separation(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """d² and a d^2b."""
    lengths = gaps[0].square() + gaps[1].square() + 1e-12
    return lengths, lengths.log().mul_(_B).exp_().mul_(_A)
