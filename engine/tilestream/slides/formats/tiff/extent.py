"""Measures a TIFF's directories before tifffile, which makes a Python object of every value as it opens one."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

from tifffile import TIFF

from ....core import limits

_SUB_DIRECTORIES, _TILE_OFFSETS = 330, 324
_BYTES_AND_TEXT, _OFFSETS = (1, 2, 7), (4, 13, 16, 18)
_MOST_TAGS = 4096  # tifffile takes more for damage


def check_extent(file: BinaryIO, subject: object = "the slide") -> None:
    """Refuse what is over a limit. Damage is left for tifffile to find."""
    values = text = 0
    for number, entries in enumerate(_directories(file), 1):
        limits.TIFF_DIRECTORIES.check(number, subject)
        for tag, kind, count in entries:
            if tag == _TILE_OFFSETS:
                limits.SOURCE_TILES.check(count, subject)
            if kind in _BYTES_AND_TEXT:
                text += count
            else:
                values += count
        # In all, because many directories may point to one array.
        limits.TIFF_VALUES.check(values, subject)
        limits.TIFF_TEXT.check(text, subject)


def _directories(file: BinaryIO) -> Iterator[list[tuple[int, int, int]]]:
    """For each directory, the tag, type and count of the entries whose values the file could hold."""
    size = file.seek(0, 2)

    def read(at: int, layout: str) -> tuple[int, ...]:
        length = struct.calcsize(order + layout)
        if at + length > size:
            return ()
        file.seek(at)
        return struct.unpack(order + layout, file.read(length))

    file.seek(0)
    order = ">" if file.read(2) == b"MM" else "<"
    tally, word = ("Q", "Q") if read(2, "H") == (43,) else ("H", "I")
    word_bytes = struct.calcsize(order + word)
    entry_bytes, seen = 4 + 2 * word_bytes, {0}
    waiting = list(read(word_bytes, word))
    while waiting:
        at = waiting.pop()
        if at in seen or not (tags := read(at, tally)) or tags[0] > _MOST_TAGS:
            continue
        seen.add(at)
        first, entries = at + struct.calcsize(order + tally), []
        table = read(first, f"HH{word}{word}" * tags[0])
        waiting += read(first + entry_bytes * tags[0], word)
        for position, (tag, kind, count, offset) in enumerate(zip(*[iter(table)] * 4, strict=True)):
            layout = TIFF.DATA_FORMATS.get(kind)
            if not layout or (length := count * struct.calcsize(order + layout)) > size:
                continue
            entries.append((tag, kind, count))
            if tag == _SUB_DIRECTORIES and kind in _OFFSETS:
                inline = first + (position + 1) * entry_bytes - word_bytes
                listed = min(count, limits.TIFF_DIRECTORIES.most)
                waiting += set(read(offset if length > word_bytes else inline, f"{listed}{layout[1]}")) - seen
        yield entries
