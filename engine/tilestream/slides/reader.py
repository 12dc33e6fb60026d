"""What every reader offers: levels, each a grid of source tiles that can be decoded one by one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ..core import limits
from ..core.arrays import BoolArray, Indices, Pixels
from .pixel_size import PixelSize
from .tile_index import Codec, TileIndex

Decoder = Callable[[int, Pixels], Pixels]
Bounds = tuple[int, int, int, int]
"""x, y, width and height in level-0 pixels."""

WHITE = 255
VIRTUAL_TILE = 512
"""The grid laid over a level that has none we can use."""


class DamagedTileError(Exception):
    """A source tile's bytes do not decode cleanly."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float
    """Level-0 pixels to one of this level's."""
    tile_width: int
    tile_height: int

    @property
    def columns(self) -> int:
        return -(-self.width // self.tile_width)

    @property
    def rows(self) -> int:
        return -(-self.height // self.tile_height)

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        return self.tile_height, self.tile_width, 3

    @property
    def tile_bytes(self) -> int:
        return 3 * self.tile_width * self.tile_height

    def tile_box(self, tile: int) -> tuple[int, int, int, int]:
        """x, y, width and height of the part of a source tile that lies within the level."""
        row, column = divmod(int(tile), self.columns)
        x, y = column * self.tile_width, row * self.tile_height
        return x, y, min(self.tile_width, self.width - x), min(self.tile_height, self.height - y)

    def tiles_under(self, x: int, y: int, width: int, height: int) -> Indices:
        """[rows, columns] the source tiles of a region within the level."""
        columns = np.arange(x // self.tile_width, (x + width - 1) // self.tile_width + 1)
        rows = np.arange(y // self.tile_height, (y + height - 1) // self.tile_height + 1)
        return rows[:, None] * self.columns + columns

    def check_limits(self) -> None:
        limits.SLIDE_SIDE.check(max(self.width, self.height), "the slide")
        limits.SLIDE_PIXELS.check(self.width * self.height, "the slide")
        limits.SOURCE_TILE_SIDE.check(max(self.tile_width, self.tile_height), "a source tile")
        limits.SOURCE_TILES.check(self.columns * self.rows, "the slide")


@dataclass
class Header:
    format: str
    codec: str
    levels: tuple[Level, ...]
    pixel_sizes: list[PixelSize]
    """Those that the file states, most trusted first."""
    objective: float | None = None
    bounds: Bounds | None = None
    """The scanned area, where the vendor gives one that is less than the slide."""
    icc_profile: bytes | None = None
    notes: list[str] = field(default_factory=list)
    unindexed: dict[int, str] = field(default_factory=dict)
    """Why a level is left to OpenSlide, as a short phrase. A few causes show only once the level is first used."""

    def __post_init__(self) -> None:
        limits.LEVELS.check(len(self.levels), "the slide")
        for level in self.levels:
            level.check_limits()


class Reader(ABC):
    """Source tiles are numbered in row order. Methods may be called from many threads at once."""

    name: str
    header: Header

    @abstractmethod
    def decoder(self, level: int, tiles: Indices) -> Decoder:
        """A function from a position in `tiles` to that tile's RGB pixels, or `DamagedTileError`.

        The result covers at least the tile's box. The second argument is room for a whole tile, which
        the function may fill and return.
        """

    def tile_index(self, level: int) -> TileIndex | None:
        """Where the level's tiles are, if the engine can decode them itself."""
        return None

    def indexed_codec(self, level: int) -> Codec | None:
        """The codec of `tile_index`, without the work of making one."""
        index = self.tile_index(level)
        return index.codec if index else None

    def unscanned(self, level: int, tiles: Indices) -> BoolArray:
        """Tiles with no pixels in the file, at this level or a finer one."""
        return np.zeros(len(tiles), bool)

    def distrusted(self, level: int, tiles: Indices) -> BoolArray:
        """Tiles to draw from the next finer level instead."""
        return np.zeros(len(tiles), bool)

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""


def to_level(coords: ArrayLike, downsample: float) -> Indices:
    """The level's pixels under level-0 `coords`. Undoes a rounded multiplication by `downsample` exactly."""
    return np.floor(np.add(coords, 0.5) / downsample).astype(np.int64)


def to_rgb(samples: Pixels) -> Pixels:
    """[H, W, grey or RGB, then perhaps alpha] to RGB over white."""
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1:]
        if alpha.min() < WHITE:
            samples = (WHITE - ((WHITE - samples) * alpha.astype(np.uint16) + 127) // WHITE).astype(np.uint8)
    return np.broadcast_to(samples, (*samples.shape[:2], 3))
