"""Parses a batch of streams on the host, and launches the kernels that decode it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from ..jpeg import MAX_SIDE, TILE, Status
from ..runtime import blocks_for, launch, scratch
from .headers import lay_out_bands, read_headers
from .jit import Allocate, Bytes, Table, compiled
from .packets import SPARE_BYTES, read_packets
from .schedule import LANES, assign_warps, list_patches, plan_rounds

_BLOCKS, _WAVELET = "jpeg2000/blocks", "jpeg2000/wavelet"
_DECODE_THREADS, _PATCH_THREADS = 64, 256  # as the kernels define them
_STORE_THREADS = 256


class Streams(NamedTuple):
    frames: Table
    bands: Table
    blocks: Table
    joined: Bytes


def read_streams(data: Bytes, tiles: Table, allocate: Allocate = np.empty) -> Streams:
    """Parse a batch on the host, which finds all detectable damage. `tiles` must lie within `data`."""
    data = data.view()
    data.flags.writeable = False  # or Numba would compile everything for both kinds of array
    headers = read_headers(data, tiles)
    bands = lay_out_bands(data, tiles, headers, allocate)
    return Streams(headers.frames, bands, *read_packets(data, tiles, headers, bands, allocate))


def read_frame(stream: bytes, is_ycbcr: bool) -> np.void:
    """One stream's row of `headers.FRAME`, from its headers alone."""
    return read_headers(np.frombuffer(stream, np.uint8), _table(stream, 0, 0, is_ycbcr)).frames[0]


def check_stream(stream: bytes, width: int, height: int) -> Status:
    """The status that `decode_jpeg2000` would give."""
    return Status(read_streams(np.frombuffer(stream, np.uint8), _table(stream, width, height)).frames["status"][0])


def _table(stream: bytes, width: int, height: int, is_ycbcr: bool = False) -> Table:
    return np.array([(0, len(stream), 0, 0, width, height, is_ycbcr, 0)], TILE)


def decode_jpeg2000(
    host: Bytes, data: torch.Tensor, tiles: NDArray[np.void], pixels: torch.Tensor
) -> NDArray[np.int32]:
    """Decode `tiles` (rows of `jpeg.TILE`) from the bytes `data` into the bytes `pixels`, as interleaved RGB.

    `host` is a copy of `data`, which is aligned to 4 bytes and goes on for `SPARE_BYTES` after the last tile.
    Returns a `jpeg.Status` for each tile, without waiting for the device. The pixels of a tile that is not
    `DECODED` are left as they were.
    """
    tiles = np.ascontiguousarray(tiles, TILE)
    if len(host) != data.numel() or data.data_ptr() % 4:
        raise ValueError("JPEG 2000 data must be aligned, and as long on the device as on the host")
    if not _lie_within(tiles, len(host) - SPARE_BYTES, pixels.numel()):
        raise ValueError("a JPEG 2000 tile lies outside its buffers")

    staging = _Staging(data.device)
    streams = read_streams(host, tiles, staging.allocate)
    rounds = plan_rounds(streams.frames, streams.bands, streams.blocks)
    bands, joined = staging.upload(streams.bands), staging.upload(streams.joined)

    def decode_round(first: int, end: int, coefficient_bytes: int, synthesised_bytes: int) -> None:
        frames = streams.frames[first:end]
        assigned = assign_warps(streams.blocks[frames[0]["first_coded"] : frames[-1]["end_coded"]], staging.allocate)
        blocks, warps, count = staging.upload(assigned.blocks), staging.upload(assigned.warps), len(assigned.warps)
        work = scratch(max(assigned.scratch_bytes, synthesised_bytes), data.device)
        grid = blocks_for(count * LANES, _DECODE_THREADS)
        launch(_BLOCKS, "decode_blocks", grid, _DECODE_THREADS, data, len(host), joined, blocks, warps, count, work)
        coefficients = scratch(coefficient_bytes, data.device).zero_()
        launch(_BLOCKS, "store_coefficients", count, _STORE_THREADS, blocks, warps, work, coefficients)

        listed = list_patches(tiles[first:end], frames, staging.allocate)
        patches = staging.upload(listed.patches)
        for first_patch, count in reversed(listed.levels):
            arguments = (count, _PATCH_THREADS, patches, first_patch, bands, coefficients, work)
            if first_patch:
                launch(_WAVELET, "synthesise_bands", *arguments)
            else:
                launch(_WAVELET, "synthesise_pixels", *arguments, pixels)

    for first, end, coefficient_bytes, synthesised_bytes, _ in rounds.tolist():
        decode_round(first, end, coefficient_bytes, synthesised_bytes)
    return streams.frames["status"].copy()


class _Staging:
    """Tables in pinned memory. PyTorch recycles it, so it costs no page faults, and it uploads without a copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[int, torch.Tensor] = {}

    def allocate(self, rows: int, dtype: DTypeLike) -> Table:
        size = rows * np.dtype(dtype).itemsize
        tensor = scratch(max(size, 1), torch.device("cpu"), pinned=self._device.type == "cuda")
        self._tensors[tensor.data_ptr()] = tensor
        return np.ndarray(rows, dtype, tensor.numpy().data)

    def upload(self, table: Table) -> torch.Tensor:
        """`table` is the start of one from `allocate`."""
        return self._tensors[table.ctypes.data][: table.nbytes].to(self._device, non_blocking=True)


@compiled
def _lie_within(tiles: Table, data_size: int, pixels_size: int) -> bool:
    """The parser validates the compressed bytes, but it relies on the ranges in this table."""
    inside = True
    for tile in tiles:
        inside &= 0 <= tile.start <= tile.end <= data_size
        inside &= 0 < tile.width <= MAX_SIDE and 0 < tile.height <= MAX_SIDE
        inside &= 0 <= tile.pixels <= pixels_size - 3 * tile.width * tile.height
    return inside
