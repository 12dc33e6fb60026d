"""Adds up rows of float16 faster than a disk delivers them.

NumPy converts float16 one value at a time, and PyTorch's thread pool would compete with the reading threads.
"""

import numba
import numpy as np
from numpy.typing import NDArray

# With its bits moved into a float32, a finite float16 is exact except for the difference in exponent bias.
_SHIFT, _SIGN_AND_VALUE, _BIAS = 13, 0x8FFFFFFF, 2.0**112
_MAGNITUDE, _INFINITY = 0x7FFF, 0x7C00
_ROWS_IN_FLOAT32 = 256


def column_sums(rows: NDArray[np.float16]) -> NDArray[np.float64]:
    """Return the sum of each column. It is NaN for a column with a value that is not finite."""
    return _column_sums(rows.view(np.int16))


@numba.njit(nogil=True, cache=True)
def _column_sums(bits: NDArray[np.int16]) -> NDArray[np.float64]:
    total, largest = np.zeros(bits.shape[1]), np.zeros(bits.shape[1], np.int16)
    for start in range(0, len(bits), _ROWS_IN_FLOAT32):
        sums = np.zeros(bits.shape[1], np.float32)
        for row in range(start, min(start + _ROWS_IN_FLOAT32, len(bits))):
            for column in range(bits.shape[1]):
                value = bits[row, column]
                sums[column] += np.uint32((np.int32(value) << _SHIFT) & _SIGN_AND_VALUE).view(np.float32)
                largest[column] = max(largest[column], np.int16(value & _MAGNITUDE))
        total += sums
    return np.where(largest < _INFINITY, total * _BIAS, np.nan)
