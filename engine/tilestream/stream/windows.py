"""Renders square windows on slides: it lists the source tiles under them, decodes each once, and crops."""

from collections.abc import Sequence
from dataclasses import dataclass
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
from ..core.devices import Device, Download
from ..slides.decoding.cpu import Layer
from ..slides.decoding.decode import OUTSIDE, Decoding, StoredTiles, TileRequest, read_stored
from ..stain.vahadane import Transforms, identity_transforms
from ..storage.byte_ranges import ReadCache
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
        """One row of a table, whose columns `_SPAN` and the constants beside it name."""
        level = self.layer.level
        sizes = level.tile_width, level.tile_height, level.width, level.height
        return np.array([[self.span, *sizes, self.focus_step, *self.background_cutoff]], np.int64)


_SPAN, _TILE_WIDTH, _TILE_HEIGHT, _WIDTH, _HEIGHT, _FOCUS_STEP, _CUTOFF = range(7)


@dataclass(frozen=True)
class SourceTiles:
    """The source tiles under some windows."""

    keys: Indices
    """The distinct tiles in order of first use. Keys sort by spec, and then by tile number."""
    uses: Indices
    """Indices into `keys`: the tiles under each window in row order, window after window."""
    ends: Indices
    """For each window, where its `uses` end."""
    totals: Indices
    """For each window, the number of distinct tiles under it and the windows before it."""

    def first(self, windows: int) -> "SourceTiles":
        last = windows - 1
        return SourceTiles(
            self.keys[: self.totals[last]], self.uses[: self.ends[last]], self.ends[:windows], self.totals[:windows]
        )

    @classmethod
    def join(cls, groups: Sequence["SourceTiles"]) -> "SourceTiles":
        """Each group must belong to windows with a single spec."""
        if len(groups) == 1:
            return groups[0]
        shifted, keys, uses = [], 0, 0
        for spec, own in enumerate(groups):
            shifted.append((own.keys + (spec << _TILE_BITS), own.uses + keys, own.ends + uses, own.totals + keys))
            keys, uses = keys + len(own.keys), uses + len(own.uses)
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))


@dataclass(frozen=True)
class Windows:
    """Squares on any number of slides, in any order."""

    specs: Sequence[CropSpec]
    spec_of: Indices
    positions: Indices
    """[N, 2] in their levels' pixels."""
    known_sources: SourceTiles | None = None
    """The result of `source_tiles`, if the caller has it already."""

    @classmethod
    def join(cls, groups: Sequence[tuple[CropSpec, Indices]], known_sources: SourceTiles | None = None) -> Self:
        specs, positions = zip(*groups, strict=True)
        spec_of = np.repeat(np.arange(len(groups)), list(map(len, positions)))
        return cls(specs, spec_of, np.concatenate(positions), known_sources)

    def subset(self, rows: slice) -> Self:
        return type(self)(self.specs, self.spec_of[rows], self.positions[rows])

    @cached_property
    def parameters(self) -> Indices:
        """A row for each spec."""
        return np.concatenate([spec.parameters for spec in self.specs])

    def source_pixels(self) -> Indices:
        """The pixels to decode for each window, if it shares no source tile with another."""
        each = coded_pixels(self.parameters[:, _TILE_WIDTH], self.parameters[:, _TILE_HEIGHT])
        return _count_sources(self.parameters, self.spec_of, self.positions) * each[self.spec_of]

    def source_tiles(self) -> SourceTiles:
        return self.known_sources or SourceTiles(*_list_sources(self.parameters, self.spec_of, self.positions))

    def request(self) -> tuple[TileRequest, Indices]:
        """Return the distinct source tiles as the decoder takes them, and the indices of those under each window."""
        sources = self.source_tiles()
        layer_of, tiles, slots = _in_order(sources.keys, sources.uses, sources.keys.argsort())
        overhanging = _overhanging_specs(self.parameters, self.spec_of, self.positions).tolist()
        return TileRequest([spec.layer for spec in self.specs], layer_of, tiles, overhanging), slots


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


@dataclass(frozen=True)
class CompressedWindows:
    """Windows whose source tiles have been read. Making one waits for storage, but not for a GPU."""

    windows: Windows
    request: TileRequest
    slots: Indices
    stored: StoredTiles

    @classmethod
    def read(cls, windows: Windows, device: Device, cache: ReadCache | None = None) -> Self:
        request, slots = windows.request()
        return cls(windows, request, slots, read_stored(request, device, cache))


def render(
    windows: Windows | CompressedWindows, size: int, filter: Filter, device: Device, cache: ReadCache | None = None
) -> Rendered:
    """Decode and crop on the current stream. This waits for a GPU once, unless a tile has to be decoded on the CPU."""
    read = CompressedWindows.read(windows, device, cache) if isinstance(windows, Windows) else windows
    windows, request, slots = read.windows, read.request, read.slots
    decoding = Decoding(request, read.stored, device)
    decoded, table = decoding.decoded, np.zeros(len(windows.positions), kernels.WINDOW)
    _fill_crop_table(windows.parameters, windows.spec_of, windows.positions, table)
    crop_table = kernels.CropTable.of(table, decoded.starts[slots], size, filter, _transforms(windows))

    def crop() -> tuple[torch.Tensor, Indices, NDArray[np.float64]]:
        cropped = (kernels.crop if device.kernels else cpu_crop.crop)(decoded.pixels, crop_table)
        background, focus_sums = Download(cropped.background), Download(cropped.focus_sums)
        # The last copy is awaited first. By then the stream has finished everything before it.
        return cropped.images, focus_sums.result().numpy(), background.result().numpy() / size**2

    # The kernels nearly always decode every tile, so the crop does not wait for their statuses.
    images, focus_sums, background = crop()
    if decoding.finish():
        del images  # The second crop can then reuse their memory.
        images, focus_sums, background = crop()
    damaged = np.zeros(len(table), bool)
    if decoded.damaged.any():
        damaged = np.logical_or.reduceat(decoded.damaged[slots], table["sources"])
    return Rendered(
        images=images,
        background=background,
        focus=focus_scores(focus_sums, kernels.focus_samples(table), background > MAX_BACKGROUND),
        damaged=damaged,
        source_tiles=np.diff(request.bounds),
        fallback_tiles=np.bincount(request.layer_of[decoded.fell_back], minlength=len(windows.specs)),
        errors=decoded.errors,
        fetched_bytes=decoded.fetched_bytes,
    )


def _transforms(windows: Windows) -> Transforms | None:
    rows = [spec.transform for spec in windows.specs]
    if all(row is None for row in rows):
        return None
    return np.concatenate([_IDENTITY if row is None else row for row in rows]).take(windows.spec_of, axis=0)


# The loops below are compiled because NumPy would take and release the GIL for every step.


@jit(inline="always")
def _tile_range(start: int, span: int, side: int) -> tuple[int, int]:
    """Along one axis, the first source tile under a window and the one after the last."""
    return start // side, (start + span - 1) // side + 1


@jit()
def _count_sources(parameters: Indices, spec_of: Indices, positions: Indices) -> Indices:
    counts = np.empty(len(positions), np.int64)
    for window, spec in enumerate(spec_of):
        left, right = _tile_range(positions[window, 0], parameters[spec, _SPAN], parameters[spec, _TILE_WIDTH])
        top, bottom = _tile_range(positions[window, 1], parameters[spec, _SPAN], parameters[spec, _TILE_HEIGHT])
        counts[window] = (right - left) * (bottom - top)
    return counts


@jit()
def _list_sources(
    parameters: Indices, spec_of: Indices, positions: Indices
) -> tuple[Indices, Indices, Indices, Indices]:
    """The fields of `SourceTiles`."""
    ends = _count_sources(parameters, spec_of, positions).cumsum()
    keys, at = np.empty(ends[-1] if len(ends) else 0, np.int64), 0
    for window, spec in enumerate(spec_of):
        span, tile_width, tile_height, width, height = parameters[spec, :_FOCUS_STEP]
        left, right = _tile_range(positions[window, 0], span, tile_width)
        top, bottom = _tile_range(positions[window, 1], span, tile_height)
        columns, rows = -(-width // tile_width), -(-height // tile_height)
        for row in range(top, bottom):
            for column in range(left, right):
                tile = row * columns + column if 0 <= row < rows and 0 <= column < columns else OUTSIDE
                keys[at], at = (spec << _TILE_BITS) + tile - OUTSIDE, at + 1
    distinct, uses = _distinct(keys)
    totals, total, start = np.empty_like(ends), 0, 0
    for window, end in enumerate(ends):
        for at in range(start, end):
            total = max(total, uses[at] + 1)
        totals[window], start = total, end
    return distinct, uses, ends, totals


@jit()
def _in_order(keys: Indices, uses: Indices, order: Indices) -> tuple[Indices, Indices, Indices]:
    """Put the keys in this order. Returns their specs, their tile numbers, and `uses` as indices into those."""
    specs, tiles, slot_of = np.empty_like(keys), np.empty_like(keys), np.empty_like(keys)
    for slot, at in enumerate(order):
        specs[slot], tiles[slot] = keys[at] >> _TILE_BITS, (keys[at] & ((1 << _TILE_BITS) - 1)) + OUTSIDE
        slot_of[at] = slot
    return specs, tiles, slot_of[uses]


@jit()
def _overhanging_specs(parameters: Indices, spec_of: Indices, positions: Indices) -> Indices:
    """The specs that have a window which is partly outside the level."""
    overhangs = np.zeros(len(parameters), np.bool_)
    for window, spec in enumerate(spec_of):
        x, y, span = positions[window, 0], positions[window, 1], parameters[spec, _SPAN]
        if min(x, y) < 0 or x + span > parameters[spec, _WIDTH] or y + span > parameters[spec, _HEIGHT]:
            overhangs[spec] = True
    return np.flatnonzero(overhangs)


@jit()
def _fill_crop_table(parameters: Indices, spec_of: Indices, positions: Indices, table: NDArray[np.void]) -> None:
    sources = 0
    for window, spec in enumerate(spec_of):
        row, x, y = table[window], positions[window, 0], positions[window, 1]
        span, width, height = parameters[spec, _SPAN], parameters[spec, _TILE_WIDTH], parameters[spec, _TILE_HEIGHT]
        (left, right), (top, bottom) = _tile_range(x, span, width), _tile_range(y, span, height)
        row["x"], row["y"], row["span"] = x - left * width, y - top * height, span
        row["tile_width"], row["tile_height"], row["focus_step"] = width, height, parameters[spec, _FOCUS_STEP]
        row["sources"], row["columns"] = sources, right - left
        for channel in range(3):
            row["cutoff"][channel] = parameters[spec, _CUTOFF + channel]
        sources += (right - left) * (bottom - top)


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
