"""The tiles of one slide that are worth decoding."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import BoolArray, Indices
from ..slides.slide import Slide
from .grid import Geometry
from .regions.regions import Regions, Tiles
from .settings import TileSettings
from .tissue.detection import Tissue

# Pens circle tumours, so even a little ink gives the label away.
_MOST_INK = 0.02


@dataclass(frozen=True)
class TileSelection:
    geometry: Geometry
    grid_tiles: int
    coords: Indices
    """[N, 2] in level-0 pixels."""
    covered: NDArray[np.float64]
    """The share of each tile that the tissue mask covers."""
    stained: NDArray[np.float64]
    """The share of each tile that the overview shows as stained."""
    background_limit: NDArray[np.float64]
    """The largest share of glass-like pixels with which each tile stays."""
    unselected_tiles: int = 0
    """Tiles that annotations or a keep list took away."""

    def subset(self, rows: BoolArray | slice) -> "TileSelection":
        names = "coords", "covered", "stained", "background_limit"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


def on_tissue(
    coords: Indices, geometry: Geometry, tissue: Tissue, max_background: float
) -> tuple[TileSelection, BoolArray]:
    """All of `coords`, and which of them the tissue mask suggests."""
    masks = tissue.mask, tissue.enclosed, tissue.ink, tissue.overview.damaged
    covered, enclosed, ink, unknown = (tissue.shares(mask, coords, geometry.side) for mask in masks)
    # The mask is coarse: it only spares the decoder, and the tile's own pixels decide.
    likely = (covered > (1 - max_background) / 2) & (ink <= _MOST_INK)
    stained = np.where(ink > 0, 0, covered - enclosed)
    # Fat is tissue, not background. On the rim of the tissue, what looks enclosed is mostly glass.
    limit = max_background + np.where(covered >= 0.5, enclosed, 0)
    return TileSelection(geometry, len(coords), coords, covered, stained, limit), likely | (unknown > 0)


def select_tiles(
    slide: Slide, candidates: TileSelection, likely: BoolArray, regions: Regions, settings: TileSettings
) -> tuple[TileSelection, Tiles]:
    """The tissue mask or the user's, then restricted by annotations and the keep list."""
    geometry, bounds = candidates.geometry, slide.reader.header.bounds
    tiles = Tiles(slide.id, candidates.coords, geometry.side, (slide.width, slide.height), bounds)
    uses_own_mask = settings.masks is None and settings.background_limit < 1
    masked = candidates.subset(likely if uses_own_mask else regions.in_mask(tiles))
    tiles.coords = masked.coords
    kept = regions.restrict(tiles)
    return replace(masked.subset(kept), unselected_tiles=int((~kept).sum())), tiles
