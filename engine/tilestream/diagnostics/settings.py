"""The settings of `doctor`, `inspect` and `bench`."""

from dataclasses import KW_ONLY, dataclass

from ..cohorts.settings import SLIDES_HELP, SlideInputs
from ..core.jobs import JobConfig
from ..core.settings import StrPath, argument, option, override_default, require
from ..embedding.settings import ComputeSettings
from ..encoders.settings import EncoderOptions, EncoderSettings
from ..tiling.settings import TileSettings


@dataclass(frozen=True)
class DoctorConfig(JobConfig):
    pass


@dataclass(frozen=True)
class InspectConfig(JobConfig):
    slides: SlideInputs = argument(SLIDES_HELP)


@dataclass(frozen=True)
class BenchConfig(JobConfig, TileSettings, EncoderOptions, ComputeSettings):
    slides: SlideInputs | None = argument(f"{SLIDES_HELP} The default is a synthetic slide.", None)
    _: KW_ONLY
    encoder: str = override_default(EncoderSettings, "encoder", EncoderSettings.encoder)
    weights: StrPath | None = override_default(EncoderSettings, "weights", None)
    seconds: float = option(1.0, "Time each stage for about this many seconds in each repeat.")
    repeats: int = option(5, "Time each stage this many times.")

    def validate(self) -> None:
        require(self, "seconds", self.seconds > 0, "above 0")
        require(self, "repeats", self.repeats >= 1, "at least 1")
