"""What became of each slide."""

from dataclasses import dataclass, field
from typing import Literal

from ..slides.reader import Bounds

Status = Literal["done", "empty", "failed"]


@dataclass
class SlideReport:
    slide_id: str
    status: Status = "done"
    reason: str = ""
    tiles: int = 0
    decoder: str = ""
    seconds: float = 0.0
    """From the end of the slide before it."""
    background_tiles: int = 0
    """Tiles of the grid that were dropped as glass or ink."""
    unselected_tiles: int = 0
    """Tiles that annotations or a keep list took away."""
    seen_by_filter: bool = False
    """Whether a filter that learnt from this slide's patient chose its tiles."""
    damaged_tiles: int = 0
    source_tiles: int = 0
    """How many were decoded."""
    declined_tiles: int = 0
    """Source tiles that the GPU kernels handed to the CPU."""
    width: int | None = None
    height: int | None = None
    bounds: Bounds | None = None
    slide_mpp: float | None = None
    mpp_source: str | None = None
    level: int | None = None
    mpp: float | None = None
    """The true pixel size of the tiles."""
    tile_side: float | None = None
    """In level-0 pixels."""
    tissue_mm2: float | None = None
    ink_mm2: float | None = None
    dropped_mm2: float | None = None
    stain_flag: str = ""
    notes: str = ""
    glass: list[int] | None = None
    stains: list[list[float]] | None = None
    stain_peaks: list[float] | None = None
    damaged_coords: list[list[int]] = field(default_factory=list)

    def fail(self, reason: str) -> None:
        self.status, self.reason = "failed", reason
