"""Hamamatsu NDPI through a tile index.

The levels are OpenSlide's, which adds to the stored ones by decoding those at a half, a quarter and an eighth
of their size. Most scanners store every other power of two, so the engine decodes the halves too.
"""

from dataclasses import replace
from pathlib import Path

from ....core.errors import SlideError
from ....storage.indexed_file import IndexedFile
from ...reader import Level
from ...tile_index import TileIndex
from ..indexed import IndexedReader, UnknownLayoutError, opened
from ..openslide import OpenSlideReader
from .directories import Directory, Tag, directories
from .strip import Strip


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
