"""Finds marker ink, and the dark edge of a coverslip.

Colour only makes a pixel a candidate, because trichrome is as green as a pen, blood is as red, and a lymph node is
nearly as dark. A connected component of candidates is ink if it is smoother or denser than a section can be, or if
it is a stroke across tissue. Numbers given to `steps` are optical densities.
"""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray
from .features import Features, times
from .morphology import ConnectedComponents

# The widths that a pen stroke can have.
_MIN_WIDTH_UM, _MAX_WIDTH_UM = 60, 1500
_MIN_MARK_MM2, _MIN_STROKE_MM2 = 0.02, 0.3
_MIN_STROKE_ELONGATION = 6
# The fraction of a mark that must look like ink. Less is enough where the mark's shape is evidence too.
_STRONG_EVIDENCE, _WEAK_EVIDENCE = 0.2, 0.03
# Ink thins out towards its edge, so it is followed this far from where it is certain.
_EDGE_UM = 150
_MARGIN_UM = 24
# The density that a stroke adds to the tissue under it. For red, it must be more than the blood of a vessel adds.
_BLUE_STROKE, _RED_STROKE = 0.25, 0.9


def find_ink(features: Features) -> BoolArray:
    """Return the mask of ink, at the size of the reduced overview."""
    black = _black_ink(features)
    ink = black | _blue_or_green_ink(features, black) | _red_ink(features, black)
    return features.morphology.dilate(ink, _MARGIN_UM)


class _Marks(ConnectedComponents):
    """The connected components of one ink-like colour. Each property has one value for each component."""

    def __init__(self, candidates: BoolArray, features: Features) -> None:
        self._features, self._morphology, self._candidates = features, features.morphology, candidates
        # Closing joins the streaks of a dry pen.
        super().__init__(self._morphology.open(self._morphology.close(candidates, _MIN_WIDTH_UM), _MIN_WIDTH_UM))

    def larger_than(self, square_millimetres: float) -> BoolArray:
        return self.areas > self._morphology.pixels_in(square_millimetres)

    @cached_property
    def exposure(self) -> NDArray[np.float64]:
        """The fraction of the outline that borders on background and not on tissue."""
        density, morphology = self._features.dense, self._morphology
        background = morphology.open(density.highest < density.steps(0.06), _EDGE_UM)
        outline = self._mask & morphology.dilate(~self._mask, 0)
        return (self.count(outline & morphology.dilate(background, _EDGE_UM)) + 1) / (self.count(outline) + 1)

    @property
    def on_background(self) -> BoolArray:
        return self.exposure > 0.6

    @cached_property
    def narrow(self) -> BoolArray:
        """Whether a pen could have drawn it. Small holes, such as the alveoli of a lung, do not make it narrow."""
        filled = self._morphology.close(self._mask, _MAX_WIDTH_UM / 4)
        return self.fraction(self._morphology.open(filled, 1.3 * _MAX_WIDTH_UM)) <= 0.3

    @cached_property
    def stroke(self) -> BoolArray:
        is_solid = self.fraction(self._morphology.open(self._candidates, 2 * _MIN_WIDTH_UM)) > 0.5
        return (self.elongation > _MIN_STROKE_ELONGATION) & is_solid & self.narrow

    @property
    def stroke_on_tissue(self) -> BoolArray:
        """A needle biopsy has the shape of a stroke too, but it has no tissue beside it."""
        return self.stroke & ~self.on_background


def _black_ink(features: Features) -> BoolArray:
    """Black ink is often purplish, but it absorbs the three channels more equally than haematoxylin and eosin do."""
    density, morphology = features.dense, features.morphology
    darkness, steps = density.lowest, density.steps
    is_brown = (density.blue > times(density.red, 1.3, steps(0.1))) & (density.blue > density.green)
    dark = (darkness > steps(0.35)) & (darkness > times(density.highest, 0.5)) & ~is_brown
    grey = dark & (darkness > times(density.highest, 0.68))
    # A stroke is darker than what lies beside it, and the middle of a lymph node is not.
    excess = morphology.filter(cv2.MORPH_TOPHAT, darkness, _MAX_WIDTH_UM)
    certain = morphology.open((darkness > steps(2.0)) | (grey & features.smooth), _MIN_WIDTH_UM)
    likely = dark & ((excess > steps(1.1)) | (features.smooth & (excess > steps(0.8))))
    likely = certain | morphology.open(likely, _MIN_WIDTH_UM)
    faded = dark & (darkness > times(density.highest, 0.6)) & (excess > steps(0.5))
    if not likely.any() and not morphology.open(faded, 2 * _MIN_WIDTH_UM).any():
        return likely

    # A stroke ends where it has lost half its darkness, even if dark tissue lies beyond.
    half = np.minimum(morphology.filter(cv2.MORPH_DILATE, darkness, _MAX_WIDTH_UM / 2) // 2, steps(1.0))
    candidates = likely | ((dark | (darkness > steps(0.9))) & (excess > steps(0.35)) & (darkness > half))
    marks = _Marks(candidates, features)
    is_dense = marks.fraction(likely) > np.where(marks.stroke_on_tissue, _WEAK_EVIDENCE, _STRONG_EVIDENCE)
    is_drawn = marks.stroke_on_tissue | (marks.fraction(features.smooth) > _WEAK_EVIDENCE)
    is_faded = (marks.fraction(faded) > 0.4) & is_drawn
    is_ink = (marks.narrow & (is_dense | is_faded)) | (marks.fraction(certain) > 0.5)
    ink = marks.select(is_ink & marks.larger_than(_MIN_MARK_MM2))
    # Where a stroke has merged with dark tissue, only its darkest part is dropped.
    ink |= morphology.open(certain | (likely & grey), 3 * _MIN_WIDTH_UM)
    return ink | ((dark | candidates) & morphology.dilate(ink, _MIN_WIDTH_UM))


def _blue_or_green_ink(features: Features, black: BoolArray) -> BoolArray:
    """These inks absorb red about as much as green or more, even over eosin."""
    density = features.dense
    red, green, blue, steps = density.red, density.green, density.blue, density.steps
    similar = (red > times(green, 0.85)) & (blue < times(red, 1.05))
    similar &= (red > steps(0.15)) & (density.chroma > steps(0.08))
    candidates = similar & ((red > times(green, 1.2, steps(0.04))) | (red > steps(0.7)))
    # Violet ink has about the hue of haematoxylin, so it is a candidate only where it is very dense.
    violet = (red > steps(1.4)) & (red > times(green, 0.55)) & (blue < times(green, 0.45))
    opaque = black | (red > steps(2.0)) | (density.lowest > steps(1.0))
    return _coloured_ink(features, candidates | violet, opaque, (similar | violet) & ~black, _BLUE_STROKE)


def _red_ink(features: Features, black: BoolArray) -> BoolArray:
    """Red and orange inks absorb much more blue than eosin does. So does blood."""
    density = features.dense
    red, green, blue, steps = density.red, density.green, density.blue, density.steps
    absorbs_blue = (blue > times(green, 0.66)) | ((blue > steps(0.8)) & (blue > times(green, 0.5)))
    candidates = (density.highest > steps(0.15)) & (red < times(density.highest, 0.35)) & absorbs_blue
    return _coloured_ink(features, candidates, np.minimum(green, blue) > steps(1.8), candidates & ~black, _RED_STROKE)


def _coloured_ink(
    features: Features, candidates: BoolArray, opaque: BoolArray, similar: BoolArray, stroke_density: float
) -> BoolArray:
    """Decide which candidates are ink. `similar` marks all of about their colour, including any stain of it."""
    morphology, density = features.morphology, features.dense
    solid = morphology.open(candidates, _MIN_WIDTH_UM)
    if not solid.any():
        return solid
    smooth = morphology.open(solid & features.smooth, _MIN_WIDTH_UM)
    # Ink adds its density to that of the tissue, whereas one stain takes the place of another.
    excess = morphology.filter(cv2.MORPH_TOPHAT, np.maximum(density.green, density.blue), _MAX_WIDTH_UM)
    marks = _Marks(candidates, features)

    # A smooth pool within tissue is blood, colloid or mucin.
    is_smooth = marks.fraction(smooth) > np.where(marks.stroke, _STRONG_EVIDENCE / 2, _STRONG_EVIDENCE)
    is_smooth &= marks.stroke | (marks.exposure > 0.2)
    is_drawn = marks.fraction((excess > density.steps(stroke_density)) & (density.highest > density.steps(0.8))) > 0.5
    is_drawn &= marks.stroke_on_tissue & marks.larger_than(_MIN_STROKE_MM2)
    is_opaque = marks.narrow & (marks.fraction(opaque) > np.where(marks.stroke, _STRONG_EVIDENCE, 0.5))
    is_large = marks.larger_than(_MIN_MARK_MM2)
    ink = marks.select((is_smooth | is_drawn | is_opaque) & is_large)
    # A stroke merges with any stain of its colour that it touches, so a wide mark is ink only near the evidence.
    ink &= marks.select(marks.stroke) | morphology.dilate(smooth, _EDGE_UM) | marks.select(is_opaque)
    if not ink.any():
        return ink

    # Colour that is much weaker than the ink says nothing about it.
    floor = np.uint8(max(density.steps(0.15), int(np.median(density.chroma[ink])) // 3))
    dye = np.maximum(density.chroma, floor) - floor
    is_like_ink = marks.on_background | (marks.fraction(dye > 0) > 0.5)
    fainter = marks.select(is_large & is_like_ink & _from_same_pen(marks, ink, features))
    elsewhere = similar & ~morphology.dilate(ink | fainter, _EDGE_UM)
    if dye[ink].sum() > dye[elsewhere].sum() + dye[fainter & ~ink].sum() // 3:
        ink |= fainter
    else:
        # Most of this colour is a stain, so only what is too smooth or too dense to be that stain is ink.
        ink &= marks.select(is_smooth | (is_drawn & is_opaque))
    return ink | (candidates & morphology.dilate(ink, _EDGE_UM))


def _from_same_pen(marks: _Marks, ink: BoolArray, features: Features) -> BoolArray:
    """A pen also leaves fainter marks: beside its strokes, partly smooth, streaky, or as short lines on tissue."""
    is_near = marks.count(features.morphology.dilate(ink, 2 * _EDGE_UM)) > 0
    is_smooth = marks.fraction(features.smooth) > np.where(marks.exposure > 0.3, _WEAK_EVIDENCE, _STRONG_EVIDENCE)
    is_streaky = marks.fraction(features.linear) > 0.5
    is_line = (marks.elongation > _MIN_STROKE_ELONGATION * 2 / 3) & ~marks.on_background
    return marks.narrow & (is_near | is_smooth | is_streaky | is_line)
