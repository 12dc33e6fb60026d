"""A value for each tile of a slide, which can be drawn on the slide and written for QuPath."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ....core.arrays import BoolArray, Floats, Indices, Pixels
from ....core.atomic_writes import replace_file
from ....core.errors import InputError, one_line
from ....core.settings import StrPath
from ....runs.pixels import RunPixels
from ....runs.run import Record, require_level0
from ....runs.slide_vectors import tile_spacing
from ....slides.reader import WHITE
from ..figures import rasterise_tiles
from .legend import OPACITY, draw_legend
from .scales import Classes, ColourScale, scale_colours
from .text_files import polygons_as_geojson, tiles_as_geojson

NO_CLASS = -1

# Coordinates are rounded, so neighbouring tiles can have a gap or an overlap of a few pixels.
_TOUCHING_FRACTION, _TOUCHING_PIXELS = 0.02, 1.5
_SMALLEST_CENTRE = 0.1
_MOST_LINES = 5000

_PANEL_SIDE = 1000
_PICTURE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


@dataclass(frozen=True)
class ClassGrid:
    """A grid whose lines are the edges of the tiles, so that each cell has one class."""

    xs: Floats
    ys: Floats
    cells: NDArray[np.int32]
    """[len(ys) + 1, len(xs) + 1]. Cell [i, j] ends at ys[i] and xs[j], and the outermost cells have no class."""

    @classmethod
    def of(cls, coords: Indices, classes: Indices, side: float, spacing: float) -> Self:
        """Where tiles overlap, each keeps its central square, whose side is the `spacing` between tiles.

        A mix of two colours would look like a third class, and overlapping polygons would count an area twice.
        """
        tolerance = min(max(_TOUCHING_PIXELS, _TOUCHING_FRACTION * side), side / 4)
        margin = (side - max(spacing, _SMALLEST_CENTRE * side)) / 2
        margins = [0.0, margin] if 2 * margin > tolerance else [0.0]
        (xs, columns), (ys, rows) = (_lines(starts, side, margins, tolerance) for starts in coords.T)
        cells = np.full((len(ys) + 1, len(xs) + 1), NO_CLASS, np.int32)
        for down in rows:
            for across in columns:
                if (np.diff(down) == 1).all() and (np.diff(across) == 1).all():  # Each tile is one cell.
                    cells[down[:, 0], across[:, 0]] = classes
                    continue
                for top, bottom, left, right, number in np.column_stack([down, across, classes]).tolist():
                    cells[top:bottom, left:right] = number
        return cls(xs, ys, cells)

    def sample(self, shape: tuple[int, int], downsample: float) -> NDArray[np.int32]:
        """The class at the centre of each pixel of a thumbnail."""
        ys, xs = ((np.arange(count) + 0.5) * downsample for count in shape)
        return self.cells[np.ix_(self.ys.searchsorted(ys), self.xs.searchsorted(xs))]

    def polygons(self) -> tuple[NDArray[Any], NDArray[np.int32]]:
        """A valid polygon for each connected area of one class, and its class."""
        import shapely

        across, down = _borders(self.cells, self.xs, self.ys), _borders(self.cells.T, self.ys, self.xs)[..., ::-1]
        faces = shapely.get_parts(shapely.polygonize(shapely.linestrings(np.concatenate([across, down]))))
        x, y = shapely.get_coordinates(shapely.point_on_surface(faces)).T
        classes = self.cells[self.ys.searchsorted(y), self.xs.searchsorted(x)]
        order = np.argsort(classes, kind="stable")[np.count_nonzero(classes == NO_CLASS) :]
        return faces[order], classes[order]


def _lines(starts: Indices, side: float, margins: list[float], tolerance: float) -> tuple[Floats, list[Indices]]:
    """The grid's lines on one axis, and for each margin the range of cells [N, 2] that each tile covers."""
    edges = np.array([(starts + margin, starts + side - margin) for margin in margins]).round(2)
    if len(starts):
        for begins, ends in edges:
            known = np.unique(begins)
            nearest = known[known.searchsorted(ends - tolerance).clip(max=len(known) - 1)]
            np.copyto(ends, nearest, where=(np.abs(nearest - ends) <= tolerance) & (nearest > begins))
    lines = np.unique(edges)
    if len(lines) > _MOST_LINES:  # The tiles lie on no grid, so their edges are rounded to limit the memory.
        step = np.ceil(np.ptp(lines) / _MOST_LINES)
        edges = np.rint(edges / step) * step
        edges[:, 1] = np.maximum(edges[:, 1], edges[:, 0] + step)
        lines = np.unique(edges)
    return lines, list(lines.searchsorted(edges).swapaxes(1, 2) + 1)


def _borders(cells: NDArray[np.int32], xs: Floats, ys: Floats) -> Floats:
    """The horizontal segments [N, 2, 2] between two classes. A segment ends wherever another can meet it."""
    above, below = cells[:-1], cells[1:]
    is_border = above != below
    changes = (above[:, 1:] != above[:, :-1]) | (below[:, 1:] != below[:, :-1])
    (rows, starts), (_, ends) = np.nonzero(changes & is_border[:, 1:]), np.nonzero(changes & is_border[:, :-1])
    return np.column_stack([xs[starts], ys[rows], xs[ends], ys[rows]]).reshape(-1, 2, 2)


@dataclass(frozen=True, repr=False, eq=False)
class TileMap:
    """What `tile_map` returns. A notebook shows its picture."""

    pixels: RunPixels
    slide_id: str
    coords: Indices
    values: NDArray[Any]
    """What decides each tile's colour: a finite number, or the position of its class."""
    scale: Classes | ColourScale
    caption: Sequence[str] = ()
    measurements: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    """The numbers that QuPath shows for each tile, if the values are not classes."""
    within: Indices | None = None
    """Numbers are drawn only within the area of these tiles."""

    def save(self, path: StrPath) -> Path:
        """Write a picture (.png or .jpg) or a file for QuPath (.geojson), and return its path."""
        path = Path(path)
        if (suffix := path.suffix.lower()) == ".geojson":
            content = b"".join(part.encode() for part in self.geojson())
        elif suffix in _PICTURE_FORMATS:
            content = self._encoded(_PICTURE_FORMATS[suffix])
        else:
            raise InputError(f"cannot save a map as {path.name!r}; end the name in .png, .jpg or .geojson")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        except OSError as error:
            raise InputError(f"cannot write {path} ({one_line(error)}); make room or choose another path") from error
        return path

    def picture(self) -> Pixels:
        """The slide beside its map, above the legend, as RGB pixels [H, W, 3]."""
        (slide, downsample), picture = self._backdrop, self.overlay()
        if slide.min() < WHITE:  # A slide that cannot be read is blank.
            picture = np.concatenate([slide, picture], axis=0 if slide.shape[1] > 2 * slide.shape[0] else 1)
        mpp, width = self._record["slide_mpp"], picture.shape[1]
        legend = draw_legend(self.scale, self.caption, width, mpp * downsample if mpp else None)
        spare = legend.shape[1] - width
        centred = np.pad(picture, ((0, 0), (spare // 2, spare - spare // 2), (0, 0)), constant_values=WHITE)
        return np.concatenate([centred, legend])

    def overlay(self, outlined: BoolArray | None = None) -> Pixels:
        """The map alone, as RGB pixels [H, W, 3]. A black line encloses the `outlined` tiles."""
        slide, downsample = self._backdrop
        shape = slide.shape[0], slide.shape[1]
        # The map is drawn on grey, because the stain would shift its colours away from the legend's.
        drawn = np.asarray(cv2.cvtColor(cv2.cvtColor(slide, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB), np.uint8)
        if len(self.coords):
            colours, covered = self._colours(shape, downsample)
            cv2.copyTo(cv2.addWeighted(drawn, 1 - OPACITY, colours, OPACITY, 0), covered.view(np.uint8), drawn)
        if outlined is not None:
            inside = self._grid(outlined.astype(np.int64)).sample(shape, downsample) == 1
            drawn[cv2.morphologyEx(inside.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0] = 0
        return drawn

    def geojson(self) -> Iterator[str]:
        """The text of the file for QuPath, in parts. Its coordinates start at the corner of the scanned area."""
        origin = np.array((require_level0(self._record)["bounds"] or (0, 0))[:2])
        if isinstance(self.scale, Classes):
            return polygons_as_geojson(*self._grid(self.values, origin).polygons(), self.scale)
        colours = scale_colours(self.scale.fractions(self.values))
        return tiles_as_geojson(self.coords - origin, self._side, colours, self.measurements)

    def __repr__(self) -> str:
        return f"<TileMap of {len(self.coords):,} tiles of {self.slide_id}>"

    def _repr_jpeg_(self) -> bytes:
        return self._encoded("JPEG")

    def _encoded(self, image_format: str) -> bytes:
        data = io.BytesIO()
        Image.fromarray(self.picture()).save(data, image_format, quality=90)
        return data.getvalue()

    def _colours(self, shape: tuple[int, int], downsample: float) -> tuple[Pixels, BoolArray]:
        """The colour of each pixel, and whether a tile covers it."""
        if isinstance(self.scale, Classes):
            classes = self._grid(self.values).sample(shape, downsample)
            # A tile that is smaller than a pixel must not vanish.
            x, y = ((self.coords + self._side / 2) // downsample).astype(np.int64).clip(0, np.flip(shape) - 1).T
            classes[y, x] = self.values
            return self.scale.colours[classes], classes != NO_CLASS
        fractions = self.scale.fractions(self.values)[:, None]
        means, covered = rasterise_tiles(shape, downsample, self.coords, self._side, fractions)
        if self.within is not None:
            covered = rasterise_tiles(shape, downsample, self.within, self._side, np.ones((len(self.within), 1)))[1]
        table = scale_colours(np.linspace(0, 1, 256))[:, None]
        return np.asarray(cv2.applyColorMap(cv2.convertScaleAbs(means, alpha=255), table), np.uint8), covered

    def _grid(self, classes: Indices, origin: Indices | int = 0) -> ClassGrid:
        spacing = tile_spacing(self.pixels.run, self.slide_id) if len(classes) else self._side
        return ClassGrid.of(self.coords - origin, classes, self._side, spacing)

    @cached_property
    def _record(self) -> Record:
        return self.pixels.run.usable_record(self.slide_id)

    @property
    def _side(self) -> float:
        return float(self._record["tile_side"] or 1)

    @cached_property
    def _backdrop(self) -> tuple[Pixels, float]:
        slide, downsample = self.pixels.backdrop(self.slide_id)
        factor = max(1, max(slide.shape) / _PANEL_SIDE)
        width, height = (max(1, round(side / factor)) for side in slide.shape[1::-1])
        smaller = cv2.resize(slide, (width, height), interpolation=cv2.INTER_AREA)
        return np.asarray(smaller, np.uint8), downsample * max(slide.shape[:2]) / max(width, height)
