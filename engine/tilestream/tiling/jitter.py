"""How tiles may leave their grid: only onto ground that chosen tiles cover, so that every selection still holds."""

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import BoolArray, Indices

_RIGHT, _DOWN = 1, 2


def jitter_bounds(positions: Indices, stride: int, is_solid: BoolArray) -> Indices:
    """A bit for each direction in which a solid tile has solid neighbours."""
    cells = positions[:, 1] // stride << 32 | positions[:, 0] // stride
    right, down, both = (is_solid & np.isin(cells + step, cells[is_solid]) for step in (1, 1 << 32, (1 << 32) + 1))
    return _RIGHT * right + _DOWN * (down & (both | ~right))


def apply_jitter(positions: Indices, room: Indices, strides: Indices, shares: NDArray[np.float64]) -> Indices:
    """Move each tile by `shares` [N, 2] of a stride, where it has the room."""
    return positions + (shares * strides[:, None]).astype(np.int64) * (room[:, None] & (_RIGHT, _DOWN) > 0)
