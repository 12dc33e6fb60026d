"""Names for the array types that the packages pass to each other, and a fast test of features."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Floats = NDArray[np.float64]
Arrays = dict[str, NDArray[Any]]

_FLOAT16_INFINITY, _FLOAT16_MINUS_INFINITY = 0x7C00, 0xFC00


def all_finite(values: NDArray[np.float16]) -> bool:
    """Whether no value is infinite or NaN. It compares bits, since `np.isfinite` of float16 is slower than a disk."""
    return bool(
        values.view(np.int16).max(initial=0) < _FLOAT16_INFINITY
        and values.view(np.uint16).max(initial=0) < _FLOAT16_MINUS_INFINITY
    )
