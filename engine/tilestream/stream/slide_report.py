"""The outcome and the measurements of one slide. A run stores these fields under the same names."""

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
    """The time since the previous slide ended."""
    background_tiles: int = 0
    """Tiles of the grid that were dropped as background or ink."""
    unselected_tiles: int = 0
    """Tiles that annotations or a keep list removed."""
    blurred_tiles: int = 0
    """Tiles that `min_focus` dropped. With a sampler, these are the distinct ones that it has drawn so far."""
    blurred_fraction: float | None = None
    """The fraction of tiles that are blurred, including any that `min_focus` dropped. A sampler leaves it None."""
    seen_by_filter: bool = False
    """Whether the tiles were chosen by a filter that was trained on this slide's patient."""
    damaged_tiles: int = 0
    source_tiles: int = 0
    """The number of the file's own tiles that were decoded."""
    declined_tiles: int = 0
    """Source tiles for which decoding fell back from the GPU to the CPU."""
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
    tissue_detector: str = ""
    """The version of the built-in detector, or the name and digest of the user's segmenter."""
    folded_fraction: float | None = None
    left_out_fraction: float | None = None
    """The fraction of the stained matter that is outside the detector's mask."""
    stain_strength: float | None = None
    """The optical density of the best-stained tissue."""
    stain_flag: str = ""
    notes: str = ""
    glass: list[int] | None = None
    """The RGB colour of the background."""
    stains: list[list[float]] | None = None
    stain_peaks: list[float] | None = None
    damaged_coords: list[list[int]] = field(default_factory=list)

    def fail(self, reason: str) -> None:
        self.status, self.reason = "failed", reason
