"""Vahadane normalisation of single images."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..core.arrays import Floats
from ..core.devices import Device, resolve_device
from ..core.errors import InputError, one_line
from ..slides.reader import WHITE, to_rgb
from .fit import OK, StainFits, fit_stains
from .transform import StainTarget, recolour, transforms

ImageLike = torch.Tensor | NDArray[np.uint8] | Image.Image | str | os.PathLike[str]

FIT_PIXELS = 1 << 16

_TILE_FIT_PIXELS, _TILE_FITS_AT_ONCE = 4096, 256


class Vahadane:
    """Fits the two stains of an H&E image, and redraws images in a target's stains.

    Images are uint8 [..., H, W, 3] arrays or tensors, PIL images or files. Work runs where a tensor is.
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
        recolour(images, transforms(self._fits, self.target).repeat(len(images), axis=0), resolve_device(pixels.device))
        return pixels if isinstance(image, torch.Tensor) else pixels.numpy()

    def fit_transform(self, image: ImageLike) -> Any:
        return self.fit(image).transform(image)


def normalise_each(images: torch.Tensor, glass: Floats, target: StainTarget, device: Device) -> None:
    """Fit and recolour each tile by itself, in place."""
    for start in range(0, len(images), _TILE_FITS_AT_ONCE):
        own = slice(start, start + _TILE_FITS_AT_ONCE)
        fits = fit_stains(sample_pixels(images[own].flatten(1, 2), _TILE_FIT_PIXELS), glass[own])
        recolour(images[own], transforms(fits, target), device)


def stain_target(image: ImageLike | None) -> StainTarget:
    if image is None:
        return StainTarget()
    fitted = Vahadane().fit(image)
    if fitted.flag_ != OK:
        raise InputError(f"the stain target is {fitted.flag_}; choose an H&E image with nuclei and stroma")
    return StainTarget(tuple(map(tuple, fitted.stains_.tolist())), tuple(fitted.peaks_.tolist()))


def sample_pixels(pixels: torch.Tensor, most: int) -> torch.Tensor:
    """At most `most` of each row of `pixels` [N, P, 3], evenly spread and in step with no image width."""
    count = pixels.shape[1]
    if count <= most:
        return pixels
    steps = np.arange(most)
    return pixels[:, ((steps + steps * 0.6180339887 % 1) * (count / most)).astype(np.int64)]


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
