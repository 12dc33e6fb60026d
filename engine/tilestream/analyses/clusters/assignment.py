"""Each tile's cluster, and what follows for slides and clusters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.arrays import Indices
from .models.gaussians import Gaussians
from .models.kmeans import Centres
from .tiles import TileRows

BEST_TILES, _BEST_OF_A_SLIDE = 10, 2


@dataclass(frozen=True)
class BestTiles:
    """By cluster, and the best first. A cluster may have few or none."""

    clusters: Indices
    slide_ids: list[str]
    coords: Indices


@dataclass(frozen=True)
class ClusterAssignment:
    slide_ids: list[str]
    shares: NDArray[np.float64]
    """[slides, k] mean posteriors. NaN for a slide without tiles."""
    tiles: Indices
    """[slides] how many."""
    labels: NDArray[np.int16]
    """Every tile's likeliest cluster, slide after slide."""
    best: BestTiles

    def labels_by_slide(self) -> list[NDArray[np.int16]]:
        return np.split(self.labels, np.cumsum(self.tiles)[:-1])


def assign(
    tiles: TileRows, clusters: Gaussians | Centres, sink: Callable[[Tensor, Tensor], object] | None = None
) -> ClusterAssignment:
    """`sink` is given the posteriors and labels, a chunk at a time."""
    rows, start = tiles.rows, 0
    slides = torch.from_numpy(np.repeat(np.arange(len(tiles.counts)), tiles.counts)).to(rows.device)
    labels, scores = torch.empty_like(slides, dtype=torch.int16), torch.empty_like(slides, dtype=torch.float32)
    sums = clusters.means.new_zeros(len(tiles.counts), len(clusters.means))
    for chunk in rows.chunks(clusters.values_a_row()):
        span = slice(start, start + len(chunk))
        posteriors, scores[span] = clusters.posteriors(chunk)
        labels[span], start = posteriors.argmax(1), span.stop
        # Unlike index_add_, this sums in a fixed order on a GPU.
        sums.index_put_((slides[span],), posteriors.double(), accumulate=True)
        if sink:
            sink(posteriors, labels[span])
    best = _most_typical(labels, scores, slides).cpu().numpy()
    shares, on_host = (sums / sums.sum(1, keepdim=True)).cpu().numpy(), labels.cpu().numpy()
    best_tiles = BestTiles(on_host[best].astype(np.int64), *tiles.locate(best))
    return ClusterAssignment(tiles.slide_ids, shares, tiles.counts, on_host, best_tiles)


def _most_typical(labels: Tensor, scores: Tensor, slides: Tensor) -> Tensor:
    """Every slide may give two before any gives more, so that a cluster is not shown by one patient."""
    best = [slides[:0]]
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        members = members[scores[members].argsort(descending=True, stable=True)]
        grouped, order = slides[members].sort(stable=True)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device) - torch.searchsorted(grouped, grouped)
        best.append(members[(places // _BEST_OF_A_SLIDE).argsort(stable=True)[:BEST_TILES]])
    return torch.cat(best)
