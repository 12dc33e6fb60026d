"""The decoders of indexed tiles: for each codec, the CPU's and the kernels'."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.jpeg import decode_jpeg
from tilestream_kernels.jpeg2000 import decode_jpeg2000

from ...core.arrays import Pixels
from ..reader import to_rgb
from ..tile_index import Codec, TileIndex
from . import jpeg, jpeg2000

Launch = Callable[[Pixels, torch.Tensor, NDArray[np.void], torch.Tensor], torch.Tensor | NDArray[np.int32]]
"""From the bytes on the host and on the device, the table of tiles and the room for pixels, to statuses."""

KERNELS: dict[Codec, Launch] = {
    "jpeg": lambda _host, data, tiles, pixels: decode_jpeg(data, tiles, pixels),
    "jpeg2000": decode_jpeg2000,
}


def decode_stored(index: TileIndex, data: bytes, out: Pixels) -> Pixels:
    """RGB pixels, perhaps in `out`, or `DamagedTileError`."""
    if index.codec == "jpeg":
        return jpeg.decode_tile(data, index.tables, index.is_ycbcr, out.shape[:2], out)
    return to_rgb(jpeg2000.decode_tile(data, index.is_ycbcr, out.shape[:2]))
