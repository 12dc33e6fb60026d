"""Renders square windows on slides: it lists the source tiles under them, decodes each once, and crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels import crop as kernels
from tilestream_kernels.caches import jit
from tilestream_kernels.crop import Filter
from tilestream_kernels.jpeg import coded_pixels

from ..core.arrays import BoolArray, Indices
from ..core.devices import Device
from ..slides.decoding.decode import decode
from ..slides.decoding.layer import Layer
from ..slides.decoding.stored_tiles import OUTSIDE, TileRequest
from ..stain.vahadane import Transforms, identity_transforms
from ..storage.block_cache import BlockCache
from ..tiling.settings import MAX_BACKGROUND
from ..tiling.tissue.features import Colour
from . import cpu_crop
from .focus import Scores, focus_scores

_TILE_BITS = 40
_IDENTITY = identity_transforms(1)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class CropSpec:
    """How windows are cropped from one level of one slide. Pixels outside the level are white."""

    layer: Layer
    span: int
    background_cutoff: Colour
    transform: Transforms | None = None
    focus_step: int = 0
    """From `focus.focus_step`. With 0, the windows get no focus score."""

    @cached_property
    def parameters(self) -> Indices:
        """One row of a table, whose columns `_SPAN` and the slices beside it name."""
        level = self.layer.level
        sizes = level.tile_width, level.tile_height, level.width, level.height
        return np.array([[self.span, *sizes, *self.background_cutoff, self.focus_step]], np.int64)


_SPAN, _TILE_SIDES, _LEVEL_SIDES, _CUTOFF = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 8)
_FOCUS_STEP = 8


@dataclass(frozen=True)
class Windows:
    """Squares on any number of slides, in any order."""

    specs: Sequence[CropSpec]
    spec_of: Indices
    positions: Indices
    """[N, 2] in their levels' pixels."""

    @classmethod
    def join(cls, groups: Sequence[tuple[CropSpec, Indices]]) -> Self:
        specs, positions = zip(*groups, strict=True)
        return cls(specs, np.repeat(np.arange(len(groups)), list(map(len, positions))), np.concatenate(positions))

    def subset(self, rows: slice) -> Self:
        return replace(self, spec_of=self.spec_of[rows], positions=self.positions[rows])

    @cached_property
    def parameters(self) -> Indices:
        return np.concatenate([spec.parameters for spec in self.specs])[self.spec_of]

    @cached_property
    def extents(self) -> Indices:
        """[N, 2] how many columns and rows of source tiles lie under each window."""
        sides = self.parameters[:, _TILE_SIDES]
        return (self.positions % sides + self.parameters[:, _SPAN] - 1) // sides + 1

    def source_pixels(self) -> Indices:
        """The pixels to decode for each window, if it shares no source tile with another."""
        return self.extents.prod(axis=1) * coded_pixels(*self.parameters[:, _TILE_SIDES].T)

    def source_tiles(self) -> tuple[Indices, Indices]:
        """Return the distinct source tiles in order of first use, and the indices of those under each window.

        The tiles are keys that sort by spec and tile number. The indices are in row order, window after window.
        """
        sides = self.parameters[:, _TILE_SIDES]
        grids = -(-self.parameters[:, _LEVEL_SIDES] // sides)
        return _distinct(_list_keys(self.spec_of, self.positions // sides, self.extents, grids))

    def request(self) -> tuple[TileRequest, Indices]:
        """Like `source_tiles`, but with the tiles sorted as the decoder takes them."""
        needed, uses = self.source_tiles()
        keys, slot_of = np.unique(needed, return_inverse=True)
        slots = slot_of[uses]
        overhangs = (self.positions < 0) | (
            self.positions + self.parameters[:, _SPAN] > self.parameters[:, _LEVEL_SIDES]
        )
        layer_of, tiles = np.divmod(keys, 1 << _TILE_BITS)
        overhanging = np.unique(self.spec_of[overhangs.any(axis=1)]).tolist()
        return TileRequest([spec.layer for spec in self.specs], layer_of, tiles + OUTSIDE, overhanging), slots


@dataclass(frozen=True)
class Rendered:
    images: torch.Tensor
    background: NDArray[np.float64]
    """The fraction of each window's pixels that are background."""
    focus: Scores
    damaged: BoolArray
    source_tiles: Indices
    """The number of source tiles that were decoded for each spec."""
    fallback_tiles: Indices
    errors: dict[int, str]
    """For each spec whose slide could not be read, the reason."""
    fetched_bytes: int


def render(windows: Windows, size: int, filter: Filter, device: Device, cache: BlockCache | None = None) -> Rendered:
    request, slots = windows.request()
    decoded = decode(request, device, cache)

    table, parameters, counts = (
        np.zeros(len(windows.positions), kernels.WINDOW),
        windows.parameters,
        windows.extents.prod(1),
    )
    table["x"], table["y"] = (windows.positions % parameters[:, _TILE_SIDES]).T
    table["tile_width"], table["tile_height"] = parameters[:, _TILE_SIDES].T
    table["span"], table["cutoff"] = parameters[:, _SPAN].ravel(), parameters[:, _CUTOFF]
    table["sources"], table["columns"] = np.cumsum(counts) - counts, windows.extents[:, 0]
    table["focus_step"] = parameters[:, _FOCUS_STEP]
    crop = kernels.crop if device.kernels else cpu_crop.crop
    cropped = crop(
        decoded.pixels, kernels.CropTable.of(table, decoded.starts[slots], size, filter, _transforms(windows))
    )

    background = cropped.background.cpu().numpy() / size**2
    return Rendered(
        images=cropped.images,
        background=background,
        focus=focus_scores(cropped.focus_sums.cpu().numpy(), kernels.focus_samples(table), background > MAX_BACKGROUND),
        damaged=np.logical_or.reduceat(decoded.damaged[slots], table["sources"]),
        source_tiles=np.diff(request.bounds),
        fallback_tiles=np.bincount(request.layer_of[decoded.declined], minlength=len(windows.specs)),
        errors=decoded.errors,
        fetched_bytes=decoded.fetched_bytes,
    )


def _transforms(windows: Windows) -> Transforms | None:
    rows = [spec.transform for spec in windows.specs]
    if all(row is None for row in rows):
        return None
    return np.concatenate([_IDENTITY if row is None else row for row in rows])[windows.spec_of]


@jit()
def _list_keys(spec_of: Indices, firsts: Indices, extents: Indices, grids: Indices) -> Indices:
    keys, at = np.empty((extents[:, 0] * extents[:, 1]).sum(), np.int64), 0
    for window in range(len(firsts)):
        (left, top), (across, down), (columns, rows) = firsts[window], extents[window], grids[window]
        for row in range(top, top + down):
            for column in range(left, left + across):
                tile = row * columns + column if 0 <= row < rows and 0 <= column < columns else OUTSIDE
                keys[at], at = (spec_of[window] << _TILE_BITS) + tile - OUTSIDE, at + 1
    return keys


@jit()
def _distinct(keys: Indices) -> tuple[Indices, Indices]:
    """`np.unique` with its inverse, but in order of appearance. It hashes, as a window may have a hundred keys."""
    bits = int(np.log2(len(keys) + 1)) + 2
    table, found, inverse, count = np.full(1 << bits, -1, np.int32), np.empty_like(keys), np.empty_like(keys), 0
    for at, key in enumerate(keys):
        place = np.int64(np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(64 - bits))
        while table[place] >= 0 and found[table[place]] != key:
            place = (place + 1) & (len(table) - 1)
        if table[place] < 0:
            table[place], found[count], count = count, key, count + 1
        inverse[at] = table[place]
    return found[:count], inverse
