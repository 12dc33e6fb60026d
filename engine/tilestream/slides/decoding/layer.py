"""What decoding needs to know of one level of one slide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ...core.arrays import Indices
from ..reader import Level, Reader
from ..tile_index import TileIndex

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
