"""The options of `regress`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SplitSettings, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, as_list, option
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
class RegressSettings:
    target: str | None = option(None, "The column of numbers to predict.")
    scanner_column: str | None = option(None, SCANNER_HELP)
    whole_tissue_too: bool = option(False, WHOLE_TISSUE_HELP)


@dataclass(frozen=True, kw_only=True)
class RegressSplitSettings(SplitSettings):
    label: str | None = option(None, "The column to balance across the folds. By default, the quartiles of --target.")
    seed: int = option(0, SEED_HELP)


@dataclass(frozen=True)
class RegressConfig(
    JobConfig,
    RegressSettings,
    RegressSplitSettings,
    NetworkSettings,
    MilTrainingSettings,
    RegionSettings,
    CohortSettings,
):
    runs: StrPath | Sequence[StrPath] = argument(RUNS_HELP)
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        if not as_list(self.runs):
            raise InputError("there are no features to train on; give a run")
        if not (as_list(self.table) and self.target):
            raise InputError("training needs a number for each patient; give --table and --target")
        if self.splits:
            self.refuse("--splits already says which patients are tested", RegressSplitSettings, allow=["seed"])
        if self.whole_tissue_too:
            require_regions_to_compare(self)
