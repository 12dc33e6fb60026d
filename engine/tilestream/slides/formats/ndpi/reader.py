"""Hamamatsu NDPI through a tile index.

The levels are OpenSlide's, which adds to the stored ones by decoding those at a half, a quarter and an eighth
of their size. Most scanners store every other power of two, so the engine decodes the halves too.
"""

import struct
from dataclasses import replace
from typing import BinaryIO

from ....core.arrays import Indices
from ....core.errors import SlideError
from ....storage.indexed_file import TRUNCATED, IndexedFile
from ....storage.urls import Url
from ...reader import (
    Decoder,
    Header,
    Level,
    OpenRequest,
    PixelSize,
    Reader,
    TileIndex,
)
from ..headers import prefetch, read_at
from ..indexed import IndexedReader, UnknownLayoutError
from ..openslide import OpenSlideReader
from .directories import ENTRY as ENTRY, Directory, Tag as Tag, directories, is_complete
from .scaled import ScaledLevel, StoredImage
from .strip import USUAL_HEADER, Strip

_CENTIMETRES = 3


def open_reader(request: OpenRequest) -> Reader:
    file, handle = request.file, request.handle
    tissue = [directory for directory in directories(handle, file.size) if directory.is_of_tissue]
    # OpenSlide would allocate gigabytes for a damaged size.
    if not all(directory.could_fit_in(file.size) for directory in tissue):
        raise SlideError("its directory is damaged, stating an absurd size; download or copy the file again")
    if isinstance(request.path, Url):
        return RemoteNdpiReader(file, handle, tissue)
    openslide = OpenSlideReader(request.local_path)
    return NdpiReader(file, handle, tissue, openslide.header, openslide)


class NdpiReader(IndexedReader):
    def __init__(
        self,
        file: IndexedFile,
        handle: BinaryIO,
        tissue: list[Directory],
        header: Header,
        openslide: OpenSlideReader | None = None,
    ) -> None:
        """`header` is the one that OpenSlide gives the file."""
        self._strips: dict[int, Strip] = {}
        levels, unindexed = list(header.levels), {}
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
        header = replace(header, codec="jpeg", levels=tuple(levels), unindexed=unindexed)
        if (planes := len({directory.value(Tag.FOCAL_PLANE) for directory in tissue})) > 1:
            header.notes.append(f"reading the plane in focus, of {planes}")
        super().__init__(file.path, header, dict.fromkeys(self._strips, "jpeg"), openslide)

    def _make_index(self, level: int) -> TileIndex:
        return self._strips[level].index


class RemoteNdpiReader(NdpiReader):
    """OpenSlide cannot open a URL, so this finds the same levels, and decodes those that have no tile index."""

    name = "cpu-jpeg"

    def __init__(self, file: IndexedFile, handle: BinaryIO, tissue: list[Directory]) -> None:
        in_focus = [directory for directory in tissue if not directory.value(Tag.FOCAL_PLANE)]
        if not in_focus or not is_complete(handle, file.size):
            raise SlideError(TRUNCATED)
        starts = [each.value(Tag.STRIP_OFFSET) for each in in_focus] + [in_focus[0].value(Tag.X_RESOLUTION)]
        prefetch(handle, [(at, min(at + USUAL_HEADER, file.size)) for at in starts if at < file.size])
        by_width = dict[int, ScaledLevel]()
        for directory in in_focus:
            try:
                stored = StoredImage(file, handle, directory)
            except UnknownLayoutError as reason:
                raise SlideError(f"a level is not read by URL, because {reason}; download this slide") from None
            for reduction in (1, 2, 4, 8):
                if not (stored.grid.tile_width % reduction or stored.grid.tile_height % reduction):
                    by_width[stored.grid.width // reduction] = ScaledLevel(stored, reduction)
        self._scaled = [by_width[width] for width in sorted(by_width, reverse=True)]
        header = Header(
            format="hamamatsu",
            codec="jpeg",
            levels=tuple(each.level(self._scaled[0].stored.grid) for each in self._scaled),
            pixel_sizes=_pixel_sizes(handle, in_focus[0]),
            objective=struct.unpack("<f", in_focus[0].value(Tag.LENS).to_bytes(4, "little"))[0],
        )
        super().__init__(file, handle, tissue, header)

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        if self.tile_index(level):
            return super().decoder(level, tiles)
        return self._scaled[level].decoder([self.header.levels[level].tile_box(tile) for tile in tiles])


def _pixel_sizes(handle: BinaryIO, directory: Directory) -> list[PixelSize]:
    tags = Tag.X_RESOLUTION, Tag.Y_RESOLUTION
    if directory.value(Tag.RESOLUTION_UNIT) != _CENTIMETRES or not all(map(directory.count, tags)):
        return []
    ratios = [struct.unpack("<II", read_at(handle, directory.value(tag), 8).ljust(8, b"\0")) for tag in tags]
    x, y = (1e4 / (pixels / per) if pixels and per else 0 for pixels, per in ratios)
    return [PixelSize(x, y or x, "hamamatsu metadata")] if x else []


def _source(level: Level, tissue: list[Directory]) -> tuple[Directory, int]:
    """The stored image that a level is made from, and how much it is reduced."""
    for reduction in (1, 2):
        for directory in tissue:
            size = directory.value(Tag.WIDTH), directory.value(Tag.HEIGHT)
            if size == (reduction * level.width, reduction * level.height) and not directory.value(Tag.FOCAL_PLANE):
                return directory, reduction
    raise UnknownLayoutError("OpenSlide scales it from a much finer level")
