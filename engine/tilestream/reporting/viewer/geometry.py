"""How a slide is divided into the square pictures that the map requests, and how long its scale bar is.

At zoom 0, one screen pixel is one level-0 pixel. Each step down halves the scale.
"""

import math
from dataclasses import dataclass

from ...core.arrays import Indices
from ...runs.run import Record

SIDE = 512
MAX_ZOOM = 2

_LONGEST_BAR, _MPP_AT_1X = 160, 10


@dataclass(frozen=True)
class MapTile:
    """A picture of SIDE pixels. It is not one of the run's tiles."""

    zoom: int
    column: int
    row: int

    @property
    def downsample(self) -> float:
        return 2.0**-self.zoom

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, in level-0 pixels."""
        span = SIDE * self.downsample
        return self.column * span, self.row * span, (self.column + 1) * span, (self.row + 1) * span

    def quarter(self, across: int, down: int) -> "MapTile":
        return MapTile(self.zoom + 1, 2 * self.column + across, 2 * self.row + down)

    def is_within(self, size: tuple[int, int]) -> bool:
        """Whether it shows any part of a slide of this width and height."""
        if not (min_zoom(size) <= self.zoom <= MAX_ZOOM and 0 <= self.column < size[0] and 0 <= self.row < size[1]):
            return False
        return self.box[0] < size[0] and self.box[1] < size[1]


def recorded_size(record: Record, coords: Indices) -> tuple[int, int]:
    """The slide's width and height. If the run does not know them, its last tiles give them."""
    width, height = (math.ceil(edge + (record["tile_side"] or 1)) for edge in coords.max(axis=0, initial=0).tolist())
    return record["width"] or width, record["height"] or height


def min_zoom(size: tuple[int, int]) -> int:
    """The zoom at which the whole slide fits into one picture."""
    return min(0, -math.ceil(math.log2(max(size) / SIDE)))


def scale_bar(zoom: float, mpp: float | None) -> tuple[float, str]:
    """The screen pixels of a bar that has a round length on the slide, and its label with the magnification."""
    per_pixel = (mpp or 1) * 2.0**-zoom
    power = 10.0 ** math.floor(math.log10(_LONGEST_BAR * per_pixel))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= _LONGEST_BAR * per_pixel)
    if not mpp:
        return length / per_pixel, f"{length:g} px"
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    return length / per_pixel, f"{label} · {float(f'{_MPP_AT_1X / per_pixel:.2g}'):g}x"
