"""Hamamatsu NDPI through a tile index.

The levels are OpenSlide's, which adds to the stored ones by decoding those at a half, a quarter and an eighth
of their size. Most scanners store every other power of two, so the engine decodes the halves too.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ....core import limits
from ....core.arrays import Indices
from ....core.errors import SlideError
from ....storage.indexed_file import TRUNCATED, IndexedFile
from ...decoding.jpeg import JpegStream
from ...reader import DamagedTileError, Level, OpenRequest, Reader, TileIndex, pack_places
from ..indexed import IndexedReader, UnknownLayoutError, opened, probes, read_at, unwrapped
from ..openslide import OpenSlideReader

ENTRY = struct.Struct("<HHII")
"""Tag, type, count, and the low word of the value or of its offset."""

_SHORT, _LONG, _SIGNED_LONG, _FLOAT = 3, 4, 9, 11
# A JPEG block takes at least two bits.
_MOST_PIXELS_A_BYTE = 256

_LONGEST_HEADER = 1 << 16
_SEARCH_BYTES = 1 << 24
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")


class Tag(IntEnum):
    WIDTH = 256
    HEIGHT = 257
    STRIP_OFFSET = 273
    STRIP_BYTES = 279
    LENS = 65421
    FOCAL_PLANE = 65424
    INTERVAL_STARTS = 65426


@dataclass(frozen=True)
class Directory:
    entries: dict[int, tuple[int, int]]
    """Each tag's count, and its value or the offset of its values."""

    def count(self, tag: Tag) -> int:
        return self.entries.get(tag, (0, 0))[0]

    def value(self, tag: Tag) -> int:
        return self.entries.get(tag, (0, 0))[1]

    def could_fit_in(self, size: int) -> bool:
        is_stated = self.count(Tag.WIDTH) == self.count(Tag.HEIGHT) == 1
        return is_stated and 0 < self.value(Tag.WIDTH) * self.value(Tag.HEIGHT) <= _MOST_PIXELS_A_BYTE * size

    @property
    def is_of_tissue(self) -> bool:
        """The macro image and the map have a negative lens, which is a float."""
        return 0 < self.value(Tag.LENS) < 1 << 31


def directories(handle: BinaryIO, size: int) -> Iterator[Directory]:
    """Yield the file's directories, and stop at the first that is incomplete."""
    at, seen = int.from_bytes(read_at(handle, 4, 8), "little"), set[int]()
    while 0 < at < size and at not in seen:
        seen.add(at)
        limits.TIFF_DIRECTORIES.check(len(seen), "the slide")
        count = int.from_bytes(read_at(handle, at, 2), "little")
        table, link, high_words = handle.read(ENTRY.size * count), handle.read(8), handle.read(4 * count)
        if len(link) < 8:
            return
        # Below 4 GB they are zero, if they are there at all.
        highs = struct.unpack(f"<{count}I", (high_words if size >> 32 else b"").ljust(4 * count, b"\0"))
        yield Directory(
            {
                tag: (values, low & 0xFFFF if (kind, values) == (_SHORT, 1) else high << 32 | low)
                for (tag, kind, values, low), high in zip(ENTRY.iter_unpack(table), highs, strict=True)
                if kind in (_SHORT, _LONG, _SIGNED_LONG, _FLOAT)
            }
        )
        at = int.from_bytes(link, "little")


def open_reader(request: OpenRequest) -> Reader:
    return NdpiReader(request.local_path)


class Strip:
    """One stored level. It is a single JPEG, whose restart intervals serve as tiles."""

    def __init__(self, file: IndexedFile, handle: BinaryIO, directory: Directory) -> None:
        """Raises `UnknownLayoutError` if the level can have no tile index."""
        self._file, self._directory = file, directory
        self._offset, self._length = directory.value(Tag.STRIP_OFFSET), directory.value(Tag.STRIP_BYTES)
        if self._offset + self._length > file.size:
            raise SlideError(TRUNCATED)
        head = read_at(handle, self._offset, min(self._length, _LONGEST_HEADER))
        try:
            stream = JpegStream.parse(head, b"")
        except DamagedTileError as error:
            raise UnknownLayoutError("it is not stored as JPEG") from error
        self._header, self.can_be_halved = head[: stream.scan_start], stream.can_be_halved
        # The JPEG's own size is zero above 65,535.
        width, height = directory.value(Tag.WIDTH), directory.value(Tag.HEIGHT)
        tile_height, tile_width = stream.interval_shape
        if not (self._header and tile_width and tile_height):
            raise UnknownLayoutError("its JPEG has no restart markers")
        if width % tile_width or height % tile_height or tile_width > limits.SOURCE_TILE_SIDE.most:
            raise UnknownLayoutError("its restart intervals do not make a grid of tiles")
        self.level = Level(width, height, 1.0, tile_width, tile_height)
        self._count = self.level.columns * self.level.rows

    @cached_property
    def index(self) -> TileIndex:
        with opened(self._file) as handle:
            starts = self._listed_starts(handle)
            if starts is None or not self._follow_markers(handle, starts):
                found = self._searched_starts(handle)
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

    def _follow_markers(self, handle: BinaryIO, starts: Indices) -> bool:
        return all(
            read_at(handle, self._offset + int(starts[ended + 1]) - 2, 2) == bytes([0xFF, 0xD0 + ended % 8])
            for ended in probes(self._count - 1)
        )

    def _searched_starts(self, handle: BinaryIO) -> Indices | None:
        starts = [len(self._header)]
        for at in range(len(self._header), self._length, _SEARCH_BYTES):
            # One byte more, for a marker across two blocks.
            block = read_at(handle, self._offset + at, min(_SEARCH_BYTES + 1, self._length - at))
            starts += [at + marker.end() for marker in _RESTART_MARKER.finditer(block)]
            if len(starts) > self._count:
                break
        return np.array(starts) if len(starts) == self._count and starts[-1] < self._length else None


class NdpiReader(IndexedReader):
    def __init__(self, path: Path) -> None:
        file = IndexedFile.of(path)
        self._strips: dict[int, Strip] = {}
        with opened(file) as handle:
            tissue = [directory for directory in directories(handle, file.size) if directory.is_of_tissue]
            # OpenSlide would allocate gigabytes for a damaged size.
            if not all(directory.could_fit_in(file.size) for directory in tissue):
                raise SlideError("its directory is damaged, stating an absurd size; download or copy the file again")
            openslide = OpenSlideReader(path)
            levels, unindexed = list(openslide.header.levels), {}
            for number, level in enumerate(levels):
                try:
                    directory, reduction = _source(level, tissue)
                    strip = Strip(file, handle, directory)
                    if reduction > 1 and not strip.can_be_halved:
                        raise UnknownLayoutError("it is scaled from a level with subsampled colour")
                except UnknownLayoutError as reason:
                    unindexed[number] = str(reason)
                    continue
                width, height = strip.level.tile_width // reduction, strip.level.tile_height // reduction
                self._strips[number], levels[number] = strip, replace(level, tile_width=width, tile_height=height)
        header = replace(openslide.header, codec="jpeg", levels=tuple(levels), unindexed=unindexed)
        if (planes := len({directory.value(Tag.FOCAL_PLANE) for directory in tissue})) > 1:
            header.notes.append(f"reading the plane in focus, of {planes}")
        super().__init__(path, header, dict.fromkeys(self._strips, "jpeg"), openslide)

    def _make_index(self, level: int) -> TileIndex:
        return self._strips[level].index


def _source(level: Level, tissue: list[Directory]) -> tuple[Directory, int]:
    """The stored image that a level is made from, and how much it is reduced."""
    for reduction in (1, 2):
        for directory in tissue:
            size = directory.value(Tag.WIDTH), directory.value(Tag.HEIGHT)
            if size == (reduction * level.width, reduction * level.height) and not directory.value(Tag.FOCAL_PLANE):
                return directory, reduction
    raise UnknownLayoutError("OpenSlide scales it from a much finer level")
