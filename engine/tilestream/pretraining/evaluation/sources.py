"""What the sources of labelled tiles, which are image files and slides, have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ...core.arrays import Pixels
from ...encoders.encoder import Encoder
from ...tiling.settings import TileSettings

_BLANK_RANGE = 32


@dataclass(frozen=True)
class Tile:
    name: str
    """The path of an image as the user listed it, or the id of a slide."""
    label: str
    patient_id: str = ""
    slide_id: str = ""
    site: str = ""
    position: tuple[int, int] | None = None
    """The top left corner on the slide, in level-0 pixels."""
    slide_files: tuple[str, ...] = ()
    """Names that the scenes of one file, and the copies of one slide, have in common."""
    digest: str = ""
    is_blank: bool = False

    def __str__(self) -> str:
        return f"{self.name} at x={self.position[0]}, y={self.position[1]}" if self.position else self.name


class LeftOut(NamedTuple):
    name: str
    reason: str
    detail: str = ""
    is_failure: bool = False
    """Whether it should have been used, but could not be read."""


@dataclass(frozen=True)
class LoadedEncoder:
    name: str
    encoder: Encoder
    tile_settings: TileSettings
    """The tiles that `embed` would give it."""


class EncoderBatch(NamedTuple):
    encoders: list[int]
    """The positions of the encoders that take these pixels."""
    rows: list[int]
    """The positions of the tiles."""
    images: torch.Tensor


ReadBatches = Callable[[Iterator[EncoderBatch]], Iterator[EncoderBatch]]
"""Passes a source's batches on. A training job uses it to limit the wait for each."""


class TileSource(ABC):
    """Making a source only lists its files, so that a mistake in them is reported before any encoder is loaded."""

    def __init__(self) -> None:
        self.left_out: list[LeftOut] = []
        self.notes: list[str] = []
        self.largest_side = 0
        """That of the largest tile, once they have been read."""

    @abstractmethod
    def read(self, settings: TileSettings) -> list[Tile]:
        """Decode the tiles, and return those that can be used, each with its digest."""

    @abstractmethod
    def batches(self, tiles: Sequence[Tile], encoders: Sequence[LoadedEncoder], size: int) -> Iterator[EncoderBatch]:
        """Yield each tile once for each encoder, resized and stain-normalised as that encoder expects."""


def pixel_digest(pixels: Pixels) -> str:
    """A hash that flips and quarter turns do not change, since published data sets often hold such copies."""
    turned = [np.rot90(side, turns) for side in (pixels, pixels[::-1]) for turns in range(4)]
    keys = [(each.shape, each[0].tobytes(), each[len(each) // 2].tobytes()) for each in turned]
    shape, *_ = first = min(keys)
    # One pixel is one item, which NumPy copies several times faster than three separate bytes.
    chosen = (each.view("V3") for each, key in zip(turned, keys, strict=True) if key == first)
    return min(hashlib.sha256(repr(shape).encode() + each.tobytes()).hexdigest()[:32] for each in chosen)


def is_blank(pixels: Pixels) -> bool:
    """Whether a tile is so plain that two patients could both have it."""
    green = pixels[::2, ::2, 1]
    return int(green.max()) - int(green.min()) < _BLANK_RANGE
