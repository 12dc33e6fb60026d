"""Finds marker ink, and the dark edge of a coverslip.

Colour alone only makes a candidate: trichrome is as green as a pen, blood as red, and a lymph node nearly as dark.
A candidate is ink if it is smoother or denser than a section can be, or if it is a stroke drawn across tissue.
"""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray
from .features import Features, times
from .morphology import ConnectedComponents

_NARROWEST_UM, _WIDEST_UM = 60, 1500
_SMALLEST_MM2, _SMALLEST_STROKE_MM2 = 0.02, 0.3
# A stroke is at least this many times as long as it is wide.
_STROKE_ASPECT = 6
# The fraction of a mark that must be certain ink. Tissue under a stroke hides its smoothness.
_PROOF, _TRACE_OF_PROOF = 0.2, 0.03
# Ink thins out towards its edge, and is followed this far from where it is certain.
_EDGE_UM = 150
_HALO_UM = 24
# How much density a stroke adds to the green channel of the tissue. For red it must be more than a vessel's blood adds.
_BLUE_STROKE, _RED_STROKE = 0.25, 0.9


def find_ink(features: Features) -> BoolArray:
    black = _black_ink(features)
    ink = black | _blue_or_green_ink(features, black) | _red_ink(features, black)
    return features.morphology.dilate(ink, _HALO_UM)


class _Marks(ConnectedComponents):
    """The connected areas of one ink-like colour, and their shapes."""

    def __init__(self, candidates: BoolArray, features: Features) -> None:
        self._features, self._morphology, self._candidates = features, features.morphology, candidates
        # Closing joins the streaks of a dry pen.
        self._joined = self._morphology.open(self._morphology.close(candidates, _NARROWEST_UM), _NARROWEST_UM)
        super().__init__(self._joined)

    def mostly(self, marked: BoolArray, fraction: float | NDArray[np.float64] = 0.5) -> BoolArray:
        return self.count(marked) > fraction * self.areas

    def larger_than(self, square_millimetres: float) -> BoolArray:
        return self.areas > self._morphology.pixels_in(square_millimetres)

    @cached_property
    def _outline(self) -> BoolArray:
        return self._joined & self._morphology.dilate(~self._joined, 0)

    @cached_property
    def exposure(self) -> NDArray[np.float64]:
        """The fraction of each outline that borders on background and not on tissue."""
        density = self._features.dense
        bare = self._morphology.open(density.highest < density.steps(0.06), _EDGE_UM)
        beside = self._outline & self._morphology.dilate(bare, _EDGE_UM)
        return (self.count(beside) + 1) / (self.count(self._outline) + 1)

    @property
    def on_background(self) -> BoolArray:
        return self.exposure > 0.6

    @cached_property
    def narrow(self) -> BoolArray:
        return ~self.mostly(
            self._morphology.open(self._morphology.close(self._joined, _WIDEST_UM / 4), 1.3 * _WIDEST_UM), 0.3
        )

    @cached_property
    def strokes(self) -> BoolArray:
        is_solid = self.mostly(self._morphology.open(self._candidates, 2 * _NARROWEST_UM))
        return (self.elongation > _STROKE_ASPECT) & is_solid & self.narrow

    @property
    def strokes_on_tissue(self) -> BoolArray:
        """A needle biopsy has the shape of a stroke too, but no tissue beside it."""
        return self.strokes & ~self.on_background


def _black_ink(features: Features) -> BoolArray:
    """Black ink is often purplish, but it absorbs the three channels more equally than haematoxylin and eosin do."""
    density, morphology = features.dense, features.morphology
    darkness, steps = density.lowest, density.steps
    is_brown = (density.blue > times(density.red, 1.3, steps(0.1))) & (density.blue > density.green)
    dark = (darkness > steps(0.35)) & (darkness > times(density.highest, 0.5)) & ~is_brown
    grey = dark & (darkness > times(density.highest, 0.68))
    # A stroke is darker than what lies beside it, which the middle of a lymph node is not.
    excess = morphology.filter(cv2.MORPH_TOPHAT, darkness, _WIDEST_UM)
    certain = morphology.open((darkness > steps(2.0)) | (grey & features.smooth), _NARROWEST_UM)
    likely = dark & ((excess > steps(1.1)) | (features.smooth & (excess > steps(0.8))))
    likely = certain | morphology.open(likely, _NARROWEST_UM)
    if not likely.any():
        return likely

    # A stroke ends where it has lost half its darkness, even if dark tissue lies beyond.
    half = np.minimum(morphology.filter(cv2.MORPH_DILATE, darkness, _WIDEST_UM / 2) // 2, steps(1.0))
    candidates = likely | ((dark | (darkness > steps(0.9))) & (excess > steps(0.35)) & (darkness > half))
    marks = _Marks(candidates, features)
    needed = np.where(marks.strokes_on_tissue, _TRACE_OF_PROOF, _PROOF)
    proven = (marks.narrow & marks.mostly(likely, needed)) | marks.mostly(certain)
    ink = marks.select(proven & marks.larger_than(_SMALLEST_MM2))
    # Where a stroke has merged with dark tissue, only its darkest part is dropped.
    ink |= morphology.open(certain | (likely & grey), 3 * _NARROWEST_UM)
    return ink | ((dark | candidates) & morphology.dilate(ink, _NARROWEST_UM))


def _blue_or_green_ink(features: Features, black: BoolArray) -> BoolArray:
    """These inks absorb red at least as much as green, even over eosin."""
    density = features.dense
    red, green, blue, steps = density.red, density.green, density.blue, density.steps
    similar = (
        (red > times(green, 0.85)) & (red > steps(0.15)) & (blue < times(red, 1.05)) & (density.chroma > steps(0.08))
    )
    candidates = similar & ((red > times(green, 1.2, steps(0.04))) | (red > steps(0.7)))
    opaque = black | (red > steps(2.0)) | (density.lowest > steps(1.0))
    return _coloured_ink(features, candidates, opaque, similar & ~black, _BLUE_STROKE)


def _red_ink(features: Features, black: BoolArray) -> BoolArray:
    """Eosin lets much more blue through than red ink does. Blood does not."""
    density = features.dense
    red, green, blue, steps = density.red, density.green, density.blue, density.steps
    absorbs_blue = (blue > times(green, 0.66)) | ((blue > steps(0.8)) & (blue > times(green, 0.5)))
    candidates = (green > steps(0.15)) & (red < times(green, 0.35)) & absorbs_blue & (blue < times(green, 1.3))
    return _coloured_ink(features, candidates, np.minimum(green, blue) > steps(1.8), candidates & ~black, _RED_STROKE)


def _coloured_ink(
    features: Features, candidates: BoolArray, opaque: BoolArray, similar: BoolArray, stroke: float
) -> BoolArray:
    """`similar` is all that has about the colour of the candidates, and would include a stain of that colour."""
    morphology, density = features.morphology, features.dense
    solid = morphology.open(candidates, _NARROWEST_UM)
    if not solid.any():
        return solid
    marks = _Marks(candidates, features)
    smooth = morphology.open(solid & features.smooth, _NARROWEST_UM)
    # A smooth pool within tissue is blood, colloid or mucin.
    is_smooth = marks.mostly(smooth, np.where(marks.strokes, _PROOF / 2, _PROOF)) & (
        marks.strokes | (marks.exposure > 0.2)
    )
    # Ink adds its density to that of the tissue, whereas one stain takes the place of another.
    adds_density = morphology.filter(cv2.MORPH_TOPHAT, density.green, _WIDEST_UM) > density.steps(stroke)
    is_drawn = marks.strokes_on_tissue & marks.mostly(adds_density & (density.highest > density.steps(0.8)))
    is_drawn &= marks.larger_than(_SMALLEST_STROKE_MM2)
    is_opaque = marks.mostly(opaque, np.where(marks.strokes, _PROOF, 0.5))
    is_large = marks.larger_than(_SMALLEST_MM2)
    ink = marks.select((is_smooth | is_drawn | is_opaque) & is_large)
    if not ink.any():
        return ink

    # The same pen also leaves fainter marks: beside its strokes, partly smooth, or as short lines on tissue.
    is_near = marks.count(morphology.dilate(ink, 2 * _EDGE_UM)) > 0
    is_marked = marks.mostly(features.smooth, np.where(marks.exposure > 0.3, _TRACE_OF_PROOF, _PROOF))
    is_marked |= (marks.elongation > _STROKE_ASPECT * 2 / 3) & ~marks.on_background
    fainter = marks.select(marks.narrow & is_large & (is_near | is_marked))
    elsewhere = similar & ~morphology.dilate(ink | fainter, _EDGE_UM)
    # Colour that is much weaker than the ink says nothing about it.
    floor = np.uint8(max(density.steps(0.15), int(np.median(density.chroma[ink])) // 3))
    dye = np.maximum(density.chroma, floor) - floor
    if dye[ink].sum() > dye[elsewhere].sum() + dye[fainter & ~ink].sum() // 3:
        ink |= fainter
    else:
        # Most of this colour is a stain, so only what is too smooth or too dense to be that stain is ink.
        ink = marks.select((is_smooth | (is_drawn & is_opaque)) & is_large)
    return ink | (candidates & morphology.dilate(ink, _EDGE_UM))
