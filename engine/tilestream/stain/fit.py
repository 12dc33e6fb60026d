"""Finds two stains in pixels by sparse non-negative factorisation, for many images at once.

The start and the number of rounds are fixed, so the result depends on the pixels alone. It runs on the CPU
wherever they are: on a GPU, launching the rounds takes longer than this takes in all.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.caches import jit

from ..core.arrays import Floats
from ..core.threads import run_in_threads

FIT_SPARSITY, TRANSFORM_SPARSITY = 0.1, 0.01
OK, BLANK, ONE_STAIN, NOT_HE = "", "blank", "one-stain", "not-h&e"

# Haematoxylin and eosin as usually seen in scans.
_START = ((0.651, 0.701, 0.290), (0.216, 0.801, 0.558))
_ROUNDS = 60
# CIE lightness 80: lighter pixels hold too little stain to tell its colour.
_LIGHTEST = (96 / 116) ** 3
_LUMINANCE = (0.2126, 0.7152, 0.0722)
_DENSEST = 4.0
_FEWEST_PIXELS = 100
_SMALLEST_ANGLE_DEGREES = 5.0


@dataclass(frozen=True)
class StainFits:
    stains: Floats
    """[N, 2, 3] unit vectors of optical density, haematoxylin first."""
    peaks: Floats
    """[N, 2] the 99th percentile of each stain's concentration over the stained pixels."""
    glass: Floats
    """[N, 3] the colour that counts as no stain."""
    flags: NDArray[np.str_]
    """[N] empty where the fit can be used."""


def fit_stains(pixels: torch.Tensor, glass: Floats) -> StainFits:
    """Fit each row of uint8 `pixels` [N, P, 3] against its `glass` [N, 3]."""
    images, count = np.ascontiguousarray(pixels.cpu().numpy()), len(pixels)
    stains, peaks = np.empty((count, 2, 3)), np.zeros((count, 2))
    stained, foreign = np.zeros((2, count), np.int64)

    def fit_slice(start: int, stop: int) -> None:
        for image in range(start, stop):
            density, foreign[image] = _stained_densities(images[image], glass[image])
            stains[image], amounts = _factorise(density)
            if found := amounts.shape[1]:
                rank = found - 1 - found // 100
                stained[image], peaks[image] = found, np.partition(amounts, rank)[:, rank]

    run_in_threads(count, fit_slice)
    # Rounded, so that a processor's order of summation does not show.
    stains, peaks = stains.round(7), peaks.round(7)
    return StainFits(stains, peaks, glass, _flags(stains, peaks, stained, foreign))


@jit()
def _stained_densities(pixels: NDArray[np.uint8], glass: Floats) -> tuple[Floats, int]:
    """[3, stained pixels] optical densities, and how many dark pixels were left out as foreign."""
    densities, luminances = np.empty((3, 256)), np.empty((3, 256))
    for channel in range(3):
        for level in range(256):
            passed = min(max(level, 1) / glass[channel], 1.0)
            linear = ((passed + 0.055) / 1.055) ** 2.4 if passed > 0.04045 else passed / 12.92
            densities[channel, level], luminances[channel, level] = -np.log(passed), _LUMINANCE[channel] * linear
    found, stained, foreign = np.empty((3, len(pixels))), 0, 0
    for at in range(len(pixels)):
        r, g, b = pixels[at, 0], pixels[at, 1], pixels[at, 2]
        if luminances[0, r] + luminances[1, g] + luminances[2, b] < _LIGHTEST:
            red, green, blue = densities[0, r], densities[1, g], densities[2, b]
            # Squared errors let a little margin ink, or a few pixels clipped to black, pull a stain far off.
            if red > 1.3 * green or max(red, green, blue) > _DENSEST:
                foreign += 1
            else:
                found[0, stained], found[1, stained], found[2, stained] = red, green, blue
                stained += 1
    return found[:, :stained].copy(), foreign


@jit(fastmath=True)
def _factorise(density: Floats) -> tuple[Floats, Floats]:
    """The stains [2, 3], and each one's concentration in each pixel [2, P] as the transform will find it."""
    stains, amounts = np.empty((2, 3)), np.empty((2, density.shape[1]))
    for stain in range(2):
        _point_along(stains[stain], _START[stain][0], _START[stain][1], _START[stain][2])
    for _ in range(_ROUNDS):
        _find_concentrations(density, stains, FIT_SPARSITY, amounts)
        for own in range(2):
            overlap = red = green = blue = 0.0
            mine, others, other = amounts[own], amounts[1 - own], stains[1 - own]
            for at in range(len(mine)):
                overlap += mine[at] * others[at]
                red += mine[at] * density[0, at]
                green += mine[at] * density[1, at]
                blue += mine[at] * density[2, at]
            _point_along(stains[own], red - overlap * other[0], green - overlap * other[1], blue - overlap * other[2])
    # Haematoxylin absorbs more red than eosin does.
    if stains[0, 0] < stains[1, 0]:
        stains = stains[::-1].copy()
    _find_concentrations(density, stains, TRANSFORM_SPARSITY, amounts)
    return stains, amounts


@jit()
def _point_along(stain: Floats, red: float, green: float, blue: float) -> None:
    """Make `stain` the unit vector along the positive part, if there is one."""
    red, green, blue = max(red, 0.0), max(green, 0.0), max(blue, 0.0)
    length = np.sqrt(red**2 + green**2 + blue**2)
    if length > 0:
        stain[0], stain[1], stain[2] = red / length, green / length, blue / length


@jit(fastmath=True)
def _find_concentrations(density: Floats, stains: Floats, sparsity: float, amounts: Floats) -> None:
    """The non-negative lasso: both stains where both come out positive, else the better one alone."""
    (h_red, h_green, h_blue), (e_red, e_green, e_blue) = stains[0], stains[1]
    cosine = min(h_red * e_red + h_green * e_green + h_blue * e_blue, 1 - 1e-9)
    scale, red, green, blue, h, e = 1 / (1 - cosine**2), density[0], density[1], density[2], amounts[0], amounts[1]
    for at in range(len(red)):
        along_h = h_red * red[at] + h_green * green[at] + h_blue * blue[at] - sparsity
        along_e = e_red * red[at] + e_green * green[at] + e_blue * blue[at] - sparsity
        # Where the other stain's share is negative, `along` is the smaller value and the right one.
        h[at] = max(min((along_h - cosine * along_e) * scale, along_h), 0.0)
        e[at] = max(min((along_e - cosine * along_h) * scale, along_e), 0.0)


def _flags(stains: Floats, peaks: Floats, stained: NDArray[np.int64], foreign: NDArray[np.int64]) -> NDArray[np.str_]:
    (h_red, h_green, h_blue), (e_red, e_green, e_blue) = stains.transpose(1, 2, 0)
    angle = np.degrees(np.arccos(np.clip((stains[:, 0] * stains[:, 1]).sum(axis=1), -1, 1)))
    # Both dyes absorb green at least about as well as any other colour. DAB, ink and fluorescence do not.
    is_he = (h_green > 0.8 * h_red) & (h_green > h_blue) & (e_green > e_red) & (e_green > e_blue)
    has_two = (angle >= _SMALLEST_ANGLE_DEGREES) & (peaks.min(axis=1) > 0.05 * peaks.max(axis=1))
    faults = [stained + foreign < _FEWEST_PIXELS, ~is_he | (foreign > stained / 3), ~has_two]
    return np.select(faults, [BLANK, NOT_HE, ONE_STAIN], OK)
