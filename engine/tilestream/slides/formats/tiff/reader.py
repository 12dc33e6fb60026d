"""Tiled TIFF through its tile index: Aperio, Philips, OME and generic, classic or BigTIFF."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from tifffile import TiffFile, TiffPage

from ....core.arrays import BoolArray, Indices, Pixels
from ....storage.indexed_file import IndexedFile
from ...reader import DamagedTileError, Decoder, Header, Level, Reader
from ...tile_index import ELSEWHERE, TileIndex, pack_places
from .channels import require_brightfield, spread
from .image import TiffImage
from .level import TiffLevel
from .metadata import aperio_number, tiff_format
from .pyramid import channel_pyramid, check_samples, unread_images


class TiffReader(Reader):
    name = "tiff"

    def __init__(self, file: IndexedFile, tiff: TiffFile, pages: list[TiffPage], image: TiffImage) -> None:
        base, notes = image.pages[0], list(image.notes)
        self.indexed: list[TiffLevel] = []
        for level_pages, level in channel_pyramid(tiff, pages, image.pages):
            for page in level_pages:
                check_samples(tiff, page)
            self.indexed.append(TiffLevel(file, level_pages, level))
        if others := unread_images(tiff, pages, base):
            notes.append(f"reading the largest of {others + 1} images; in an OME-TIFF each would be a slide")
        if any(level.colour_conflict for level in self.indexed):
            notes.append("the TIFF tags and the JPEG tiles disagree on colour; following the tiles")
        self.header = Header(
            format=tiff_format(tiff),
            codec=self.indexed[0].codec,
            levels=tuple(level.level for level in self.indexed),
            pixel_sizes=image.pixel_sizes,
            objective=aperio_number(base.description, "AppMag"),
            icc_profile=base.iccprofile,
            notes=notes,
            unindexed={
                number: f"the kernels decode only colour JPEG and JPEG 2000, and this is {level.layout}"
                for number, level in enumerate(self.indexed)
                if not level.indexed_codec
            },
        )
        if image.is_channels:
            require_brightfield(self._samples())
        self._find_gaps()
        self._indexes: dict[int, TileIndex] = {}

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        indexed = self.indexed[level]
        stored = indexed.read(tiles)
        return lambda position, out: indexed.decode(stored[position], out)

    def tile_index(self, level: int) -> TileIndex | None:
        stored = self.indexed[level]
        if stored.indexed_codec and level not in self._indexes:
            places = pack_places(stored.offsets[:, 0], np.where(self._unscanned[level], 0, stored.counts[:, 0]))
            places[self._distrusted[level]] = ELSEWHERE
            self._indexes[level] = TileIndex(
                stored.file, stored.indexed_codec, places, stored.jpeg_tables, stored.is_ycbcr
            )
        return self._indexes.get(level)

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        return self._unscanned[level][tiles]

    def distrusted(self, level: int, tiles: Indices) -> BoolArray:
        return self._distrusted[level][tiles]

    def _samples(self) -> Iterator[Pixels]:
        """A few tiles from all over the coarsest level."""
        stored = self.indexed[-1]
        tiles = spread(np.flatnonzero(~stored.missing))
        for tile, planes in zip(tiles, stored.read(tiles), strict=True):
            _, _, width, height = stored.level.tile_box(tile)
            with suppress(DamagedTileError):
                yield stored.decode(planes)[:height, :width]

    def _find_gaps(self) -> None:
        self._unscanned, self._distrusted = [self.indexed[0].missing], [np.zeros_like(self.indexed[0].missing)]
        for finer, coarser in zip(self.indexed, self.indexed[1:], strict=False):
            suspect = coarser.missing
            if self.header.format == "aperio":
                # Aperio's encoder leaves scrambled pixels in the tiles above one that it lost.
                suspect = suspect | _covering(self._unscanned[-1] | self._distrusted[-1], finer.level, coarser.level)
            has_pixels = _covering(~self._unscanned[-1], finer.level, coarser.level) if suspect.any() else suspect
            self._unscanned.append(suspect & ~has_pixels)
            self._distrusted.append(suspect & has_pixels)


def _covering(marked: BoolArray, finer: Level, coarser: Level) -> BoolArray:
    """The coarser level's tiles that overlap a marked tile of the finer level."""
    scale = finer.downsample / coarser.downsample

    def overlaps(fine_count: int, fine_side: int, coarse_count: int, coarse_side: int) -> list[slice]:
        fine, coarse = np.arange(fine_count + 1) * fine_side * scale, np.arange(coarse_count + 1) * coarse_side
        return list(map(slice, fine[1:].searchsorted(coarse[:-1], "right"), fine[:-1].searchsorted(coarse[1:])))

    grid = marked.reshape(finer.rows, finer.columns)
    rows = overlaps(finer.rows, finer.tile_height, coarser.rows, coarser.tile_height)
    columns = overlaps(finer.columns, finer.tile_width, coarser.columns, coarser.tile_width)
    by_row = np.stack([grid[row].any(axis=0) for row in rows])
    return np.stack([by_row[:, column].any(axis=1) for column in columns], axis=1).ravel()
