"""The directories of an NDPI file, which are those of a TIFF with offsets of 64 bits."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import BinaryIO

from ....core import limits
from ..headers import directory_spans, prefetch, read_at

ENTRY = struct.Struct("<HHII")
"""Tag, type, count, and the low word of the value or of its offset."""

_SHORT, _LONG, _RATIONAL, _SIGNED_LONG, _FLOAT = 3, 4, 5, 9, 11
# A JPEG block takes at least two bits.
_MOST_PIXELS_A_BYTE = 256


class Tag(IntEnum):
    WIDTH = 256
    HEIGHT = 257
    STRIP_OFFSET = 273
    STRIP_BYTES = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    RESOLUTION_UNIT = 296
    FORMAT_FLAG = 65420
    LENS = 65421
    FOCAL_PLANE = 65424
    INTERVAL_STARTS = 65426


@dataclass(frozen=True)
class Directory:
    entries: dict[int, tuple[int, int]]
    """Each tag's count, and its value or the offset of its values."""
    link: int
    """The offset of the next directory, or 0."""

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
        prefetch(handle, directory_spans([at], size))
        count = int.from_bytes(read_at(handle, at, 2), "little")
        table, link, high_words = handle.read(ENTRY.size * count), handle.read(8), handle.read(4 * count)
        if len(link) < 8:
            return
        # Below 4 GB they are zero, if they are there at all.
        highs = struct.unpack(f"<{count}I", (high_words if size >> 32 else b"").ljust(4 * count, b"\0"))
        at = int.from_bytes(link, "little")
        yield Directory(
            {
                tag: (values, low & 0xFFFF if (kind, values) == (_SHORT, 1) else high << 32 | low)
                for (tag, kind, values, low), high in zip(ENTRY.iter_unpack(table), highs, strict=True)
                if kind in (_SHORT, _LONG, _RATIONAL, _SIGNED_LONG, _FLOAT)
            },
            at,
        )


def is_complete(handle: BinaryIO, size: int) -> bool:
    """Whether the file holds its last directory."""
    return any(not directory.link for directory in directories(handle, size))


def is_ndpi(handle: BinaryIO, size: int) -> bool:
    first = next(directories(handle, size), None)
    return first is not None and first.count(Tag.FORMAT_FLAG) > 0
