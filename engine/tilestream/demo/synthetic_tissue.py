"""Generates H&E-like tissue from stain concentrations, as light passes through a section."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.arrays import Pixels

HAEMATOXYLIN, EOSIN = (0.62, 0.72, 0.31), (0.13, 0.93, 0.34)
BACKGROUND = (243, 242, 244)

Field = NDArray[np.float32]


@dataclass(frozen=True)
class TissueStyle:
    """A kind of tissue."""

    nucleus_radius_um: float = 3.6
    nuclei_per_mm2: float = 4500
    eosin: float = 0.75


def generate_tissue(
    width: int,
    height: int,
    mpp: float = 0.5,
    seed: int = 0,
    cover: Field | None = None,
    stains: ArrayLike = (HAEMATOXYLIN, EOSIN),
    background: ArrayLike = BACKGROUND,
    styles: Sequence[TissueStyle] = (TissueStyle(),),
    style_map: NDArray[np.integer] | None = None,
) -> Pixels:
    """Nuclei in fibrous stroma wherever `cover` is 1, and background where it is 0. `style_map` picks the styles."""
    rng = np.random.default_rng(seed)

    def noise(grain_um: float) -> Field:
        return smooth_noise(rng, width, height, grain_um / mpp)

    nuclei = np.zeros((height, width), np.float32)
    for number, style in enumerate(styles):
        draws = rng.random((round(style.nuclei_per_mm2 * width * height * mpp**2 / 1e6), 6))
        draws = (0, 0, 0.7, 0.7, 0, 0.7) + draws * (width, height, 0.7, 0.7, 180, 0.3)
        draws[:, 2:4] *= 2 * style.nucleus_radius_um / mpp
        if style_map is not None:
            draws = draws[style_map[draws[:, 1].astype(int), draws[:, 0].astype(int)] == number]
        for x, y, length, breadth, angle, darkness in draws.tolist():
            cv2.ellipse(nuclei, ((x, y), (length, breadth), angle), (darkness,), -1)
    nuclei = np.asarray(cv2.GaussianBlur(nuclei, (0, 0), 0.5 / mpp), np.float32)
    grain = noise(1.2)
    haematoxylin = nuclei * (1.8 + 0.3 * grain) + 0.05
    stroma = np.array([style.eosin for style in styles], np.float32)[0 if style_map is None else style_map]
    eosin = (1 - nuclei) * (stroma + 0.12 * noise(60) + 0.2 * noise(5) + 0.12 * grain)
    amounts = np.maximum(cv2.merge([haematoxylin, eosin]), 0)
    if cover is not None:
        amounts *= cover[..., None]
    light = cv2.exp(cv2.transform(amounts, -np.asarray(stains, np.float32).T))
    return np.asarray(cv2.convertScaleAbs(cv2.transform(light, np.diag(np.asarray(background, np.float32)))))


def section(width: int, height: int, seed: int = 0) -> Field:
    """The ragged outline of a piece of tissue, as `cover`."""
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in (height, width))
    edge = smooth_noise(np.random.default_rng(seed), width, height, min(width, height) / 5)
    return (np.hypot(x, y[:, None]) + 0.09 * edge < 0.75).astype(np.float32)


def smooth_noise(rng: np.random.Generator, width: int, height: int, grain: float) -> Field:
    shape = (int(side / max(grain, 1)) + 2 for side in (height, width))
    coarse = rng.standard_normal(tuple(shape), np.float32)
    return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC), np.float32)
