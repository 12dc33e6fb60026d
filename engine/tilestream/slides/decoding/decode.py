"""Decodes source tiles of any number of slides into one buffer on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tilestream_kernels.jpeg import Status
from tilestream_kernels.runtime import upload

from ...core.arrays import BoolArray, Indices, Pixels
from ...core.devices import CPU, Device
from ...core.errors import SlideError, one_line
from ...core.threads import run_in_threads
from ...storage.block_cache import BlockCache
from ..reader import WHITE, DamagedTileError
from ..tile_index import ELSEWHERE, UNSCANNED
from .codecs import KERNELS, decode_stored
from .cpu import decode_on_cpu, place
from .restart_intervals import decode_stacks
from .stored_tiles import StoredTiles, TileRequest, read_stored


@dataclass(frozen=True)
class Decoded:
    """The arrays have a row for each tile of the request."""

    pixels: torch.Tensor
    """The tiles as interleaved RGB, one after another. Unscanned and damaged ones are white."""
    starts: Indices
    damaged: BoolArray
    declined: BoolArray
    """Handed to the CPU by the kernels."""
    errors: dict[int, str]
    """Why a layer could not be read. Its pixels may be anything, and it spoils no other."""
    fetched_bytes: int


def decode(request: TileRequest, device: Device, cache: BlockCache | None = None, repair: bool = False) -> Decoded:
    """With `repair`, a damaged tile is drawn from the next finer level."""
    stored, sizes = read_stored(request, device, cache), 3 * request.sides.prod(axis=1)
    damaged, declined = np.zeros((2, len(sizes)), bool)
    decoded = Decoded(
        device.empty(int(sizes.sum())), np.cumsum(sizes) - sizes, damaged, declined, stored.errors, stored.fetched_bytes
    )
    left = np.ones(len(sizes), bool)
    if device.kernels:
        left[stored.slots] = declined[stored.slots] = _decode_in_kernels(request, stored, decoded) != Status.DECODED

    # The CPU decodes in place, or beside the kernels into a buffer of its own.
    host = CPU.empty(int(sizes[left].sum())) if device.kernels else decoded.pixels
    host_starts = np.cumsum(sizes * left) - sizes
    _decode_left(request, stored, left, host.numpy(), host_starts, damaged)
    unfinished = left if device.kernels else damaged | (stored.places <= UNSCANNED)
    for number, slots in _by_layer(request, left, unfinished):
        out = _tiles_at(host, host_starts[slots[0]], len(slots), request, number)
        _finish_layer(request, number, slots, stored.places[slots], out.numpy(), decoded, repair)
        if device.kernels:
            own = upload(slots - request.bounds[number], device.memory)
            _layer_pixels(request, number, decoded)[own] = out.to(device.memory)
    for number in request.overhanging:
        _whiten_padding(request, number, decoded)
    return decoded


def _decode_in_kernels(request: TileRequest, stored: StoredTiles, decoded: Decoded) -> Indices:
    """One launch for each codec. Returns the status of each tile that was read."""
    stored.table["pixels"] = decoded.starts[stored.slots]
    data = stored.data.to(decoded.pixels.device, non_blocking=True)
    codecs = [layer.index.codec if layer.index else None for layer in request.layers]
    launched, statuses = [], np.empty(len(stored.slots), np.int64)
    for codec in KERNELS.keys() & codecs:
        own = np.array([each == codec for each in codecs])[request.layer_of[stored.slots]]
        if own.any():
            launched.append((own, KERNELS[codec](stored.data.numpy(), data, stored.table[own], decoded.pixels)))
    for own, found in launched:
        statuses[own] = torch.as_tensor(found).cpu().numpy()
    return statuses


def _decode_left(
    request: TileRequest, stored: StoredTiles, left: BoolArray, host: Pixels, starts: Indices, damaged: BoolArray
) -> None:
    wanted, data = left[stored.slots], stored.data.numpy()
    wanted &= ~decode_stacks(request, stored, wanted, host, starts)
    slots, spans = stored.slots[wanted], stored.table[wanted][["start", "end"]].tolist()

    def decode_slice(first: int, stop: int) -> None:
        for slot, (start, end) in zip(slots[first:stop], spans[first:stop], strict=True):
            layer = request.layers[request.layer_of[slot]]
            level, index = layer.level, layer.index
            assert index
            out = host[starts[slot] : starts[slot] + level.tile_bytes].reshape(level.tile_shape)
            try:
                place(decode_stored(index, data[start:end].tobytes(), out), out, level, request.tiles[slot])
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
