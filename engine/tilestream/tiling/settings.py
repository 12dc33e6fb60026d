from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..core.errors import InputError
from ..core.settings import StrPath, check_choices, option, require
from ..slides.pixel_size import COARSEST, FINEST
from ..slides.settings import ReaderName

Stain = Literal["none", "vahadane", "vahadane-per-tile"]

Scale = Literal["nearest", "exact", "trident", "level-0"]

MAX_SIZE = 4096
MAX_BACKGROUND = 0.85


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    """The user's say in which tiles count. It applies to slides and to finished runs alike."""

    masks: StrPath | None = option(None, "A folder of masks (images or GeoJSON) to use in place of the tissue mask.")
    annotations: StrPath | None = option(
        None, "A folder of QuPath, ASAP or ImageScope files. Keeps tiles centred inside."
    )
    classes: str | None = option(None, "Use only annotations of these classes: A,B.")
    exclude_classes: str | None = option(None, "Cut annotations of these classes out of the others.")
    keep: StrPath | None = option(None, "The folder from `tilestream filter`, or a table of tiles: slide_id, x, y.")
    frame: Literal["auto", "bounds", "slide"] = option("auto", "Whether outlines count from the scanned area's corner.")

    def __post_init__(self) -> None:
        check_choices(self)
        if (self.classes or self.exclude_classes) and not self.annotations:
            raise InputError("classes are those of annotations; give --annotations too")

    def stored(self) -> dict[str, str | None]:
        """As a run records them. Folders may move, so they are only said to be given."""
        paths = {name: "given" if getattr(self, name) else None for name in ("masks", "annotations", "keep")}
        names = {
            name: ",".join(sorted(self.class_names(getattr(self, name)))) for name in ("classes", "exclude_classes")
        }
        return paths | {name: listed or None for name, listed in names.items()} | {"frame": self.frame}

    @staticmethod
    def class_names(listed: str | Sequence[str] | None) -> dict[str, str]:
        """Each name by its form without letter case."""
        names = (name.strip() for name in (listed.split(",") if isinstance(listed, str) else listed or ()))
        return {name.casefold(): name for name in names if name}


@dataclass(frozen=True, kw_only=True)
class TileSettings(RegionSettings):
    """Which tiles a slide gives, and what they look like."""

    size: int = option(256, "Pixels a side of each tile.")
    mpp: float = option(0.5, "Micrometres a pixel of each tile.")
    overlap: float = option(0.0, "The share of a tile's side that its neighbour covers too.")
    max_background: float | None = option(None, "Drop tiles with more glass than this share: 0.85, or 1 with --masks.")
    stain: Stain = option("none", "Stain normalisation, fitted once a slide or on each tile.")
    stain_target: StrPath | None = option(None, "An H&E image whose stains to match.")
    slide_mpp: float | None = option(None, "The pixel size of slides whose own is missing or absurd.")
    upsample: bool = option(False, "Enlarge slides that are coarser than --mpp.")
    icc: bool = option(False, "Convert each slide from its ICC profile to sRGB, on the CPU.")
    reader: ReaderName = option("auto", "Read with this library instead of the fastest.")
    scale: Scale = "nearest"
    """How `size` and `mpp` become level-0 pixels. Presets set it."""

    @property
    def background_limit(self) -> float:
        return self.max_background if self.max_background is not None else 1.0 if self.masks else MAX_BACKGROUND

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "size", self.size in range(8, MAX_SIZE + 1), f"a whole number from 8 to {MAX_SIZE}")
        require(self, "mpp", FINEST <= self.mpp <= 1000, f"from {FINEST} to 1000 µm/px")
        require(self, "overlap", 0 <= self.overlap <= 0.9, "a share from 0 to 0.9 (0.25 for a quarter)")
        require(self, "max_background", 0 <= self.background_limit <= 1, "a share from 0 to 1")
        is_plausible = self.slide_mpp is None or FINEST <= self.slide_mpp <= COARSEST
        require(self, "slide_mpp", is_plausible, f"from {FINEST} to {COARSEST:g} µm/px")
        require(self, "stain", self.stain != "none" or not self.stain_target, "vahadane for --stain-target to apply")
