"""The tiles of one slide that are worth decoding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..slides.reader import Indices
from ..slides.slide import Slide
from .grid import Geometry, grid_positions
from .settings import TileSettings
from .tissue import Tissue

# Pens circle tumours, so even a little ink gives the label away.
_MOST_INK = 0.02


@dataclass(frozen=True)
class Selection:
    geometry: Geometry
    grid_tiles: int
    positions: Indices
    """[N, 2] in the level's pixels."""
    stained: NDArray[np.float64]
    """The share of each tile that the overview shows as stained."""
    background_limit: NDArray[np.float64]
    """The largest share of glass-like pixels with which each tile stays."""


def select_tiles(slide: Slide, geometry: Geometry, tissue: Tissue, settings: TileSettings) -> Selection:
    positions = grid_positions(slide.levels[geometry.level], geometry)
    coords, side = geometry.to_level0(positions), geometry.span * geometry.downsample
    covered, enclosed, ink, unknown = (
        tissue.shares(mask, coords, side)
        for mask in (tissue.mask, tissue.enclosed, tissue.ink, tissue.overview.damaged)
    )
    # The mask is coarse: it only spares the decoder, and the tile's own pixels decide.
    likely = (covered > (1 - settings.max_background) / 2) & (ink <= _MOST_INK)
    chosen = likely | (unknown > 0) | (settings.max_background == 1)
    stained = np.where(ink > 0, 0, covered - enclosed)
    # Fat is tissue, not background. On the rim of the tissue, what looks enclosed is mostly glass.
    limit = settings.max_background + np.where(covered >= 0.5, enclosed, 0)
    return Selection(geometry, len(positions), positions[chosen], stained[chosen], limit[chosen])
