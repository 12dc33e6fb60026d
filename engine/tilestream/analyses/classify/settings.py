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
    comma_separated,
    option,
    override_default,
    require,
)
from ...tiling.settings import RegionSettings
from ..common.mil.settings import (
    RUNS_HELP,
    SCANNER_HELP,
    SEED_HELP,
    WHOLE_TISSUE_HELP,
    MilTrainingSettings,
    NetworkSettings,
    require_regions_to_compare,
)
from ..common.settings import DEVICE_HELP, OUT_HELP, SPLITS_HELP, TABLE_HELP


@dataclass(frozen=True, kw_only=True)
class FoldSettings(SplitSettings):
    label: str | None = option(None, "The column to predict. By default, the column named `label`.")
    folds: int = override_default(SplitSettings, "folds", 10)
    seed: int = option(0, SEED_HELP)


@dataclass(frozen=True, kw_only=True)
class ClassifySettings:
    class_names: str | None = comma_separated(
        None, "The classes in order, as A,B. Of two classes, the second is positive."
    )
    scanner_column: str | None = option(None, SCANNER_HELP)
    whole_tissue_too: bool = option(False, WHOLE_TISSUE_HELP)
    model: StrPath | None = option(
        None, "Predict with this result of classify, or with CLAM's checkpoints, instead of training."
    )
    model_encoder: str | None = option(
        None, "The encoder that CLAM's checkpoints were trained on. A run from another encoder is refused."
    )


@dataclass(frozen=True, kw_only=True)
class ClamTrainingSettings(MilTrainingSettings):
    no_weighted_sampling: bool = option(False, "Use each slide once an epoch, instead of balancing the classes.")


@dataclass(frozen=True, kw_only=True)
class ClamSettings(NetworkSettings):
    """The model and its loss. The defaults are those of Annot-CLAM, except that features are standardised."""

    clam: Literal["sb", "mb"] = option("sb", "sb has a single attention branch, and mb has one for each class.")
    instances: int = option(8, "How many of the most and the least attended tiles the instance loss uses.")
    instance_loss: Literal["svm", "ce"] = option("svm", "The instance loss: smooth SVM or cross-entropy.")
    bag_weight: float = option(0.7, "The weight of the slide's loss. The instance loss has the rest.")
    subtyping: bool = option(False, "Use top tiles as negatives of other classes. Always on for 3 or more classes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "instances", 1 <= self.instances <= 16_384, "from 1 to 16384")
        require(self, "bag_weight", 0 < self.bag_weight <= 1, "above 0 and at most 1")


@dataclass(frozen=True)
class ClassifyConfig(
    JobConfig, ClassifySettings, FoldSettings, ClamSettings, ClamTrainingSettings, RegionSettings, CohortSettings
):
    runs: StrPath | Sequence[StrPath] = argument(RUNS_HELP)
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
        if self.whole_tissue_too:
            require_regions_to_compare(self)
