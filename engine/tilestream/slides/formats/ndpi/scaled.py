"""Finds and decodes the levels that OpenSlide gives an NDPI file, for a URL, which OpenSlide cannot open."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import BinaryIO

import numpy as np
import simplejpeg

from ....core import limits
from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError
from ....storage.indexed_file import IndexedFile
from ...decoding.jpeg import JpegStream
from ...reader import (
    UNSCANNED,
    VIRTUAL_TILE,
    Bounds,
    DamagedTileError,
    Decoder,
    Level,
    pack_places,
)
from ..indexed import UnknownLayoutError, read_places
from .directories import Directory, Tag
from .strip import Strip, jpeg_header


class StoredImage:
    """A stored level as a grid of JPEGs: its restart intervals, or one JPEG if it has no markers."""

    def __init__(self, file: IndexedFile, handle: BinaryIO, directory: Directory) -> None:
        self._file, self._directory = file, directory
        header = jpeg_header(file, handle, directory)[1]
        self._stream, self._header_bytes = JpegStream.parse(header, b""), len(header)
        self._strip = Strip(file, handle, directory) if self._stream.restart_interval else None
        width, height = directory.value(Tag.WIDTH), directory.value(Tag.HEIGHT)
        self.grid = self._strip.level if self._strip else Level(width, height, 1.0, width, height)
        limits.WHOLE_PIXELS.check(self.grid.tile_width * self.grid.tile_height, "a JPEG without restart markers")
        if max(self.grid.tile_width, self.grid.tile_height) >> 16:
            raise UnknownLayoutError("its JPEG has no restart markers")
        self._stream.resize(self.grid.tile_height, self.grid.tile_width)

    def decoder(self, parts: Indices, reduction: int) -> Callable[[int], Pixels]:
        """A function from a position in `parts` to that JPEG's pixels."""
        if self._strip:
            places = self._strip.index.places[parts]
        else:
            offset, length = self._directory.value(Tag.STRIP_OFFSET), self._directory.value(Tag.STRIP_BYTES)
            places = pack_places(np.array([offset + self._header_bytes]), np.array([length - self._header_bytes]))
        if (places <= UNSCANNED).any():
            raise SlideError("a JPEG of this slide is too large to read by URL; download this slide")
        scans, shape = read_places(self._file, places), (self.grid.tile_height, self.grid.tile_width)
        header, height, width = self._stream.joined(self._stream.is_ycbcr(True)), *(side // reduction for side in shape)

        def decode(position: int) -> Pixels:
            data = header + scans(position) + b"\xff\xd9"
            try:
                return simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
            except ValueError as error:
                raise DamagedTileError(str(error)) from error

        return decode


@dataclass(frozen=True)
class ScaledLevel:
    """A stored level, decoded at its full size or at a half, a quarter or an eighth of it."""

    stored: StoredImage
    reduction: int

    @property
    def grid(self) -> Level:
        full, by = self.stored.grid, self.reduction
        return Level(full.width // by, full.height // by, 1.0, full.tile_width // by, full.tile_height // by)

    def level(self, base: Level) -> Level:
        """The level as `OpenSlideReader` describes it, so that a slide has the same tiles by URL as on disk."""
        grid = self.grid
        sides = (side if 128 <= side <= 1024 else VIRTUAL_TILE for side in (grid.tile_width, grid.tile_height))
        return Level(grid.width, grid.height, (base.width / grid.width + base.height / grid.height) / 2, *sides)

    def decoder(self, boxes: list[Bounds]) -> Decoder:
        grid = self.grid
        under = [grid.tiles_under(*box) for box in boxes]
        parts = np.unique(np.concatenate([np.empty(0, np.int64), *map(np.ravel, under)]))
        decode_part = self.stored.decoder(parts, self.reduction)
        if len(parts) == 1:  # Every box is cut from the one JPEG.
            decode_part = cache(decode_part)

        def decode(position: int, _out: Pixels) -> Pixels:
            x, y, width, height = boxes[position]
            rows = np.searchsorted(parts, under[position]).tolist()
            left, top = x % grid.tile_width, y % grid.tile_height
            bands = [np.hstack([decode_part(each) for each in row])[:, left : left + width] for row in rows]
            return np.vstack(bands)[top : top + height]

        return decode
