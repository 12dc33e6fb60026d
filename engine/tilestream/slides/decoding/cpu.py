"""Decodes source tiles on the CPU, and describes the level of a slide that they come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Protocol

import numpy as np
from PIL import Image, ImageCms

from ...core.arrays import BoolArray, Indices, Pixels
from ...core.threads import run_in_threads
from ..reader import WHITE, DamagedTileError, Level, Reader, TileIndex, to_rgb
from . import jpeg, jpeg2000

if TYPE_CHECKING:
    import torch
    from PIL.ImageCms import ImageCmsTransform


class PixelSource(Protocol):
    """The parts of a `Slide` that decoding on the CPU uses."""

    reader: Reader
    levels: tuple[Level, ...]
    icc_transform: ImageCmsTransform | None

    def read_level(
        self, level: int, x: int, y: int, width: int, height: int, *, repair: bool = False
    ) -> tuple[torch.Tensor, Indices]: ...


@dataclass(frozen=True)
class Layer:
    """One level of one slide. The slide is opened only for the tiles that `index` does not cover."""

    number: int
    level: Level
    index: TileIndex | None
    slide: Callable[[], PixelSource]


def decode_stored(index: TileIndex, data: bytes, out: Pixels) -> Pixels:
    """RGB pixels, perhaps in `out`, or `DamagedTileError`."""
    if index.codec == "jpeg":
        return jpeg.decode_tile(data, index.tables, index.is_ycbcr, out.shape[:2], out)
    return to_rgb(jpeg2000.decode_tile(data, index.is_ycbcr, out.shape[:2]))


_BAND_PIXELS = 1 << 25
_REDRAWN_SIDE = 4096


def decode_on_cpu(slide: PixelSource, level: int, tiles: Indices, out: Pixels, repair: bool = False) -> BoolArray:
    """Fill `out` with source tiles, and return which are damaged. Those and unscanned ones come out white.

    With `repair`, a damaged tile is drawn from the next finer level.
    """
    reader, geometry = slide.reader, slide.levels[level]
    unscanned, redraw = reader.unscanned(level, tiles), reader.distrusted(level, tiles)
    stored = np.flatnonzero(~unscanned & ~redraw)
    damaged = np.zeros(len(tiles), bool)
    decode = reader.decoder(level, tiles[stored])

    def decode_slice(start: int, stop: int) -> None:
        for position in range(start, stop):
            slot = stored[position]
            try:
                place(decode(position, out[slot]), out[slot], geometry, tiles[slot], slide.icc_transform)
            except DamagedTileError:
                damaged[slot] = True

    run_in_threads(len(stored), decode_slice)
    for slot in np.flatnonzero(redraw | (damaged & (repair and level > 0))):
        damaged[slot] = _redraw(slide, level, tiles[slot], out[slot], repair)
    out[unscanned | (damaged & (not repair or level == 0))] = WHITE
    return damaged


def region_bands(geometry: Level, x: int, y: int, width: int, height: int) -> Iterator[tuple[Indices, slice, slice]]:
    """Split a region within a level into bands of bounded size.

    Yields a band's source tiles [rows, columns], the rows of the region that it fills, and the rows
    of the joined tiles that fill them.
    """
    tiles = geometry.tiles_under(x, y, width, height)
    step = max(1, 3 * _BAND_PIXELS // (tiles.shape[1] * geometry.tile_bytes))
    for band in np.split(tiles, range(step, len(tiles), step)):
        band_top = geometry.tile_box(band[0, 0])[1]
        top, bottom = max(y, band_top), min(y + height, band_top + len(band) * geometry.tile_height)
        yield band, slice(top - y, bottom - y), slice(top - band_top, bottom - band_top)


def place(
    pixels: Pixels, out: Pixels, geometry: Level, tile: int, icc: ImageCms.ImageCmsTransform | None = None
) -> None:
    """Put a decoded tile, which may end at the level's edge, into the buffer for a whole tile."""
    if icc is not None:
        pixels = np.asarray(icc.apply(Image.fromarray(pixels)))
    if pixels.shape == out.shape:
        out[...] = pixels  # NumPy skips this when they are the same memory
        return
    _, _, width, height = geometry.tile_box(tile)
    if pixels[:height, :width].shape != (height, width, 3):
        raise DamagedTileError("the tile is smaller than its place")
    out[:height, :width] = pixels[:height, :width]


def _redraw(slide: PixelSource, level: int, tile: int, out: Pixels, repair: bool) -> bool:
    """Draw a tile from the next finer level, and return whether that was damaged."""
    geometry, finer = slide.levels[level], slide.levels[level - 1]
    tile_x, tile_y, tile_width, tile_height = geometry.tile_box(tile)
    # In parts, as the finer level may be hundreds of times as wide.
    step, is_damaged = max(1, round(_REDRAWN_SIDE * finer.downsample / geometry.downsample)), False
    for top, left in product(range(0, tile_height, step), range(0, tile_width, step)):
        part = out[:tile_height, :tile_width][top : top + step, left : left + step]
        box = tile_x + left, tile_y + top, part.shape[1], part.shape[0]
        x, y, width, height = (round(value * geometry.downsample / finer.downsample) for value in box)
        pixels, damaged = slide.read_level(level - 1, x, y, width, height, repair=repair)
        part[...] = np.asarray(Image.fromarray(pixels.numpy()).resize(box[2:], Image.Resampling.BOX))
        is_damaged |= len(damaged) > 0
    return is_damaged
