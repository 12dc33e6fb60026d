"""Notices when a model gives all tiles the same output."""

from collections import deque

from ..training.loop import Metrics

_STEPS = 10
# Above this, all logits are nearly equal, so the loss stays at ln(batch).
_PROJECTION_COSINE = 0.999
# Pooled features after a ReLU all point in similar directions, so their limit is closer to 1.
_FEATURE_COSINE = 0.9999


class CollapseDetector:
    """Watches the projections in training and the backbone's features of the probe tiles.

    Both are needed: in training, batch norm can magnify tiny differences that vanish when the model embeds tiles.
    """

    def __init__(self) -> None:
        self._cosines = deque[float](maxlen=_STEPS)

    def update(self, step: int, metrics: Metrics) -> bool:
        """Whether the model has collapsed. The first few steps are not judged."""
        self._cosines.append(metrics["cosine"])
        has_collapsed = min(self._cosines) > _PROJECTION_COSINE or metrics.get("feature_cosine", 0) > _FEATURE_COSINE
        return has_collapsed and step >= _STEPS
