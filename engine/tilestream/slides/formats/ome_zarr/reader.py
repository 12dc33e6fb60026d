"""Reads one image of an OME-Zarr store. A source tile is a chunk, or one chunk for each colour."""

from collections.abc import Iterator
from contextlib import suppress

import cv2
import numpy as np

from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError
from ...reader import WHITE, DamagedTileError, Decoder, Header, OpenRequest, Reader
from ..tiff.image import evenly_sampled, require_brightfield
from .array import Chunk
from .image import ZarrImage, find_scenes, metadata_errors

_Stored = list[bytes | None]
"""The bytes of each distinct chunk of a source tile."""

# A missing chunk is compared with the coarsest level in which it is still this many pixels wide.
_FOOTPRINT = 16
# A pixel shows tissue if its darkest channel is in this range. Darker pixels are the black of unscanned areas.
_TISSUE_RANGE, _LEAST_TISSUE = (20, 180), 0.25


def open_reader(request: OpenRequest) -> Reader:
    with metadata_errors():
        reader = ZarrReader(*find_scenes(request.file.path).choose(request.scene))
    reader.check_pixels()
    return reader


def scene_names(request: OpenRequest) -> list[str]:
    with metadata_errors():
        names = find_scenes(request.file.path).names
    return names if len(names) > 1 else [""]


class ZarrReader(Reader):
    name = "zarr"

    def __init__(self, image: ZarrImage, notes: list[str]) -> None:
        self._image = image
        self._arrays, levels = zip(*image.pyramid(), strict=True)
        self._order = image.channel_order(self._arrays[0])
        if (planes := image.plane_count(self._arrays[0])) > 1:
            notes.append(f"reading the first of {planes} planes")
        if unused := len(image.datasets) - len(levels):
            notes.append(f"{unused} of its levels are not read, because they do not match level 0")
        self.header = Header(
            format="ome-zarr",
            codec=self._arrays[0].codec,
            levels=levels,
            pixel_sizes=[image.pixel_size] if image.pixel_size else [],
            notes=notes,
            unindexed=dict.fromkeys(range(len(levels)), "the kernels do not decode Zarr chunks"),
        )

    def decoder(self, level: int, tiles: Indices) -> Decoder:
        stored = self._read(level, tiles)
        is_missing = np.array([own.count(None) == len(own) for own in stored], bool)
        lost = set(self._with_tissue(level, tiles[is_missing]))

        def decode(position: int, out: Pixels) -> Pixels:
            if not is_missing[position]:
                return self._decode(level, stored[position], out)
            if tiles[position] in lost:
                raise DamagedTileError("the chunk is missing, but a coarser level shows tissue there")
            # Writers leave out what was not scanned, and their usual fill value of 0 would make it black.
            out[...] = self._arrays[level].fill_value or WHITE
            return out

        return decode

    def check_pixels(self) -> None:
        """Refuse fluorescence, and a pyramid whose conversion did not finish. The slide would otherwise seem empty."""
        level = len(self._arrays) - 1
        geometry = self.header.levels[level]
        tiles = evenly_sampled(np.arange(geometry.rows * geometry.columns))
        stored = self._read(level, tiles)
        is_whole_level = len(tiles) == geometry.rows * geometry.columns
        if is_whole_level and not any(map(any, stored)):
            raise SlideError(
                "the OME-Zarr store is incomplete, as its smallest level has no chunks; copy or convert it again"
            )
        if len(self._order) == 3:
            images = (image[::4, ::4] for image in self._images(level, tiles, stored) if image is not None)
            # Chunks at the edge of the scanned area are partly black.
            require_brightfield(image[image.any(axis=2)][:, None] for image in images)

    def _chunks(self, level: int, tile: int) -> list[Chunk]:
        """The chunk of each colour."""
        row, column = divmod(tile, self.header.levels[level].columns)
        return [self._image.chunk_at(self._arrays[level], column, row, channel) for channel in self._order]

    def _read(self, level: int, tiles: Indices) -> list[_Stored]:
        chunks = [dict.fromkeys(self._chunks(level, tile)) for tile in tiles.tolist()]
        found = iter(self._arrays[level].read([chunk for own in chunks for chunk in own]) if chunks else ())
        return [[next(found) for _ in own] for own in chunks]

    def _decode(self, level: int, stored: _Stored, out: Pixels) -> Pixels:
        array, axes = self._arrays[level], self._image.axes
        # A writer leaves out a chunk that holds only the fill value, but no colour of a scan is 0 throughout.
        if None in stored and not array.fill_value:
            raise DamagedTileError("the chunk of one colour is missing")
        chunks, planes = self._chunks(level, 0), []
        decoded = {
            chunk: np.full(array.chunk_shape, array.fill_value, np.uint8) if data is None else array.decode(data)
            for chunk, data in zip(dict.fromkeys(chunks), stored, strict=True)
        }
        for channel, chunk in zip(self._order, chunks, strict=True):
            index: list[int | slice] = [0] * len(chunk)
            index[axes.x] = index[axes.y] = slice(None)
            if axes.channel is not None:
                index[axes.channel] = channel % array.chunk_shape[axes.channel]
            plane = decoded[chunk][tuple(index)]
            planes.append(plane.T if axes.x < axes.y else plane)
        is_one_rgb_chunk = self._order == [0, 1, 2] and len(decoded) == 1 and planes[0].strides == out.strides[:2]
        if is_one_rgb_chunk and planes[1].ctypes.data == planes[0].ctypes.data + 1:  # It is interleaved already.
            return np.lib.stride_tricks.as_strided(planes[0], out.shape, out.strides)
        return np.asarray(cv2.merge(planes * (3 // len(planes)), out))

    def _images(self, level: int, tiles: Indices, stored: list[_Stored]) -> Iterator[Pixels | None]:
        """The pixels of source tiles within the level. They are None for a tile that is missing or damaged."""
        geometry = self.header.levels[level]
        for tile, own in zip(tiles, stored, strict=True):
            image, (_, _, width, height) = None, geometry.tile_box(tile)
            with suppress(DamagedTileError):
                image = self._decode(level, own, np.empty(geometry.tile_shape, np.uint8))[:height, :width]
            yield image

    def _with_tissue(self, level: int, tiles: Indices) -> list[int]:
        """Return those of the missing tiles that a coarser level shows as tissue. The copy is incomplete there."""
        levels = self.header.levels
        geometry, side = levels[level], min(levels[level].tile_width, levels[level].tile_height)
        number = max(
            n
            for n, each in enumerate(levels)
            if n <= level or each.downsample <= geometry.downsample * side / _FOOTPRINT
        )
        if number == level or not len(tiles):
            return []
        coarse, scale = levels[number], geometry.downsample / levels[number].downsample
        boxes = {tile: np.array(geometry.tile_box(tile)) * scale for tile in tiles.tolist()}
        under = {}
        for tile, (x, y, width, height) in boxes.items():
            # The rim is left out, because it is blended with the neighbours.
            left, top, right, bottom = int(x) + 2, int(y) + 2, int(x + width) - 1, int(y + height) - 1
            right, bottom = min(right, coarse.width), min(bottom, coarse.height)
            if left < right and top < bottom:
                under[tile] = (left, top, right, bottom), coarse.tiles_under(left, top, right - left, bottom - top)
        wanted = np.unique(np.array([each for _, own in under.values() for each in own.flat], np.int64))
        images = dict(zip(wanted.tolist(), self._images(number, wanted, self._read(number, wanted)), strict=True))

        def tissue_pixels(tile: int, left: int, top: int, right: int, bottom: int) -> int:
            if (image := images[tile]) is None:
                return 0
            x, y, _, _ = coarse.tile_box(tile)
            darkest = image[max(0, top - y) : bottom - y, max(0, left - x) : right - x].min(axis=2)
            return int(((darkest > _TISSUE_RANGE[0]) & (darkest < _TISSUE_RANGE[1])).sum())

        return [
            tile
            for tile, (box, own) in under.items()
            if sum(tissue_pixels(each, *box) for each in own.ravel().tolist())
            > _LEAST_TISSUE * (box[2] - box[0]) * (box[3] - box[1])
        ]
