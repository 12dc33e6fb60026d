"""The colour of a slide's own glass: bright, flat, nearly neutral, and next to the tissue."""

import cv2
import numpy as np

from ..slides.reader import WHITE
from .overview import Overview
from .shapes import Shapes, local_range

Colour = tuple[int, int, int]

PURE_WHITE = 253
"""Scanners fill what they skipped with this or brighter."""

_MPP = 24.0
_FLAT, _DARKEST, _MOST_CHROMA = 5, 130, 40
# How far green may fall below red and blue. Pale eosin starts at about 10.
_NEUTRAL, _MOST_PINK = 9, 18
_FEWEST_PIXELS = 12


def find_glass(overview: Overview) -> Colour | None:
    """None where no glass is in view."""
    factor = max(1, min(round(_MPP / overview.mpp), min(overview.pixels.shape[:2]) // 16))
    small = np.asarray(cv2.resize(overview.pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA))
    red, green, blue = (small[..., channel].astype(np.int16) for channel in range(3))
    darkest = np.minimum(np.minimum(red, green), blue)
    chroma, pinkness = np.maximum(np.maximum(red, green), blue) - darkest, (red + blue) // 2 - green
    is_flat = local_range(np.ascontiguousarray(small[..., 1])) <= _FLAT
    plain = is_flat & (darkest >= _DARKEST) & (chroma <= _MOST_CHROMA) & (pinkness <= _MOST_PINK)
    enough = max(min(_FEWEST_PIXELS, plain.size // 2), 0.002 * plain.size, 1)

    # Fill and shadows lie further out than glass does.
    beside_tissue = plain & Shapes(overview.mpp * factor).grow(pinkness > _MOST_PINK, 300)
    for candidates in (beside_tissue, plain):
        white = candidates & (darkest >= PURE_WHITE)
        neutral = candidates & ~white & (pinkness <= _NEUTRAL)
        if neutral.sum() >= max(enough, 0.1 * white.sum()):
            return _commonest(small[neutral])
        # A pink tint is pale tissue beside white glass, unless it keeps the white away from the tissue.
        tinted = candidates & ~white
        if candidates is beside_tissue and tinted.sum() >= max(enough, 4 * white.sum()):
            return _commonest(small[tinted])
        if white.sum() >= enough:
            return WHITE, WHITE, WHITE
    if plain.sum() >= enough:
        return _commonest(small[plain])
    return None


def _commonest(colours: np.ndarray) -> Colour:
    green = colours[:, 1].astype(np.int16)
    mode = np.convolve(np.bincount(green, minlength=256), [1, 2, 3, 2, 1], "same").argmax()
    red, green, blue = np.median(colours[np.abs(green - mode) <= 3], axis=0).round().astype(int).tolist()
    return red, green, blue
