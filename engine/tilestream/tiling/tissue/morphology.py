"""Morphology, connected components and resizing for the masks of an overview. Lengths are in micrometres."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import cv2
import numba
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Indices, Pixels

_Byte = TypeVar("_Byte", np.bool_, np.uint8)


@dataclass(frozen=True)
class Morphology:
    """Operations with square structuring elements, on images of `mpp` micrometres a pixel."""

    mpp: float

    def dilate(self, mask: BoolArray, radius: float) -> BoolArray:
        """Grow the mask by `radius`, and by at least one pixel."""
        return self._apply(cv2.MORPH_DILATE, mask, 2 * max(radius, self.mpp))

    def open(self, mask: BoolArray, width: float) -> BoolArray:
        """Remove the parts that are narrower than `width`."""
        return self._apply(cv2.MORPH_OPEN, mask, width)

    def close(self, mask: BoolArray, gap: float) -> BoolArray:
        """Fill the gaps that are narrower than `gap`."""
        return self._apply(cv2.MORPH_CLOSE, mask, gap)

    def filter(self, operation: int, image: Pixels, width: float) -> Pixels:
        """Apply one of OpenCV's morphological operations to an 8-bit image."""
        side = self.side(width)
        return np.asarray(cv2.morphologyEx(image, operation, np.ones((side, side), np.uint8)))

    def side(self, width: float) -> int:
        """The odd number of pixels that is nearest to `width`."""
        return 2 * int(width / self.mpp / 2) + 1

    def pixels_in(self, square_millimetres: float) -> float:
        return square_millimetres * 1e6 / self.mpp**2

    def _apply(self, operation: int, mask: BoolArray, width: float) -> BoolArray:
        result = np.zeros(mask.shape, bool)
        if box := _bounding_box(mask, self.side(width)):
            result[box] = self.filter(operation, mask[box].view(np.uint8), width).view(bool)
        return result


def _bounding_box(mask: BoolArray, margin: int) -> tuple[slice, slice] | None:
    """Working within this box saves time, because ink is mostly absent and a biopsy leaves its slide mostly empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return None
    top, left = max(0, rows[0] - margin), max(0, columns[0] - margin)
    return slice(top, rows[-1] + 1 + margin), slice(left, columns[-1] + 1 + margin)


class ConnectedComponents:
    """The connected components of a mask. Arrays about them are indexed by label, and label 0 is the rest."""

    def __init__(self, mask: BoolArray, connectivity: int = 8) -> None:
        self._box = _bounding_box(mask, 1) or (slice(1), slice(1))
        count, labels = cv2.connectedComponents(mask[self._box].view(np.uint8), connectivity=connectivity)
        self._mask, self._labels, self._count = mask, np.asarray(labels, np.int32), count

    @cached_property
    def areas(self) -> Indices:
        return self.count(self._mask)

    def count(self, marked: BoolArray) -> Indices:
        """How many pixels of each component are marked."""
        return _count_marked(self._labels.ravel(), marked[self._box].ravel(), self._count)

    def fraction(self, marked: BoolArray) -> NDArray[np.float64]:
        """The fraction of each component that is marked."""
        return self.count(marked) / np.maximum(self.areas, 1)

    @cached_property
    def elongation(self) -> NDArray[np.float64]:
        """Length over width for a straight band, and about 2 for a disc. A ragged outline does not raise it."""
        area, x, y, squares = _moments(self._labels, self._count).T.astype(np.float64)
        area = np.maximum(area, 1)
        # The moment of inertia of a thin band is its area times a twelfth of its squared length.
        return 12 * (squares - (x * x + y * y) / area) / (area * area)

    def touch_edge(self) -> BoolArray:
        """Whether each component reaches the edge of the image."""
        # Elsewhere the edge of the box is a margin that holds no component.
        touching = np.zeros(self._count, bool)
        touching[self._labels[[0, -1]]] = touching[self._labels[:, [0, -1]]] = True
        return touching

    def select(self, chosen: BoolArray) -> BoolArray:
        """The mask of the chosen components."""
        mask, within = np.zeros(self._mask.shape, bool), np.empty(self._labels.shape, bool)
        _look_up(self._labels.ravel(), np.append(False, chosen[1:]), within.ravel())
        mask[self._box] = within
        return mask


# NumPy's own functions would hold the GIL, and so stall the threads that feed the GPU.
@numba.njit(nogil=True, cache=True)
def _count_marked(labels: NDArray[np.int32], marked: BoolArray, components: int) -> Indices:
    counts, current, run = np.zeros(components, np.int64), 0, 0
    for at in range(len(labels)):
        if labels[at] != current:
            counts[current] += run
            current, run = labels[at], 0
        run += marked[at]
    counts[current] += run
    counts[0] = 0
    return counts


@numba.njit(nogil=True, cache=True)
def _moments(labels: NDArray[np.int32], components: int) -> Indices:
    sums = np.zeros((components, 4), np.int64)
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            if labels[y, x]:
                for column, value in enumerate((1, x, y, x * x + y * y)):
                    sums[labels[y, x], column] += value
    return sums


@numba.njit(nogil=True, cache=True)
def _look_up(labels: NDArray[np.int32], values: BoolArray, out: BoolArray) -> None:
    for at in range(len(labels)):
        out[at] = values[np.uint32(labels[at])]


def downsample(image: Pixels, factor: int) -> Pixels:
    """Average blocks of `factor` pixels a side. The last row and column are repeated to complete their blocks."""
    return image if factor == 1 else _average_blocks(np.ascontiguousarray(image), factor)


# OpenCV's rounding depends on the factor and the processor, and the GPU must be able to give the same result.
@numba.njit(nogil=True, cache=True)
def _average_blocks(image: Pixels, factor: int) -> Pixels:
    height, width = image.shape[:2]
    rows = image.reshape(height, -1)
    out = np.empty((-(-height // factor), -(-width // factor), 3), np.uint8)
    sums = np.empty(out.shape[1] * factor * 3, np.uint32)
    half, scale = factor * factor // 2 + 0.5, 1 / (factor * factor)
    for y in range(out.shape[0]):
        sums[:] = 0
        for step in range(factor):
            row = rows[min(y * factor + step, height - 1)]
            for at in range(len(row)):
                sums[at] += row[at]
        for at in range(3 * width, len(sums)):
            sums[at] = sums[at - 3]
        for x in range(out.shape[1]):
            red = green = blue = 0
            for step in range(factor):
                at = 3 * (x * factor + step)
                red += sums[np.uint32(at)]
                green += sums[np.uint32(at + 1)]
                blue += sums[np.uint32(at + 2)]
            out[y, x, 0] = int((red + half) * scale)
            out[y, x, 1] = int((green + half) * scale)
            out[y, x, 2] = int((blue + half) * scale)
    return out


def enlarge(image: NDArray[_Byte], factor: int, shape: tuple[int, ...]) -> NDArray[_Byte]:
    """Bring a reduced image or mask back to the `shape` of the original by repeating its pixels."""
    if factor == 1:
        return image
    size = image.shape[1] * factor, image.shape[0]
    wide = cv2.resize(image.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return np.repeat(wide[:, : shape[1]], factor, axis=0)[: shape[0]].view(image.dtype)


def any_in_blocks(mask: BoolArray, factor: int) -> BoolArray:
    """Reduce a mask as `downsample` does an image, marking each block that holds any marked pixel."""
    spread = cv2.dilate(mask.view(np.uint8), np.ones((factor, factor), np.uint8), anchor=(0, 0))
    return np.ascontiguousarray(spread[::factor, ::factor]).view(bool)
