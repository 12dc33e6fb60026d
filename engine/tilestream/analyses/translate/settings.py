from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import SlideInputs
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, check_choices, option, override_default, require
from ...training.settings import LoopSettings
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP
from ..morphometry.settings import MorphometrySettings, Unit

Preset = Literal["paper", "small"]

MOST_STEPS, LARGEST_BATCH = 2_000_000, 32


@dataclass(frozen=True, kw_only=True)
class TranslateSettings:
    """What is left out comes from the preset."""

    preset: Preset = option("paper", "The networks and recipe of Adachi et al. 2024, or small ones for a CPU.")
    between: str | None = option(None, "Two classes, as A,B, where the label has more.")
    epochs: float | None = option(None, "Passes over the larger class's tiles. The paper's are 50.")
    steps: int | None = option(None, "Steps in all, in place of --epochs.")
    batch: int | None = option(None, "Tiles of each class a step. The paper's is 1.")
    learning_rate: float | None = option(None, "The paper's is 0.0002.")
    cycle_weight: float | None = option(None, "Of the loss for not coming back to the tile. The paper's is 10.")
    identity_weight: float | None = option(None, "Of the loss for changing a tile of the target. The paper's is 5.")
    seed: int = option(0, "Decides the first weights, the batches and the crops.")
    restart: bool = option(False, "Train although that is done, and drop the checkpoint of other settings.")
    by: Unit = override_default(MorphometrySettings, "by", "patient")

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
            raise InputError("--epochs and --steps both set the length; give one")


@dataclass(frozen=True)
class TranslateConfig(JobConfig, TranslateSettings, LoopSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    heatmaps: StrPath | None = option(None, "A result of heatmap on this run. By default RUN/heatmaps.")
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    reads = ("heatmap",)
