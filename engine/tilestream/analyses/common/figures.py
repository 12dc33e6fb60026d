"""Charts, colours and pictures of tiles, in one style for all analyses."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...core.arrays import BoolArray, Indices, Pixels
from ...slides.reader import WHITE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ...runs.run import Run


ChartFile = Path | io.BytesIO

_GAP, _SMALLEST_SHOWN_TILE, _LARGEST_SHOWN_TILE = 4, 128, 256
# The palette of Okabe and Ito, whose colours colour-blind readers can tell apart.
_OKABE_ITO = ((0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233))
_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # A label such as "$5 to $10" must stay text.
}


@contextmanager
def chart(file: ChartFile, width: float = 5.5, height: float = 4) -> Iterator[Figure]:
    """Yields a Matplotlib figure of this size in inches, and saves it at the end of the `with` block."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    with rc_context(_STYLE | {"axes.prop_cycle": cycler(color=palette(len(_OKABE_ITO)) / 255)}):
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(file, dpi=200, format="png")


def chart_content(draw: Callable[..., None], *arguments: object) -> bytes:
    """The PNG that `draw(file, *arguments)` writes."""
    draw(file := io.BytesIO(), *arguments)
    return file.getvalue()


def palette(count: int) -> Pixels:
    """Returns [count, 3] RGB colours, in which neighbouring colours differ clearly."""
    if count <= len(_OKABE_ITO):
        return np.array(_OKABE_ITO[:count], np.uint8)
    steps = np.arange(count)
    hsv = np.column_stack(
        [steps * 137.508 % 360, np.take((0.9, 0.55), steps % 2), np.take((0.95, 0.8, 0.6), steps % 3)]
    )
    return (255 * cv2.cvtColor(hsv[None].astype(np.float32), cv2.COLOR_HSV2RGB)[0]).astype(np.uint8)


def save_picture(path: Path, pixels: Pixels) -> None:
    """Saves a JPEG or a PNG, according to the suffix."""
    Image.fromarray(pixels).save(path, quality=90)


def tile_sheet(rows: Sequence[Sequence[Pixels] | Pixels]) -> Pixels:
    """Arranges square tiles of one size in a grid. A row may be short or empty."""
    step = max((len(tile) for row in rows for tile in row[:1]), default=1) + _GAP
    sheet = np.full((len(rows) * step - _GAP, max(1, *map(len, rows)) * step - _GAP, 3), WHITE, np.uint8)
    for down, row in enumerate(rows):
        for across, tile in enumerate(row):
            sheet[down * step :, across * step :][: len(tile), : len(tile)] = tile
    return sheet


def read_sheet(path: Path, *, rows: int = 0, columns: int = 0) -> list[list[Pixels]]:
    """The rows of tiles in a saved `tile_sheet`, of which the number of either rows or columns is known."""
    with Image.open(path) as image:
        sheet = np.asarray(image.convert("RGB"))
    height, width = sheet.shape[:2]
    step = (height + _GAP) // rows if rows else (width + _GAP) // columns
    return [
        [sheet[top : top + step - _GAP, left : left + step - _GAP].copy() for left in range(0, width, step)]
        for top in range(0, height, step)
    ]


def is_blank(tile: Pixels) -> bool:
    """Whether this is a gap in a sheet. JPEG compression may have coloured its edges."""
    margin = len(tile) // 4
    return bool(tile[margin:-margin, margin:-margin].min(initial=WHITE) >= WHITE - 1)


def shown_tile_size(run: Run) -> int:
    """The size in pixels at which a run's tiles are saved for people to look at."""
    return min(max(run.info["settings"]["size"], _SMALLEST_SHOWN_TILE), _LARGEST_SHOWN_TILE)


def rasterise_tiles(
    shape: tuple[int, int], downsample: float, coords: Indices, side: float, values: NDArray[np.number]
) -> tuple[NDArray[np.float32], BoolArray]:
    """Draws the tiles' `values` [N, C] at the scale of a thumbnail.

    Returns for each pixel the mean over the tiles that cover it, and whether any tile does.
    """
    height, width = shape
    left, top = np.clip(np.rint(coords / downsample).astype(np.int64), 0, (width - 1, height - 1)).T
    right, bottom = np.clip(np.rint((coords + side) / downsample).astype(np.int64), 0, (width, height)).T
    right, bottom = np.maximum(right, left + 1), np.maximum(bottom, top + 1)
    corners = np.concatenate([rows * (width + 1) + columns for rows in (top, bottom) for columns in (left, right)])

    def total(weights: NDArray[np.number]) -> NDArray[np.float64]:
        steps = np.bincount(corners, np.outer((1.0, -1, -1, 1), weights).ravel(), (height + 1) * (width + 1))
        return np.asarray(cv2.integral(steps.reshape(height + 1, width + 1)), np.float64)[1:-1, 1:-1]

    counts = total(np.ones(len(coords)))
    means = [(total(column) / np.maximum(counts, 1)).astype(np.float32) for column in values.T]
    return np.stack(means, axis=-1), counts > 0


def shorten(name: str, limit: int = 26) -> str:
    """A name that fits beside an axis."""
    return name if len(name) <= limit else name[: limit - 1] + "…"
