"""Chooses the level and the window that give tiles of a physical size, and lays out the grid of tiles."""

from dataclasses import dataclass

import numpy as np

from ..core import limits
from ..core.arrays import BoolArray, Floats, Indices
from ..core.errors import SlideError
from ..slides.reader import Level, choose_level, snap_scale
from ..slides.slide import Slide
from .settings import TileSettings

_RIGHT, _DOWN = 1, 2
# A grid cell is one integer, with its row in the upper 32 bits.
_NEXT_COLUMN, _NEXT_ROW = 1, 1 << 32

# Tiles are ordered in vertical strips about this wide, so that consecutive tiles share their source tiles.
_STRIP_PIXELS = 8192
# A source tile on the border of two strips is decoded for both, and NDPI's flat ones are up to 4096 px wide.
_FLAT_TILES_PER_STRIP = 12
# Trident rounds a slide's pixel size to a magnification: 80x below 0.16 µm, and so on.
_TRIDENT_BANDS = ((0.16, 80), (0.2, 60), (0.3, 40), (0.6, 20), (1.2, 10), (2.4, 5))


def jitter_bounds(positions: Indices, stride: int, is_solid: BoolArray) -> Indices:
    """Return for each tile one bit for each direction in which it may move. Solid tiles are those mostly on tissue."""
    cells = positions[:, 1] // stride * _NEXT_ROW + positions[:, 0] // stride
    steps = _NEXT_COLUMN, _NEXT_ROW, _NEXT_ROW + _NEXT_COLUMN
    right, down, diagonal = (is_solid & np.isin(cells + step, cells[is_solid]) for step in steps)
    # A tile that moves in both directions also covers its diagonal neighbour.
    return np.where(right, _RIGHT, 0) + np.where(down & (diagonal | ~right), _DOWN, 0)


def apply_jitter(positions: Indices, bounds: Indices, strides: Indices, fractions: Floats) -> Indices:
    """Move each tile by `fractions` [N, 2] of its stride, in the directions that its `jitter_bounds` allow."""
    is_allowed = (bounds[:, None] & (_RIGHT, _DOWN)) > 0
    return positions + np.where(is_allowed, (fractions * strides[:, None]).astype(np.int64), 0)


@dataclass(frozen=True)
class Geometry:
    level: int
    downsample: float
    span: int
    """A tile's side, in the level's pixels."""
    stride: int
    mpp: float
    """The true pixel size of the tiles."""

    @property
    def side(self) -> float:
        """A tile's side, in level-0 pixels."""
        return self.span * self.downsample

    def to_level0(self, positions: Indices) -> Indices:
        return np.rint(positions * self.downsample).astype(np.int64)


def trident_magnification(mpp: float) -> int | None:
    return next((magnification for below, magnification in _TRIDENT_BANDS if mpp < below), None)


def choose_geometry(slide: Slide, settings: TileSettings, side: float | None = None) -> Geometry:
    """Choose the level and the window for a slide's tiles. If `side` is given, it is their side in level-0 pixels."""
    base_mpp, size = slide.require_mpp(), int(settings.size)
    if side is None and settings.scale != "nearest":
        side = _side_as_other_tool(base_mpp, settings)
    wanted = settings.mpp if side is None else base_mpp * side / size
    level = choose_level(slide.levels, base_mpp, wanted)
    if level is None and not settings.upsample:
        asked, remedy = ("--mpp", "raise --mpp") if side is None else ("the tiles'", "lower --size")
        raise SlideError(
            f"its pixels ({base_mpp:.4g} µm) are coarser than {asked} {wanted:g}; {remedy}, or allow --upsample"
        )
    level = level or 0
    downsample = slide.levels[level].downsample
    scale = wanted / (base_mpp * downsample)
    span = max(1, round(size * (snap_scale(scale) if side is None else scale)))
    limits.SPAN.check(span, f"a tile's span of {span:,}")
    stride = max(1, round(span * (1 - settings.overlap)))
    return Geometry(level, downsample, span, stride, base_mpp * downsample * span / size)


def _side_as_other_tool(base_mpp: float, settings: TileSettings) -> float:
    if settings.scale == "level-0":
        return settings.size
    if settings.scale == "trident" and (magnification := trident_magnification(base_mpp)):
        return settings.size * magnification // round(10 / settings.mpp, 6)
    return settings.size * settings.mpp / base_mpp


def grid_positions(level: Level, geometry: Geometry) -> Indices:
    """Return [N, 2] x and y, in the level's pixels, of every tile that lies wholly within the level."""
    xs, ys = (np.arange(0, side - geometry.span + 1, geometry.stride) for side in (level.width, level.height))
    limits.TILES.check(len(xs) * len(ys), f"a grid of {len(xs):,} by {len(ys):,}")
    strip_width = _STRIP_PIXELS
    if level.tile_height < level.tile_width:
        strip_width = max(strip_width, _FLAT_TILES_PER_STRIP * level.tile_width)
    most = max(1, strip_width // geometry.stride)
    # If a strip ends at the edge of a source tile, it shares no source tile with the next strip.
    columns = next((n for n in range(most, most // 2, -1) if n * geometry.stride % level.tile_width == 0), most)
    strips = np.split(xs, range(columns, len(xs), columns) if len(xs) > most else [])
    return np.concatenate([np.stack(np.meshgrid(strip, ys), axis=-1).reshape(-1, 2) for strip in strips])
