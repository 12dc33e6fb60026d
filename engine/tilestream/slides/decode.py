"""Decodes source tiles of any number of slides into one buffer on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.jpeg import TILE, Status, decode_jpeg
from tilestream_kernels.runtime import scratch, upload

from ..devices import CPU, Device
from .byte_ranges import ByteRanges
from .cpu_decode import decode_on_cpu
from .reader import WHITE, Flags, Indices

if TYPE_CHECKING:
    from .slide import Slide


OUTSIDE = -1
"""Stands for any source tile beyond the level."""


@dataclass
class TileRequest:
    """Source tiles of one level. `decode` fills in the last three fields."""

    slide: Slide
    level: int
    tiles: Indices
    """Ascending, so `OUTSIDE` can only be first."""
    overhangs: bool = False
    """Whether pixels past the level's edge will be used."""
    starts: Indices = field(init=False)
    """Where each tile's pixels begin in the buffer."""
    damaged: Flags = field(init=False)
    declined: int = field(init=False, default=0)
    """How many tiles the kernels handed to the CPU."""


def decode(requests: Sequence[TileRequest], device: Device, repair: bool = False) -> torch.Tensor:
    """The tiles as interleaved RGB, one after another. Unscanned and damaged ones are white."""
    size = 0
    for request in requests:
        tile_bytes = request.slide.levels[request.level].tile_bytes
        request.starts = size + tile_bytes * np.arange(len(request.tiles))
        request.damaged = np.zeros(len(request.tiles), bool)
        size += tile_bytes * len(request.tiles)
    pixels = device.empty(size)

    left = [request.tiles != OUTSIDE for request in requests]
    if device.kernels:
        _decode_in_kernels(requests, left, pixels, device)
    for request, wanted in zip(requests, left, strict=True):
        if wanted.any():
            _decode_rest(request, np.flatnonzero(wanted), pixels, device, repair)
        if request.overhangs:
            _whiten_outside(request, pixels)
    return pixels


def _decode_in_kernels(
    requests: Sequence[TileRequest], left: list[Flags], pixels: torch.Tensor, device: Device
) -> None:
    """One launch for the JPEG tiles of all requests. Clears `left` for those it decodes."""
    jobs, size = [], 0
    for request, wanted in zip(requests, left, strict=True):
        indexed = request.slide.kernel_level(request.level)
        if indexed is not None:
            distrusted = request.slide.reader.distrusted(request.level, request.tiles)
            slots = np.flatnonzero(wanted & ~indexed.missing[request.tiles] & ~distrusted)
            ranges = ByteRanges(indexed.offsets[request.tiles[slots], 0], indexed.counts[request.tiles[slots], 0])
            jobs.append((request, wanted, indexed, slots, ranges, size))
            size += len(indexed.jpeg_tables) + ranges.size
    if not size:
        return

    data = scratch(size, torch.device("cpu"), pinned=device.is_cuda)
    buffer, tables = data.numpy(), list[NDArray[np.void]]()
    for request, _, indexed, slots, ranges, start in jobs:
        tables_end = start + len(indexed.jpeg_tables)
        buffer[start:tables_end] = np.frombuffer(indexed.jpeg_tables, np.uint8)
        indexed.file.read(ranges, buffer[tables_end:])
        table = np.empty(len(slots), TILE)
        table["start"] = tables_end + ranges.starts
        table["end"] = table["start"] + indexed.counts[request.tiles[slots], 0]
        table["tables_start"], table["tables_end"] = start, tables_end
        table["width"], table["height"] = indexed.level.tile_width, indexed.level.tile_height
        table["ycbcr"], table["pixels"] = indexed.is_ycbcr, request.starts[slots]
        tables.append(table)

    statuses = decode_jpeg(data.to(device.memory, non_blocking=True), np.concatenate(tables), pixels)
    decoded = np.split(statuses.cpu().numpy() == Status.DECODED, np.cumsum([len(table) for table in tables]))
    for (request, wanted, _, slots, _, _), done in zip(jobs, decoded, strict=False):
        wanted[slots[done]] = False
        request.declined = int((~done).sum())


def _own_pixels(request: TileRequest, pixels: torch.Tensor) -> torch.Tensor:
    geometry, first = request.slide.levels[request.level], int(request.starts[0])
    return pixels[first : first + geometry.tile_bytes * len(request.tiles)].view(-1, *geometry.tile_shape)


def _decode_rest(request: TileRequest, slots: Indices, pixels: torch.Tensor, device: Device, repair: bool) -> None:
    own = _own_pixels(request, pixels)
    out = CPU.empty(len(slots), *own.shape[1:]) if device.kernels else own[slots[0] :]
    request.damaged[slots] = decode_on_cpu(request.slide, request.level, request.tiles[slots], out.numpy(), repair)
    if device.kernels:
        own[upload(slots, device.memory)] = out.to(device.memory)


def _whiten_outside(request: TileRequest, pixels: torch.Tensor) -> None:
    """The padding of the last row and column of source tiles can hold anything."""
    geometry, own = request.slide.levels[request.level], _own_pixels(request, pixels)
    _, _, last_width, last_height = geometry.tile_box(geometry.rows * geometry.columns - 1)
    rows, columns = np.divmod(request.tiles, geometry.columns)
    outside, right, bottom = (
        upload(np.flatnonzero(marked), pixels.device)
        for marked in (request.tiles == OUTSIDE, columns == geometry.columns - 1, rows == geometry.rows - 1)
    )
    own[outside] = own[right, :, last_width:] = own[bottom, last_height:] = WHITE
