import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import CohortSettings, SplitSettings, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import (
    StrPath,
    argument,
    as_list,
    check_choices,
    comma_separated,
    option,
    override_default,
    require,
)
from ...tiling.settings import RegionSettings
from ...training.settings import LoopSettings, Precision
from ..common.settings import DEVICE_HELP, OUT_HELP, SPLITS_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class FoldSettings(SplitSettings):
    label: str | None = option(None, "The column to predict. By default, the column named `label`.")
    folds: int = override_default(SplitSettings, "folds", 10)
    seed: int = option(0, "The seed of the folds, the initial weights and the sampling.")


@dataclass(frozen=True, kw_only=True)
class ClassifySettings:
    class_names: str | None = comma_separated(
        None, "The classes in order, as A,B. Of two classes, the second is positive."
    )
    scanner_column: str | None = option(None, "The column that names the scanner, if it is not `scanner`.")
    whole_tissue_too: bool = option(False, "Also train on the whole tissue with the same folds, and compare.")
    model: StrPath | None = option(
        None, "Predict with this result of classify, or with CLAM's checkpoints, instead of training."
    )
    model_encoder: str | None = option(
        None, "The encoder that CLAM's checkpoints were trained on. A run from another encoder is refused."
    )


@dataclass(frozen=True, kw_only=True)
class ClamTrainingSettings:
    epochs: int = option(200, "The largest number of epochs.")
    min_epochs: int = option(52, "Do not stop early before this number of epochs.")
    patience: int = option(20, "Stop after this many epochs without a lower validation loss.")
    learning_rate: float = option(2e-4, "Adam's learning rate, which stays constant.")
    weight_decay: float = option(1e-5, "Adam's weight decay.")
    no_weighted_sampling: bool = option(False, "Use each slide once an epoch, instead of balancing the classes.")
    precision: Precision = option("auto", "auto means bfloat16 on a GPU, and for large bags on a CPU that supports it.")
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
    """The model and its loss. The defaults are those of Annot-CLAM, except that features are standardised."""

    clam: Literal["sb", "mb"] = option("sb", "sb has a single attention branch, and mb has one for each class.")
    hidden: int = option(512, "The width of the layer that projects each tile's features.")
    attention_hidden: int = option(256, "The width of the attention network. CLAM's big model has 384.")
    dropout: float = option(0.25, "The fraction of units that are dropped during training.")
    instances: int = option(8, "How many of the most and the least attended tiles the instance loss uses.")
    instance_loss: Literal["svm", "ce"] = option("svm", "The instance loss: smooth SVM or cross-entropy.")
    bag_weight: float = option(0.7, "The weight of the slide's loss. The instance loss has the rest.")
    subtyping: bool = option(False, "Use top tiles as negatives of other classes. Always on for 3 or more classes.")
    no_standardise: bool = option(False, "Do not standardise the features. The paper did not either.")

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("hidden", "attention_hidden", "instances"):
            require(self, name, 1 <= getattr(self, name) <= 16_384, "from 1 to 16384")
        require(self, "dropout", 0 <= self.dropout < 1, "0 or more and below 1")
        require(self, "bag_weight", 0 < self.bag_weight <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class ClassifyConfig(
    JobConfig, ClassifySettings, FoldSettings, ClamSettings, ClamTrainingSettings, RegionSettings, CohortSettings
):
    runs: StrPath | Sequence[StrPath] = argument("The run folder, or several run folders to compare.")
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        has_table, runs = bool(as_list(self.table)), as_list(self.runs)
        if not runs:
            raise InputError("there is nothing to classify; give a run")
        if self.model:
            reason = "--model predicts one run, and trains nothing"
            unused = FoldSettings, ClamSettings, ClamTrainingSettings, "whole_tissue_too", "splits"
            self.refuse(reason, *unused, allow=["label"])
            if len(runs) > 1:
                raise InputError(f"{reason}; leave out the second run")
            if not has_table and (self.label or self.where or self.scanner_column):
                raise InputError("--label, --where and --scanner-column name columns of a table; give --table too")
            return
        self.refuse("there is no --model to check", "model_encoder")
        if not has_table:
            raise InputError("training needs labels; give --table and --label, or --model to predict")
        if self.whole_tissue_too and not (self.annotations or self.masks or self.keep is not None):
            raise InputError("--whole-tissue-too compares regions with the whole tissue; give --annotations too")
