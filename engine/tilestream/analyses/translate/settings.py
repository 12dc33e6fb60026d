"""The options of `translate`."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import SlideInputs
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, check_choices, comma_separated, option, require
from ...training.settings import LoopSettings
from ..common.nuclei import UNIT_HELP, Unit
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP

Preset = Literal["paper", "small"]

MOST_STEPS, LARGEST_BATCH = 2_000_000, 32


@dataclass(frozen=True, kw_only=True)
class TranslateSettings:
    """A setting that is left out takes its value from the preset."""

    preset: Preset = option("paper", "Use the networks and settings of Adachi et al. 2024, or small ones for a CPU.")
    between: str | None = comma_separated(
        None, "The two classes to translate between, as A,B, if the label has more than two."
    )
    epochs: float | None = option(None, "The number of passes over the larger class's tiles. The paper used 50.")
    steps: int | None = option(None, "The total number of steps, instead of --epochs.")
    batch: int | None = option(None, "The number of tiles of each class in a step. The paper used 1.")
    learning_rate: float | None = option(None, "Adam's learning rate. The paper used 0.0002.")
    cycle_weight: float | None = option(None, "The weight of the cycle-consistency loss. The paper used 10.")
    identity_weight: float | None = option(None, "The weight of the identity loss. The paper used 5.")
    seed: int = option(0, "The random seed for the initial weights, the batches and the crops.")
    restart: bool = option(False, "Train again even if training has finished, and drop a checkpoint of other settings.")
    by: Unit = option("patient", UNIT_HELP)

    def __post_init__(self) -> None:
        check_choices(self)
        for name, most in (("epochs", MOST_STEPS), ("steps", MOST_STEPS), ("batch", LARGEST_BATCH)):
            value = getattr(self, name)
            require(self, name, value is None or 0 < value <= most, f"above 0 and at most {most:,}")
        require(self, "learning_rate", self.learning_rate is None or 0 < self.learning_rate < 1, "between 0 and 1")
        for name in ("cycle_weight", "identity_weight"):
            require(self, name, 0 <= (getattr(self, name) or 0) < float("inf"), "0 or more")
        require(self, "seed", 0 <= self.seed < 2**63, "0 or more")
        if self.epochs and self.steps:
            raise InputError("--epochs and --steps both set the length of the training; give one of them")


@dataclass(frozen=True)
class TranslateConfig(JobConfig, TranslateSettings, LoopSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    heatmaps: StrPath | None = option(None, "A result of `heatmap` on this run. The default is RUN/heatmaps.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    reads = ("heatmap",)
