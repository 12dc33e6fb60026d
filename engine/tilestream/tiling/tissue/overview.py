"""The whole slide at about 8 µm/px, drawn from its levels in bounded memory."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ...core.arrays import BoolArray, Pixels
from ...core.devices import CPU, Device
from ...slides.reader import WHITE
from ...slides.slide import Slide

_MPP = 8.0
_PIXELS = 4e6
_BLOCK = 4096


@dataclass(frozen=True)
class Overview:
    pixels: Pixels
    damaged: BoolArray
    """Where no level could be decoded."""
    downsample: float
    mpp: float


def read_overview(slide: Slide, device: Device = CPU, mpp: float = _MPP) -> Overview:
    base_mpp = slide.require_mpp()
    wanted = max(mpp / base_mpp, math.sqrt(slide.width * slide.height / _PIXELS))
    number = max((n for n, level in enumerate(slide.levels) if level.downsample <= 1.4 * wanted), default=0)
    level = slide.levels[number]
    # Only JPEG decodes alike on every device, as the mask must.
    device = device if device.is_cuda and slide.decoder(number, on_gpu=True) == "gpu-jpeg" else CPU
    factor = max(1, round(wanted / level.downsample))
    shape = -(-level.height // factor), -(-level.width // factor)
    pixels, damaged = np.empty((*shape, 3), np.uint8), np.zeros(shape, bool)

    def cells(x: int, y: int, width: int, height: int) -> tuple[slice, slice]:
        return slice(y // factor, -(-(y + height) // factor)), slice(x // factor, -(-(x + width) // factor))

    step = max(1, _BLOCK // factor) * factor
    for y in range(0, level.height, step):
        for x in range(0, level.width, step):
            box = x, y, min(step, level.width - x), min(step, level.height - y)
            if slide.reader.unscanned(number, level.tiles_under(*box).ravel()).all():
                pixels[cells(*box)] = WHITE
                continue
            block, damaged_tiles = slide.read_level(number, *box, device, repair=True)
            pixels[cells(*box)] = _reduce(block.cpu().numpy(), factor)
            for tile in damaged_tiles:
                damaged[cells(*level.tile_box(tile))] = True
    downsample = level.downsample * factor
    return Overview(pixels, damaged, downsample, base_mpp * downsample)


def _reduce(block: Pixels, factor: int) -> Pixels:
    below, right = (-side % factor for side in block.shape[:2])
    whole = cv2.copyMakeBorder(block, 0, below, 0, right, cv2.BORDER_REPLICATE) if below or right else block
    size = whole.shape[1] // factor, whole.shape[0] // factor
    return np.asarray(cv2.resize(whole, size, interpolation=cv2.INTER_AREA))
