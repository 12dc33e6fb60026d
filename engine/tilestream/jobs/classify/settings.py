import math
from dataclasses import dataclass
from pathlib import Path

from ...cohorts.settings import SplitSettings
from ...options import check_choices, option, redefault, require
from ...training.settings import LoopSettings, Precision


@dataclass(frozen=True)
class FoldSettings(SplitSettings):
    label: str | None = option(None, "The column to predict. By default `label`.")
    folds: int = redefault(SplitSettings, "folds", 10)
    seed: int = option(0, "Another seed gives other folds, first weights and draws.")


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    class_names: str | None = option(None, "The label's values in order: A,B. Of two, the second is the positive one.")
    scanner_column: str | None = option(None, "The column of scanners for the baseline, if not scanner.")
    whole_tissue_too: bool = option(False, "Also train without the regions, on the same folds, and compare.")
    model: Path | None = option(None, "Do not train, but predict with this result of classify, or CLAM's checkpoints.")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    epochs: int = option(200, "At most this many.")
    min_epochs: int = option(52, "Do not stop early before this many.")
    patience: int = option(20, "Stop after this many epochs without a lower validation loss.")
    learning_rate: float = option(2e-4, "Adam's, which stays constant.")
    weight_decay: float = option(1e-5, "Adam's.")
    no_weighted_sampling: bool = option(False, "Take each slide once an epoch, in place of each class equally often.")
    precision: Precision = option("auto", "auto is bfloat16 on a GPU, and for large bags on a CPU that has it.")
    no_cuda_graph: bool = redefault(LoopSettings, "no_cuda_graph", False)

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("epochs", "patience"):
            require(self, name, getattr(self, name) >= 1, "at least 1")
        require(self, "min_epochs", self.min_epochs >= 0, "0 or more")
        require(self, "learning_rate", 0 < self.learning_rate < math.inf, "above 0")
        require(self, "weight_decay", 0 <= self.weight_decay < math.inf, "0 or more")
