"""Finds tissue in an overview, relative to the slide's own glass."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Indices, Pixels
from ...slides.reader import WHITE
from .colours import FAINT, GREY, RED, STAINED, TINTED, classify
from .glass import PURE_WHITE, Colour, find_glass
from .ink import find_ink
from .overview import Overview
from .shapes import Pieces, Shapes, local_range

_TEXTURED = 5
_SMALLEST_PIECE_MM2, _LARGEST_CELL_MM2 = 0.004, 0.03
_WALL_GAP_UM, _CELL_UM, _WIDEST_EDGE_UM = 32, 120, 150
_DARK_FIELD, _SIGNAL = 40, 24
# A pixel this close to the glass in every channel, or brighter, is background.
_GLASS_TOLERANCE = 0.05


@dataclass(frozen=True)
class Tissue:
    """Masks the size of the overview."""

    overview: Overview
    glass: Colour | None
    mask: BoolArray
    enclosed: BoolArray
    """The part of `mask` that looks like glass: fat and small lumens."""
    ink: BoolArray

    @property
    def background_cutoff(self) -> Colour:
        if self.glass is None:
            return PURE_WHITE, PURE_WHITE, PURE_WHITE
        red, green, blue = (round(value * (1 - _GLASS_TOLERANCE)) for value in self.glass)
        return red, green, blue

    def area_mm2(self, mask: BoolArray) -> float:
        return round(np.count_nonzero(mask) * self.overview.mpp**2 / 1e6, 4)

    def shares(self, mask: BoolArray, coords: Indices, side: float) -> NDArray[np.float64]:
        """How much `mask` covers of each square, given in level-0 pixels."""
        if not mask.any():
            return np.zeros(len(coords))
        limits = np.array(mask.shape[::-1])
        first = np.clip(np.rint(coords / self.overview.downsample).astype(np.int64), 0, limits - 1)
        stop = np.clip(np.rint((coords + side) / self.overview.downsample).astype(np.int64), first + 1, limits)
        (left, top), (right, bottom) = first.T, stop.T
        sums = cv2.integral(mask.view(np.uint8))
        covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return covered / ((right - left) * (bottom - top))


def find_tissue(overview: Overview) -> Tissue:
    pixels, shapes, glass = overview.pixels, Shapes(overview.mpp), find_glass(overview)
    nothing = np.zeros(pixels.shape[:2], bool)
    if glass is None and np.median(pixels[::4, ::4]) < _DARK_FIELD:
        # Fluorescence: light on black.
        mask = shapes.bridge(pixels.max(axis=2) > _SIGNAL, _CELL_UM)
        return Tissue(overview, None, mask, nothing, nothing)

    clear = glass or (WHITE, WHITE, WHITE)
    classes = classify(pixels, clear)
    green = np.ascontiguousarray(pixels[..., 1])
    contrast = local_range(green)
    ink, own_blue = find_ink(pixels, clear, classes, contrast, shapes)
    is_fill = cv2.inRange(pixels, (PURE_WHITE,) * 3, (WHITE,) * 3) > 0
    if glass is None:
        return Tissue(overview, None, ~ink & ~is_fill, nothing, ink)

    textured = contrast > _TEXTURED
    coloured = (classes == STAINED) | (classes == RED) | own_blue | ((classes == TINTED) & textured)
    # Faded tissue is grey too, but a coverslip's edge is narrow and a shadow is flat.
    faded = shapes.wider_than(shapes.bridge((classes == GREY) & textured, _WALL_GAP_UM), _WIDEST_EDGE_UM)
    is_ringing = _ringing(green, glass[1])
    stained = (coloured | faded) & ~ink & ~is_ringing
    mask = (
        _fill_cells(shapes.bridge(stained, _WALL_GAP_UM), (classes == FAINT) | (coloured & is_ringing), shapes) & ~ink
    )
    if min(glass) < PURE_WHITE - 5:
        mask &= ~shapes.wider_than(is_fill, _WALL_GAP_UM)
    pieces = Pieces(mask)
    mask = pieces.where(pieces.count(stained) >= min(shapes.pixels_in(_SMALLEST_PIECE_MM2), mask.size / 4))
    return Tissue(overview, glass, mask, mask & (classes <= FAINT), ink)


def _ringing(green: Pixels, glass: int) -> BoolArray:
    """Pixels so faint, beside others so dark, that they may be an artefact of the JPEG block that holds both."""
    darkness = cv2.subtract(np.full_like(green, glass), green)
    return darkness < cv2.dilate(darkness, np.ones((15, 15), np.uint8)) // 10


def _fill_cells(mask: BoolArray, faint: BoolArray, shapes: Shapes) -> BoolArray:
    """Add the holes small enough to be fat cells, and the parts of larger ones that faint walls cross."""
    holes = Pieces(~mask, connectivity=4)
    is_enclosed = ~holes.touch_edge()
    small = holes.where(is_enclosed & (holes.areas <= shapes.pixels_in(_LARGEST_CELL_MM2)))
    return mask | small | (holes.where(is_enclosed) & shapes.bridge(faint | mask, _CELL_UM))
