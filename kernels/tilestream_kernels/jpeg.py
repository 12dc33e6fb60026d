"""Decodes a batch of baseline JPEG tiles, of any mix of sizes, tables and sampling."""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .caches import jit
from .runtime import blocks_for, launch, scratch, upload

MAX_SIDE = 8192

# `struct Tile` in jpeg.cu, without its last two fields.
TILE = np.dtype(
    [(name, np.int64) for name in ("start", "end", "tables_start", "tables_end", "width", "height", "ycbcr", "pixels")]
)

_FRAME_BYTES = 3376
# The height of a restart interval that is decoded at half its size.
_HALVED_HEIGHT = 4
_HUFFMAN_THREADS = 256
_THREADS = 128
_PIXELS_PER_THREAD = 16

# `struct Workspace` in jpeg.cu: an 8x8 block's coefficients, its summary and an interval's start.
_BLOCK_BYTES = 128 + 4 + 4
# 64 symbols of 31 bits with every byte stuffed, and a marker. Bytes beyond that cannot belong to a scan.
_LONGEST_CODED_BLOCK = 512
# Bit positions are 32-bit integers.
_LONGEST_SCAN = (1 << 28) - 1024
# A block that starts at the end of a damaged scan is read in full, and two words more.
_OVERRUN = 248 + 8


class Status(IntEnum):
    DECODED = 0
    BAD_HEADER = 1
    UNSUPPORTED = 2
    BAD_SCAN = 3


def coded_pixels(width: ArrayLike, height: ArrayLike) -> NDArray[np.int64]:
    """The pixels that must be decoded for a tile. A tile that is decoded at half size has four times its own."""
    return np.multiply(width, height) * np.where(np.equal(height, _HALVED_HEIGHT), 4, 1)


def decode_jpeg(data: torch.Tensor, tiles: NDArray[np.void], pixels: torch.Tensor) -> torch.Tensor:
    """Decode `tiles` (rows of `TILE`) from the bytes `data` into the bytes `pixels`, as interleaved RGB.

    Returns a `Status` for each tile. The pixels of a tile that is not `DECODED` are left as they were.
    """
    count, device = len(tiles), data.device
    statuses = torch.empty(count, dtype=torch.int32, device=device)
    if not count:
        return statuses
    rows = np.ascontiguousarray(tiles, TILE).view(np.int64).reshape(count, -1)
    host_table, workspace_bytes, most_blocks, most_pixels, any_halved = _lay_out(rows, data.numel(), pixels.numel())
    table, workspace = upload(host_table, device), scratch(workspace_bytes, device)
    frames = scratch(count * _FRAME_BYTES, device)

    launch("jpeg", "parse", blocks_for(count, 32), 32, data, table, count, frames, statuses)
    launch("jpeg", "huffman", count, _HUFFMAN_THREADS, data, table, frames, statuses, workspace)
    groups = blocks_for(most_blocks, _THREADS)
    launch("jpeg", "idct", count * groups, _THREADS, table, frames, statuses, groups, workspace)
    if any_halved:
        launch("jpeg", "idct_halved", count * groups, _THREADS, table, frames, statuses, groups, workspace)
    groups = blocks_for(most_pixels, _THREADS * _PIXELS_PER_THREAD)
    launch("jpeg", "colour", count * groups, _THREADS, table, frames, statuses, groups, workspace, pixels)
    return statuses


@jit()
def _lay_out(
    tiles: NDArray[np.int64], data_size: int, pixels_size: int
) -> tuple[NDArray[np.int64], int, int, int, bool]:
    """Check the tiles' ranges, which the kernels rely on, and add the last two fields of `struct Tile`.

    Also returns the size of the workspace, the most blocks and pixels of any tile, and whether any may be halved.
    """
    table = np.empty((len(tiles), tiles.shape[1] + 2), np.int64)
    workspace, most_blocks, most_pixels, any_halved = 0, 0, 0, False
    for row in range(len(tiles)):
        start, end, tables_start, tables_end, width, height, _, first_pixel = tiles[row]
        if not (
            0 <= start <= end <= data_size
            and 0 <= tables_start <= tables_end <= data_size
            and 0 < width <= MAX_SIDE
            and 0 < height <= MAX_SIDE
            and 0 <= first_pixel <= pixels_size - 3 * width * height
        ):
            raise ValueError("a JPEG tile lies outside its buffers")
        # Reserve memory for the largest case: three full planes, as wide as whole 16 px MCUs.
        may_be_halved = height == _HALVED_HEIGHT
        blocks = 6 * -(-(2 * width if may_be_halved else width) // 16) * -(-height // 8)
        longest_scan = min(end - start, _LONGEST_CODED_BLOCK * blocks, _LONGEST_SCAN)
        for column in range(tiles.shape[1]):
            table[row, column] = tiles[row, column]
        table[row, -2], table[row, -1] = workspace, longest_scan
        workspace += (_BLOCK_BYTES * blocks + longest_scan + _OVERRUN + 127) & -128
        most_blocks, most_pixels = max(most_blocks, blocks), max(most_pixels, width * height)
        any_halved |= may_be_halved
    return table, workspace, most_blocks, most_pixels, any_halved
