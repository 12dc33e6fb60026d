"""Scores the batch effect and the similarity of features during training, always on the same tiles."""

from contextlib import closing
from dataclasses import replace

import torch

from ...errors import SlideError
from ...models.moco import MoCo, mean_cosine
from ...stats.batch_effect import batch_effect, batch_effect_by_chance
from ...stream.batches import Batch
from ...stream.random_access import RandomAccess
from ...stream.samplers import TwoLevelSampler
from ...training.loop import Metrics
from ...training.stepper import Stepper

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
