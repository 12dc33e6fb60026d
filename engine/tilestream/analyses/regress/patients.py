"""Decides which patients and slides are used, reads their targets, and divides them into folds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings
from ...cohorts.splits import Split
from ...core.arrays import Floats
from ...core.errors import InputError
from ...core.settings import as_list
from ..common.cohort import cohort_of, splits_of
from ..common.confounders import Strings, patient_factors
from ..common.fold_masks import FoldMasks
from ..common.label_values import reasons_for_missing
from ..common.mil.cross_validation import Variants, check_splits
from ..common.numeric_values import read_measurements
from .settings import RegressConfig, RegressSplitSettings

_FEWEST_PATIENTS = 10


@dataclass(frozen=True)
class MeasuredCohort:
    cohort: Cohort
    slides: pd.DataFrame
    """The columns are slide_id, patient_id and target."""
    ids: list[str]
    """The patients, in the order of the fields below."""
    targets: Floats
    factors: dict[str, Strings]
    folds: FoldMasks
    splits: list[Split]
    notes: list[str]

    @classmethod
    def read(cls, config: RegressConfig, variants: Variants) -> Self:
        assert config.target
        run, column = variants.runs[0], config.target
        cohort = cohort_of(as_list(config.table), [run.path], config.part(CohortSettings))
        cohort.exclude(reasons_for_missing(cohort, column))
        variants.find_bags(cohort)
        target_of = read_measurements(cohort, column)
        _require_enough(cohort, column, target_of)
        splits, notes = _splits(config, cohort, target_of)
        _require_enough(cohort, column, target_of)  # The splits may leave patients out.

        slides = cohort.slides[["slide_id", "patient_id"]].sort_values("slide_id", ignore_index=True)
        slides["target"] = slides.patient_id.map(target_of)
        patients = slides.groupby("patient_id").target.first()
        ids, targets = list(patients.index), patients.to_numpy()
        folds = FoldMasks.of(splits, ids)
        for number, train in enumerate(folds.train):
            if len(set(targets[train])) < 2:
                remedy = "give other --splits" if config.splits else "change --folds, or choose another --target"
                raise InputError(f"{column} does not vary among the training patients of fold {number}; {remedy}")
        factors = patient_factors(cohort, run, slides, config.scanner_column)
        return cls(cohort, slides, ids, targets, factors, folds, splits, notes + check_splits(splits))

    def describe(self, column: str) -> str:
        low, median, high = np.quantile(self.targets, (0, 0.5, 1))
        return f"{column} ranges from {low:g} to {high:g} in {len(self.ids):,} patients, and its median is {median:g}."


def _require_enough(cohort: Cohort, column: str, target_of: dict[str, float]) -> None:
    values = [target_of[patient] for patient in {member.patient_id for member in cohort.members}]
    if len(values) < _FEWEST_PATIENTS:
        raise InputError(
            f"only {len(values)} patients have tiles and a {column}, and {_FEWEST_PATIENTS} are needed; "
            "check the table's ids and --where"
        )
    if len(set(values)) < 2:
        raise InputError(f"every patient's {column} is {values[0]:g} or missing; choose a --target that varies")


def _splits(config: RegressConfig, cohort: Cohort, target_of: dict[str, float]) -> tuple[list[Split], list[str]]:
    settings = config.part(RegressSplitSettings)
    if config.splits or config.label:
        return splits_of(cohort, Path(config.splits) if config.splits else None, settings)
    # The target's cells may be text such as "45%", so the folds are made from a table of its quartiles.
    slides, limits = cohort.slides, np.quantile(list(target_of.values()), (0.25, 0.5, 0.75))
    quartiles = [f"Q{1 + np.searchsorted(limits, target_of[patient])}" for patient in slides.patient_id]
    table = slides[["slide_id", "patient_id", "site"]].assign(quartile=quartiles)
    by_quartile = Cohort([table], None, CohortSettings(include_normal=True))
    return splits_of(by_quartile, None, replace(settings, label="quartile"))
