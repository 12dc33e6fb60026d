"""One stored level of an NDPI file, and where its restart intervals are."""

import re
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO

import numpy as np

from ....core import limits
from ....core.arrays import Indices
from ....core.errors import SlideError
from ....storage.indexed_file import TRUNCATED, IndexedFile
from ...decoding.jpeg import JpegStream
from ...reader import (
    DamagedTileError,
    Level,
    TileIndex,
    pack_places,
)
from ..headers import check_search, opened, read_at, read_each
from ..indexed import UnknownLayoutError, probes, unwrapped
from .directories import Directory, Tag

USUAL_HEADER, _LONGEST_HEADER = 1 << 12, 1 << 16
_SEARCH_BYTES = 1 << 24
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")


def jpeg_header(file: IndexedFile, handle: BinaryIO, directory: Directory) -> tuple[JpegStream, bytes]:
    """The header of a stored level, parsed and as bytes."""
    offset, length = directory.value(Tag.STRIP_OFFSET), directory.value(Tag.STRIP_BYTES)
    if offset + length > file.size:
        raise SlideError(TRUNCATED)
    for most in (USUAL_HEADER, _LONGEST_HEADER):
        head = read_at(handle, offset, min(length, most))
        with suppress(DamagedTileError):
            stream = JpegStream.parse(head, b"")
            if 0 < stream.scan_start <= len(head):
                return stream, head[: stream.scan_start]
    raise UnknownLayoutError("it is not stored as JPEG")


class Strip:
    """One stored level. It is a single JPEG, whose restart intervals serve as tiles."""

    def __init__(self, file: IndexedFile, handle: BinaryIO, directory: Directory) -> None:
        """Raises `UnknownLayoutError` if the level can have no tile index."""
        self._file, self._directory = file, directory
        self._offset, self._length = directory.value(Tag.STRIP_OFFSET), directory.value(Tag.STRIP_BYTES)
        stream, self._header = jpeg_header(file, handle, directory)
        self.can_be_halved = stream.can_be_halved
        # The JPEG's own size is zero above 65,535.
        width, height = directory.value(Tag.WIDTH), directory.value(Tag.HEIGHT)
        tile_height, tile_width = stream.interval_shape
        if not (tile_width and tile_height):
            raise UnknownLayoutError("its JPEG has no restart markers")
        if width % tile_width or height % tile_height or tile_width > limits.SOURCE_TILE_SIDE.most:
            raise UnknownLayoutError("its restart intervals do not make a grid of tiles")
        self.level = Level(width, height, 1.0, tile_width, tile_height)
        self._count = self.level.columns * self.level.rows

    @cached_property
    def index(self) -> TileIndex:
        with opened(self._file) as handle:
            starts = self._listed_starts(handle)
            if starts is None or not self._follow_markers(starts):
                found = self._searched_starts()
                # Where markers are lost, the list confines the damage to their tiles.
                starts = starts if found is None else found
        if starts is None:
            raise SlideError("its JPEG has lost restart markers; download or copy the file again")
        places = pack_places(self._offset + starts, np.diff(starts, append=self._length))
        return TileIndex(self._file, "jpeg", places, self._header, is_ycbcr=True)

    def _listed_starts(self, handle: BinaryIO) -> Indices | None:
        """The intervals' offsets in the strip. Only the low words are read, as some large files lack the rest."""
        at, size = self._directory.value(Tag.INTERVAL_STARTS), 4 * self._count
        if self._directory.count(Tag.INTERVAL_STARTS) != self._count or at + size > self._file.size:
            return None
        starts = unwrapped(np.frombuffer(read_at(handle, at, size), "<u4").astype(np.int64))
        return starts if starts[0] == len(self._header) and (np.diff(starts, append=self._length) > 0).all() else None

    def _follow_markers(self, starts: Indices) -> bool:
        ended = probes(self._count - 1)
        found = read_each(self._file, (self._offset + int(starts[each + 1]) - 2 for each in ended), 2)
        return found == [bytes([0xFF, 0xD0 + each % 8]) for each in ended]

    def _searched_starts(self) -> Indices | None:
        check_search(self._file, self._length, "its list of restart markers is missing or wrong")
        starts = [len(self._header)]
        for at in range(len(self._header), self._length, _SEARCH_BYTES):
            # One byte more, for a marker across two blocks.
            (block,) = read_each(self._file, [self._offset + at], min(_SEARCH_BYTES + 1, self._length - at))
            starts += [at + marker.end() for marker in _RESTART_MARKER.finditer(block)]
            if len(starts) > self._count:
                break
        return np.array(starts) if len(starts) == self._count and starts[-1] < self._length else None
