"""JPEG-LS tiles, which are decoded only on the CPU."""

from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from ...core.arrays import Pixels
from ...core.errors import one_line
from ..reader import DamagedTileError


def decode_tile(data: bytes, is_ycbcr: bool, shape: tuple[int, int]) -> Pixels:
    """RGB pixels. The buffer is given to the decoder, so that a damaged size cannot decide how much is allocated."""
    # CharLS can take many seconds to give up on a stream that has no end marker.
    if not data.rstrip(b"\0").endswith(b"\xff\xd9"):
        raise DamagedTileError("incomplete JPEG-LS stream")
    buffer: Any = bytearray(3 * shape[0] * shape[1])  # The decoder gives it the shape that the stream states.
    try:
        pixels: Pixels = imagecodecs.jpegls_decode(data, out=buffer)
    except (RuntimeError, ValueError) as error:
        raise DamagedTileError(one_line(error)) from error
    if pixels.shape != (*shape, 3) or pixels.dtype != np.uint8:
        raise DamagedTileError("the JPEG-LS image does not fit its tile")
    return np.asarray(Image.frombytes("YCbCr", shape[::-1], pixels.tobytes()).convert("RGB")) if is_ycbcr else pixels
