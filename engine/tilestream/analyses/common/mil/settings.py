"""The options of the attention network and of its training."""

import math
from dataclasses import dataclass

from ....core.errors import InputError
from ....core.settings import check_choices, option, override_default, require
from ....tiling.settings import RegionSettings
from ....training.settings import LoopSettings, Precision

RUNS_HELP = "The run folder, or several run folders to compare."
SCANNER_HELP = "The column that names the scanner, if it is not `scanner`."
WHOLE_TISSUE_HELP = "Also train on the whole tissue with the same folds, and compare."
SEED_HELP = "The seed of the folds, the initial weights and the sampling."


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    hidden: int = option(512, "The width of the layer that projects each tile's features.")
    attention_hidden: int = option(256, "The width of the attention network. CLAM's big model has 384.")
    dropout: float = option(0.25, "The fraction of units that are dropped during training.")
    no_standardise: bool = option(False, "Do not standardise the features. CLAM's own code does not either.")

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("hidden", "attention_hidden"):
            require(self, name, 1 <= getattr(self, name) <= 16_384, "from 1 to 16384")
        require(self, "dropout", 0 <= self.dropout < 1, "0 or more and below 1")


@dataclass(frozen=True, kw_only=True)
class MilTrainingSettings:
    epochs: int = option(200, "The largest number of epochs.")
    min_epochs: int = option(52, "Do not stop early before this number of epochs.")
    patience: int = option(20, "Stop after this many epochs without a lower validation loss.")
    learning_rate: float = option(2e-4, "Adam's learning rate, which stays constant.")
    weight_decay: float = option(1e-5, "Adam's weight decay.")
    precision: Precision = option("auto", "auto means bfloat16 on a GPU, and for large bags on a CPU that supports it.")
    no_cuda_graph: bool = override_default(LoopSettings, "no_cuda_graph", False)

    def __post_init__(self) -> None:
        check_choices(self)
        for name in ("epochs", "patience"):
            require(self, name, getattr(self, name) >= 1, "at least 1")
        require(self, "min_epochs", self.min_epochs >= 0, "0 or more")
        require(self, "learning_rate", 0 < self.learning_rate < math.inf, "above 0")
        require(self, "weight_decay", 0 <= self.weight_decay < math.inf, "0 or more")


def require_regions_to_compare(regions: RegionSettings) -> None:
    if not (regions.annotations or regions.masks or regions.keep is not None):
        raise InputError("--whole-tissue-too compares regions with the whole tissue; give --annotations too")
