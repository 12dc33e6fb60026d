"""Decides which patients and slides are used, and divides the patients into folds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...cohorts.ids import normalise_name, read_barcode
from ...cohorts.splits import Split
from ...core.arrays import BoolArray, Floats
from ...core.errors import InputError, SlideError, one_line
from ...runs.decisions import REJECTED
from ...runs.run import Run
from ...runs.signature import region_rule
from ...tiling.settings import RegionSettings
from ..common.fold_masks import FoldMasks
from ..common.label_values import known_values, words_of
from .outcomes import PatientOutcome
from .settings import SurvivalConfig
from .statistics import Outcomes, concordance

_NO_TILE = "no tile to use"
_MIN_TRAINING_EVENTS = 2
_MAX_NAMED_PATIENTS = 5
_SAMPLE_TYPE_COLUMNS = ("sample_type", "specimen_type", "tissue_type")


@dataclass(frozen=True)
class PatientSlides:
    """Patients in a fixed order, each with the ids of their slides."""

    ids: list[str]
    slides: list[list[str]]

    @classmethod
    def of(cls, members: Iterable[Member]) -> Self:
        slides = defaultdict[str, list[str]](list)
        for member in sorted(members, key=lambda member: (normalise_name(member.patient_id), member.slide_id)):
            slides[member.patient_id].append(member.slide_id)
        return cls(list(slides), list(slides.values()))

    def __getitem__(self, mask: BoolArray) -> "PatientSlides":
        rows = np.flatnonzero(mask)
        return PatientSlides([self.ids[row] for row in rows], [self.slides[row] for row in rows])

    @property
    def members(self) -> list[Member]:
        pairs = zip(self.ids, self.slides, strict=True)
        return [Member(slide, patient) for patient, slides in pairs for slide in slides]

    @property
    def slide_ids(self) -> list[str]:
        return [slide for slides in self.slides for slide in slides]

    def sum_by_patient(self, slide_values: NDArray[np.number]) -> Floats:
        """Adds up rows that are in the order of `slide_ids`."""
        return np.add.reduceat(slide_values, np.cumsum([0, *map(len, self.slides[:-1])])).astype(float)

    def proportions(self, slide_proportions: Floats, tile_counts: NDArray[np.number]) -> Floats:
        """[patients, clusters] the proportion of each cluster among all the tiles of a patient."""
        sums = self.sum_by_patient(slide_proportions * tile_counts[:, None])
        return sums / sums.sum(axis=1, keepdims=True)

    def outcomes(self, outcome_of: dict[str, PatientOutcome]) -> Outcomes:
        """The patients' outcomes as arrays, with times in days."""
        outcomes = [outcome_of[patient] for patient in self.ids]
        return Outcomes(
            np.array([each.days for each in outcomes]),
            np.array([each.event for each in outcomes]),
            np.array([each.stratum for each in outcomes]),
        )


def exclude_normal_tissue(cohort: Cohort, run: Run, config: SurvivalConfig) -> None:
    """Excludes the slides of normal tissue, which would otherwise be pooled with their patient's tumour."""
    columns = [column for column in _SAMPLE_TYPE_COLUMNS if column == "sample_type" or cohort.has(column)]
    if not config.include_normal:
        cells = zip(*(known_values(cohort, column) for column in columns), strict=True)
        sample_types = {member.slide_id: " ".join(row) for member, row in zip(cohort.members, cells, strict=True)}
        cohort.exclude(normal_tissue_reasons(sample_types, run, config))


def normal_tissue_reasons(sample_types: dict[str, str], run: Run, config: SurvivalConfig) -> list[str]:
    """For each slide, the reason to exclude it as normal tissue, or "".

    CPTAC has many normal slides, and its ids do not mark them. So a CPTAC slide without a sample type is refused,
    unless annotations or a filter choose its tiles.
    """
    words = {slide: set(words_of(text).split()) for slide, text in sample_types.items()}
    untyped = [slide for slide in words if not words[slide] and _is_cptac(slide)]
    if untyped and not region_rule(run, config.part(RegionSettings)).keys() & {"annotations", "keep"}:
        raise InputError(
            f"{len(untyped)} CPTAC slides, such as {untyped[0]}, may be of normal tissue, which their ids do not show; "
            "add a --table with each slide's slide_id, patient_id and sample_type, or give --include-normal to use all"
        )
    return ["normal tissue (see --include-normal)" if each & {"normal", "control"} else "" for each in words.values()]


def _is_cptac(slide_id: str) -> bool:
    patient = read_barcode(slide_id).patient_id
    return bool(patient) and not patient.startswith("TCGA")


def missing_tiles_reason(run: Run, slide_id: str) -> str:
    """Why a slide has no tile to use, or "" if it has some."""
    if slide_id in run.to_leave_out():
        return REJECTED
    record = run.record(slide_id)
    if not record:
        return f"not in {run.path}"
    if record["status"] != "done":
        return f"{record['status']} in the run"
    try:
        return "" if len(run.coords(slide_id)) else _NO_TILE
    except SlideError as error:
        return f"{_NO_TILE}: {one_line(error)}"


def exclude_slides_without_tiles(cohort: Cohort, runs: Sequence[Run]) -> list[str]:
    """Excludes the slides that have no tile in one of the runs. Returns a note if a patient loses every slide."""
    for run in runs:
        cohort.exclude([missing_tiles_reason(run, member.slide_id) for member in cohort.members])
    reasons = (_NO_TILE, REJECTED, "empty in the run", "failed in the run", *(f"not in {run.path}" for run in runs))
    affected = {each.patient_id for each in cohort.exclusions if each.reason.startswith(reasons)}
    return lost_patients_note(affected, cohort.members)


def lost_patients_note(affected: set[str], kept: Iterable[Member]) -> list[str]:
    lost = sorted(affected - {member.patient_id for member in kept})
    if not lost:
        return []
    subject = f"{len(lost)} patients have" if len(lost) > 1 else "1 patient has"
    names = ", ".join(lost[:_MAX_NAMED_PATIENTS])
    if len(lost) > _MAX_NAMED_PATIENTS:
        names += ", ..."
    return [
        f"{subject} no tile to use ({names}), so no model is tested on them. "
        "If their outcomes differ from those of the other patients, the metrics are biased."
    ]


def fold_masks(splits: Sequence[Split], patients: PatientSlides, outcomes: Outcomes) -> FoldMasks:
    """Refuses splits in which a model cannot be fitted or tested."""
    folds = FoldMasks.of(splits, patients.ids)
    for number, (train, test) in enumerate(zip(folds.train, folds.test, strict=True)):
        events = outcomes.events[train].sum()
        if events < _MIN_TRAINING_EVENTS or not test.any():
            cause = f"split {number} has {events} events in {train.sum()} training patients, and tests {test.sum()}"
            raise InputError(f"{cause}, which is too few; split these patients again, balanced by their events")
    if all(np.isnan(concordance(np.zeros(test.sum()), outcomes[test])) for test in folds.test):
        cause = "no split tests two patients of one stratum whose outcomes can be ordered"
        raise InputError(f"{cause}; give fewer --folds or --strata, or shorter --bin-days")
    return folds
