import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import CohortSettings, SplitSettings, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, as_list, check_choices, option, override_default, require
from ...tiling.settings import RegionSettings
from ...training.settings import LoopSettings, Precision
from ..common.settings import DEVICE_HELP, OUT_HELP, SPLITS_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class FoldSettings(SplitSettings):
    label: str | None = option(None, "The column to predict. By default `label`.")
    folds: int = override_default(SplitSettings, "folds", 10)
    seed: int = option(0, "Another seed gives other folds, first weights and draws.")


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    class_names: str | None = option(None, "The label's values in order: A,B. Of two, the second is the positive one.")
    scanner_column: str | None = option(None, "The column of scanners for the baseline, if not scanner.")
    whole_tissue_too: bool = option(False, "Also train without the regions, on the same folds, and compare.")
    model: StrPath | None = option(
        None, "Do not train, but predict with this result of classify, or CLAM's checkpoints."
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    epochs: int = option(200, "At most this many.")
    min_epochs: int = option(52, "Do not stop early before this many.")
    patience: int = option(20, "Stop after this many epochs without a lower validation loss.")
    learning_rate: float = option(2e-4, "Adam's, which stays constant.")
    weight_decay: float = option(1e-5, "Adam's.")
    no_weighted_sampling: bool = option(False, "Take each slide once an epoch, in place of each class equally often.")
    precision: Precision = option("auto", "auto is bfloat16 on a GPU, and for large bags on a CPU that has it.")
    no_cuda_graph: bool = override_default(LoopSettings, "no_cuda_graph", False)

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("epochs", "patience"):
            require(self, name, getattr(self, name) >= 1, "at least 1")
        require(self, "min_epochs", self.min_epochs >= 0, "0 or more")
        require(self, "learning_rate", 0 < self.learning_rate < math.inf, "above 0")
        require(self, "weight_decay", 0 <= self.weight_decay < math.inf, "0 or more")


@dataclass(frozen=True, kw_only=True)
class ClamSettings:
    """The model and its loss. The defaults are those of Annot-CLAM, but for standardising."""

    clam: Literal["sb", "mb"] = option("sb", "sb has a single attention branch, and mb one for each class.")
    hidden: int = option(512, "The width to which tiles' features are projected.")
    attention_hidden: int = option(256, "The width inside the attention. CLAM's big model has 384.")
    dropout: float = option(0.25, "The share of units dropped while training.")
    instances: int = option(8, "How many of the most and of the least attended tiles are clustered.")
    instance_loss: Literal["svm", "ce"] = option("svm", "Smooth SVM or cross-entropy, for that clustering.")
    bag_weight: float = option(0.7, "The slide's share of the loss. 1 turns the clustering off.")
    subtyping: bool = option(False, "Top tiles also count against the other classes. Always so with three or more.")
    no_standardise: bool = option(False, "Take features as they are, as the paper did, whatever their scale.")

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("hidden", "attention_hidden", "instances"):
            require(self, name, 1 <= getattr(self, name) <= 16_384, "from 1 to 16384")
        require(self, "dropout", 0 <= self.dropout < 1, "a share below 1")
        require(self, "bag_weight", 0 < self.bag_weight <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class ClassifyConfig(
    JobConfig, TaskSettings, FoldSettings, ClamSettings, TrainingSettings, RegionSettings, CohortSettings
):
    runs: StrPath | Sequence[StrPath] = argument("The run folder, or several runs to compare.")
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if self.model:
            reason = "--model predicts one run, and trains nothing"
            self.refuse(
                reason, FoldSettings, ClamSettings, TrainingSettings, "whole_tissue_too", "splits", allow=["label"]
            )
            if len(as_list(self.runs)) > 1:
                raise InputError(f"{reason}; leave out a second run")
