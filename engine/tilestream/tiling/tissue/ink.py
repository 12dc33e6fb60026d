"""Pen strokes: solid areas in a colour that H&E does not make."""

import cv2
import numpy as np

from ...core.arrays import BoolArray, Pixels
from .colours import BLACK, BLUE_GREEN, GREY, RED, STAINED
from .glass import Colour
from .shapes import Pieces, Shapes

_NARROWEST_UM, _HALO_UM = 48, 24
_SMALLEST_RED_MM2 = 0.02
_SMOOTH, _DARK = 12, 1.2
# Area over squared outline: 0.08 for a disc, and below this for a stroke 12 times as long as it is wide.
_STROKE = 0.018


def find_ink(
    pixels: Pixels, glass: Colour, classes: Pixels, contrast: Pixels, shapes: Shapes
) -> tuple[BoolArray, BoolArray]:
    """The ink, and the blue or green that is the slide's own stain."""
    smooth = contrast <= _SMOOTH
    blue_green = classes == BLUE_GREEN

    # Trichrome and Alcian blue colour much of the tissue, and keep its texture.
    is_stain = np.count_nonzero(blue_green & ~smooth) > max(
        np.count_nonzero(blue_green & smooth), np.count_nonzero(classes == STAINED)
    )
    own = blue_green & is_stain
    coloured = (blue_green & ~own) | (classes == BLACK)
    pieces = Pieces(coloured)
    # Over tissue a stroke is patchy, so a solid part stands for the whole.
    ink = pieces.where(pieces.count(shapes.wider_than(coloured, _NARROWEST_UM)) > 0.2 * pieces.areas)
    ink |= _red_ink(classes, smooth, shapes)
    for colour in (BLUE_GREEN, BLACK, RED) if ink.any() else ():
        ink |= _follow(ink & (classes == colour) & smooth, pixels, glass, classes, shapes)
    return shapes.grow(ink, _HALO_UM), own


def _follow(stroke: BoolArray, pixels: Pixels, glass: Colour, classes: Pixels, shapes: Shapes) -> BoolArray:
    """Follow a dark stroke from the glass onto tissue, where it takes on the tissue's hue but stays as dark."""
    stained = pixels[::4, ::4][classes[::4, ::4] == STAINED]
    if not stroke.any() or not len(stained):
        return stroke
    ink, tissue = (np.log(glass / np.maximum(np.median(part, axis=0), 1)) for part in (pixels[stroke], stained))
    if ink.max() < _DARK:
        return stroke
    brightest = glass * np.exp(-0.8 * ink - 0.4 * tissue * (ink == ink.max()))
    as_dark = cv2.inRange(pixels, np.zeros(3), brightest) > 0
    pieces = Pieces(shapes.wider_than(as_dark, _NARROWEST_UM) | shapes.grow(stroke, _HALO_UM))
    return as_dark & pieces.where(pieces.count(stroke) > 0)


def _red_ink(classes: Pixels, smooth: BoolArray, shapes: Shapes) -> BoolArray:
    """Blood is as red, but grainy, or a pool within tissue."""
    red = shapes.wider_than(shapes.bridge((classes == RED) & smooth, _HALO_UM), _NARROWEST_UM)
    if not red.any():
        return red
    pieces = Pieces(red)
    rim = shapes.grow(~red, 0)
    outline = pieces.count(rim)
    on_glass = pieces.count(rim & shapes.grow(classes <= GREY, 2 * _HALO_UM)) > 0.3 * outline
    is_stroke = pieces.areas < _STROKE * outline.astype(float) ** 2
    return pieces.where((pieces.areas > shapes.pixels_in(_SMALLEST_RED_MM2)) & (on_glass | is_stroke))
