"""Divides the decoding among the GPU's memory, warps and thread blocks."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..jpeg import Status
from .jit import Allocate, Row, Table, ceil_shift, compiled, fields, helper

# Memory

# `enum Storage` in wavelet.cu. A band with no coding passes takes no memory, and most others fit in 16 bits.
_EMPTY, _SHORT, _FLOAT, _SYNTHESISED = range(4)
_SHORT_PLANES = 14
_ALIGNMENT = 32

# Consecutive tiles that are decoded together. Synthesised bands reuse the code-blocks' scratch memory.
_ROUND = fields(first="i8", end="i8", coefficient_bytes="i8", synthesised_bytes="i8", scratch_bytes="i8")

# A round ends with the tile that takes it past this much for the whole batch. headers.py limits a single tile.
_FREE_BYTES, _BYTES_PER_PIXEL = 32 << 20, 16


def plan_rounds(frames: Table, bands: Table, blocks: Table) -> Table:
    """Give each band a place in GPU memory, and split a batch that would need too much memory into rounds."""
    rounds = np.zeros(len(frames) + 1, _ROUND)
    return rounds[: _plan_rounds(frames, bands, blocks, _FREE_BYTES, _BYTES_PER_PIXEL, rounds)]


@compiled
def _plan_rounds(frames: Table, bands: Table, blocks: Table, budget: int, bytes_per_pixel: int, rounds: Table) -> int:
    for frame in frames:
        if frame.status == Status.DECODED:
            budget += bytes_per_pixel * frame.width * frame.height

    count = 0
    for i in range(len(frames)):
        frame, current = frames[i], rounds[count]
        current.end = i + 1
        if frame.status == Status.DECODED:
            _add_tile(frame, bands, blocks[frame.first_coded : frame.end_coded], current)
        needed = current.coefficient_bytes + max(current.scratch_bytes, current.synthesised_bytes)
        if needed > budget or current.end == len(frames):
            count += 1
            rounds[count].first = current.end
    return count


@helper
def _add_tile(frame: Row, bands: Table, blocks: Table, current: Row) -> None:
    for component in range(3):
        for index in range(frame.bands[component], frame.bands[component + 1]):
            band = bands[index]
            if index > frame.bands[component] and not index & 3:
                band.storage, band.samples = _SYNTHESISED, current.synthesised_bytes
                current.synthesised_bytes += _band_bytes(band)
            else:
                planes = band.occupied_planes
                band.storage = _FLOAT if planes > _SHORT_PLANES else _SHORT if planes else _EMPTY
                band.samples = current.coefficient_bytes
                current.coefficient_bytes += _band_bytes(band)
    for block in blocks:
        band = bands[block.band]
        block.sample_bytes = _sample_bytes(band)
        block.samples = band.samples + block.samples * block.sample_bytes
        current.scratch_bytes += 8 * scratch_words(block.width, block.height, block.passes)


@helper
def _sample_bytes(band: Row) -> int:
    return 0 if band.storage == _EMPTY else 2 if band.storage == _SHORT else 4


@helper
def _band_bytes(band: Row) -> int:
    return (band.width * band.height * _sample_bytes(band) + _ALIGNMENT - 1) & -_ALIGNMENT


# Warps

# `struct Warp` in blocks.cu. Its sides and passes are the largest among its lanes.
WARP = fields(scratch="i8", first="i4", lanes="i1", width="i1", height="i1", passes="i1")

LANES = 32
WARP_BYTES = 65536
"""A warp takes fewer code-blocks if their bytes would exceed this, because a batch waits for its slowest warp."""

_STATE_ARRAYS = 4
_KEYS = 1 << 14


class Warps(NamedTuple):
    blocks: Table
    warps: Table
    """Slowest first."""
    scratch_bytes: int


def assign_warps(blocks: Table, allocate: Allocate) -> Warps:
    """A warp is as slow as its slowest lane, so code-blocks of similar shape and length are grouped together."""
    count = len(blocks)
    sorted_blocks, warps = allocate(count, blocks.dtype), allocate(2 * count, WARP)
    work, places = allocate(4 * count, np.int32).reshape(4, count), np.empty(_KEYS, np.int32)
    used, words = _assign_warps(blocks, WARP_BYTES, sorted_blocks, warps[:count], warps[count:], work, places)
    return Warps(sorted_blocks, warps[:used], 8 * words)


@helper
def scratch_words(width: int, height: int, passes: int) -> int:
    """A word for each 8 x 4 samples, in each array of state and each bit-plane."""
    return ceil_shift(width, 3) * ceil_shift(height, 2) * (_STATE_ARRAYS + (passes + 4) // 3)


@compiled
def _assign_warps(
    blocks: Table, warp_bytes: int, sorted_blocks: Table, warps: Table, unsorted: Table, work: Table, places: Table
) -> tuple[int, int]:
    """Returns the number of warps, and of words in their scratch memory."""
    lengths, shapes, order, spare = work[0], work[1], work[2], work[3]
    count = len(blocks)
    for i in range(count):
        block = blocks[i]
        lengths[i] = min(block.length, _KEYS - 1)
        # Groups across, stripes down, then passes.
        shapes[i] = (block.width - 1) >> 3 << 11 | (block.height - 1) >> 2 << 7 | block.passes
        order[i] = i
    _sort_descending(order, lengths, spare, places)
    _sort_descending(spare, shapes, order, places)
    for i in range(count):
        sorted_blocks[i] = blocks[order[i]]

    used = words = first = 0
    while first < count:
        warp, total, longest = unsorted[used], 0, 0
        warp.scratch, warp.first = words, first
        warp.lanes = warp.width = warp.height = warp.passes = 0
        for block in sorted_blocks[first : min(first + LANES, count)]:
            total += block.length
            if warp.lanes and total > warp_bytes:
                break
            warp.width, warp.height = max(warp.width, block.width), max(warp.height, block.height)
            warp.passes, longest = max(warp.passes, block.passes), max(longest, block.length)
            warp.lanes += 1
        # Whole 32-byte sectors, so that a full warp's words take no more of them than they must.
        words += (warp.lanes * scratch_words(warp.width, warp.height, warp.passes) + 3) & -4
        lengths[used], spare[used] = min(longest, _KEYS - 1), used
        first += warp.lanes
        used += 1
    _sort_descending(spare[:used], lengths, order, places)
    for i in range(used):
        warps[i] = unsorted[order[i]]
    return used, words


@helper
def _sort_descending(items: Table, keys: Table, out: Table, places: Table) -> None:
    """A stable counting sort of `items`, which index `keys`."""
    for key in range(_KEYS):
        places[key] = 0
    for item in items:
        places[keys[item]] += 1
    place = 0
    for key in range(_KEYS - 1, -1, -1):
        places[key], place = place, place + places[key]
    for item in items:
        out[places[keys[item]]] = item
        places[keys[item]] += 1


# Patches

# `struct Patch` in wavelet.cu.
PATCH = fields(pixels="i8", bands="3i4", x="i2", y="i2", shift_x="i1", shift_y="i1", colour="i1")

_WIDTH_BITS, _HEIGHT_BITS = 6, 5
_DEPTHS = 32


class Patches(NamedTuple):
    patches: Table
    levels: list[tuple[int, int]]
    """The first patch and the number of patches at each depth, from the pixels down."""


def list_patches(tiles: Table, frames: Table, allocate: Allocate) -> Patches:
    """Divide every level of every image into patches, one for each thread block of wavelet.cu."""
    places = np.zeros(_DEPTHS + 1, np.int64)
    _count_patches(frames, places)
    levels = [(first, end - first) for first, end in pairwise(places.tolist()) if end > first]
    patches = allocate(places[-1], PATCH)
    _fill_patches(tiles, frames, places, patches)
    return Patches(patches, levels)


@compiled
def _count_patches(frames: Table, places: Table) -> None:
    for frame in frames:
        for depth in range(_depths(frame)):
            across, down = _grid(frame, depth)
            places[depth + 1] += across * down
    for depth in range(_DEPTHS):
        places[depth + 1] += places[depth]


@compiled
def _fill_patches(tiles: Table, frames: Table, places: Table, patches: Table) -> None:
    for i in range(len(frames)):
        frame = frames[i]
        for depth in range(_depths(frame)):
            across, down = _grid(frame, depth)
            for row in range(down):
                for column in range(across):
                    patch = patches[places[depth]]
                    patch.pixels, patch.x, patch.y = tiles[i].pixels, column << _WIDTH_BITS, row << _HEIGHT_BITS
                    patch.shift_x, patch.shift_y, patch.colour = frame.shift_x, frame.shift_y, frame.colour
                    for component in range(3):
                        first = frame.bands[component + 1] - 4 * (depth + 1)
                        patch.bands[component] = first if first >= frame.bands[component] else -1
                    places[depth] += 1


@helper
def _depths(frame: Row) -> int:
    return max(frame.levels[0], frame.levels[1], frame.levels[2], 1) if frame.status == Status.DECODED else 0


@helper
def _grid(frame: Row, depth: int) -> tuple[int, int]:
    return ceil_shift(frame.width, depth + _WIDTH_BITS), ceil_shift(frame.height, depth + _HEIGHT_BITS)
