"""Types, decorators and small functions for the modules that Numba compiles."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from ..caches import jit

Bytes = NDArray[np.uint8]
Table = NDArray[Any]
Row = Any
"""A row of a `Table`. Compiled code reads and writes its fields as attributes."""
Allocate = Callable[[int, DTypeLike], Table]
"""Like `np.empty`."""

# Without Numba's runtime a function cannot allocate, and is spared an atomic count for each array it passes on.
compiled = jit(error_model="numpy", _nrt=False)
helper = register_jitable(error_model="numpy", _nrt=False)


def fields(**types: DTypeLike) -> np.dtype[np.void]:
    """A row laid out as a C struct. Fields are signed, because Numba makes floats of mixed integers."""
    return np.dtype(list(types.items()), align=True)


@helper
def number(stream: Bytes, at: int, size: int) -> int:
    """The big-endian number in `size` bytes, or -1 past the end of the stream."""
    if at + size > len(stream):
        return -1
    value = 0
    for i in range(at, at + size):
        value = value << 8 | stream[i]
    return value


@helper
def ceil_shift(value: int, bits: int) -> int:
    return -(-value >> bits)
