"""Packet headers (B.9 to B.12): the bytes, bit-planes and coding passes of each code-block."""

from typing import NamedTuple

import numpy as np

from ..jpeg import Status
from .headers import Headers
from .jit import Allocate, Bytes, Row, Table, ceil_shift, compiled, fields, helper, number

# `struct Block` in blocks.cu.
BLOCK = fields(
    start="i8",  # counts through the batch's data, and on through the joined bytes
    samples="i8",  # of the top left corner: an index within the band, which schedule.py makes a byte offset
    length="i4",
    band="i4",
    stride="i2",
    width="i1",
    height="i1",
    orientation="i1",
    planes="i1",
    passes="i1",
    sample_bytes="i1",
)

SPARE_BYTES = 16
"""How far past a code-block the kernels may read."""

_MAX_PLANES = 30
_MAX_REVERSIBLE_PLANES = 20  # so that floats hold the integers of the 5/3 transform; 8-bit images need 12
_MAX_LENGTH_BITS = 24
_LRCP, _RLCP, _RPCL, _PCRL = range(4)
_USES_SOP, _USES_EPH = 2, 4
_SOP, _EPH = 0xFF910004, 0xFF92
_FINISHED = 1 << 62

# One resolution of one component. `order` sorts the next packets of all resolutions.
_RESOLUTION = fields(
    **dict.fromkeys(("component", "number", "first_band", "end_band", "pitch_x", "pitch_y", "across", "down"), "i8"),
    **dict.fromkeys(("x", "y", "layer", "order"), "i8"),
)
# What one packet adds to one code-block.
_PIECE = fields(block="i8", start="i8", length="i8")
# One code-block between packets. `coded` is its row of `BLOCK`, or -1 until a packet includes it.
_PROGRESS = fields(coded="i4", length_bits="i4")
_READER = fields(**dict.fromkeys(("at", "byte", "bits_left", "pieces", "coded", "joined"), "i8"))
_INCLUSION, _ZERO_PLANES = range(2)
_NODES_PER_LEAF = 3


class Packets(NamedTuple):
    blocks: Table
    """The code-blocks that have coding passes, tile by tile."""
    joined: Bytes
    """The bytes of the streams that have several layers, brought together by code-block."""


class _ParserState(NamedTuple):
    """Working memory for one tile at a time."""

    reader: Table
    resolutions: Table
    progress: Table
    trees: Table
    pieces: Table


def read_packets(data: Bytes, tiles: Table, headers: Headers, bands: Table, allocate: Allocate) -> Packets:
    coded, joined, most_blocks, most_pieces = _table_sizes(tiles, headers.frames)
    blocks, joined = allocate(coded, BLOCK), allocate(joined + SPARE_BYTES, np.uint8)
    state = _ParserState(
        np.zeros(1, _READER),
        np.empty(3 * 33, _RESOLUTION),
        np.empty(most_blocks, _PROGRESS),
        np.empty((2, _NODES_PER_LEAF * most_blocks), np.int32),
        np.empty(most_pieces, _PIECE),
    )
    coded = _parse_tiles(data, tiles, headers.frames, headers.parts, bands, blocks, joined, state)
    return Packets(blocks[:coded], joined)


@compiled
def _table_sizes(tiles: Table, frames: Table) -> tuple[int, int, int, int]:
    coded = joined = most_blocks = most_pieces = 0
    for i in range(len(tiles)):
        frame, length = frames[i], tiles[i].end - tiles[i].start
        if frame.status == Status.DECODED:
            pieces = min(frame.blocks * frame.layers, 2 * length)  # each costs over four bits of header
            coded += min(frame.blocks, pieces)
            joined += length if frame.layers > 1 else 0
            most_blocks, most_pieces = max(most_blocks, frame.blocks), max(most_pieces, pieces)
    return coded, joined, most_blocks, most_pieces


@compiled
def _parse_tiles(
    data: Bytes,
    tiles: Table,
    frames: Table,
    parts: Table,
    bands: Table,
    blocks: Table,
    joined: Bytes,
    state: _ParserState,
) -> int:
    reader = state.reader[0]
    for i in range(len(tiles)):
        tile, frame = tiles[i], frames[i]
        frame.first_coded = reader.coded
        if frame.status == Status.DECODED:
            stream = data[tile.start : tile.end]
            frame.status = _read_tile(stream, frame, parts[frame.first_part : frame.end_part], bands, blocks, state)
            pieces = state.pieces[: reader.pieces]
            if frame.status != Status.DECODED:
                reader.coded = frame.first_coded
            elif frame.layers > 1:
                _join(stream, pieces, blocks, frame.first_coded, joined, len(data), reader)
            else:
                for piece in pieces:
                    blocks[piece.block].start = tile.start + piece.start
        frame.end_coded = reader.coded
    return reader.coded


@helper
def _read_tile(stream: Bytes, frame: Row, parts: Table, bands: Table, blocks: Table, state: _ParserState) -> Status:
    """The packets must fill the tile-parts exactly: nothing else shows most damage to their headers."""
    reader = state.reader[0]
    reader.pieces = 0
    for i in range(frame.blocks):
        state.progress[i].coded = -1
    for i in range(_NODES_PER_LEAF * frame.blocks):
        state.trees[_INCLUSION, i] = state.trees[_ZERO_PLANES, i] = 0
    resolutions = state.resolutions[: _list_resolutions(frame, bands, state.resolutions)]

    for part in parts:
        reader.at = part.start
        while reader.at < part.end:
            resolution = _next_resolution(resolutions)
            if resolution.order == _FINISHED:
                return Status.BAD_SCAN
            status = _read_packet(stream[: part.end], frame.style, resolution, bands, blocks, state)
            if status != Status.DECODED:
                return status
            _advance(resolution, frame)
    return Status.DECODED if _next_resolution(resolutions).order == _FINISHED else Status.BAD_SCAN


# The order of packets


@helper
def _list_resolutions(frame: Row, bands: Table, resolutions: Table) -> int:
    count = 0
    for component in range(3):
        levels = frame.levels[component]
        for index in range(levels + 1):
            resolution = resolutions[count]
            resolution.component, resolution.number = component, index
            resolution.first_band = frame.bands[component] + max(4 * index - 3, 0)
            resolution.end_band = resolution.first_band + (3 if index else 1)
            # The distance between precincts in pixels, as a power of two.
            band, depth = bands[resolution.first_band], levels - max(index - 1, 0)
            resolution.pitch_x = band.precinct_x + depth + (frame.shift_x if component else 0)
            resolution.pitch_y = band.precinct_y + depth + (frame.shift_y if component else 0)
            resolution.across = ceil_shift(frame.width, resolution.pitch_x)
            resolution.down = ceil_shift(frame.height, resolution.pitch_y)
            resolution.x = resolution.y = resolution.layer = 0
            resolution.order = _packet_order(resolution, frame.progression)
            count += 1
    return count


@helper
def _packet_order(resolution: Row, progression: int) -> int:
    component, index, layer = resolution.component, resolution.number, resolution.layer
    position = resolution.y << resolution.pitch_y << 16 | resolution.x << resolution.pitch_x
    if progression == _LRCP:
        return layer << 16 | index << 8 | component
    if progression == _RLCP:
        return index << 24 | layer << 8 | component
    if progression == _RPCL:
        return index << 40 | position << 8 | component
    if progression == _PCRL:
        return position << 16 | component << 8 | index
    return component << 40 | position << 8 | index


@helper
def _next_resolution(resolutions: Table) -> Row:
    first, order = 0, _FINISHED
    for i in range(len(resolutions)):
        if resolutions[i].order < order:
            first, order = i, resolutions[i].order
    return resolutions[first]


@helper
def _advance(resolution: Row, frame: Row) -> None:
    if frame.progression in (_LRCP, _RLCP):
        has_more = _next_precinct(resolution) or _next_layer(resolution, frame.layers)
    else:
        has_more = _next_layer(resolution, frame.layers) or _next_precinct(resolution)
    resolution.order = _packet_order(resolution, frame.progression) if has_more else _FINISHED


@helper
def _next_layer(resolution: Row, layers: int) -> bool:
    """Step on. False on wrapping round to the first."""
    resolution.layer = resolution.layer + 1 if resolution.layer + 1 < layers else 0
    return resolution.layer > 0


@helper
def _next_precinct(resolution: Row) -> bool:
    """Step on. False on wrapping round to the first."""
    resolution.x = resolution.x + 1 if resolution.x + 1 < resolution.across else 0
    if not resolution.x:
        resolution.y = resolution.y + 1 if resolution.y + 1 < resolution.down else 0
    return resolution.x + resolution.y > 0


# One packet


@helper
def _read_packet(
    stream: Bytes, style: int, resolution: Row, bands: Table, blocks: Table, state: _ParserState
) -> Status:
    reader = state.reader[0]
    if style & _USES_SOP and number(stream, reader.at, 4) == _SOP:
        reader.at += 6
    first_piece = reader.pieces
    reader.byte = reader.bits_left = 0
    if _bit(stream, reader):
        for band in range(resolution.first_band, resolution.end_band):
            status = _read_precinct(stream, resolution, bands[band], band, blocks, state)
            if status != Status.DECODED:
                return status
    reader.at += reader.byte == 0xFF
    if style & _USES_EPH:
        if number(stream, reader.at, 2) != _EPH:
            return Status.BAD_SCAN
        reader.at += 2

    for piece in state.pieces[first_piece : reader.pieces]:
        piece.start = reader.at
        reader.at += piece.length
        if _holds_marker(stream[piece.start : reader.at]):
            return Status.BAD_SCAN
    return Status.DECODED if reader.at <= len(stream) else Status.BAD_SCAN


@helper
def _read_precinct(
    stream: Bytes, resolution: Row, band: Row, band_index: int, blocks: Table, state: _ParserState
) -> Status:
    """Read the part of a packet header that belongs to one band."""
    reader = state.reader[0]
    band_across, band_down = ceil_shift(band.width, band.block_x), ceil_shift(band.height, band.block_y)
    full_across, full_down = 1 << band.precinct_x - band.block_x, 1 << band.precinct_y - band.block_y
    left, top = resolution.x * full_across, resolution.y * full_down
    across, down = min(full_across, band_across - left), min(full_down, band_down - top)
    # Code-blocks are numbered precinct by precinct.
    first = band.first_block + top * band_across + left * down
    inclusion = state.trees[_INCLUSION, _NODES_PER_LEAF * first :]
    zero_planes = state.trees[_ZERO_PLANES, _NODES_PER_LEAF * first :]

    for y in range(down):
        for x in range(across):
            progress = state.progress[first + y * across + x]
            planes = 0
            if progress.coded >= 0:
                if not _bit(stream, reader):
                    continue
            elif _tag(stream, reader, inclusion, across, down, x, y, resolution.layer + 1) > resolution.layer:
                continue
            else:
                planes = band.planes - _tag(stream, reader, zero_planes, across, down, x, y, band.planes)
                progress.length_bits = 3
            passes = _pass_count(stream, reader)
            length = _piece_length(stream, reader, progress, passes)
            if length < 0 or reader.at > len(stream):
                return Status.BAD_SCAN

            if progress.coded < 0:
                progress.coded = reader.coded
                reader.coded += 1
                _start_block(blocks[progress.coded], band, band_index, left + x, top + y, planes)
            block = blocks[progress.coded]
            if block.passes + passes > 3 * block.planes - 2 or block.length + length > len(stream):
                return Status.BAD_SCAN
            if block.planes > (_MAX_REVERSIBLE_PLANES if band.reversible else _MAX_PLANES):
                return Status.UNSUPPORTED
            block.passes += passes
            block.length += length
            state.pieces[reader.pieces].block, state.pieces[reader.pieces].length = progress.coded, length
            reader.pieces += 1
    return Status.DECODED


@helper
def _start_block(block: Row, band: Row, band_index: int, column: int, row: int, planes: int) -> None:
    x, y = column << band.block_x, row << band.block_y
    block.band, block.orientation = band_index, band_index & 3
    block.samples, block.stride = y * band.width + x, band.width
    block.width, block.height = min(1 << band.block_x, band.width - x), min(1 << band.block_y, band.height - y)
    block.planes, block.passes, block.length = planes, 0, 0
    band.occupied_planes = max(band.occupied_planes, planes)


@helper
def _holds_marker(piece: Bytes) -> bool:
    """The arithmetic coder never writes a byte above 0x8F after 0xFF. No early exit, so that this vectorises."""
    found, following = False, piece[1:]
    for i in range(len(following)):
        found |= (piece[i] == 0xFF) & (following[i] > 0x8F)
    return found


@helper
def _join(stream: Bytes, pieces: Table, blocks: Table, first: int, joined: Bytes, base: int, reader: Row) -> None:
    """Copy each code-block's pieces together, last first, so that `start` ends at the first."""
    for block in blocks[first : reader.coded]:
        reader.joined += block.length
        block.start = base + reader.joined
    for index in range(len(pieces) - 1, -1, -1):
        piece, block = pieces[index], blocks[pieces[index].block]
        block.start -= piece.length
        source, target = stream[piece.start :], joined[block.start - base :]
        for i in range(piece.length):
            target[i] = source[i]


# The codes of a packet header


@helper
def _bit(stream: Bytes, reader: Row) -> int:
    """The byte after 0xFF holds seven bits. Past the end come zeros, and `reader.at` is then beyond the stream."""
    if not reader.bits_left:
        reader.bits_left = 7 if reader.byte == 0xFF else 8
        reader.byte = stream[reader.at] if reader.at < len(stream) else 0
        reader.at += 1
    reader.bits_left -= 1
    return reader.byte >> reader.bits_left & 1


@helper
def _bits(stream: Bytes, reader: Row, count: int) -> int:
    value = 0
    for _ in range(count):
        value = value << 1 | _bit(stream, reader)
    return value


@helper
def _tag(stream: Bytes, reader: Row, nodes: Table, across: int, down: int, x: int, y: int, limit: int) -> int:
    """Leaf (x, y) of a tag tree, or `limit` if it is no less. A node is twice its lower bound, plus 1 once exact."""
    root = 0
    while 1 << root < max(across, down):
        root += 1
    first = bound = 0
    for level in range(root, -1, -1):
        row_length = ceil_shift(across, level)
        index = first + (y >> level) * row_length + (x >> level)
        node = max(nodes[index], 2 * bound)
        while not node & 1 and node < 2 * limit:
            node += 2 - _bit(stream, reader)
        nodes[index], bound = node, node >> 1
        first += row_length * ceil_shift(down, level)
    return bound


@helper
def _pass_count(stream: Bytes, reader: Row) -> int:
    """Table B.4."""
    count = 1
    for bits in (1, 1, 2, 5, 7):
        value = _bits(stream, reader, bits)
        count += value
        if value < (1 << bits) - 1:
            break
    return count


@helper
def _piece_length(stream: Bytes, reader: Row, progress: Row, passes: int) -> int:
    """B.10.7, or -1."""
    while _bit(stream, reader):
        progress.length_bits += 1
        if progress.length_bits > _MAX_LENGTH_BITS:
            return -1
    bits = progress.length_bits
    while passes > 1:
        passes, bits = passes >> 1, bits + 1
    return _bits(stream, reader, bits)
