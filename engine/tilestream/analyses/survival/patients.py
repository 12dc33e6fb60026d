"""The patients that every model is fitted and scored on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...cohorts.settings import CohortSettings
from ...cohorts.splits import PARTS, Split
from ...core.arrays import Floats
from ...core.errors import InputError, SlideError, one_line
from ...runs.run import Run
from ..common.label_values import words_of
from .fold_metrics import Folds
from .outcomes import Outcome
from .statistics import Outcomes, concordance

NO_TILE = "no tile to use"
_TILELESS = (NO_TILE, "empty in the run", "failed in the run")
_FEWEST_TRAINING_EVENTS = 2


@dataclass(frozen=True)
class Patients:
    ids: list[str]
    slides: list[list[str]]

    @classmethod
    def of(cls, members: Iterable[Member]) -> Self:
        slides = defaultdict[str, list[str]](list)
        for member in sorted(members, key=lambda member: (member.patient_id.casefold(), member.slide_id)):
            slides[member.patient_id].append(member.slide_id)
        return cls(list(slides), list(slides.values()))

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Patients":
        rows = np.flatnonzero(chosen)
        return Patients([self.ids[row] for row in rows], [self.slides[row] for row in rows])

    @property
    def members(self) -> list[Member]:
        return [Member(slide, patient) for patient, own in zip(self.ids, self.slides, strict=True) for slide in own]

    @property
    def slide_ids(self) -> list[str]:
        return [slide for own in self.slides for slide in own]

    def summed(self, of_slides: NDArray[np.number]) -> Floats:
        """Rows in the order of `slide_ids`, added up by patient."""
        return np.add.reduceat(of_slides, np.cumsum([0, *map(len, self.slides[:-1])])).astype(float)

    def pooled(self, shares: Floats, tiles: NDArray[np.number]) -> Floats:
        """Each cluster's share of all of a patient's tiles."""
        sums = self.summed(shares * tiles[:, None])
        return sums / sums.sum(axis=1, keepdims=True)

    def outcomes(self, known: dict[str, Outcome]) -> Outcomes:
        """In days."""
        own = [known[patient] for patient in self.ids]
        return Outcomes(*(np.array([getattr(each, name) for each in own]) for name in ("days", "event", "stratum")))


def binned(outcomes: Outcomes, bin_days: float) -> Outcomes:
    """The first bin is 1."""
    return Outcomes((outcomes.times // bin_days).astype(np.int64) + 1, outcomes.events, outcomes.strata)


def tile_fault(run: Run, slide_id: str) -> str:
    """Why a slide has no tile to use, if so."""
    record = run.record(slide_id)
    if not record or record["status"] != "done":
        return f"{record['status']} in the run" if record else f"not in {run.path}"
    try:
        return "" if len(run.coords(slide_id)) else NO_TILE
    except SlideError as error:
        return f"{NO_TILE}: {one_line(error)}"


def leave_out_normal(cohort: Cohort, settings: CohortSettings) -> None:
    """Slides that a table's sample_type calls normal would be pooled with their patient's tumour."""
    if not settings.include_normal:
        is_normal = ["normal" in words_of(cell).split() for cell in cohort.text("sample_type")]
        cohort.exclude(["normal tissue (see --include-normal)" if each else "" for each in is_normal])


def leave_out_tileless(cohort: Cohort, runs: Sequence[Run]) -> list[str]:
    """Excludes slides that lack tiles in any run. Gives a note if that costs patients."""
    cohort.exclude([next(filter(None, (tile_fault(run, m.slide_id) for run in runs)), "") for m in cohort.members])
    reasons = (*_TILELESS, *(f"not in {run.path}" for run in runs))
    return tileless_note(
        {each.patient_id for each in cohort.exclusions if each.reason.startswith(reasons)}, cohort.members
    )


def tileless_note(affected: set[str], kept: Iterable[Member]) -> list[str]:
    if not (lost := sorted(affected - {member.patient_id for member in kept})):
        return []
    who = f"{len(lost)} patients have" if len(lost) > 1 else "1 patient has"
    names = ", ".join(lost[:5]) + ", ..." * (len(lost) > 5)
    return [
        f"{who} no tile to use ({names}), so no model is scored on them. If they fared differently, scores mislead."
    ]


def folds_of(splits: Sequence[Split], patients: Patients, outcomes: Outcomes) -> Folds:
    parts = np.array([[split.part_of_patient(patient) or "" for patient in patients.ids] for split in splits])
    folds = Folds(*(parts == part for part in PARTS))
    for number, (train, test) in enumerate(zip(folds.train, folds.test, strict=True)):
        if (events := outcomes.events[train].sum()) < _FEWEST_TRAINING_EVENTS or not test.any():
            cause = f"split {number} has {events} events in {train.sum()} training patients, and tests {test.sum()}"
            raise InputError(f"{cause}, which is too few; split these patients again, balanced by their events")
    if all(np.isnan(concordance(np.zeros(test.sum()), outcomes[test])) for test in folds.test):
        cause = "no split tests two patients of one stratum whose outcomes can be ordered"
        raise InputError(f"{cause}; give fewer --folds or --strata, or shorter --bin-days")
    return folds
