"""Reads the source tiles of any number of slides together, and decodes them into one buffer on the device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.jpeg import TILE, Status, decode_jpeg
from tilestream_kernels.jpeg2000 import decode_jpeg2000
from tilestream_kernels.runtime import upload

from ...core import forks
from ...core.arrays import BoolArray, Indices, Pixels
from ...core.devices import CPU, Device, Download
from ...core.errors import SlideError, one_line
from ...core.threads import run_in_threads
from ...storage.byte_ranges import ByteRanges, ReadCache
from ..reader import ELSEWHERE, UNSCANNED, WHITE, Codec, DamagedTileError, unpack_places
from .cpu import Layer, decode_on_cpu, decode_stored, place
from .jpeg import decode_stack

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
    def sizes(self) -> Indices:
        """The bytes of each tile's pixels."""
        return np.array([layer.level.tile_bytes for layer in self.layers], np.int64)[self.layer_of]


@dataclass(frozen=True)
class StoredTiles:
    places: Indices
    """For each tile of the request, what its index says."""
    slots: Indices
    """The tiles of the request that were read."""
    table: NDArray[np.void]
    """A row of `TILE` for each tile that was read. The caller fills in the field `pixels`."""
    data: torch.Tensor
    errors: dict[int, str]
    """Why a layer could not be read, by its number."""
    fetched_bytes: int


@forks.reading
def read_stored(request: TileRequest, device: Device, cache: ReadCache | None = None) -> StoredTiles:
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
    data = device.staging_buffer(size)
    data.numpy()[ranges.size : -_PADDING] = np.frombuffer(shared, np.uint8)
    read = ranges.read([index.file for index in indexes.values()], data.numpy(), cache)

    rows, tables_start = [], ranges.size
    for number, index in indexes.items():
        level, tables_end = request.layers[number].level, tables_start + len(index.tables)
        rows.append((0, 0, tables_start, tables_end, level.tile_width, level.tile_height, index.is_ycbcr, 0))
        tables_start = tables_end
    table = np.array(rows, TILE).take(file_of)
    table["start"], table["end"] = ranges.starts, ranges.starts + counts
    if read.errors:
        was_read = ~np.isin(file_of, list(read.errors))
        slots, table = slots[was_read], table[was_read]
    errors = {numbers[file]: error for file, error in read.errors.items()}
    return StoredTiles(places, slots, table, data, errors, read.fetched_bytes)


Launch = Callable[[Pixels, torch.Tensor, NDArray[np.void], torch.Tensor], torch.Tensor | NDArray[np.int32]]
"""Takes the bytes on the host and on the device, the table of tiles and the output, and returns statuses."""

_KERNELS: dict[Codec, Launch] = {
    "jpeg": lambda _host, data, tiles, pixels: decode_jpeg(data, tiles, pixels),
    "jpeg2000": decode_jpeg2000,
}


@dataclass(frozen=True)
class Decoded:
    """The arrays have a row for each tile of the request."""

    pixels: torch.Tensor
    """The tiles as interleaved RGB, one after another. Unscanned and damaged ones are white."""
    starts: Indices
    damaged: BoolArray
    fell_back: BoolArray
    """The tiles that fell back from the kernels to the CPU."""
    errors: dict[int, str]
    """Why a layer could not be read. Its pixels may be anything, and it spoils no other."""
    fetched_bytes: int


def decode(request: TileRequest, device: Device, cache: ReadCache | None = None, repair: bool = False) -> Decoded:
    """With `repair`, a damaged tile is drawn from the next finer level."""
    decoding = Decoding(request, read_stored(request, device, cache), device, repair)
    decoding.finish()
    return decoding.decoded


class Decoding:
    """Queues the kernels on the current stream without waiting, so that more work can be queued behind them.

    `decoded` is complete after `finish`, which must be called on the same stream.
    """

    def __init__(self, request: TileRequest, stored: StoredTiles, device: Device, repair: bool = False) -> None:
        self._request, self._stored, self._device, self._repair = request, stored, device, repair
        ends = np.cumsum(request.sizes)
        damaged, fell_back = np.zeros((2, len(ends)), bool)
        pixels = device.empty(int(ends[-1]) if len(ends) else 0)
        self.decoded = Decoded(pixels, ends - request.sizes, damaged, fell_back, stored.errors, stored.fetched_bytes)
        self._statuses = self._launch() if device.kernels else []
        left = np.ones(len(ends), bool)
        if device.kernels:
            left[stored.slots] = False
        self._complete_on_cpu(left)

    def finish(self) -> bool:
        """Wait for the kernels, and decode on the CPU what they could not. Returns whether that changed any pixels."""
        fell_back = self.decoded.fell_back
        for slots, statuses in self._statuses:
            fell_back[slots] = statuses.result().numpy() != Status.DECODED
        if not fell_back.any():
            return False
        self._complete_on_cpu(fell_back)
        return True

    def _launch(self) -> list[tuple[Indices, Download]]:
        """One launch for each codec. Returns its tiles and their statuses."""
        request, stored, pixels = self._request, self._stored, self.decoded.pixels
        stored.table["pixels"] = self.decoded.starts[stored.slots]
        data = stored.data.to(pixels.device, non_blocking=True)
        codecs = [layer.index.codec if layer.index else None for layer in request.layers]
        launched, present = [], [codec for codec in _KERNELS if codec in codecs]
        for codec in present:
            slots, table = stored.slots, stored.table
            if len(present) > 1:
                own = np.array([each == codec for each in codecs])[request.layer_of[slots]]
                slots, table = slots[own], table[own]
            if len(slots):
                statuses = _KERNELS[codec](stored.data.numpy(), data, table, pixels)
                launched.append((slots, Download(torch.as_tensor(statuses))))
        return launched

    def _complete_on_cpu(self, left: BoolArray) -> None:
        """The CPU decodes in place, or beside the kernels into a buffer of its own."""
        request, stored, device, decoded = self._request, self._stored, self._device, self.decoded
        if left.any():
            host = CPU.empty(int(request.sizes[left].sum())) if device.kernels else decoded.pixels
            host_starts = np.cumsum(np.where(left, request.sizes, 0)) - request.sizes
            _decode_left(request, stored, left, host.numpy(), host_starts, decoded.damaged)
            unfinished = left if device.kernels else decoded.damaged | (stored.places <= UNSCANNED)
            for number, slots in _by_layer(request, left, unfinished):
                out = _tiles_at(host, host_starts[slots[0]], len(slots), request, number)
                _finish_layer(request, number, slots, stored.places[slots], out.numpy(), decoded, self._repair)
                if device.kernels:
                    own = upload(slots - request.bounds[number], device.memory)
                    _layer_pixels(request, number, decoded)[own] = out.to(device.memory)
        for number in request.overhanging:
            _whiten_padding(request, number, decoded)


def _decode_left(
    request: TileRequest, stored: StoredTiles, left: BoolArray, host: Pixels, starts: Indices, damaged: BoolArray
) -> None:
    wanted, data = left[stored.slots], stored.data.numpy()
    wanted &= ~_decode_restart_intervals(request, stored, wanted, host, starts)
    slots, table = stored.slots[wanted], stored.table[wanted]
    columns = slots, request.layer_of[slots], request.tiles[slots], starts[slots], table["start"], table["end"]
    rows, view = np.column_stack(columns).tolist(), data.data

    def decode_slice(first: int, stop: int) -> None:
        for slot, number, tile, at, start, end in rows[first:stop]:
            level, index = request.layers[number].level, request.layers[number].index
            assert index
            out = np.ndarray(level.tile_shape, np.uint8, host, at)
            try:
                place(decode_stored(index, bytes(view[start:end]), out), out, level, tile)
            except DamagedTileError:
                damaged[slot] = True

    run_in_threads(len(slots), decode_slice)


def _finish_layer(
    request: TileRequest, number: int, slots: Indices, places: Indices, out: Pixels, decoded: Decoded, repair: bool
) -> None:
    """Whiten the tiles that have no pixels, and leave to the slide's reader those that the index cannot give."""
    layer, damaged = request.layers[number], decoded.damaged[slots]
    out[damaged | (places == UNSCANNED)] = WHITE
    rest = np.flatnonzero((places == ELSEWHERE) | (damaged & repair))
    if not len(rest) or number in decoded.errors:
        return
    is_run = rest[-1] - rest[0] < len(rest)
    drawn = out[rest[0] : rest[-1] + 1] if is_run else out[rest]
    try:
        tiles = request.tiles[slots[rest]]
        decoded.damaged[slots[rest]] = decode_on_cpu(layer.slide(), layer.number, tiles, drawn, repair)
    except SlideError as error:
        decoded.errors[number] = one_line(error)
    if not is_run:
        out[rest] = drawn


def _whiten_padding(request: TileRequest, number: int, decoded: Decoded) -> None:
    """The padding of the last row and column of source tiles can hold anything."""
    level, own = request.layers[number].level, _layer_pixels(request, number, decoded)
    _, _, last_width, last_height = level.tile_box(level.rows * level.columns - 1)
    rows, columns = np.divmod(request.tiles[request.bounds[number] : request.bounds[number + 1]], level.columns)
    right, bottom = (
        upload(np.flatnonzero(marked), own.device) for marked in (columns == level.columns - 1, rows == level.rows - 1)
    )
    own[right, :, last_width:] = own[bottom, last_height:] = WHITE


def _by_layer(request: TileRequest, left: BoolArray, unfinished: BoolArray) -> Iterator[tuple[int, Indices]]:
    """The layers with an `unfinished` tile, each with its tiles that are `left` to the CPU."""
    for number in np.unique(request.layer_of[unfinished]).tolist():
        start, stop = request.bounds[number : number + 2]
        yield number, start + np.flatnonzero(left[start:stop])


def _layer_pixels(request: TileRequest, number: int, decoded: Decoded) -> torch.Tensor:
    start, stop = request.bounds[number : number + 2]
    return _tiles_at(decoded.pixels, decoded.starts[start], stop - start, request, number)


def _tiles_at(buffer: torch.Tensor, start: int, count: int, request: TileRequest, number: int) -> torch.Tensor:
    level = request.layers[number].level
    return buffer[start : start + count * level.tile_bytes].view(count, *level.tile_shape)


# Taller intervals have halved rows of chroma, which would blend into those of the interval below.
_TALLEST = 8
_MOST_INTERVALS, _MOST_BYTES = 512, 3 << 19


def _decode_restart_intervals(
    request: TileRequest, stored: StoredTiles, wanted: BoolArray, host: Pixels, starts: Indices
) -> BoolArray:
    """Decode the `wanted` tiles that are restart intervals of an NDPI file into `host`, and return which those are.

    They are decoded in stacks, because one interval takes less time than the call that decodes it.
    The tiles of a stack with any damage are left to be decoded one by one.
    """
    done = np.zeros_like(wanted)
    rows = np.flatnonzero(wanted & (stored.table["height"] <= _TALLEST))
    if not len(rows):
        return done
    slots, table, data = stored.slots[rows], stored.table[rows], stored.data.numpy().data
    layer_of, begins, sizes = request.layer_of[slots], starts[slots], 3 * table["width"] * table["height"]
    # Tiles that follow each other in `host` are already one tall image.
    opens_stack = np.arange(len(rows)) % np.clip(_MOST_BYTES // sizes, 1, _MOST_INTERVALS) == 0
    opens_stack[1:] |= (np.diff(layer_of) != 0) | (np.diff(begins) != sizes[:-1])
    bounds = [*np.flatnonzero(opens_stack).tolist(), len(rows)]

    def decode_slice(first: int, last: int) -> None:
        for top, stop in pairwise(bounds[first : last + 1]):
            layer = request.layers[layer_of[top]]
            assert layer.index
            scans = [data[start:end] for start, end in table[top:stop][["start", "end"]].tolist()]
            out = host[begins[top] :][: len(scans) * layer.level.tile_bytes].reshape(-1, *layer.level.tile_shape)
            with suppress(DamagedTileError):
                decode_stack(scans, layer.index.tables, layer.index.is_ycbcr, out)
                done[rows[top:stop]] = True

    run_in_threads(len(bounds) - 1, decode_slice)
    return done
