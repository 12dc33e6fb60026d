"""The settings that decide which tiles a slide gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..cohorts.settings import TableLike
from ..core.errors import InputError
from ..core.settings import StrPath, check_choices, comma_separated, option, require
from ..core.user_code import code_identity, is_reference
from ..slides.settings import COARSEST, FINEST, ReaderName

Stain = Literal["none", "vahadane", "vahadane-per-tile"]

Scale = Literal["nearest", "exact", "trident", "level-0"]

Segmenter = str | Callable[[Any, float], Any]
"""A function, or its name as FILE.py:FUNCTION. It takes an RGB overview and its µm/px, and returns a tissue mask."""

MAX_SIZE = 4096
MAX_BACKGROUND = 0.85


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    """The user's own choice of tiles. It applies both to slides and to finished runs."""

    masks: StrPath | None = option(None, "A folder of masks (images or GeoJSON) to use in place of the tissue mask.")
    annotations: StrPath | None = option(
        None, "A folder of QuPath, ASAP, ImageScope or HALO files. Only tiles centred in an annotation are kept."
    )
    classes: str | None = comma_separated(None, "Use only annotations of these classes, given as A,B.")
    exclude_classes: str | None = comma_separated(None, "Cut annotations of these classes out of the others.")
    keep: TableLike | None = option(None, "The folder from `tilestream filter`, or a table of tiles: slide_id, x, y.")
    frame: Literal["auto", "bounds", "slide"] = option(
        "auto", "The origin of annotation coordinates: the corner of the scanned area, or of the slide."
    )

    def __post_init__(self) -> None:
        check_choices(self)
        if (self.classes or self.exclude_classes) and not self.annotations:
            raise InputError("classes are those of annotations; give --annotations too")

    def stored(self) -> dict[str, str | None]:
        """Return the settings as a run stores them. Folders may move, so only their presence is stored."""
        paths = {name: None if getattr(self, name) is None else "given" for name in ("masks", "annotations", "keep")}
        names = {
            name: ",".join(sorted(self.class_names(getattr(self, name)))) for name in ("classes", "exclude_classes")
        }
        return paths | {name: listed or None for name, listed in names.items()} | {"frame": self.frame}

    @staticmethod
    def class_names(listed: str | Sequence[str] | None) -> dict[str, str]:
        """Map the case-folded form of each class name to the name as it was given."""
        names = (name.strip() for name in (listed.split(",") if isinstance(listed, str) else listed or ()))
        return {name.casefold(): name for name in names if name}


@dataclass(frozen=True, kw_only=True)
class TileSettings(RegionSettings):
    """Which tiles a slide gives, and what they look like."""

    size: int = option(256, "The side of each tile, in pixels.")
    mpp: float = option(0.5, "The pixel size of each tile, in micrometres.")
    overlap: float = option(0.0, "The fraction of a tile's side that overlaps its neighbour.")
    max_background: float | None = option(
        None, "Drop tiles with a larger fraction of background. The default is 0.85, or 1 with --masks."
    )
    segmenter: Segmenter | None = option(None, "Find the tissue with your own function, given as FILE.py:FUNCTION.")
    stain: Stain = option("none", "Stain normalisation, fitted once for each slide or for each tile.")
    stain_target: StrPath | None = option(None, "An H&E image whose stains the tiles should match.")
    slide_mpp: float | None = option(None, "The pixel size, in micrometres, of slides that have no plausible one.")
    upsample: bool = option(False, "Enlarge slides that are coarser than --mpp.")
    icc: bool = option(False, "Convert each slide from its ICC profile to sRGB, on the CPU.")
    reader: ReaderName = option("auto", "Read with this library instead of the fastest one.")
    scale: Scale = "nearest"
    """How `size` and `mpp` become level-0 pixels. Presets set it."""

    @property
    def background_limit(self) -> float:
        if self.max_background is not None:
            return self.max_background
        return 1.0 if self.masks else MAX_BACKGROUND

    def stored(self) -> dict[str, str | None]:
        # Without a segmenter the value is None, which also stands for runs from before this setting existed.
        return super().stored() | {"segmenter": None if self.segmenter is None else code_identity(self.segmenter)}

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "size", self.size in range(8, MAX_SIZE + 1), f"a whole number from 8 to {MAX_SIZE}")
        require(self, "mpp", FINEST <= self.mpp <= 1000, f"from {FINEST} to 1000 µm/px")
        require(self, "overlap", 0 <= self.overlap <= 0.9, "a fraction from 0 to 0.9 (0.25 for a quarter)")
        require(self, "max_background", 0 <= self.background_limit <= 1, "a fraction from 0 to 1")
        is_plausible = self.slide_mpp is None or FINEST <= self.slide_mpp <= COARSEST
        require(self, "slide_mpp", is_plausible, f"from {FINEST} to {COARSEST:g} µm/px")
        require(self, "stain", self.stain != "none" or not self.stain_target, "vahadane for --stain-target to apply")
        if self.segmenter is not None:
            is_function = callable(self.segmenter) or is_reference(self.segmenter)
            require(self, "segmenter", is_function, "a function, or its name as FILE.py:FUNCTION")
            if self.masks:
                raise InputError("--segmenter and --masks both replace the tissue mask; give only one of them")
