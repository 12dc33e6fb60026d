"""Pillow's antialiased resize as a table of fixed-point weights, for the GPU and the CPU alike."""

from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Filter = Literal["bilinear", "bicubic", "lanczos"]

WEIGHT_BITS = 22
_SUPPORT = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


@lru_cache(maxsize=256)
def resample_taps(span: int, size: int, filter: Filter) -> NDArray[np.int32]:
    """For each of `size` outputs from `span` inputs, a row: first input, input count, then the weights."""
    scale = span / size
    stretch = max(scale, 1.0)
    support = _SUPPORT[filter] * stretch
    centres = (np.arange(size) + 0.5) * scale
    first = np.maximum(centres - support + 0.5, 0).astype(np.int64)
    count = np.minimum(centres + support + 0.5, span).astype(np.int64) - first
    steps = np.arange(count.max())
    weights = _shape(filter, np.abs(first[:, None] + steps - centres[:, None] + 0.5) / stretch)
    weights *= steps < count[:, None]
    weights /= weights.sum(axis=1, keepdims=True)
    fixed = np.trunc(weights * (1 << WEIGHT_BITS) + np.copysign(0.5, weights))
    return np.column_stack([first, count, fixed]).astype(np.int32)


def _shape(filter: Filter, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if filter == "bilinear":
        inside = 1 - x
    elif filter == "bicubic":
        inside = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    else:
        inside = np.sinc(x) * np.sinc(x / 3)
    return np.where(x < _SUPPORT[filter], inside, 0.0)
