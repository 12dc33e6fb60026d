"""A filter on a run's embeddings: ridge logistic regression."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ...core.arrays import BoolArray
from ...core.devices import Device
from ...core.errors import InputError
from ...core.prefetch import prefetch
from ...core.tensor_files import Tensors
from ...core.threads import core_count
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...runs.signature import require_same_features, signature
from ..common.networks import clamped_std
from .examples import Examples, Scores

_MOST_TILES = 50_000
_PENALTY = 0.01
# Converted to float32, these many values still fit a core's cache.
_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Head:
    tensors: Tensors
    facts: dict[str, Any]

    @classmethod
    def fitted(cls, run: Run, labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], seed: int) -> Self:
        from sklearn.linear_model import LogisticRegression

        parts = sum(int(own.any()) + int(not own.all()) for own in labels.values())
        examples, pieces = Examples.drawn(labels, patient_of, max(1, _MOST_TILES // parts), seed), []
        for slide, rows in examples.rows.items():
            pieces.append(torch.from_numpy(run.features(slide)[rows]))
            if not pieces[-1].isfinite().all():
                raise InputError(f"{slide} has features that are not finite; embed it again")
        features = torch.cat(pieces).float()
        std, mean = torch.std_mean(features, dim=0)
        std = clamped_std(std)
        # With weights that sum to 1, scikit-learn's C is the inverse of a penalty on the mean loss.
        model = LogisticRegression(C=1 / _PENALTY, max_iter=1000, tol=1e-3)
        model.fit(features.sub_(mean).div_(std).numpy(), examples.is_tumour, examples.weights)
        weight = torch.from_numpy(model.coef_[0]).float() / std
        bias = float(model.intercept_[0]) - weight.double() @ mean.double()
        return cls({"weight": weight, "bias": bias.float()}, {"arch": None, "signature": signature(run)})

    def scores(self, pixels: RunPixels, slides: list[str], device: Device) -> Iterator[Scores]:
        """On the CPU: reading the features takes longer than multiplying them."""
        run, weight = pixels.run, self.tensors["weight"]
        require_same_features(self.facts["signature"], run)

        def score(_: int, slide: str) -> Scores:
            parts = torch.from_numpy(run.features(slide)).split(max(1, _VALUES_AT_ONCE // len(weight)))
            logits = torch.cat([part.float() @ weight for part in parts]) + self.tensors["bias"]
            fault = "" if np.isfinite(logits.numpy()).all() else "its features are not finite; embed it again"
            return Scores(slide, run.coords(slide), logits.numpy(), fault)

        with closing(prefetch(score, slides, min(8, core_count()))) as scored:
            yield from scored
