"""Adds up rows of float16 faster than a disk delivers them.

NumPy converts float16 one value at a time, and PyTorch's thread pool would compete with the reading threads.
"""

import numba
import numpy as np
from numpy.typing import NDArray

# With its bits moved into a float32, a finite float16 is exact except for the difference in exponent bias.
_SHIFT, _SIGN_AND_VALUE, _BIAS = 13, 0x8FFFFFFF, 2.0**112
_ROWS_IN_FLOAT32 = 256


def column_sums(rows: NDArray[np.float16]) -> NDArray[np.float64]:
    """Return the sum of each column. All values must be finite."""
    return _scaled_sums(rows.view(np.int16)) * _BIAS


@numba.njit(nogil=True, cache=True)
def _scaled_sums(bits: NDArray[np.int16]) -> NDArray[np.float64]:
    total = np.zeros(bits.shape[1])
    for start in range(0, len(bits), _ROWS_IN_FLOAT32):
        sums = np.zeros(bits.shape[1], np.float32)
        for row in range(start, min(start + _ROWS_IN_FLOAT32, len(bits))):
            for column in range(bits.shape[1]):
                sums[column] += np.uint32((np.int32(bits[row, column]) << _SHIFT) & _SIGN_AND_VALUE).view(np.float32)
        total += sums
    return total
