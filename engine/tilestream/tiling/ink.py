"""Pen strokes: solid areas in a colour that H&E does not make."""

import numpy as np

from ..slides.reader import Flags, Pixels
from .colours import BLACK, BLUE_GREEN, GREY, RED, STAINED
from .shapes import Pieces, Shapes

_NARROWEST_UM, _HALO_UM = 48, 24
_SMOOTH = 12
# Area over squared outline: 0.08 for a disc, and below this for a stroke 12 times as long as it is wide.
_STROKE = 0.018


def find_ink(classes: Pixels, contrast: Pixels, shapes: Shapes) -> tuple[Flags, Flags]:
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
    return shapes.grow(ink, _HALO_UM), own


def _red_ink(classes: Pixels, smooth: Flags, shapes: Shapes) -> Flags:
    """Blood is as red, but grainy, or a pool within tissue."""
    red = shapes.wider_than(classes == RED, _NARROWEST_UM)
    if not red.any():
        return red
    pieces = Pieces(red)
    outline = pieces.count(shapes.grow(~red, 0))
    on_glass = pieces.count(shapes.grow(~red, 0) & shapes.grow(classes <= GREY, _HALO_UM)) > 0.3 * outline
    is_stroke = pieces.areas < _STROKE * outline.astype(float) ** 2
    return pieces.where((pieces.count(smooth) > 0.4 * pieces.areas) & (on_glass | is_stroke))
