"""Divides the area of a slide's tiles among their classes, and traces the outline of each class."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ....core.arrays import Floats, Indices

NO_CLASS = -1

# Coordinates are rounded, so neighbouring tiles can have a gap or an overlap of a few pixels.
_TOUCHING_FRACTION, _TOUCHING_PIXELS = 0.02, 1.5
_SMALLEST_CENTRE = 0.1
_MOST_LINES = 5000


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
