"""What the tables and the run say of each patient besides the outcome: the baselines' inputs."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...cohorts.cohort import Cohort
from ...core.arrays import Floats
from ...core.errors import InputError
from ...core.parsing import parse_number
from ...runs.run import Run
from ..common.confounders import SCANNER_COLUMNS, Strings, batch_factors, batch_matrix, indicators
from ..common.label_values import known_values
from .outcomes import of_patient
from .patients import Patients
from .settings import CLINICAL, STAGE, TITLES, BaselineSettings

_USUAL_COLUMNS = {
    "stage": (
        *("stage", "ajcc_pathologic_tumor_stage", "ajcc_pathologic_stage", "diagnoses_ajcc_pathologic_stage"),
        *("pathologic_stage", "pathological_stage", "tumor_stage_pathological", "tumor_stage", "tumour_stage"),
    ),
    "age": ("age", "age_at_initial_pathologic_diagnosis", "age_at_index", "demographic_age_at_index", "age_years"),
    "sex": ("sex", "gender", "demographic_gender"),
    "scanner": SCANNER_COLUMNS,
}
_CLINICAL = ("stage", "age", "sex")
_STAGE = re.compile(r"(?:stage[\s_]*|[pc])?(IV|I{1,3}|[0-4])\s*(?:[A-C]\d?)?", re.IGNORECASE)
_NO_STAGE = re.compile(r"|.*unknown|(stage\s*)?x", re.IGNORECASE)
_ROMAN = {"1": "I", "2": "II", "3": "III", "4": "IV"}
_SEXES = {"f": "female", "m": "male"}
_YEARS_A_UNIT = 10


@dataclass(frozen=True)
class Covariates:
    """A group is "" where it is not known."""

    columns: dict[str, str]
    """The tables' names for stage, age, sex and scanner, where they have them."""
    stage: Strings
    sex: Strings
    age: Floats
    batches: dict[str, Strings]
    """Site, scanner, codec, pixel size and preparation, where they vary."""
    tiles: Floats

    @classmethod
    def read(cls, cohort: Cohort, patients: Patients, run: Run, settings: BaselineSettings) -> Self:
        named = {
            role: getattr(settings, f"{role}_column") or next(filter(cohort.has, usual), None)
            for role, usual in _USUAL_COLUMNS.items()
        }
        # A fault in a column that no baseline reads is no reason to stop.
        read = {"scanner", *("stage",) * (STAGE in settings.wanted), *_CLINICAL * (CLINICAL in settings.wanted)}
        columns = {role: column for role, column in named.items() if column and role in read}

        def text(role: str) -> list[str]:
            return known_values(cohort, columns[role]) if role in columns else [""] * len(cohort.members)

        def groups(role: str, cells: list[str]) -> Strings:
            known = of_patient(cohort, columns.get(role, ""), [cell or None for cell in cells])
            return np.array([known.get(patient, "") for patient in patients.ids])

        ages = of_patient(cohort, columns["age"], _ages(cohort, columns["age"])) if "age" in columns else {}
        return cls(
            columns,
            groups("stage", list(map(stage_group, text("stage")))),
            groups("sex", [_SEXES.get(cell.casefold(), cell.casefold()) for cell in text("sex")]),
            np.array([ages.get(patient, np.nan) for patient in patients.ids]),
            batch_factors(cohort, run, patients.slides, columns.get("scanner")),
            patients.summed(np.array([len(run.coords(slide_id)) for slide_id in patients.slide_ids])),
        )

    def title(self, baseline: str) -> str:
        """Names only what the tables hold."""
        held = [role for role in _CLINICAL if role in self.columns]
        is_partial = baseline == CLINICAL and len(held) < len(_CLINICAL)
        return f"{' and '.join(held).capitalize()}, Cox" if is_partial else TITLES[baseline]

    def clinical(self) -> Floats:
        return np.column_stack([indicators(self.stage), self.age / _YEARS_A_UNIT, indicators(self.sex)])

    def batch(self) -> Floats:
        return batch_matrix(self.batches, self.tiles)


def stage_group(cell: str) -> str:
    """ "Stage IIB" and "2b" are "II". Any other system's names stay as they are."""
    if match := _STAGE.fullmatch(cell):
        return _ROMAN.get(match[1], match[1].upper())
    return "" if _NO_STAGE.fullmatch(cell) else cell


def _ages(cohort: Cohort, column: str) -> list[float | None]:
    """To hide who they are, tables give the oldest as ">=90" or "90+"."""
    cells = known_values(cohort, column)
    ages = [parse_number(cell.strip("<>=≤≥+ ")) for cell in cells]
    if wrong := {m: cell for m, cell, age in zip(cohort.members, cells, ages, strict=True) if cell and age is None}:
        cause = f"{cohort.place(column, list(wrong))}: {next(iter(wrong.values()))!r} is not an age"
        raise InputError(f"{cause}; correct it, or give --baselines stage,batch")
    return ages
