from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..options import check_choices, option, require
from ..slides.choose_reader import ReaderName
from ..slides.pixel_size import COARSEST, FINEST

Stain = Literal["none", "vahadane", "vahadane-per-tile"]

MAX_SIZE = 4096


@dataclass(frozen=True)
class TileSettings:
    """Which tiles a slide gives, and what they look like."""

    size: int = option(256, "Pixels a side of each tile.")
    mpp: float = option(0.5, "Micrometres a pixel of each tile.")
    overlap: float = option(0.0, "The share of a tile's side that its neighbour covers too.")
    max_background: float = option(0.85, "Drop tiles with more glass than this share. 1 keeps the whole grid.")
    stain: Stain = option("none", "Stain normalisation, fitted once a slide or on each tile.")
    stain_target: Path | None = option(None, "An H&E image whose stains to match.")
    slide_mpp: float | None = option(None, "The pixel size of slides whose own is missing or absurd.")
    upsample: bool = option(False, "Enlarge slides that are coarser than --mpp.")
    icc: bool = option(False, "Convert each slide from its ICC profile to sRGB, on the CPU.")
    reader: ReaderName = option("auto", "Read with this library instead of the fastest.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "size", self.size in range(8, MAX_SIZE + 1), f"a whole number from 8 to {MAX_SIZE}")
        require(self, "mpp", FINEST <= self.mpp <= 1000, f"from {FINEST} to 1000 µm/px")
        require(self, "overlap", 0 <= self.overlap <= 0.9, "a share from 0 to 0.9 (0.25 for a quarter)")
        require(self, "max_background", 0 <= self.max_background <= 1, "a share from 0 to 1")
        is_plausible = self.slide_mpp is None or FINEST <= self.slide_mpp <= COARSEST
        require(self, "slide_mpp", is_plausible, f"from {FINEST} to {COARSEST:g} µm/px")
        require(self, "stain", self.stain != "none" or not self.stain_target, "vahadane for --stain-target to apply")
