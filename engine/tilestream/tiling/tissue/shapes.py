"""Morphology on masks of an overview, with lengths in micrometres."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from tilestream_kernels.caches import jit

from ...core.arrays import BoolArray, Indices, Pixels


@dataclass(frozen=True)
class Shapes:
    mpp: float

    def grow(self, mask: BoolArray, by: float) -> BoolArray:
        return self._apply(cv2.MORPH_DILATE, mask, 2 * max(by, self.mpp))

    def wider_than(self, mask: BoolArray, width: float) -> BoolArray:
        return self._apply(cv2.MORPH_OPEN, mask, width)

    def bridge(self, mask: BoolArray, gap: float) -> BoolArray:
        return self._apply(cv2.MORPH_CLOSE, mask, gap)

    def pixels_in(self, square_millimetres: float) -> float:
        return square_millimetres * 1e6 / self.mpp**2

    def _apply(self, operation: int, mask: BoolArray, diameter: float) -> BoolArray:
        side = 2 * round(diameter / self.mpp / 2) + 1
        result = np.zeros(mask.shape, bool)
        if box := _box_around(mask, side):
            result[box] = cv2.morphologyEx(mask[box].view(np.uint8), operation, np.ones((side, side), np.uint8)).view(
                bool
            )
        return result


def _box_around(mask: BoolArray, margin: int) -> tuple[slice, slice] | None:
    """Ink and faded tissue are mostly absent or small, and a biopsy leaves most of its slide empty."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    rows, columns = slice(max(0, y - margin), y + height + margin), slice(max(0, x - margin), x + width + margin)
    return (rows, columns) if width else None


class Pieces:
    """The connected pieces of a mask. Arrays about them are indexed by label; label 0 is the rest."""

    def __init__(self, mask: BoolArray, connectivity: int = 8) -> None:
        self._box = _box_around(mask, 1) or (slice(1), slice(1))
        count, labels = cv2.connectedComponents(mask[self._box].view(np.uint8), connectivity=connectivity)
        self._mask, self._labels, self._count = mask, np.asarray(labels, np.int32), count

    @cached_property
    def areas(self) -> Indices:
        return self.count(self._mask)

    def count(self, marked: BoolArray) -> Indices:
        """How many of each piece's pixels are marked."""
        return _count_marked(self._labels.ravel(), marked[self._box].ravel(), self._count)

    def touch_edge(self) -> BoolArray:
        """The box has a margin wherever the mask goes on, and that holds only the rest."""
        touching = np.zeros(self._count, bool)
        touching[self._labels[[0, -1]]] = touching[self._labels[:, [0, -1]]] = True
        return touching

    def where(self, chosen: BoolArray) -> BoolArray:
        mask, within = np.zeros(self._mask.shape, bool), np.empty(self._labels.shape, bool)
        _look_up(self._labels.ravel(), np.append(False, chosen[1:]), within.ravel())
        mask[self._box] = within
        return mask


# NumPy's own would hold the GIL, and so stall the threads that feed the GPU.
@jit()
def _count_marked(labels: NDArray[np.int32], marked: BoolArray, pieces: int) -> Indices:
    counts, current, run = np.zeros(pieces, np.int64), 0, 0
    for at in range(len(labels)):
        if labels[at] != current:
            counts[current] += run
            current, run = labels[at], 0
        run += marked[at]
    counts[current] += run
    counts[0] = 0
    return counts


@jit()
def _look_up(labels: NDArray[np.int32], values: BoolArray, out: BoolArray) -> None:
    for at in range(len(labels)):
        out[at] = values[np.uint32(labels[at])]


def local_range(channel: Pixels) -> Pixels:
    """The brightest less the darkest of each pixel's 3 x 3 neighbourhood."""
    return np.asarray(cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))
