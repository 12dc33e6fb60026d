"""What every format's reader offers: a header, and levels of source tiles that can be decoded one by one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core import limits
from ..core.arrays import BoolArray, Indices, Pixels
from ..storage.indexed_file import IndexedFile
from ..storage.urls import Location
from .settings import COARSEST, FINEST, ReaderName

RESOLUTION_TAG = "resolution tag"
MPP_TOLERANCE = 0.05
"""Pixel sizes that differ by no more than this fraction count as equal."""

# Image editors write a print resolution there: 1200 dpi is 21 µm/px.
_COARSEST_FROM_TAG = 20.0
_LONGEST_SLIDE_UM = 300_000
_SQUARENESS = 0.02


@dataclass(frozen=True)
class PixelSize:
    x: float
    y: float
    source: str

    @property
    def mpp(self) -> float:
        return (self.x + self.y) / 2

    def fault(self, longest_side: int) -> str | None:
        """Why this cannot be the pixel size of a slide so many pixels long."""
        coarsest = _COARSEST_FROM_TAG if self.source == RESOLUTION_TAG else COARSEST
        if not FINEST <= self.mpp <= coarsest or self.mpp * longest_side > _LONGEST_SLIDE_UM:
            return f"implausible pixel size ({self.mpp:.4g} µm/px, source: {self.source})"
        if abs(self.x - self.y) > _SQUARENESS * self.mpp:
            return f"pixel size is not square ({self.x:.4g} by {self.y:.4g} µm, source: {self.source})"
        return None


Codec = Literal["jpeg", "jpeg2000"]

UNSCANNED = 0
"""The entry in `TileIndex.places` of a tile that has no pixels."""
ELSEWHERE = -1
"""The entry of a tile that only the slide's reader can decode."""


_COUNT_BITS = 24
_OFFSET_BITS = 63 - _COUNT_BITS


@dataclass(frozen=True)
class TileIndex:
    """Where a level's compressed tiles lie in a file. Decoding needs nothing else, so the slide may be closed."""

    file: IndexedFile
    codec: Codec
    places: NDArray[np.int64]
    """For each tile its offset and byte count in one word, as thousands of indexes may be in use at once."""
    tables: bytes
    """The JPEG tables or header that the tiles share."""
    is_ycbcr: bool
    """The colour space of the tiles whose own streams do not state one."""


def pack_places(offsets: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    fits = (offsets < 1 << _OFFSET_BITS) & (counts < 1 << _COUNT_BITS)
    return np.where(counts == 0, UNSCANNED, np.where(fits, offsets << _COUNT_BITS | counts, ELSEWHERE))


def unpack_places(places: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return places >> _COUNT_BITS, places & ((1 << _COUNT_BITS) - 1)


Decoder = Callable[[int, Pixels], Pixels]
Bounds = tuple[int, int, int, int]
"""x, y, width and height in level-0 pixels."""

WHITE = 255
VIRTUAL_TILE = 512
"""The side of the source tiles of a level that has no usable tiles of its own."""


class DamagedTileError(Exception):
    """A source tile's bytes do not decode cleanly."""


@dataclass(frozen=True)
class Level:
    """One resolution of a slide. Its `width` and `height`, and those of its source tiles, are in its own pixels."""

    width: int
    height: int
    downsample: float
    """The number of level-0 pixels along one pixel of this level."""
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
    """The pixel sizes that the file states, with the most trusted first."""
    objective: float | None = None
    bounds: Bounds | None = None
    """The scanned area, where the vendor gives one that is less than the slide."""
    icc_profile: bytes | None = None
    notes: list[str] = field(default_factory=list)
    unindexed: dict[int, str] = field(default_factory=dict)
    """Why a level has no tile index, as a short phrase. A few causes show only once the level is first used."""

    def __post_init__(self) -> None:
        limits.LEVELS.check(len(self.levels), "the slide")
        for level in self.levels:
            level.check_limits()


@dataclass(frozen=True)
class OpenRequest:
    """A file that is being opened as a slide. Each format's `open_reader` receives one."""

    path: Location
    file: IndexedFile
    handle: BinaryIO
    """The open file, which is empty for an OME-Zarr store. It is closed when `open_reader` returns."""
    start: bytes
    """The first bytes of the file."""
    vendor: str | None
    """OpenSlide's name for the format, or ours if OpenSlide has none. It is None for an unknown file."""
    reader: ReaderName
    scene: int

    @property
    def local_path(self) -> Path:
        """The path, for the formats that are not read by URL."""
        assert isinstance(self.path, Path)
        return self.path


class Reader(ABC):
    """Source tiles are numbered in row order. Methods may be called from many threads at once."""

    name: str
    header: Header

    @abstractmethod
    def decoder(self, level: int, tiles: Indices) -> Decoder:
        """A function from a position in `tiles` to that tile's RGB pixels, or `DamagedTileError`.

        The result covers at least the tile's box. The second argument is a buffer for a whole tile, which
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


def choose_level(levels: Sequence[Level], base_mpp: float, mpp: float) -> int | None:
    """Return the coarsest level that is fine enough for `mpp`, or None if even level 0 is too coarse."""
    coarsest = mpp * (1 + MPP_TOLERANCE)
    return max((number for number, level in enumerate(levels) if base_mpp * level.downsample <= coarsest), default=None)


def snap_scale(scale: float) -> float:
    """Return 1 or 2 if `scale` is near it, so that stored pixels are copied or halved. Otherwise return `scale`."""
    return next((whole for whole in (1, 2) if abs(whole / scale - 1) <= MPP_TOLERANCE), scale)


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
