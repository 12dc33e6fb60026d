"""Decodes a batch of baseline JPEG tiles, of any mix of sizes, tables and sampling."""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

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
    _check_ranges(tiles, data.numel(), pixels.numel())

    # Reserve memory for the largest case: three full planes, as wide as whole 16 px MCUs.
    may_be_halved = tiles["height"] == _HALVED_HEIGHT
    coded_widths = tiles["width"] << may_be_halved
    blocks = 6 * -(-coded_widths // 16) * -(-tiles["height"] // 8)
    longest_scans = np.minimum(tiles["end"] - tiles["start"], np.minimum(_LONGEST_CODED_BLOCK * blocks, _LONGEST_SCAN))
    workspace_sizes = (_BLOCK_BYTES * blocks + longest_scans + (_OVERRUN + 127)) & -128
    ends = np.cumsum(workspace_sizes)
    rows = np.ascontiguousarray(tiles, TILE).view(np.int64).reshape(count, -1)
    table = upload(np.column_stack([rows, ends - workspace_sizes, longest_scans]), device)
    workspace = scratch(ends[-1], device)
    frames = scratch(count * _FRAME_BYTES, device)

    launch("jpeg", "parse", blocks_for(count, 32), 32, data, table, count, frames, statuses)
    launch("jpeg", "huffman", count, _HUFFMAN_THREADS, data, table, frames, statuses, workspace)
    groups = blocks_for(blocks.max(), _THREADS)
    launch("jpeg", "idct", count * groups, _THREADS, table, frames, statuses, groups, workspace)
    if may_be_halved.any():
        launch("jpeg", "idct_halved", count * groups, _THREADS, table, frames, statuses, groups, workspace)
    groups = blocks_for((tiles["width"] * tiles["height"]).max(), _THREADS * _PIXELS_PER_THREAD)
    launch("jpeg", "colour", count * groups, _THREADS, table, frames, statuses, groups, workspace, pixels)
    return statuses


def _check_ranges(tiles: NDArray[np.void], data_size: int, pixels_size: int) -> None:
    """The kernels validate the compressed bytes, but they rely on the ranges in this table."""
    width, height = tiles["width"], tiles["height"]
    ranges = [
        (tiles["start"], tiles["end"], data_size),
        (tiles["tables_start"], tiles["tables_end"], data_size),
        (tiles["pixels"], tiles["pixels"] + 3 * width * height, pixels_size),
        (width - 1, width, MAX_SIDE),
        (height - 1, height, MAX_SIDE),
    ]
    if not all(((start >= 0) & (start <= end) & (end <= size)).all() for start, end, size in ranges):
        raise ValueError("a JPEG tile lies outside its buffers")
