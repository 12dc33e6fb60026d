"""The tile index of one DICOM file: where each frame's bytes are, and which tile each frame is.

The few elements needed between the header and the pixels are found by their bytes, which the transfer syntax
fixes. That takes milliseconds where parsing 100,000 frames' groups takes minutes, and each count is checked.
"""

import re
import struct
from typing import BinaryIO

import numpy as np

from ....core.arrays import BoolArray, Indices
from ...tile_index import UNSCANNED, TileIndex, pack_places
from ..indexed import UnknownLayoutError, opened, probes, read_at, unwrapped
from .instance import Instance, damaged

ITEM, END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0\0\0\0\0"
EXTENDED_OFFSETS = b"\xe0\x7f\x01\x00OV\0\0"

_ITEM_HEADER = 8
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00O[BW]\0\0\xff\xff\xff\xff" + ITEM + rb"(.{4})", re.DOTALL)
_POSITION = re.compile(rb"\x48\x00\x1e\x02SL\x04\x00(.{4})\x48\x00\x1f\x02SL\x04\x00(.{4})", re.DOTALL)
_Z_OFFSET = re.compile(rb"\x40\x00\x4a\x07DS.\x00 *([-+.\deE]*)", re.DOTALL)
_OPTICAL_PATH = re.compile(rb"\x48\x00\x06\x01SH.\x00([ -~]*)", re.DOTALL)
_FIRST_READ, _MOST_PER_FRAME, _MOST_BESIDES, _MOST_IN_ALL = 1 << 16, 4096, 1 << 24, 1 << 29
_CODING_STYLE, _JPEG2000_HEAD = re.compile(rb"\xff\x52\x00.{5}(.)", re.DOTALL), 4096


def ends_with_its_frames(instance: Instance) -> bool:
    """If not, the file has a trailer or is truncated."""
    with opened(instance.file) as handle:
        return read_at(handle, instance.file.size - len(END_OF_ITEMS), len(END_OF_ITEMS)) == END_OF_ITEMS


def index_frames(instance: Instance) -> TileIndex:
    """Or raise `UnknownLayoutError`."""
    assert instance.codec
    with opened(instance.file) as handle:
        groups, table_at, table_bytes = _read_to_pixels(instance, handle)
        first_item = table_at + table_bytes
        listed = _listed_offsets(instance, handle, groups, table_at, table_bytes)
        bounds = None if listed is None else _checked_bounds(instance, handle, first_item + listed)
        if bounds is None:
            bounds = _walked_bounds(instance, handle, first_item)
        offsets, counts = bounds[:-1] + _ITEM_HEADER, np.diff(bounds) - _ITEM_HEADER
        is_ycbcr = _is_ycbcr(instance, read_at(handle, int(offsets[counts.argmax()]), _JPEG2000_HEAD))
    tiles, frames = _frames_of_tiles(instance, groups)
    places = np.full(instance.grid.columns * instance.grid.rows, UNSCANNED)
    places[tiles] = pack_places(offsets[frames], counts[frames])
    return TileIndex(instance.file, instance.codec, places, b"", is_ycbcr)


def _read_to_pixels(instance: Instance, handle: BinaryIO) -> tuple[bytes, int, int]:
    """What lies between the header and the pixels, then the place and length of the basic offset table."""
    most = min(_MOST_PER_FRAME * instance.frames + _MOST_BESIDES, _MOST_IN_ALL)
    data = read_at(handle, instance.header_end, _FIRST_READ)
    while not (found := _PIXEL_DATA.search(data)):
        if len(data) >= most or not (more := handle.read(len(data))):
            raise damaged(instance.file.path, "it has no pixel data")
        data += more
    return data[: found.start()], instance.header_end + found.end(), int.from_bytes(found[1], "little")


def _listed_offsets(
    instance: Instance, handle: BinaryIO, groups: bytes, table_at: int, table_bytes: int
) -> Indices | None:
    """Each frame's item from the first one's, by the extended table or the basic one."""
    frames = instance.frames
    _, _, extended = groups.partition(EXTENDED_OFFSETS + struct.pack("<I", 8 * frames % (1 << 32)))
    if len(extended) >= 8 * frames:
        return np.frombuffer(extended, "<i8", frames).clip(0, instance.file.size)
    if table_bytes == 4 * frames and table_at + table_bytes <= instance.file.size:
        return unwrapped(np.frombuffer(read_at(handle, table_at, table_bytes), "<u4").astype(np.int64))
    return None


def _checked_bounds(instance: Instance, handle: BinaryIO, items: Indices) -> Indices | None:
    """Where the frames' items start and the last ends, if a table's offsets bear checking."""
    if (np.diff(items, append=instance.file.size) < _ITEM_HEADER).any():
        return None
    bounds = np.append(items, _item_end(handle, int(items[-1])) or 0)
    # If any frame is split into fragments, the longest is.
    checked = [*probes(len(items)), int(np.diff(bounds).argmax())]
    agree = all(_item_end(handle, int(bounds[frame])) == bounds[frame + 1] for frame in checked)
    return bounds if agree and read_at(handle, int(bounds[-1]), len(END_OF_ITEMS)) == END_OF_ITEMS else None


def _walked_bounds(instance: Instance, handle: BinaryIO, first_item: int) -> Indices:
    bounds = [first_item]
    while (end := _item_end(handle, bounds[-1])) and end <= instance.file.size:
        bounds.append(end)
        if len(bounds) > instance.frames + 1:
            raise UnknownLayoutError("its frames are split into fragments")
    if len(bounds) <= instance.frames:
        raise damaged(instance.file.path, f"it has {len(bounds) - 1} of its {instance.frames} frames")
    return np.array(bounds)


def _item_end(handle: BinaryIO, at: int) -> int | None:
    header = read_at(handle, at, _ITEM_HEADER)
    return at + _ITEM_HEADER + int.from_bytes(header[4:], "little") if header.startswith(ITEM) else None


def _frames_of_tiles(instance: Instance, groups: bytes) -> tuple[Indices, Indices]:
    """The tiles that the first plane has, and their frames."""
    grid, stated = instance.grid, _POSITION.findall(groups)
    if not stated and instance.frames >= grid.columns * grid.rows:
        # Full tiling runs through a plane in row order before the next plane or optical path.
        return np.arange(grid.columns * grid.rows), np.arange(grid.columns * grid.rows)
    if len(stated) != instance.frames:
        raise damaged(instance.file.path, "its frames neither fill it nor all have a position")
    corners = np.frombuffer(b"".join(map(b"".join, stated)), "<i4").reshape(-1, 2).astype(np.int64) - 1
    cells, remainders = np.divmod(corners, (grid.tile_width, grid.tile_height))
    if remainders.any():
        raise UnknownLayoutError("its frames do not lie on a grid")
    wanted = ((cells >= 0) & (cells < (grid.columns, grid.rows))).all(axis=1)
    for element, kinds in ((_OPTICAL_PATH, instance.optical_paths), (_Z_OFFSET, instance.focal_planes)):
        if kinds > 1:
            wanted &= _like_the_first(element.findall(groups), kinds, instance.frames)
    frames = np.flatnonzero(wanted)
    tiles, firsts = np.unique(cells[frames, 1] * grid.columns + cells[frames, 0], return_index=True)
    return tiles, frames[firsts]


def _like_the_first(values: list[bytes], kinds: int, frames: int) -> BoolArray:
    """More values than planes mean that the focus follows the tissue: then each tile's first frame serves."""
    if len(values) != frames or len(set(values)) > kinds:
        return np.ones(frames, bool)
    return np.array([value == values[0] for value in values])


def _is_ycbcr(instance: Instance, frame_head: bytes) -> bool:
    """A JPEG 2000 stream that names a colour transform undoes it by itself."""
    style = _CODING_STYLE.search(frame_head) if instance.codec == "jpeg2000" else None
    return instance.colour_model != "RGB" and not (style and style[1] != b"\0")
