"""Moves tiles off their grid, but only onto the area of other selected tiles, so that every selection still holds."""

import numpy as np

from ..core.arrays import BoolArray, Floats, Indices

_RIGHT, _DOWN = 1, 2
# A grid cell is one integer, with its row in the upper 32 bits.
_NEXT_COLUMN, _NEXT_ROW = 1, 1 << 32


def jitter_bounds(positions: Indices, stride: int, is_solid: BoolArray) -> Indices:
    """Return for each tile one bit for each direction in which it may move. Solid tiles are those mostly on tissue."""
    cells = positions[:, 1] // stride * _NEXT_ROW + positions[:, 0] // stride
    steps = _NEXT_COLUMN, _NEXT_ROW, _NEXT_ROW + _NEXT_COLUMN
    right, down, diagonal = (is_solid & np.isin(cells + step, cells[is_solid]) for step in steps)
    # A tile that moves in both directions also covers its diagonal neighbour.
    return np.where(right, _RIGHT, 0) + np.where(down & (diagonal | ~right), _DOWN, 0)


def apply_jitter(positions: Indices, bounds: Indices, strides: Indices, fractions: Floats) -> Indices:
    """Move each tile by `fractions` [N, 2] of its stride, in the directions that its `jitter_bounds` allow."""
    is_allowed = (bounds[:, None] & (_RIGHT, _DOWN)) > 0
    return positions + np.where(is_allowed, (fractions * strides[:, None]).astype(np.int64), 0)
