"""Parses JP2 boxes (Annex I) and marker segments (Annex A), and lays out the sub-bands that they describe."""

from typing import NamedTuple

import numpy as np

from ..jpeg import MAX_SIDE, Status
from .jit import Allocate, Bytes, Row, Table, ceil_shift, compiled, fields, helper, number

RGB, TRANSFORMED, YCBCR = range(3)
"""What the components hold. `TRANSFORMED` is the stream's own colour transform."""

FRAME = fields(
    status="i4",
    codestream="i8",
    width="i8",
    height="i8",
    components="i4",
    shift_x="i4",  # 1 where chroma is subsampled
    shift_y="i4",
    boxed_ycbcr="?",
    colour="i4",
    progression="i4",
    layers="i4",
    style="i4",
    first_part="i8",
    end_part="i8",
    # Filled in by `lay_out_bands`.
    levels="3i4",
    bands="4i8",  # where each component's start, and where the last one's end
    blocks="i8",
    # Filled in by packets.py.
    first_coded="i8",
    end_coded="i8",
)

# The position of the marker segment that applies to one component.
_SEGMENT = fields(start="i8", end="i8", rank="i4", style="i4")
CODING, QUANTISATION = range(2)

_PART = fields(start="i8", end="i8")
_MAX_PARTS = 255

_SOC, _SIZ, _SOT, _SOD, _EOC = 0xFF4F, 0xFF51, 0xFF90, 0xFF93, 0xFFD9
_COD, _COC, _QCD, _QCC = 0xFF52, 0xFF53, 0xFF5C, 0xFF5D
_INFORMATIVE = (0xFF55, 0xFF57, 0xFF58, 0xFF63, 0xFF64)  # TLM, PLM, PLT, CRG, COM
# A tile-part's segments outrank the main header's, and one component's outrank those for all.
_MAIN_RANK, _PART_RANK = 1, 3

_SIGNATURE, _HEADER_BOX, _COLOUR_BOX, _PALETTE_BOX, _CHANNEL_BOX, _CODESTREAM_BOX = (
    int.from_bytes(name) for name in (b"jP  ", b"jp2h", b"colr", b"pclr", b"cdef", b"jp2c")
)
_SRGB, _SYCC = 16, 18
_EXTENSIONS = 0xC000  # Part 2 and HTJ2K
_UNSIGNED_BYTE = 7


class Headers(NamedTuple):
    """Offsets count from the start of a tile's stream."""

    frames: Table
    segments: Table
    """[tiles, components, `CODING` or `QUANTISATION`]"""
    parts: Table
    """The packets of each tile-part."""


def read_headers(data: Bytes, tiles: Table) -> Headers:
    """An `UNSUPPORTED` stream is still followed to its end marker, so that truncation takes precedence."""
    count = len(tiles)
    headers = Headers(np.zeros(count, FRAME), np.zeros((count, 3, 2), _SEGMENT), np.empty(count * _MAX_PARTS, _PART))
    _read_headers(data, tiles, *headers)
    return headers


@compiled
def _read_headers(data: Bytes, tiles: Table, frames: Table, segments: Table, parts: Table) -> None:
    for i in range(len(tiles)):
        tile, frame = tiles[i], frames[i]
        frame.first_part = frame.end_part = frames[i - 1].end_part if i else 0
        stream = data[tile.start : tile.end]
        at = frame.codestream = _skip_boxes(stream, frame)
        if at >= 0:
            at = _read_size(stream, at, frame)
        if at >= 0:
            at = _read_segments(stream, at, _SOT, _MAIN_RANK, frame, segments[i])
        if at < 0:
            frame.status = Status.BAD_HEADER
        elif not _read_parts(stream, at, frame, segments[i], parts):
            frame.status = Status.BAD_SCAN

        implies_ycbcr = frame.boxed_ycbcr or frame.shift_x + frame.shift_y > 0
        if frame.colour == RGB and (tile.ycbcr or implies_ycbcr):
            frame.colour = YCBCR
        elif implies_ycbcr and frame.status == Status.DECODED:
            frame.status = Status.UNSUPPORTED


@helper
def _skip_boxes(stream: Bytes, frame: Row) -> int:
    """Where the codestream starts, or -1."""
    if number(stream, 4, 4) != _SIGNATURE:
        return 0
    at = 0
    while at + 8 <= len(stream):
        size, kind, body = number(stream, at, 4), number(stream, at + 4, 4), at + 8
        if size == 1:
            size, body = number(stream, body + 2, 6), body + 8
        if kind == _CODESTREAM_BOX:
            return body
        if size < body - at:
            break
        if kind == _COLOUR_BOX and number(stream, body, 1) == 1:
            space = number(stream, body + 3, 4)
            frame.boxed_ycbcr = space == _SYCC
            if space not in (_SRGB, _SYCC):
                frame.status = Status.UNSUPPORTED
        elif kind in (_PALETTE_BOX, _CHANNEL_BOX):
            frame.status = Status.UNSUPPORTED
        at = body if kind == _HEADER_BOX else at + size
    return -1


@helper
def _read_size(stream: Bytes, at: int, frame: Row) -> int:
    """Read SOC and SIZ. Returns where they end, or -1."""
    size, count = number(stream, at + 4, 2), number(stream, at + 40, 2)
    end = at + 4 + size
    if number(stream, at, 4) != _SOC << 16 | _SIZ or count < 1 or size != 38 + 3 * count or end > len(stream):
        return -1
    left, top = number(stream, at + 16, 4), number(stream, at + 20, 4)
    frame.width, frame.height = number(stream, at + 8, 4) - left, number(stream, at + 12, 4) - top
    frame.components = count
    if min(frame.width, frame.height) < 1:
        return -1

    luma, chroma = number(stream, at + 42, 3), number(stream, at + 45, 3)
    if count >= 3:
        frame.shift_x, frame.shift_y = chroma >> 8 & 255 == 2, chroma & 255 == 2
    is_plain = (
        count == 3
        and luma == _UNSIGNED_BYTE << 16 | 0x0101
        and chroma == number(stream, at + 48, 3) == luma + (frame.shift_x << 8) + frame.shift_y
        and frame.shift_y <= frame.shift_x
        and not number(stream, at + 6, 2) & _EXTENSIONS
        and max(frame.width, frame.height) <= MAX_SIDE
    )
    is_one_tile = number(stream, at + 24, 4) >= frame.width and number(stream, at + 28, 4) >= frame.height
    has_offsets = left | top | number(stream, at + 32, 4) | number(stream, at + 36, 4)
    if has_offsets or not (is_plain and is_one_tile):
        frame.status = Status.UNSUPPORTED
    return end


@helper
def _read_segments(stream: Bytes, at: int, last_marker: int, rank: int, frame: Row, segments: Table) -> int:
    """Returns where `last_marker` is, or -1."""
    while number(stream, at, 2) != last_marker:
        marker, body, end = number(stream, at, 2), at + 4, at + 2 + number(stream, at + 2, 2)
        if marker < 0xFF00 or not body <= end <= len(stream):
            return -1
        first_byte = number(stream, body, 1)
        if marker == _COD:
            frame.style, frame.progression = first_byte, number(stream, body + 1, 1)
            frame.layers = number(stream, body + 2, 2)
            transform = number(stream, body + 4, 1)
            frame.colour = TRANSFORMED if transform else RGB
            if transform > 1:
                frame.status = Status.UNSUPPORTED
            for component in range(3):
                _use_segment(segments[component, CODING], body + 5, end, rank, first_byte)
        elif marker == _QCD:
            for component in range(3):
                _use_segment(segments[component, QUANTISATION], body + 1, end, rank, first_byte)
        elif marker in (_COC, _QCC) and 0 <= first_byte < 3:
            segment = segments[first_byte, CODING if marker == _COC else QUANTISATION]
            _use_segment(segment, body + 2, end, rank + 1, number(stream, body + 1, 1))
        elif marker not in _INFORMATIVE:
            frame.status = Status.UNSUPPORTED
        at = end
    return at


@helper
def _use_segment(segment: Row, start: int, end: int, rank: int, style: int) -> None:
    if rank >= segment.rank:
        segment.start, segment.end, segment.rank, segment.style = start, end, rank, style


@helper
def _read_parts(stream: Bytes, at: int, frame: Row, segments: Table, parts: Table) -> bool:
    """Whether whole tile-parts lead to EOC. Some encoders understate their number, which is thus no damage."""
    while number(stream, at, 4) == _SOT << 16 | 10:
        size = number(stream, at + 6, 4)
        end = at + size if size else _unpadded_length(stream) - 2
        if not at < end <= len(stream):
            return False
        index, count = number(stream, at + 10, 1), number(stream, at + 11, 1)
        is_next = number(stream, at + 4, 2) == 0 and index == frame.end_part - frame.first_part
        if index >= (count or _MAX_PARTS):
            frame.status = Status.UNSUPPORTED
        at = _read_segments(stream[:end], at + 12, _SOD, _PART_RANK, frame, segments)
        if at < 0:
            return False
        if frame.status == Status.DECODED:
            if not is_next:
                return False
            parts[frame.end_part].start, parts[frame.end_part].end = at + 2, end
            frame.end_part += 1
        at = end
    return number(stream, at, 2) == _EOC


@helper
def _unpadded_length(stream: Bytes) -> int:
    length = len(stream)
    while length and not stream[length - 1]:
        length -= 1
    return length


# Sub-bands, their quantisation (Annex E), and their division into precincts and code-blocks (Annex B)

# `struct Band` in wavelet.cu. A component has four for each level of decomposition, coarsest first: LL, HL, LH, HH.
# Only the first LL is coded; each later one is made from the four before it. With no levels, LL is the image.
BAND = fields(
    samples="i8",
    step="f4",
    width="i2",
    height="i2",
    storage="i1",
    reversible="?",
    planes="i1",
    occupied_planes="i1",
    block_x="i1",  # sides as powers of two
    block_y="i1",
    precinct_x="i1",
    precinct_y="i1",
    first_block="i4",
)

_MAX_LEVELS, _MAX_BLOCK_SIDE, _WHOLE_PRECINCT, _PROGRESSIONS = 32, 6, 15, 5
_UNQUANTISED, _DERIVED, _EXPOUNDED = range(3)


def lay_out_bands(data: Bytes, tiles: Table, headers: Headers, allocate: Allocate) -> Table:
    bands = allocate(_count_bands(data, tiles, headers.frames, headers.segments), BAND)
    _fill_bands(data, tiles, headers.frames, headers.segments, bands)
    return bands


@compiled
def _count_bands(data: Bytes, tiles: Table, frames: Table, segments: Table) -> int:
    count = 0
    for i in range(len(tiles)):
        tile, frame = tiles[i], frames[i]
        if frame.status == Status.DECODED:
            frame.status = _check_coding(data[tile.start : tile.end], frame, segments[i])
        if frame.status == Status.DECODED and (frame.width != tile.width or frame.height != tile.height):
            frame.status = Status.UNSUPPORTED
        if frame.status == Status.DECODED:
            for component in range(3):
                frame.bands[component] = count
                count += 4 * max(frame.levels[component], 1)
            frame.bands[3] = count
    return count


@helper
def _check_coding(stream: Bytes, frame: Row, segments: Table) -> Status:
    """Validate everything that `_fill_component` reads, and record each component's levels."""
    if frame.layers < 1 or frame.progression >= _PROGRESSIONS:
        return Status.BAD_HEADER
    for component in range(3):
        coding, quantisation = segments[component, CODING], segments[component, QUANTISATION]
        levels = frame.levels[component] = number(stream, coding.start, 1)
        precincts = levels + 1 if coding.style & 1 else 0
        if not 0 <= levels <= _MAX_LEVELS or coding.end - coding.start != 5 + precincts:
            return Status.BAD_HEADER
        for at in range(coding.start + 6, coding.end):
            if not (stream[at] & 15 and stream[at] >> 4):
                return Status.BAD_HEADER
        style, size = quantisation.style & 31, quantisation.end - quantisation.start
        has_steps = size == 2 if style == _DERIVED else size >= (3 * levels + 1) * (2 if style else 1)
        if style > _EXPOUNDED or not has_steps:
            return Status.BAD_HEADER

        block_side = 2 + max(number(stream, coding.start + 1, 1), number(stream, coding.start + 2, 1))
        block_style, wavelet = number(stream, coding.start + 3, 1), number(stream, coding.start + 4, 1)
        if block_side > _MAX_BLOCK_SIDE or block_style or coding.style > 7 or wavelet != (style == _UNQUANTISED):
            return Status.UNSUPPORTED
        if frame.colour == TRANSFORMED and wavelet != number(stream, segments[0, CODING].start + 4, 1):
            return Status.UNSUPPORTED
    return Status.DECODED


@compiled
def _fill_bands(data: Bytes, tiles: Table, frames: Table, segments: Table, bands: Table) -> None:
    for i in range(len(tiles)):
        tile, frame = tiles[i], frames[i]
        if frame.status != Status.DECODED:
            continue
        for component in range(3):
            own = bands[frame.bands[component] : frame.bands[component + 1]]
            _fill_component(data[tile.start : tile.end], frame, component, segments[i, component], own)
        # A few bytes can ask for any amount of memory and time. These limits admit 4 x 4 code-blocks.
        pixels = frame.width * frame.height
        if frame.blocks > 1024 + pixels // 4 or frame.blocks * frame.layers > 65536 + pixels:
            frame.status = Status.UNSUPPORTED


@helper
def _fill_component(stream: Bytes, frame: Row, component: int, segments: Table, bands: Table) -> None:
    coding, levels = segments[CODING], frame.levels[component]
    width = ceil_shift(frame.width, frame.shift_x if component else 0)
    height = ceil_shift(frame.height, frame.shift_y if component else 0)
    block_x, block_y = 2 + number(stream, coding.start + 1, 1), 2 + number(stream, coding.start + 2, 1)
    for index in range(len(bands)):
        band, orientation, depth = bands[index], index & 3, levels - (index >> 2)
        band.width = _band_side(width, depth, orientation & 1)
        band.height = _band_side(height, depth, orientation >> 1)
        band.reversible = segments[QUANTISATION].style & 31 == _UNQUANTISED
        band.step, band.occupied_planes, band.first_block = 1, 0, frame.blocks
        if index and not (orientation and levels):
            continue

        resolution = (index >> 2) + (index > 0)
        sizes = number(stream, coding.start + 5 + resolution, 1) if coding.style & 1 else 0x11 * _WHOLE_PRECINCT
        band.precinct_x, band.precinct_y = (sizes & 15) - (index > 0), (sizes >> 4) - (index > 0)
        band.block_x, band.block_y = min(block_x, band.precinct_x), min(block_y, band.precinct_y)
        frame.blocks += ceil_shift(band.width, band.block_x) * ceil_shift(band.height, band.block_y)
        _set_quantisation(stream, segments[QUANTISATION], index, band)


@helper
def _band_side(side: int, depth: int, is_high: int) -> int:
    low = ceil_shift(side, depth)
    return ceil_shift(side, max(depth - 1, 0)) - low if is_high else low


@helper
def _set_quantisation(stream: Bytes, quantisation: Row, index: int, band: Row) -> None:
    """The step is halved, because blocks.cu counts in halves to reach the middle of an interval."""
    style, guard_bits, listed = quantisation.style & 31, quantisation.style >> 5, index - (index >> 2)
    if style == _UNQUANTISED:
        exponent = number(stream, quantisation.start + listed, 1) >> 3
        band.step = 0.5
    else:
        packed = number(stream, quantisation.start + (2 * listed if style == _EXPOUNDED else 0), 2)
        exponent = max((packed >> 11) - (index >> 2 if style == _DERIVED else 0), 0)
        gain = (index & 1) + (index >> 1 & 1)
        band.step = 0.5 * (1 + (packed & 2047) / 2048) * (256 << gain) / (1 << exponent)
    band.planes = guard_bits + exponent - 1
