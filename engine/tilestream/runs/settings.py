"""Settings of the jobs that make a run from stored features."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ..cohorts.settings import SlideInputs
from ..core.jobs import JobConfig
from ..core.settings import StrPath, argument, option, require, required_option
from ..slides.settings import COARSEST, FINEST
from ..stream.settings import FocusSettings
from ..tiling.settings import RegionSettings

Tool = Literal["trident", "clam", "stamp"]


@dataclass(frozen=True, kw_only=True)
class ImportSettings:
    slide_mpp: float | None = option(None, "The slides' pixel size at level 0 in µm, if the files do not state it.")
    mpp: float | None = option(None, "For CLAM's files, the tiles' pixel size, in place of --slide-mpp.")
    size: int = option(256, "The tile size in pixels, for CLAM's files without their patches folder.")
    encoder: str | None = option(
        None, "The encoder's name. CLAM's files lack it, and it is needed to combine two imports."
    )

    def __post_init__(self) -> None:
        for name in ("slide_mpp", "mpp"):
            value = getattr(self, name)
            require(self, name, value is None or FINEST <= value <= COARSEST, f"from {FINEST} to {COARSEST:g} µm/px")
        require(self, "size", self.size >= 1, "at least 1")


@dataclass(frozen=True)
class SelectConfig(JobConfig, RegionSettings, FocusSettings):
    run: StrPath = argument("The run folder.")
    out: StrPath = required_option("The folder of the new run.")


@dataclass(frozen=True)
class ImportConfig(JobConfig, ImportSettings):
    folder: StrPath = argument("The output folder of Trident, CLAM or STAMP.")
    out: StrPath = required_option("The run folder to write.")
    _: KW_ONLY
    slides: SlideInputs | None = option(None, "The slides, from which the exact pixel size and dimensions are read.")


@dataclass(frozen=True)
class ExportConfig(JobConfig, RegionSettings):
    reads = ("pool",)

    run: StrPath = argument("The run folder.")
    out: StrPath = required_option("The folder to write.")
    _: KW_ONLY
    format: Tool = required_option("The tool whose layout to write.")
    method: str | None = option(
        None, "Write slide vectors instead of tiles: mean, FILE.py:FUNCTION, or a method or folder of `pool`."
    )
    by_patient: bool = option(False, "With --method, write the patients' vectors that `pool --by-patient` stored.")
    overwrite: bool = option(False, "Replace files that exist and differ.")

    def validate(self) -> None:
        if self.method is None:
            self.refuse("only slide vectors, from --method, are written by patient", "by_patient")
        else:
            require(self, "format", self.format != "clam", "trident or stamp for slide vectors")
            require(self, "format", self.format == "stamp" or not self.by_patient, "stamp for --by-patient")
