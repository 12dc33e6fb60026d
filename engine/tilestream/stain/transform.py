"""The Vahadane transform: its parameters as the kernels take them, and its CPU form."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels import cut as kernels
from tilestream_kernels.caches import jit
from tilestream_kernels.cut import LOG_GLASS, SOURCE, SPARSITY, STAIN_FLOATS, TARGET

from ..core.devices import Device
from ..core.threads import run_in_threads
from .fit import OK, TRANSFORM_SPARSITY, StainFits

Transforms = NDArray[np.float32]

# A faint second stain must not be amplified into structure that is not there.
_LARGEST_GAIN = 4.0
_STEPS_PER_DENSITY = 2048
_BRIGHTNESS = np.rint(255 * np.exp(-np.arange(7 * _STEPS_PER_DENSITY) / _STEPS_PER_DENSITY)).astype(np.uint8)
_LOGS = np.log(np.maximum(np.arange(256), 1)).astype(np.float32)


@dataclass(frozen=True)
class StainTarget:
    stains: tuple[tuple[float, ...], ...] = ((0.5256, 0.7595, 0.3833), (0.3200, 0.7986, 0.5097))
    peaks: tuple[float, ...] = (2.916, 1.530)


def transforms(fits: StainFits, target: StainTarget) -> Transforms:
    """One row for each fit. A flagged fit leaves its pixels as they are."""
    gains = np.minimum(np.array(target.peaks) / np.maximum(fits.peaks, 1e-6), _LARGEST_GAIN)
    rows = unchanged(len(gains))
    rows[:, SOURCE:TARGET] = fits.stains.reshape(-1, 6)
    rows[:, TARGET:LOG_GLASS] = (gains[..., None] * target.stains).reshape(-1, 6)
    rows[:, LOG_GLASS:SPARSITY] = np.log(fits.glass)
    rows[fits.flags == OK, SPARSITY] = TRANSFORM_SPARSITY
    return rows


def unchanged(count: int) -> Transforms:
    return np.full((count, STAIN_FLOATS), -1, np.float32)


def recolour(images: torch.Tensor, rows: Transforms, device: Device) -> None:
    """Transform contiguous uint8 [N, H, W, 3] in place, each image by its own row."""
    if device.kernels:
        kernels.recolour(images, rows)
        return
    pixels = images.numpy().reshape(len(images), -1)

    def recolour_slice(start: int, stop: int) -> None:
        for image in range(start, stop):
            recolour_pixels(pixels[image], rows[image])

    run_in_threads(len(images), recolour_slice)


@jit(fastmath=True, error_model="numpy")
def recolour_pixels(rgb: NDArray[np.uint8], row: Transforms) -> None:
    """`apply_stain` of cut.cu over a flat image, with tables for the logarithm and the exponential."""
    if row[SPARSITY] < 0:
        return
    zero = np.float32(0)
    cosine = (row[SOURCE : SOURCE + 3] * row[SOURCE + 3 : TARGET]).sum()
    scale = np.float32(1) / (np.float32(1) - cosine * cosine)
    density = np.maximum(row[LOG_GLASS:SPARSITY].copy().reshape(3, 1) - _LOGS, zero)
    h_r, h_g, h_b, e_r, e_g, e_b = row[SOURCE:TARGET]
    target = row[TARGET:LOG_GLASS] * np.float32(_STEPS_PER_DENSITY)
    for pixel in range(len(rgb) // 3):
        red, green, blue = density[0, rgb[3 * pixel]], density[1, rgb[3 * pixel + 1]], density[2, rgb[3 * pixel + 2]]
        along_h = h_r * red + h_g * green + h_b * blue - row[SPARSITY]
        along_e = e_r * red + e_g * green + e_b * blue - row[SPARSITY]
        h = max(min((along_h - cosine * along_e) * scale, along_h), zero)
        e = max(min((along_e - cosine * along_h) * scale, along_e), zero)
        for channel in range(3):
            steps = np.uint32(h * target[channel] + e * target[3 + channel] + np.float32(0.5))
            rgb[3 * pixel + channel] = _BRIGHTNESS[min(steps, np.uint32(len(_BRIGHTNESS) - 1))]
