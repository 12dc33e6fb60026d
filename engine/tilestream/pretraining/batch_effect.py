"""Scores the batch effect and the similarity of features during training, always on the same tiles."""

from contextlib import closing
from dataclasses import replace

import torch

from ..core.errors import SlideError
from ..stream.batches import Batch
from ..stream.random_access import RandomAccess
from ..stream.samplers import TwoLevelSampler
from ..training.loop import Metrics
from ..training.stepper import Stepper
from .moco import MoCo, mean_cosine

_SLIDES, _TILES_A_SLIDE, _AT_ONCE = 16, 16, 32


class Probe:
    def __init__(self, access: RandomAccess) -> None:
        self._access = access
        self._batch: Batch | None = None

    def score(self, model: MoCo, stepper: Stepper) -> Metrics:
        """Nothing, while its tiles cannot be read: a figure is not worth the job."""
        try:
            batch = self._batch = self._batch or self._draw()
        except SlideError:
            return {}
        model.eval()
        with torch.no_grad(), stepper.autocast(), torch.compiler.set_stance("force_eager"):
            parts = batch.images.to(stepper.ranks.device.memory).permute(0, 3, 1, 2).split(_AT_ONCE)
            features = torch.cat([model.query.features(part) for part in parts])
        model.train()
        score, chance = batch_effect(features, batch.slide), batch_effect_by_chance(batch.slide)
        return {"batch_effect": score, "batch_effect_by_chance": chance, "feature_cosine": mean_cosine(features).item()}

    def _draw(self) -> Batch:
        counts = self._access.counts
        slides = min(_SLIDES, int(counts.any(axis=0).sum()))
        count = slides * min(_TILES_A_SLIDE, max(2, int(counts.sum()) // (2 * slides)))
        with closing(self._access.batches(TwoLevelSampler(slides, steps=1, rank=0, ranks=1), 0, count)) as batches:
            batch = next(batches)
        # Off the GPU, and out of the chunk that they are a view of.
        return replace(batch, images=batch.images.to("cpu", copy=True))


NEIGHBOURS = 5


def batch_effect(features: torch.Tensor, slides: torch.Tensor) -> float:
    """The share of each tile's nearest neighbours, by cosine, that come from its own slide."""
    unit, slides = torch.nn.functional.normalize(features.double()), slides.to(features.device)
    similarity = (unit @ unit.T).fill_diagonal_(-torch.inf)
    nearest = similarity.topk(min(NEIGHBOURS, len(unit) - 1)).indices
    return (slides[nearest] == slides[:, None]).double().mean().item()


def batch_effect_by_chance(slides: torch.Tensor) -> float:
    """The score of features that know nothing of slides."""
    counts = slides.unique(return_counts=True)[1]
    return (counts * (counts - 1)).sum().item() / (len(slides) * (len(slides) - 1))
