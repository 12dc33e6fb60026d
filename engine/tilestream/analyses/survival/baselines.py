"""The baselines that use no pixels: stage, clinical columns, mean slide vectors, and how the slides were made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ...cohorts.cohort import Cohort
from ...core.arrays import Floats
from ...core.errors import InputError
from ...core.parsing import parse_number
from ...runs.run import Run
from ..common.confounders import SCANNER_COLUMNS, Strings, batch_factors, batch_matrix, indicators
from ..common.label_values import known_values
from ..common.numeric_values import value_by_patient
from .cox import fit_fold, predictions_of
from .evaluation import FoldEvaluator, FoldPredictions
from .patients import PatientSlides
from .settings import CLINICAL, DAYS_IN, STAGE, TITLES, BaselineSettings
from .statistics import Outcomes, kaplan_meier, log_rank

_USUAL_COLUMNS = {
    "stage": (
        *("stage", "ajcc_pathologic_tumor_stage", "ajcc_pathologic_stage", "diagnoses_ajcc_pathologic_stage"),
        *("pathologic_stage", "pathological_stage", "tumor_stage_pathological", "tumor_stage", "tumour_stage"),
    ),
    "age": ("age", "age_at_initial_pathologic_diagnosis", "age_at_index", "demographic_age_at_index", "age_years"),
    "sex": ("sex", "gender", "demographic_gender"),
    "scanner": SCANNER_COLUMNS,
}
_CLINICAL_ROLES = ("stage", "age", "sex")
_STAGE = re.compile(r"(?:stage[\s_]*|[pc])?(IV|I{1,3}|[0-4])\s*(?:[A-C]\d?)?", re.IGNORECASE)
_UNKNOWN_STAGE = re.compile(r"|.*unknown|(stage\s*)?x", re.IGNORECASE)
_ROMAN = {"1": "I", "2": "II", "3": "III", "4": "IV"}
_SEXES = {"f": "female", "m": "male"}
_YEARS_PER_AGE_UNIT = 10
_MIN_EXPECTED_EVENTS = 3
_MOST_COMPONENTS = 128


@dataclass(frozen=True)
class Covariates:
    """The baselines' inputs, with one entry for each patient. An unknown group is "", and an unknown age is NaN."""

    columns: dict[str, str]
    """The names of the columns that were read for stage, age, sex and scanner."""
    stage: Strings
    sex: Strings
    age: Floats
    batches: dict[str, Strings]
    """Those of site, scanner, codec, pixel size and preparation that vary between patients."""
    tiles: Floats

    @classmethod
    def read(cls, cohort: Cohort, patients: PatientSlides, run: Run, settings: BaselineSettings) -> Self:
        columns = _covariate_columns(cohort, settings)

        def cells(role: str) -> list[str]:
            return known_values(cohort, columns[role]) if role in columns else [""] * len(cohort.members)

        def groups(role: str, values: list[str]) -> Strings:
            known = value_by_patient(cohort, columns.get(role, ""), [value or None for value in values])
            return np.array([known.get(patient, "") for patient in patients.ids])

        ages = value_by_patient(cohort, columns["age"], _ages(cohort, columns["age"])) if "age" in columns else {}
        return cls(
            columns,
            groups("stage", [stage_group(cell) for cell in cells("stage")]),
            groups("sex", [_SEXES.get(cell.casefold(), cell.casefold()) for cell in cells("sex")]),
            np.array([ages.get(patient, np.nan) for patient in patients.ids]),
            batch_factors(cohort, run, patients.slides, columns.get("scanner")),
            patients.sum_by_patient(np.array([len(run.coords(slide_id)) for slide_id in patients.slide_ids])),
        )

    def title(self, baseline: str) -> str:
        """The clinical baseline's title names only the columns that the tables have."""
        roles = [role for role in _CLINICAL_ROLES if role in self.columns]
        if baseline == CLINICAL and len(roles) < len(_CLINICAL_ROLES):
            return f"{' and '.join(roles).capitalize()}, Cox"
        return TITLES[baseline]


def _covariate_columns(cohort: Cohort, settings: BaselineSettings) -> dict[str, str]:
    """Returns only the columns that a wanted baseline reads, so that an error in another one does not stop the job."""
    given = {
        "stage": settings.stage_column,
        "age": settings.age_column,
        "sex": settings.sex_column,
        "scanner": settings.scanner_column,
    }
    needed = {"scanner"}
    if STAGE in settings.wanted:
        needed.add("stage")
    if CLINICAL in settings.wanted:
        needed.update(_CLINICAL_ROLES)
    found = {role: given[role] or next(filter(cohort.has, usual), None) for role, usual in _USUAL_COLUMNS.items()}
    return {role: column for role, column in found.items() if column and role in needed}


def stage_group(cell: str) -> str:
    """Turns "Stage IIB" or "2b" into "II". The names of other staging systems stay as they are."""
    if match := _STAGE.fullmatch(cell):
        return _ROMAN.get(match[1], match[1].upper())
    return "" if _UNKNOWN_STAGE.fullmatch(cell) else cell


def _ages(cohort: Cohort, column: str) -> list[float | None]:
    """Tables give the oldest patients' ages as ">=90" or "90+" to keep them anonymous. Both are read as 90."""
    cells = known_values(cohort, column)
    ages = [parse_number(cell.strip("<>=≤≥+ ")) for cell in cells]
    if wrong := {m: cell for m, cell, age in zip(cohort.members, cells, ages, strict=True) if cell and age is None}:
        cause = f"{cohort.place(column, list(wrong))}: {next(iter(wrong.values()))!r} is not an age"
        raise InputError(f"{cause}; correct it, or choose --baselines without clinical")
    return ages


def possible_baselines(settings: BaselineSettings, covariates: Covariates, notes: list[str]) -> list[str]:
    """The wanted baselines for which the tables have columns. One that the user named must have its columns."""
    impossible = []
    if not any(covariates.stage):
        impossible.append(STAGE)
        if not any(covariates.sex) and np.isnan(covariates.age).all():
            impossible.append(CLINICAL)
    if named := [name for name in impossible if name in settings.listed]:
        raise InputError(f"the tables hold no stages for the baseline {named[0]}; give --stage-column")
    if STAGE in impossible and STAGE in settings.wanted:
        notes.append("The tables hold no stages, so nothing is compared with stage. --stage-column names their column.")
    return [name for name in settings.wanted if name not in impossible]


def quick_baseline(
    name: str, covariates: Covariates, evaluator: FoldEvaluator, alphas: Sequence[float]
) -> FoldPredictions:
    if name == STAGE:
        return _stage_baseline(covariates.stage, evaluator)
    if name == CLINICAL:
        decades = covariates.age / _YEARS_PER_AGE_UNIT
        columns = np.column_stack([indicators(covariates.stage), decades, indicators(covariates.sex)])
    else:
        columns = batch_matrix(covariates.batches, covariates.tiles)
    return predictions_of([fit_fold(columns, evaluator, fold, alphas) for fold in range(len(evaluator.folds))])


def linear_baseline(vectors: Sequence[Floats], evaluator: FoldEvaluator, alphas: Sequence[float]) -> FoldPredictions:
    """A Cox regression on the principal components of each fold's `vectors` [patients, width]."""
    fits = []
    for fold, (own, train) in enumerate(zip(vectors, evaluator.folds.train, strict=True)):
        pca = PCA(min(_MOST_COMPONENTS, *own[train].shape), svd_solver="full")
        # With a total variance of 1, the same penalties suit every width.
        columns = make_pipeline(StandardScaler(), pca).fit(own[train]).transform(own) / np.sqrt(own.shape[1])
        fits.append(fit_fold(columns, evaluator, fold, alphas))
    return predictions_of(fits)


def _stage_baseline(stages: Strings, evaluator: FoldEvaluator) -> FoldPredictions:
    """Predicts the Kaplan-Meier curve of the training patients with the same stage, or of all if there are none.

    The risk is the area above the curve. The curve's last point alone would often misorder the stages by chance.
    """
    outcomes, predictions = evaluator.outcomes, FoldPredictions.empty(evaluator.folds)
    for fold, train in enumerate(evaluator.folds.train):
        for stratum, stage in set(zip(outcomes.strata, stages, strict=True)):
            reference = np.flatnonzero(train)[outcomes[train].stratum_or_all(stratum)]
            if stage and stage in stages[reference]:
                reference = reference[stages[reference] == stage]
            curve = kaplan_meier(outcomes[reference], np.arange(evaluator.horizon) + 1)
            rows = (outcomes.strata == stratum) & (stages == stage)
            predictions.risks[fold, rows], predictions.survival[fold, rows] = 1 - curve.mean(), curve[-1]
    return predictions


def batch_table(batches: dict[str, Strings], in_days: Outcomes) -> pd.DataFrame:
    """The events in each site, scanner and so on, beside the number expected if that factor had no effect."""
    tables = []
    for factor, groups in batches.items():
        names, group = np.unique(groups, return_inverse=True)
        test = log_rank(groups, in_days)
        # One event in a tiny site would look significant, so tiny groups are tested as one group.
        pooled = np.where(test.expected[group] < _MIN_EXPECTED_EVENTS, -1, group)
        columns = {
            "factor": factor,
            "group": np.where(names == "", "unknown", names),
            "patients": np.bincount(group),
            "years": np.bincount(group, in_days.times) / DAYS_IN["years"],
            "events": test.observed.astype(int),
            "expected": test.expected,
            "p": log_rank(pooled, in_days).p(),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)
