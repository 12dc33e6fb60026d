"""The compressed bytes of source tiles of any number of slides, read together."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.jpeg import TILE
from tilestream_kernels.runtime import scratch

from ...core.arrays import Indices
from ...core.devices import CPU, Device
from ...storage.block_cache import BlockCache
from ...storage.byte_ranges import ByteRanges
from ..tile_index import ELSEWHERE, UNSCANNED, unpack_places

if TYPE_CHECKING:
    from .layer import Layer

OUTSIDE = -1
"""Stands for any source tile beyond the level."""

# Kernels read whole words, and ahead of their use.
_PADDING = 32


@dataclass(frozen=True)
class TileRequest:
    """Source tiles, sorted by layer. A batch of random tiles has a thousand layers, so little is done for each."""

    layers: Sequence[Layer]
    layer_of: Indices
    tiles: Indices
    overhanging: Collection[int] = ()
    """The layers whose pixels past the level's edge will be used."""

    @cached_property
    def bounds(self) -> list[int]:
        """Where each layer's tiles start, and the last one's end."""
        return np.searchsorted(self.layer_of, np.arange(len(self.layers) + 1)).tolist()

    @cached_property
    def sides(self) -> Indices:
        """[tiles, 2] width and height."""
        return np.array([(layer.level.tile_width, layer.level.tile_height) for layer in self.layers])[self.layer_of]


@dataclass(frozen=True)
class StoredTiles:
    places: Indices
    """For each tile of the request, what its index says."""
    slots: Indices
    """The tiles of the request that were read."""
    table: NDArray[np.void]
    """A row of `TILE` for each of those. Its `pixels` is left to fill in."""
    data: torch.Tensor
    errors: dict[int, str]
    """By layer."""
    fetched_bytes: int


def read_stored(request: TileRequest, device: Device, cache: BlockCache | None = None) -> StoredTiles:
    places = np.full(len(request.tiles), ELSEWHERE)
    indexes = {number: layer.index for number, layer in enumerate(request.layers) if layer.index}
    for layer, (start, stop) in zip(request.layers, pairwise(request.bounds), strict=True):
        if layer.index:
            places[start:stop] = layer.index.places[request.tiles[start:stop]]
    places[request.tiles == OUTSIDE] = UNSCANNED
    slots, numbers = np.flatnonzero(places > 0), list(indexes)
    file_of = np.searchsorted(numbers, request.layer_of[slots])
    offsets, counts = unpack_places(places[slots])
    ranges = ByteRanges(offsets, counts, file_of)

    shared = b"".join([index.tables for index in indexes.values()])
    size = ranges.size + len(shared) + _PADDING
    data = scratch(size, CPU.memory, pinned=True) if device.is_cuda else CPU.empty(size)
    data.numpy()[ranges.size : -_PADDING] = np.frombuffer(shared, np.uint8)
    read = ranges.read([index.file for index in indexes.values()], data.numpy(), cache)

    facts = np.array([(len(index.tables), index.is_ycbcr) for index in indexes.values()], np.int64).reshape(-1, 2)
    table = np.empty(len(slots), TILE)
    table["start"], table["end"] = ranges.starts, ranges.starts + counts
    table["tables_end"] = (ranges.size + np.cumsum(facts[:, 0]))[file_of]
    table["tables_start"], table["ycbcr"] = table["tables_end"] - facts[file_of, 0], facts[file_of, 1]
    table["width"], table["height"] = request.sides[slots].T
    if read.errors:
        was_read = ~np.isin(file_of, list(read.errors))
        slots, table = slots[was_read], table[was_read]
    errors = {numbers[file]: error for file, error in read.errors.items()}
    return StoredTiles(places, slots, table, data, errors, read.fetched_bytes)
