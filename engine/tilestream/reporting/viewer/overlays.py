"""The two kinds of overlay, a value for each tile and outlines, and how they are drawn as transparent pictures."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from ...analyses.common.maps.scales import Classes, ColourScale, scale_colours
from ...analyses.common.maps.tile_map import NO_CLASS, ClassGrid
from ...core.arrays import Floats, Indices, Pixels
from .geometry import SIDE, MapTile
from .text import decimals_for, printable

_PALETTE_SIZE, _OPAQUE, _FILL_ALPHA = 256, 255, 14
_LINE_WIDTH, _FRACTION_BITS = 2, 4


@dataclass(frozen=True, eq=False)
class TileOverlay:
    key: str
    """Its name in a link."""
    title: str
    about: str
    grid: ClassGrid
    """Each cell holds the row of the run's tile that is drawn there."""
    values: Floats
    """For each of the run's tiles, its number or the position of its class, or NaN."""
    scale: Classes | ColourScale
    ranking: str = ""
    """The name of its top tiles, if it has any."""
    lowest_first: bool = False

    def value_at(self, row: int) -> str:
        if np.isnan(value := float(self.values[row])):
            return "no value"
        if isinstance(self.scale, Classes):
            return printable(self.scale.names[int(value)])
        return f"{value:z.{decimals_for((self.scale.low, self.scale.high))}f}"

    def top_rows(self, count: int) -> Indices:
        order = np.argsort(self.values if self.lowest_first else -self.values, kind="stable")
        return order[: min(count, np.count_nonzero(~np.isnan(self.values)))]

    def png(self, tile: MapTile) -> bytes:
        left, top = tile.box[:2]
        moved = replace(self.grid, xs=self.grid.xs - left, ys=self.grid.ys - top)
        numbers, palette = self._colours
        return _encode_png(numbers[moved.sample((SIDE, SIDE), tile.downsample)], palette)

    @cached_property
    def _colours(self) -> tuple[NDArray[np.int32], Pixels]:
        """The position of each tile's colour in the palette, and the palette, whose first colour is transparent."""
        known = np.flatnonzero(~np.isnan(self.values))
        numbers = np.zeros(len(self.values) + 1, np.int32)  # A cell without a tile is -1, and reads the last number.
        if isinstance(self.scale, Classes):
            numbers[known], colours = self.values[known] + 1, self.scale.colours
        else:
            numbers[known] = np.rint(self.scale.fractions(self.values[known]) * (_PALETTE_SIZE - 2)) + 1
            colours = scale_colours(np.linspace(0, 1, _PALETTE_SIZE - 1))
        return numbers, _palette(colours, _OPAQUE)


def tile_at(grid: ClassGrid, x: float, y: float) -> int | None:
    """The row of the tile whose colour the overlays show at this point."""
    row = int(grid.cells[grid.ys.searchsorted(y), grid.xs.searchsorted(x)])
    return None if row == NO_CLASS else row


@dataclass(frozen=True, eq=False)
class OutlineOverlay:
    key: str
    title: str
    about: str
    shapes: NDArray[Any]
    """Polygons in level-0 pixels."""
    classes: Indices
    """The position of each polygon's class in `names`."""
    names: Sequence[str]
    colours: Pixels

    def names_at(self, x: float, y: float) -> str:
        found = np.unique(self.classes[self._tree.query(shapely.Point(x, y), "intersects")])
        return ", ".join(printable(self.names[number]) for number in found) or "none"

    def png(self, tile: MapTile) -> bytes:
        numbers, (left, top) = np.zeros((SIDE, SIDE), np.int32), tile.box[:2]
        near = self._tree.query(shapely.box(*tile.box).buffer(_LINE_WIDTH * tile.downsample))
        outlines = []
        for shape in near[np.argsort(-shapely.area(self.shapes[near]))]:  # Small areas are drawn on top.
            # For OpenCV, whole numbers are the centres of pixels.
            rings = [((ring - (left, top)) / tile.downsample - 0.5) * 2**_FRACTION_BITS for ring in self._rings[shape]]
            outlines.append(([np.rint(ring).astype(np.int32) for ring in rings], 1 + int(self.classes[shape])))
        for rings, number in outlines:
            cv2.fillPoly(numbers, rings, (number,), shift=_FRACTION_BITS)
        for rings, number in outlines:
            cv2.polylines(numbers, rings, True, (number + len(self.names),), _LINE_WIDTH, shift=_FRACTION_BITS)
        return _encode_png(numbers, _palette(self.colours, _FILL_ALPHA, _OPAQUE))

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)

    @cached_property
    def _rings(self) -> list[list[Floats]]:
        return [list(map(shapely.get_coordinates, shapely.get_rings(shape))) for shape in self.shapes]


Overlay = TileOverlay | OutlineOverlay


def _palette(colours: Pixels, *alphas: int) -> Pixels:
    """A transparent colour, and then all the colours with each alpha."""
    with_alpha = (np.column_stack([colours, np.full(len(colours), alpha)]) for alpha in alphas)
    return np.vstack([np.zeros(4), *with_alpha]).astype(np.uint8)


def _encode_png(numbers: NDArray[np.int32], palette: Pixels) -> bytes:
    if len(palette) <= _PALETTE_SIZE:  # One byte for a pixel is compressed several times as fast as four.
        image = Image.fromarray(numbers.astype(np.uint8))
        image.putpalette(palette.tobytes(), "RGBA")
    else:
        image = Image.fromarray(palette[numbers])
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
