"""Selects the tiles of one slide that are worth decoding."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import BoolArray, Indices
from ..slides.slide import Slide
from .grid import Geometry
from .regions.regions import RegionSelector, SlideTiles
from .settings import TileSettings
from .tissue.result import Tissue

# Pathologists circle tumours, so even a little ink can reveal a slide's label to a model.
_MAX_INK = 0.02


@dataclass(frozen=True)
class TileSelection:
    geometry: Geometry
    grid_tiles: int
    coords: Indices
    """[N, 2] in level-0 pixels."""
    covered: NDArray[np.float64]
    """The fraction of each tile that the tissue mask covers."""
    stained: NDArray[np.float64]
    """The fraction of each tile that the overview shows as stained."""
    background_limit: NDArray[np.float64]
    """The largest fraction of background pixels with which each tile is kept."""
    unselected_tiles: int = 0
    """The number of tiles that annotations or a keep list removed."""

    def subset(self, rows: BoolArray | slice) -> "TileSelection":
        names = "coords", "covered", "stained", "background_limit"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


@dataclass(frozen=True)
class TileCoverage:
    """The fraction of each tile that each of the tissue detector's masks covers."""

    geometry: Geometry
    coords: Indices
    fractions: NDArray[np.float64]
    """[5, N] tissue, pale tissue, single cells, ink and damaged pixels."""

    @classmethod
    def measure(cls, coords: Indices, geometry: Geometry, tissue: Tissue) -> "TileCoverage":
        masks = tissue.mask, tissue.pale, tissue.cells, tissue.ink, tissue.overview.damaged
        return cls(geometry, coords, np.array([tissue.fractions(mask, coords, geometry.side) for mask in masks]))

    def subset(self, rows: slice) -> "TileCoverage":
        return TileCoverage(self.geometry, self.coords[rows], self.fractions[:, rows])

    def on_tissue(self, max_background: float) -> tuple[TileSelection, BoolArray]:
        """Return all the tiles, and say which of them are likely to hold tissue."""
        covered, pale, cells, ink, damaged = self.fractions
        stained = np.where(ink > 0, 0, covered - pale)
        # The space between the cells of a sparse preparation belongs to the specimen, as the inside of a fat cell does.
        covered, pale = np.where(cells > 0, 1.0, covered), np.where(cells > 0, 1.0, pale)
        # The mask is coarse. It only saves decoding, and the tile's own pixels decide afterwards.
        likely = (covered > (1 - max_background) / 2) & (ink <= _MAX_INK)
        # Fat and very pale tissue are not background, but on the rim of the tissue most pale pixels are.
        limit = max_background + np.where(covered >= 0.5, pale, 0)
        selection = TileSelection(self.geometry, len(self.coords), self.coords, covered, stained, limit)
        return selection, likely | (damaged > 0)


def select_tiles(
    slide: Slide, candidates: TileSelection, likely: BoolArray, regions: RegionSelector, settings: TileSettings
) -> tuple[TileSelection, SlideTiles]:
    """Keep the tiles in the tissue mask or in the user's mask, then apply the annotations and the keep list."""
    geometry, bounds = candidates.geometry, slide.reader.header.bounds
    tiles = SlideTiles(slide.id, candidates.coords, geometry.side, (slide.width, slide.height), bounds, slide.path)
    uses_own_mask = settings.masks is None and settings.background_limit < 1
    masked = candidates.subset(likely if uses_own_mask else regions.in_mask(tiles))
    tiles.coords = masked.coords
    kept = regions.restrict(tiles)
    return replace(masked.subset(kept), unselected_tiles=int((~kept).sum())), tiles
