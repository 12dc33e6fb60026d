"""Vahadane stain normalisation: the class for users, the fit, and the transform with its CPU form."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tilestream_kernels import crop as kernels
from tilestream_kernels.caches import jit
from tilestream_kernels.crop import LOG_BACKGROUND, SOURCE, SPARSITY, STAIN_FLOATS, TARGET

from ..core.arrays import Floats, Indices
from ..core.devices import Device
from ..core.errors import InputError, one_line
from ..core.threads import run_in_threads
from ..slides.reader import WHITE, to_rgb

ImageLike = torch.Tensor | NDArray[np.uint8] | Image.Image | str | os.PathLike[str]

FIT_PIXELS = 1 << 16

_TILE_FIT_PIXELS, _TILE_FITS_AT_ONCE = 4096, 256

FIT_SPARSITY, TRANSFORM_SPARSITY = 0.1, 0.01
OK, BLANK, ONE_STAIN, NOT_HE = "", "blank", "one-stain", "not-h&e"

# Haematoxylin and eosin as usually seen in scans.
_INITIAL_STAINS = ((0.651, 0.701, 0.290), (0.216, 0.801, 0.558))
_ITERATIONS = 60
# CIE lightness 80: lighter pixels hold too little stain to tell its colour.
_MAX_LUMINANCE = (96 / 116) ** 3
_LUMINANCE = (0.2126, 0.7152, 0.0722)
_MAX_DENSITY = 4.0
_MIN_PIXELS = 100
_MIN_ANGLE_DEGREES = 5.0

Transforms = NDArray[np.float32]

# A faint second stain must not be amplified into structure that is not there.
_MAX_GAIN = 4.0
_STEPS_PER_DENSITY = 2048
_BRIGHTNESS = np.rint(255 * np.exp(-np.arange(7 * _STEPS_PER_DENSITY) / _STEPS_PER_DENSITY)).astype(np.uint8)
_LOGS = np.log(np.maximum(np.arange(256), 1)).astype(np.float32)


@dataclass(frozen=True)
class StainFits:
    stains: Floats
    """[N, 2, 3] unit vectors of optical density, haematoxylin first."""
    peaks: Floats
    """[N, 2] the 99th percentile of each stain's concentration over the stained pixels."""
    background: Floats
    """[N, 3] the RGB colour of unstained background."""
    flags: NDArray[np.str_]
    """[N] empty where the fit can be used."""


@dataclass(frozen=True)
class StainTarget:
    stains: tuple[tuple[float, ...], ...] = ((0.5256, 0.7595, 0.3833), (0.3200, 0.7986, 0.5097))
    peaks: tuple[float, ...] = (2.916, 1.530)


class Vahadane:
    """Fits the two stains of an H&E image, and normalises images to a target's stains.

    Images are uint8 [..., H, W, 3] arrays or tensors, PIL images or files. A tensor is transformed on its own device.
    `target` is an image, or None for the default. After `fit`:

    - `stains_`: [2, 3] unit vectors of optical density, haematoxylin first;
    - `peaks_`: the 99th percentile of each stain's concentration;
    - `flag_`: "" or, where `transform` will leave pixels as they are, "blank", "one-stain" or "not-h&e".
    """

    def __init__(self, target: ImageLike | None = None) -> None:
        self.target = stain_target(target)
        self._fits: StainFits | None = None

    def fit(self, image: ImageLike, glass: Sequence[float] = (WHITE, WHITE, WHITE)) -> Self:
        """`glass` is the RGB of the background, which `transform` turns white."""
        pixels = sample_pixels(as_tensor(image).reshape(1, -1, 3), 4 * FIT_PIXELS)
        self._fits = fits = fit_stains(pixels, np.array([glass], np.float64))
        self.stains_, self.peaks_, self.flag_ = fits.stains[0], fits.peaks[0], str(fits.flags[0])
        return self

    def transform(self, image: ImageLike) -> Any:
        """A normalised copy: a tensor for a tensor, else a NumPy array."""
        if self._fits is None:
            raise InputError("call fit(image) before transform")
        pixels = as_tensor(image).clone(memory_format=torch.contiguous_format)
        images = pixels.view(-1, *pixels.shape[-3:])
        recolour(images, transforms(self._fits, self.target).repeat(len(images), axis=0), Device.of(pixels.device))
        return pixels if isinstance(image, torch.Tensor) else pixels.numpy()

    def fit_transform(self, image: ImageLike) -> Any:
        return self.fit(image).transform(image)


def normalise_each(
    images: torch.Tensor, background: Floats, target: StainTarget, device: Device, rows: Indices | None = None
) -> None:
    """Fit and recolour each tile by itself, in place. With `rows`, the other tiles are left as they are."""
    is_wanted = np.ones(len(images), bool) if rows is None else np.isin(np.arange(len(images)), rows)
    for start in range(0, len(images), _TILE_FITS_AT_ONCE):
        own = slice(start, start + _TILE_FITS_AT_ONCE)
        wanted, parameters = is_wanted[own], identity_transforms(len(is_wanted[own]))
        pixels = sample_pixels(images[own].flatten(1, 2), _TILE_FIT_PIXELS).cpu().numpy()
        parameters[wanted] = transforms(fit_stains(torch.from_numpy(pixels[wanted]), background[own][wanted]), target)
        recolour(images[own], parameters, device)


def stain_target(image: ImageLike | None) -> StainTarget:
    if image is None:
        return StainTarget()
    fitted = Vahadane().fit(image)
    if fitted.flag_ != OK:
        raise InputError(f"the stain target is {fitted.flag_}; choose an H&E image with nuclei and stroma")
    return StainTarget(tuple(map(tuple, fitted.stains_.tolist())), tuple(fitted.peaks_.tolist()))


def sample_pixels(pixels: torch.Tensor, most: int) -> torch.Tensor:
    """At most `most` of each row of `pixels` [N, P, 3]. They are spread evenly, and never line up in columns."""
    count = pixels.shape[1]
    if count <= most:
        return pixels
    return pixels[:, (_staggered_steps(most) * (count / most)).astype(np.int64)]


@cache
def _staggered_steps(count: int) -> Floats:
    steps = np.arange(count)
    return steps + steps * 0.6180339887 % 1


def as_tensor(image: ImageLike) -> torch.Tensor:
    if isinstance(image, str | os.PathLike):
        try:
            with Image.open(image) as opened:
                return as_tensor(opened)
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {image} ({one_line(error)}); give a small PNG or JPEG") from error
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGBA"))
    if isinstance(image, np.ndarray):
        is_rgba = image.ndim == 3 and image.shape[2] == 4 and image.dtype == np.uint8
        image = torch.from_numpy(np.array(to_rgb(image) if is_rgba else image))
    if not isinstance(image, torch.Tensor):
        raise InputError(f"expected an array, a tensor, a PIL image or a file, not {type(image).__name__}")
    if image.dtype != torch.uint8 or image.ndim < 3 or image.shape[-1] != 3 or not image.numel():
        raise InputError(f"expected a uint8 RGB image [H, W, 3], not {image.dtype} {list(image.shape)}")
    return image


# The fit


def fit_stains(pixels: torch.Tensor, background: Floats) -> StainFits:
    """Find two stains in each row of uint8 `pixels` [N, P, 3], by sparse non-negative matrix factorisation.

    The initial stains and the number of iterations are fixed, so the result depends only on the pixels. This always
    runs on the CPU, because launching the iterations on a GPU would take longer.
    """
    images, count = np.ascontiguousarray(pixels.cpu().numpy()), len(pixels)
    stains, peaks = np.empty((count, 2, 3)), np.zeros((count, 2))
    stained, excluded = np.zeros((2, count), np.int64)

    def fit_slice(start: int, stop: int) -> None:
        for image in range(start, stop):
            density, excluded[image] = _stained_densities(images[image], background[image])
            stains[image], concentrations = _factorise(density)
            if found := concentrations.shape[1]:
                rank = found - 1 - found // 100
                stained[image], peaks[image] = found, np.partition(concentrations, rank)[:, rank]

    run_in_threads(count, fit_slice)
    # Rounded, so that a processor's order of summation does not change the result.
    stains, peaks = stains.round(7), peaks.round(7)
    return StainFits(stains, peaks, background, _flags(stains, peaks, stained, excluded))


@jit()
def _stained_densities(pixels: NDArray[np.uint8], background: Floats) -> tuple[Floats, int]:
    """[3, stained pixels] optical densities, and how many dark pixels were left out as ink or black."""
    densities, luminances = np.empty((3, 256)), np.empty((3, 256))
    for channel in range(3):
        for level in range(256):
            transmitted = min(max(level, 1) / background[channel], 1.0)
            linear = ((transmitted + 0.055) / 1.055) ** 2.4 if transmitted > 0.04045 else transmitted / 12.92
            densities[channel, level], luminances[channel, level] = -np.log(transmitted), _LUMINANCE[channel] * linear
    found, stained, excluded = np.empty((3, len(pixels))), 0, 0
    for at in range(len(pixels)):
        r, g, b = pixels[at, 0], pixels[at, 1], pixels[at, 2]
        if luminances[0, r] + luminances[1, g] + luminances[2, b] < _MAX_LUMINANCE:
            red, green, blue = densities[0, r], densities[1, g], densities[2, b]
            # Squared errors let a little margin ink, or a few pixels clipped to black, pull a stain far off.
            if red > 1.3 * green or max(red, green, blue) > _MAX_DENSITY:
                excluded += 1
            else:
                found[0, stained], found[1, stained], found[2, stained] = red, green, blue
                stained += 1
    return found[:, :stained].copy(), excluded


@jit(fastmath=True)
def _factorise(density: Floats) -> tuple[Floats, Floats]:
    """The stains [2, 3], and each one's concentration in each pixel [2, P] as the transform will find it."""
    stains, concentrations = np.empty((2, 3)), np.empty((2, density.shape[1]))
    for stain in range(2):
        _set_unit_vector(stains[stain], _INITIAL_STAINS[stain][0], _INITIAL_STAINS[stain][1], _INITIAL_STAINS[stain][2])
    for _ in range(_ITERATIONS):
        _find_concentrations(density, stains, FIT_SPARSITY, concentrations)
        for own in range(2):
            overlap = red = green = blue = 0.0
            mine, others, other = concentrations[own], concentrations[1 - own], stains[1 - own]
            for at in range(len(mine)):
                overlap += mine[at] * others[at]
                red += mine[at] * density[0, at]
                green += mine[at] * density[1, at]
                blue += mine[at] * density[2, at]
            _set_unit_vector(
                stains[own], red - overlap * other[0], green - overlap * other[1], blue - overlap * other[2]
            )
    # Haematoxylin absorbs more red than eosin does.
    if stains[0, 0] < stains[1, 0]:
        stains = stains[::-1].copy()
    _find_concentrations(density, stains, TRANSFORM_SPARSITY, concentrations)
    return stains, concentrations


@jit()
def _set_unit_vector(stain: Floats, red: float, green: float, blue: float) -> None:
    """Make `stain` the unit vector along the positive part, if there is one."""
    red, green, blue = max(red, 0.0), max(green, 0.0), max(blue, 0.0)
    length = np.sqrt(red**2 + green**2 + blue**2)
    if length > 0:
        stain[0], stain[1], stain[2] = red / length, green / length, blue / length


@jit(fastmath=True)
def _find_concentrations(density: Floats, stains: Floats, sparsity: float, concentrations: Floats) -> None:
    """The non-negative lasso: both stains where both come out positive, else the better one alone."""
    (h_red, h_green, h_blue), (e_red, e_green, e_blue) = stains[0], stains[1]
    cosine = min(h_red * e_red + h_green * e_green + h_blue * e_blue, 1 - 1e-9)
    scale, red, green, blue, h, e = (
        1 / (1 - cosine**2),
        density[0],
        density[1],
        density[2],
        concentrations[0],
        concentrations[1],
    )
    for at in range(len(red)):
        along_h = h_red * red[at] + h_green * green[at] + h_blue * blue[at] - sparsity
        along_e = e_red * red[at] + e_green * green[at] + e_blue * blue[at] - sparsity
        # Where the other stain's concentration is negative, `along` is the smaller value and the right one.
        h[at] = max(min((along_h - cosine * along_e) * scale, along_h), 0.0)
        e[at] = max(min((along_e - cosine * along_h) * scale, along_e), 0.0)


def _flags(stains: Floats, peaks: Floats, stained: NDArray[np.int64], excluded: NDArray[np.int64]) -> NDArray[np.str_]:
    (h_red, h_green, h_blue), (e_red, e_green, e_blue) = stains.transpose(1, 2, 0)
    angle = np.degrees(np.arccos(np.clip((stains[:, 0] * stains[:, 1]).sum(axis=1), -1, 1)))
    # Both dyes absorb green at least about as well as any other colour. DAB, ink and fluorescence do not.
    is_he = (h_green > 0.8 * h_red) & (h_green > h_blue) & (e_green > e_red) & (e_green > e_blue)
    has_two = (angle >= _MIN_ANGLE_DEGREES) & (peaks.min(axis=1) > 0.05 * peaks.max(axis=1))
    conditions = [stained + excluded < _MIN_PIXELS, ~is_he | (excluded > stained / 3), ~has_two]
    return np.select(conditions, [BLANK, NOT_HE, ONE_STAIN], OK)


# The transform


def transforms(fits: StainFits, target: StainTarget) -> Transforms:
    """The kernels' parameters for each fit. A fit with a flag leaves its pixels unchanged."""
    gains = np.minimum(np.array(target.peaks) / np.maximum(fits.peaks, 1e-6), _MAX_GAIN)
    rows = identity_transforms(len(gains))
    rows[:, SOURCE:TARGET] = fits.stains.reshape(-1, 6)
    rows[:, TARGET:LOG_BACKGROUND] = (gains[..., None] * target.stains).reshape(-1, 6)
    rows[:, LOG_BACKGROUND:SPARSITY] = np.log(fits.background)
    rows[fits.flags == OK, SPARSITY] = TRANSFORM_SPARSITY
    return rows


def identity_transforms(count: int) -> Transforms:
    """Parameters that leave pixels unchanged."""
    return np.full((count, STAIN_FLOATS), -1, np.float32)


def recolour(images: torch.Tensor, rows: Transforms, device: Device) -> None:
    """Transform contiguous uint8 [N, H, W, 3] in place, each image by its own row."""
    if device.kernels:
        kernels.recolour(images, rows)
        return
    on_cpu = images.cpu()  # This is a copy only for a GPU on which our kernels cannot run.
    pixels = on_cpu.numpy().reshape(len(images), -1)

    def recolour_slice(start: int, stop: int) -> None:
        for image in range(start, stop):
            recolour_pixels(pixels[image], rows[image])

    run_in_threads(len(images), recolour_slice)
    if not images.is_cpu:
        images.copy_(on_cpu)


@jit(fastmath=True, error_model="numpy")
def recolour_pixels(rgb: NDArray[np.uint8], row: Transforms) -> None:
    """`apply_stain` of crop.cu over a flat image, with tables for the logarithm and the exponential."""
    if row[SPARSITY] < 0:
        return
    zero = np.float32(0)
    cosine = (row[SOURCE : SOURCE + 3] * row[SOURCE + 3 : TARGET]).sum()
    scale = np.float32(1) / (np.float32(1) - cosine * cosine)
    density = np.maximum(row[LOG_BACKGROUND:SPARSITY].copy().reshape(3, 1) - _LOGS, zero)
    h_r, h_g, h_b, e_r, e_g, e_b = row[SOURCE:TARGET]
    target = row[TARGET:LOG_BACKGROUND] * np.float32(_STEPS_PER_DENSITY)
    for pixel in range(len(rgb) // 3):
        red, green, blue = density[0, rgb[3 * pixel]], density[1, rgb[3 * pixel + 1]], density[2, rgb[3 * pixel + 2]]
        along_h = h_r * red + h_g * green + h_b * blue - row[SPARSITY]
        along_e = e_r * red + e_g * green + e_b * blue - row[SPARSITY]
        h = max(min((along_h - cosine * along_e) * scale, along_h), zero)
        e = max(min((along_e - cosine * along_h) * scale, along_e), zero)
        for channel in range(3):
            steps = np.uint32(h * target[channel] + e * target[3 + channel] + np.float32(0.5))
            rgb[3 * pixel + channel] = _BRIGHTNESS[min(steps, np.uint32(len(_BRIGHTNESS) - 1))]
