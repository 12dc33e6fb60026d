"""The colour of a slide's own glass: bright, flat, nearly neutral, and next to the tissue."""

import cv2
import numpy as np

from ...core.arrays import BoolArray, Pixels
from ...slides.reader import WHITE
from .overview import Overview
from .shapes import Pieces, Shapes, local_range

Colour = tuple[int, int, int]

PURE_WHITE = 253
"""Scanners fill what they skipped with this or brighter."""

_MPP = 24.0
_FLAT, _DARKEST, _MOST_CHROMA = 5, 130, 40
# How far green may fall below red and blue. Pale eosin starts at about 10, and faded eosin at 6.
_FADED, _NEUTRAL, _MOST_PINK = 6, 9, 18
_STEP = 4
_FEWEST_PIXELS = 12


def find_glass(overview: Overview) -> Colour | None:
    """None where no glass is in view."""
    factor = max(1, min(round(_MPP / overview.mpp), min(overview.pixels.shape[:2]) // 16))
    small = np.asarray(
        cv2.resize(overview.pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA), np.uint8
    )
    red, green, blue = (small[..., channel].astype(np.int16) for channel in range(3))
    darkest = np.minimum(np.minimum(red, green), blue)
    chroma, pinkness = np.maximum(np.maximum(red, green), blue) - darkest, (red + blue) // 2 - green
    is_flat = local_range(np.ascontiguousarray(small[..., 1])) <= _FLAT
    plain = is_flat & (darkest >= _DARKEST) & (chroma <= _MOST_CHROMA) & (pinkness <= _MOST_PINK)
    white = darkest >= PURE_WHITE
    enough = max(min(_FEWEST_PIXELS, plain.size // 2), 0.002 * plain.size, 1)

    # Fill and shadows lie further out than glass does.
    beside_tissue = plain & Shapes(overview.mpp * factor).grow(pinkness > _MOST_PINK, 300)
    chosen = _likeliest(plain, beside_tissue, white, pinkness <= _NEUTRAL, enough)
    if chosen is None:
        return None
    colour = _commonest(small[chosen])

    # Pale tissue around a dark spot passes for glass too. The real glass is clearer, and across a sharp edge.
    tint, pieces = (colour[0] + colour[2]) // 2 - colour[1], Pieces(plain)
    apart = pieces.where(pieces.count(chosen & (np.abs(green - colour[1]) < _STEP)) == 0)
    clearer = apart & ~white & (green >= colour[1] + _STEP) & (pinkness <= tint - _STEP)
    if clearer.sum() >= enough:
        return _commonest(small[clearer])
    if tint >= _FADED and (plain & white).sum() >= enough and not _is_blocky(white):
        return WHITE, WHITE, WHITE
    return colour


def _likeliest(
    plain: BoolArray, beside_tissue: BoolArray, white: BoolArray, neutral: BoolArray, enough: float
) -> BoolArray | None:
    for candidates in (beside_tissue, plain):
        whites = int((candidates & white).sum())
        if (grey := candidates & ~white & neutral).sum() >= max(enough, 0.1 * whites):
            return grey
        # A pink tint is pale tissue beside white glass, unless it keeps the white away from the tissue.
        if candidates is beside_tissue and (tinted := candidates & ~white).sum() >= max(enough, 4 * whites):
            return tinted
        if whites >= enough:
            return candidates & white
    return plain if plain.sum() >= enough else None


def _is_blocky(white: BoolArray) -> bool:
    """Whether its edges are mostly straight and upright, as those of a scanner's fill are."""
    edges = straight = 0
    for mask in (white, white.T):
        edge = np.ascontiguousarray(mask[1:] ^ mask[:-1]).view(np.uint8)
        edges += int(edge.sum())
        straight += int(cv2.morphologyEx(edge, cv2.MORPH_OPEN, np.ones((1, 7), np.uint8)).sum())
    return straight >= 0.6 * edges


def _commonest(colours: Pixels) -> Colour:
    green = colours[:, 1].astype(np.int16)
    mode = np.convolve(np.bincount(green, minlength=256), [1, 2, 3, 2, 1], "same").argmax()
    red, green, blue = np.median(colours[np.abs(green - mode) <= 3], axis=0).round().astype(int).tolist()
    return red, green, blue
