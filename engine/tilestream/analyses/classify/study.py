"""From tables and runs to the patients, classes and folds that all settings share."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ...cohorts.cohort import Cohort
from ...cohorts.splits import Split
from ...core.errors import InputError
from ...runs.run import Run
from ..common.folds import splits_of
from .labels import labelled_slides, listed_classes, require_enough
from .output import Study, patient_factors
from .settings import FoldSettings, TaskSettings

_FEWEST_FOR_MONTE_CARLO = 3


def label_column(cohort: Cohort, named: str | None) -> str | None:
    return named or ("label" if cohort.has("label") else None)


def design_study(
    cohort: Cohort, run: Run, label: str, task: TaskSettings, file: Path | None, folds: FoldSettings
) -> tuple[Study, list[Split]]:
    slides, classes = labelled_slides(cohort, label, listed_classes(task.class_names))
    needed = 0 if file else _FEWEST_FOR_MONTE_CARLO if folds.monte_carlo else folds.folds
    require_enough(slides, label, classes, needed)
    splits, remarks = splits_of(cohort, file, folds)
    slides = labelled_slides(cohort, label, classes)[0]
    for number, split in enumerate(splits):
        trained = set(slides.label[slides.patient_id.isin(split.patients["train"])])
        if lacking := [name for name in classes if name not in trained]:
            remedy = "give other --splits" if file else "change --folds or --validation, or give --ignore-site"
            raise InputError(f"fold {number} has no training patient whose {label} is {lacking[0]!r}; {remedy}")
        if not split.patients["test"]:
            raise InputError(f"fold {number} has no test patient in this cohort; give other --splits")
    if not all(split.patients["val"] for split in splits):
        remarks = [*remarks, "folds without validation patients train for all epochs, and cannot be ranked"]
    notes = [f"{remark[0].upper()}{remark[1:]}." for remark in remarks]
    factors = patient_factors(cohort, run, slides, task.scanner_column)
    return Study(slides, label, classes, cohort.excluded, notes, cohort.notes, factors, bool(task.class_names)), splits


def slides_by_fold(slides: pd.DataFrame, splits: Sequence[Split]) -> pd.DataFrame:
    """slide_id, patient_id, fold, part and label. The index is each slide's position in `slides`."""
    parts = [
        slides[slides.patient_id.isin(patients)].assign(fold=fold, part=part)
        for fold, split in enumerate(splits)
        for part, patients in split.patients.items()
    ]
    return pd.concat(parts)[["slide_id", "patient_id", "fold", "part", "label"]]
