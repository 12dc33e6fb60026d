"""Reads the whole slide at about 8 µm/px, in at most 4 megapixels and in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ...core.arrays import BoolArray, Pixels
from ...core.devices import CPU, Device
from ...slides.reader import WHITE
from ...slides.slide import Slide
from .morphology import downsample

_MPP = 8.0
_MAX_PIXELS = 4e6
_BLOCK = 4096


@dataclass(frozen=True)
class Overview:
    pixels: Pixels
    damaged: BoolArray
    """The pixels for which no level could be decoded."""
    downsample: float
    """The number of level-0 pixels along the side of one pixel."""
    mpp: float


def read_overview(slide: Slide, device: Device = CPU, mpp: float = _MPP) -> Overview:
    """Read the coarsest level that is about fine enough, and reduce it by a whole factor."""
    base_mpp = slide.require_mpp()
    least = math.sqrt(slide.width * slide.height / _MAX_PIXELS)
    wanted = max(mpp / base_mpp, least)
    number = max((n for n, level in enumerate(slide.levels) if level.downsample <= 1.4 * wanted), default=0)
    level = slide.levels[number]
    # The mask must be the same on every device, and only JPEG decodes to the same pixels on all of them.
    device = device if device.is_cuda and slide.decoder(number, on_gpu=True) == "gpu-jpeg" else CPU
    factor = max(round(wanted / level.downsample), math.ceil(least / level.downsample))
    shape = -(-level.height // factor), -(-level.width // factor)
    pixels, damaged = np.empty((*shape, 3), np.uint8), np.zeros(shape, bool)

    def region(x: int, y: int, width: int, height: int) -> tuple[slice, slice]:
        return slice(y // factor, -(-(y + height) // factor)), slice(x // factor, -(-(x + width) // factor))

    step = max(1, _BLOCK // factor) * factor
    for y in range(0, level.height, step):
        for x in range(0, level.width, step):
            box = x, y, min(step, level.width - x), min(step, level.height - y)
            if slide.reader.unscanned(number, level.tiles_under(*box).ravel()).all():
                pixels[region(*box)] = WHITE
                continue
            block, damaged_tiles = slide.read_level(number, *box, device, repair=True)
            if device.is_cuda:
                pixels[region(*box)] = downsample_tensor(block, factor).cpu().numpy()
            else:
                pixels[region(*box)] = downsample(block.numpy(), factor)
            for tile in damaged_tiles:
                damaged[region(*level.tile_box(tile))] = True
    return Overview(pixels, damaged, level.downsample * factor, base_mpp * (level.downsample * factor))


def downsample_tensor(image: torch.Tensor, factor: int) -> torch.Tensor:
    """Give exactly the result of `downsample` on the image's device, so that only the small image is copied back."""
    if factor == 1:
        return image
    for axis in (0, 1):
        side = image.shape[axis]
        if side % factor:
            padded = torch.arange(side + -side % factor, device=image.device).clamp_(max=side - 1)
            image = image.index_select(axis, padded)
        image = image.unflatten(axis, (-1, factor)).sum(axis + 1, dtype=torch.int32)
    return ((image + factor**2 // 2) // factor**2).to(torch.uint8)
