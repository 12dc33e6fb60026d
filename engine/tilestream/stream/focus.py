"""The focus score of a tile, from the integer sums that the crop kernel makes. docs/quality.md gives the method."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilestream_kernels.caches import jit

from ..core.arrays import BoolArray, Indices
from .settings import BLUR_THRESHOLD

Scores = NDArray[np.float32]

_STEP_UM = 1.0
# Pixels as large as the step average away the fine detail, so sharp tissue would score as blurred. Up to this pixel
# size, samples are at least two pixels apart. Beyond it, one pixel is far enough, and two would hide real blur.
_MAX_TWO_PIXEL_MPP = 1.15
# Second differences in grey levels. The kernel's grey is R + 2G + B, which is four times as large.
_NOISE, _MIN_DETAIL = 4 * 3.5, 4 * 6.0
_MIN_SAMPLES_PER_CELL = 16


def focus_step(level_mpp: float) -> int:
    """The distance between samples, in pixels of the level. It is physical, so that pixel sizes are comparable."""
    return max(2, round(_STEP_UM / level_mpp)) if level_mpp <= _MAX_TWO_PIXEL_MPP else 1


@jit()
def focus_scores(sums: Indices, samples_per_cell: Indices, is_background: BoolArray) -> Scores:
    """The median, over a tile's cells that show any detail, of the ratio of fine detail to coarse detail.

    A tile without any detail scores 0, unless it is background. Then it has no score, like a tile that is too small.
    """
    scores, ratios = np.full(len(sums), np.nan, np.float32), np.empty(sums.shape[1])
    for tile in range(len(sums)):
        samples, cells = samples_per_cell[tile], 0
        if samples < _MIN_SAMPLES_PER_CELL:
            continue
        for cell in range(sums.shape[1]):
            fine, coarse = sums[tile, cell, 0] / samples, sums[tile, cell, 1] / samples
            if coarse > _MIN_DETAIL**4:
                # An insertion sort with no branch to mispredict. `np.median` would take most of the function's time.
                ratio = max(fine - _NOISE**4, 0.0) / (coarse - _NOISE**4)
                for at in range(cells):
                    ratios[at], ratio = min(ratios[at], ratio), max(ratios[at], ratio)
                ratios[cells] = ratio
                cells += 1
        if cells:
            lower, upper = np.sqrt(np.sqrt(ratios[(cells - 1) // 2])), np.sqrt(np.sqrt(ratios[cells // 2]))
            scores[tile] = min((lower + upper) / 2, 1.0)
        elif not is_background[tile]:
            scores[tile] = 0
    return scores


def is_below(scores: ArrayLike, min_focus: float | None) -> BoolArray:
    """Which tiles `min_focus` drops. It never drops a tile that has no score."""
    return np.asarray(scores, np.float32) < np.float32(min_focus or 0)


def blurred_fraction(scores: ArrayLike) -> float | None:
    """The fraction of the scored tiles that are blurred, or None if no tile has a score."""
    scored = int(np.count_nonzero(~np.isnan(np.asarray(scores, np.float32))))
    return round(int(is_below(scores, BLUR_THRESHOLD).sum()) / scored, 4) if scored else None
