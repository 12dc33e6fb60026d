"""Finds two stains in pixels by sparse non-negative factorisation, for many images at once.

Written in PyTorch, so that one definition serves the CPU and the GPU. The start and the number of
rounds are fixed, so the result depends on the pixels alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]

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
    transmission = pixels.double().clamp(min=1) / torch.as_tensor(glass, device=pixels.device)[:, None]
    transmission = transmission.clamp(max=1).mT.contiguous()
    dark, density = _luminance(transmission) < _LIGHTEST, -transmission.log()
    # Squared errors let a little margin ink, or a few pixels clipped to black, pull a stain far off.
    is_foreign = dark & ((density[:, 0] > 1.3 * density[:, 1]) | (density.amax(dim=1) > _DENSEST))
    stained = dark & ~is_foreign
    # A pixel of zero density gets zero concentrations, and so no say in the fit.
    density *= stained[:, None]

    stains = density.new_tensor(_START).expand(len(pixels), 2, 3).clone()
    stains /= stains.norm(dim=2, keepdim=True)
    for _ in range(_ROUNDS):
        amounts = _concentrations(density, stains, FIT_SPARSITY)
        overlap, pull = amounts @ amounts.mT, amounts @ density.mT
        for own, other in ((0, 1), (1, 0)):
            best = (pull[:, own] - overlap[:, own, other, None] * stains[:, other]).clamp(min=0)
            length = best.norm(dim=1, keepdim=True)
            stains[:, own] = torch.where(length > 0, best / length, stains[:, own])
    # Haematoxylin absorbs more red than eosin does.
    stains = torch.where((stains[:, 0, 0] < stains[:, 1, 0])[:, None, None], stains.flip(1), stains)

    count = stained.sum(dim=1)
    rank = (pixels.shape[1] - 1 - count // 100)[:, None, None].expand(-1, 2, 1)
    peaks = _concentrations(density, stains, TRANSFORM_SPARSITY).sort(dim=2).values.gather(2, rank)[..., 0]
    # Rounded, so that the order of summation on a device does not show.
    found, heights = (values.cpu().numpy().round(7) for values in (stains, peaks))
    return StainFits(
        found, heights, glass, _flags(found, heights, count.cpu().numpy(), is_foreign.sum(dim=1).cpu().numpy())
    )


def _luminance(srgb: torch.Tensor) -> torch.Tensor:
    linear = torch.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
    return srgb.new_tensor(_LUMINANCE) @ linear


def _concentrations(density: torch.Tensor, stains: torch.Tensor, sparsity: float) -> torch.Tensor:
    """The non-negative lasso [N, 2, P]: both stains where both come out positive, else the better one alone."""
    along = (stains @ density).sub_(sparsity)
    cosine = (stains[:, :1] @ stains[:, 1:].mT).clamp(max=1 - 1e-9)
    both = torch.addcmul(along, along.flip(1), cosine, value=-1).div_(1 - cosine**2)
    # Where the other stain's share is negative, `along` is the smaller value and the right one.
    return torch.minimum(both, along).clamp_(min=0)


def _flags(stains: Floats, peaks: Floats, stained: NDArray[np.int64], foreign: NDArray[np.int64]) -> NDArray[np.str_]:
    (h_red, h_green, h_blue), (e_red, e_green, e_blue) = stains.transpose(1, 2, 0)
    angle = np.degrees(np.arccos(np.clip((stains[:, 0] * stains[:, 1]).sum(axis=1), -1, 1)))
    # Both dyes absorb green at least about as well as any other colour. DAB, ink and fluorescence do not.
    is_he = (h_green > 0.8 * h_red) & (h_green > h_blue) & (e_green > e_red) & (e_green > e_blue)
    has_two = (angle >= _SMALLEST_ANGLE_DEGREES) & (peaks.min(axis=1) > 0.05 * peaks.max(axis=1))
    faults = [stained + foreign < _FEWEST_PIXELS, ~is_he | (foreign > stained / 3), ~has_two]
    return np.select(faults, [BLANK, NOT_HE, ONE_STAIN], OK)
