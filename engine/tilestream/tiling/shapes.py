"""Morphology on masks of an overview, with lengths in micrometres."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ..slides.reader import Flags, Pixels


@dataclass(frozen=True)
class Shapes:
    mpp: float

    def grow(self, mask: Flags, by: float) -> Flags:
        return self._apply(cv2.MORPH_DILATE, mask, 2 * max(by, self.mpp))

    def wider_than(self, mask: Flags, width: float) -> Flags:
        return self._apply(cv2.MORPH_OPEN, mask, width)

    def bridge(self, mask: Flags, gap: float) -> Flags:
        return self._apply(cv2.MORPH_CLOSE, mask, gap)

    def pixels_in(self, square_millimetres: float) -> float:
        return square_millimetres * 1e6 / self.mpp**2

    def _apply(self, operation: int, mask: Flags, diameter: float) -> Flags:
        side = 2 * round(diameter / self.mpp / 2) + 1
        square = np.ones((side, side), np.uint8)
        return cv2.morphologyEx(mask.view(np.uint8), operation, square).view(bool)


class Pieces:
    """The connected pieces of a mask. Arrays about them are indexed by label; label 0 is the rest."""

    def __init__(self, mask: Flags, connectivity: int = 8) -> None:
        self._mask = mask
        count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)
        self.labels, self._count = np.asarray(labels, np.int32), count
        self._inner = self.labels[mask]
        self.areas = np.bincount(self._inner, minlength=count)

    def count(self, marked: Flags) -> NDArray[np.int64]:
        """How many of each piece's pixels are marked."""
        return np.bincount(self._inner[marked[self._mask]], minlength=self._count)

    def touch_edge(self) -> Flags:
        touching = np.zeros(self._count, bool)
        touching[self.labels[[0, -1]]] = touching[self.labels[:, [0, -1]]] = True
        return touching

    def where(self, chosen: Flags) -> Flags:
        mask = np.zeros_like(self._mask)
        mask[self._mask] = chosen[self._inner]
        return mask


def local_range(channel: Pixels) -> Pixels:
    """The brightest less the darkest of each pixel's 3 x 3 neighbourhood."""
    return np.asarray(cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))
