"""From square windows on slides to pixels: which source tiles they need, decoded once, then cut."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels import cut as kernels
from tilestream_kernels.caches import jit
from tilestream_kernels.jpeg import coded_pixels
from tilestream_kernels.resample import Filter

from ..core.arrays import BoolArray, Indices
from ..core.devices import Device
from ..slides.decoding.decode import decode
from ..slides.decoding.layer import Layer
from ..slides.decoding.stored_tiles import OUTSIDE, TileRequest
from ..stain.transform import Transforms, unchanged
from ..storage.block_cache import BlockCache
from ..tiling.tissue.glass import Colour
from . import cpu_crop

_TILE_BITS = 40
_UNCHANGED = unchanged(1)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class CropSpec:
    """How windows are cut from one level of one slide. What lies beyond the level is white."""

    layer: Layer
    span: int
    background_cutoff: Colour
    transform: Transforms | None = None

    @cached_property
    def numbers(self) -> Indices:
        level = self.layer.level
        sizes = level.tile_width, level.tile_height, level.width, level.height
        return np.array([[self.span, *sizes, *self.background_cutoff]], np.int64)


_SPAN, _TILE_SIDES, _LEVEL_SIDES, _CUTOFF = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 8)


@dataclass(frozen=True)
class Windows:
    """Squares on any number of slides, in any order."""

    cuttings: Sequence[CropSpec]
    cutting_of: Indices
    positions: Indices
    """[N, 2] in their levels' pixels."""

    @classmethod
    def join(cls, groups: Sequence[tuple[CropSpec, Indices]]) -> Self:
        cuttings, positions = zip(*groups, strict=True)
        return cls(cuttings, np.repeat(np.arange(len(groups)), list(map(len, positions))), np.concatenate(positions))

    def subset(self, rows: slice) -> Self:
        return replace(self, cutting_of=self.cutting_of[rows], positions=self.positions[rows])

    @cached_property
    def numbers(self) -> Indices:
        return np.concatenate([cutting.numbers for cutting in self.cuttings])[self.cutting_of]

    @cached_property
    def extents(self) -> Indices:
        """[N, 2] how many columns and rows of source tiles lie under each window."""
        sides = self.numbers[:, _TILE_SIDES]
        return (self.positions % sides + self.numbers[:, _SPAN] - 1) // sides + 1

    def source_pixels(self) -> Indices:
        """What each window needs decoded, if it shares nothing."""
        return self.extents.prod(axis=1) * coded_pixels(*self.numbers[:, _TILE_SIDES].T)

    def source_tiles(self) -> tuple[Indices, Indices]:
        """Each source tile once, in order of first need, as keys that sort by cutting and tile.

        Then which of them lie under each window in turn, in row order.
        """
        sides = self.numbers[:, _TILE_SIDES]
        grids = -(-self.numbers[:, _LEVEL_SIDES] // sides)
        return _distinct(_list_keys(self.cutting_of, self.positions // sides, self.extents, grids))

    def request(self) -> tuple[TileRequest, Indices]:
        """As `source_tiles`, but sorted."""
        needed, uses = self.source_tiles()
        keys, slot_of = np.unique(needed, return_inverse=True)
        slots = slot_of[uses]
        overhangs = (self.positions < 0) | (self.positions + self.numbers[:, _SPAN] > self.numbers[:, _LEVEL_SIDES])
        layer_of, tiles = np.divmod(keys, 1 << _TILE_BITS)
        overhanging = np.unique(self.cutting_of[overhangs.any(axis=1)]).tolist()
        return TileRequest([cutting.layer for cutting in self.cuttings], layer_of, tiles + OUTSIDE, overhanging), slots


@dataclass(frozen=True)
class Rendered:
    images: torch.Tensor
    background: NDArray[np.float64]
    """Each window's share of glass-like pixels."""
    damaged: BoolArray
    source_tiles: Indices
    """How many were decoded for each cutting."""
    declined_tiles: Indices
    errors: dict[int, str]
    """Why a cutting's slide could not be read."""
    fetched_bytes: int


def render(windows: Windows, size: int, filter: Filter, device: Device, cache: BlockCache | None = None) -> Rendered:
    request, slots = windows.request()
    decoded = decode(request, device, cache)

    table, numbers, counts = np.zeros(len(windows.positions), kernels.WINDOW), windows.numbers, windows.extents.prod(1)
    table["x"], table["y"] = (windows.positions % numbers[:, _TILE_SIDES]).T
    table["tile_width"], table["tile_height"] = numbers[:, _TILE_SIDES].T
    table["span"], table["cutoff"] = numbers[:, _SPAN].ravel(), numbers[:, _CUTOFF]
    table["sources"], table["columns"] = np.cumsum(counts) - counts, windows.extents[:, 0]
    cuts = kernels.Cuts.of(table, decoded.starts[slots], size, filter, _transforms(windows))
    images, background = (kernels.cut if device.kernels else cpu_crop.cut)(decoded.pixels, cuts)

    damaged = np.logical_or.reduceat(decoded.damaged[slots], table["sources"])
    declined = np.bincount(request.layer_of[decoded.declined], minlength=len(windows.cuttings))
    shares = background.cpu().numpy() / size**2
    return Rendered(images, shares, damaged, np.diff(request.bounds), declined, decoded.errors, decoded.fetched_bytes)


def _transforms(windows: Windows) -> Transforms | None:
    rows = [cutting.transform for cutting in windows.cuttings]
    if all(row is None for row in rows):
        return None
    return np.concatenate([_UNCHANGED if row is None else row for row in rows])[windows.cutting_of]


@jit()
def _list_keys(cutting_of: Indices, firsts: Indices, extents: Indices, grids: Indices) -> Indices:
    keys, at = np.empty((extents[:, 0] * extents[:, 1]).sum(), np.int64), 0
    for window in range(len(firsts)):
        (left, top), (across, down), (columns, rows) = firsts[window], extents[window], grids[window]
        for row in range(top, top + down):
            for column in range(left, left + across):
                tile = row * columns + column if 0 <= row < rows and 0 <= column < columns else OUTSIDE
                keys[at], at = (cutting_of[window] << _TILE_BITS) + tile - OUTSIDE, at + 1
    return keys


@jit()
def _distinct(keys: Indices) -> tuple[Indices, Indices]:
    """`np.unique` with its inverse, but in order of appearance. It hashes, as a window may have a hundred keys."""
    bits = int(np.log2(len(keys) + 1)) + 2
    table, found, inverse, count = np.full(1 << bits, -1, np.int32), np.empty_like(keys), np.empty_like(keys), 0
    for at, key in enumerate(keys):
        place = np.int64(np.uint64(key) * _GOLDEN >> np.uint64(64 - bits))
        while table[place] >= 0 and found[table[place]] != key:
            place = (place + 1) & (len(table) - 1)
        if table[place] < 0:
            table[place], found[count], count = count, key, count + 1
        inverse[at] = table[place]
    return found[:count], inverse
