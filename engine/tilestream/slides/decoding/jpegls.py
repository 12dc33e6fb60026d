"""JPEG-LS tiles, which are decoded only on the CPU."""

import imagecodecs
import numpy as np
from PIL import Image

from ...core.arrays import Pixels
from ...core.errors import one_line
from ..reader import DamagedTileError


def decode_tile(data: bytes, is_ycbcr: bool, shape: tuple[int, int]) -> Pixels:
    """RGB pixels. The buffer is given to the decoder, so that a damaged size cannot decide how much is allocated."""
    try:
        pixels: Pixels = imagecodecs.jpegls_decode(data, out=np.empty((*shape, 3), np.uint8))
    except (RuntimeError, ValueError) as error:
        raise DamagedTileError(one_line(error)) from error
    return np.asarray(Image.frombytes("YCbCr", shape[::-1], pixels.tobytes()).convert("RGB")) if is_ycbcr else pixels
