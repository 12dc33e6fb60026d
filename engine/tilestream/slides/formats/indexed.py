"""A reader that indexes each level when it is first used, and leaves to OpenSlide those that it cannot."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...core.arrays import BoolArray, Indices
from ...core.errors import SlideError
from ...storage.indexed_file import IndexedFile
from ...storage.urls import Location
from ..reader import UNSCANNED, Codec, Decoder, Header, Reader, TileIndex, unpack_places
from .openslide import OpenSlideReader

_PROBES = 32


class UnknownLayoutError(Exception):
    """A level can have no tile index. The message is a phrase for `Header.unindexed`."""


class IndexedReader(Reader):
    name = OpenSlideReader.name  # which decodes whatever has no index

    def __init__(
        self, path: Location, header: Header, codecs: dict[int, Codec], openslide: OpenSlideReader | None = None
    ) -> None:
        self.path, self.header, self._codecs, self._openslide = path, header, codecs, openslide
        self._indexes: dict[int, TileIndex] = {}

    @abstractmethod
    def _make_index(self, level: int) -> TileIndex:
        """Build the level's tile index, or raise `UnknownLayoutError`."""

    def indexed_codec(self, level: int) -> Codec | None:
        return None if level in self.header.unindexed else self._codecs[level]

    def tile_index(self, level: int) -> TileIndex | None:
        # Threads that race here repeat the work, whereas a lock could stay held for ever in a forked child.
        if level not in self._indexes and self.indexed_codec(level):
            try:
                self._indexes[level] = self._make_index(level)
            except UnknownLayoutError as reason:
                self.header.unindexed[level] = str(reason)
        return self._indexes.get(level)

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        index = self.tile_index(level)
        return index.places[tiles] == UNSCANNED if index else super().unscanned(level, tiles)

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        # This imports Numba, which is slow and is not needed for reading headers.
        from ..decoding.cpu import decode_stored

        index = self.tile_index(level)
        if not index or (index.places[tiles] <= UNSCANNED).any():
            openslide, geometry = self._openslide_for(level), self.header.levels[level]
            return lambda position, _: openslide.read_box(level, *geometry.tile_box(tiles[position]))
        stored = read_places(index.file, index.places[tiles])
        return lambda position, out: decode_stored(index, stored(position), out)

    def close(self) -> None:
        if self._openslide:
            self._openslide.close()

    def _openslide_for(self, level: int) -> OpenSlideReader:
        if not isinstance(self.path, Path):
            reason = self.header.unindexed.get(level, "a tile is too large")
            raise SlideError(f"level {level} is not read by URL, because {reason}; download this slide")
        self._openslide = self._openslide or OpenSlideReader(self.path)
        ours, theirs = (
            [(each.width, each.height) for each in reader.header.levels] for reader in (self, self._openslide)
        )
        if ours != theirs:
            raise SlideError(f"level {level} needs OpenSlide, which finds other levels; use --reader openslide")
        return self._openslide


def read_places(file: IndexedFile, places: Indices) -> Callable[[int], bytes]:
    """Read these entries of a tile index. Returns a function from a position in `places` to that tile's bytes."""
    from ...storage.byte_ranges import read_ranges  # with Numba

    offsets, counts = unpack_places(places)
    buffer, starts = read_ranges(file, offsets, counts)
    return lambda position: buffer[starts[position] :][: counts[position]].tobytes()


def probes(count: int) -> list[int]:
    """The entries of a table of offsets to check against the file. Checking all would read most of it."""
    return np.unique(np.linspace(0, count - 1, min(count, _PROBES)).astype(np.int64)).tolist()


def unwrapped(low_words: Indices) -> Indices:
    """Rebuild rising offsets from their low 32 bits. No tile is 4 GB long, so each decrease is one overflow."""
    return np.cumsum(np.diff(low_words, prepend=0) % (1 << 32))
