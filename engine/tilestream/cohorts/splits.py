"""Splits of a cohort into training, validation and test patients."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..core.arrays import BoolArray, Indices
from ..core.errors import InputError
from ..core.parsing import parse_number
from ..slides.files import without_scene
from .cohort import Cohort
from .ids import SlideIndex, normalise_name, read_barcode
from .patients import DisjointSets
from .settings import SplitSettings
from .stratify import stratify_groups

PARTS = ("train", "val", "test")

_MOST_CLASSES = 20


@dataclass(frozen=True)
class Split:
    """One division of patients and their slides into a training, a validation and a test set."""

    patients: dict[str, list[str]]
    """Patient ids by part: train, val and test."""
    slides: dict[str, list[str]]
    """Slide ids by part."""
    patient_of: Mapping[str, str] = field(repr=False)
    """The patient of every slide in the tables, including those that were filtered out."""

    def part_of(self, slide_id: str, patient_id: str | None = None) -> str | None:
        """The part of a slide's patient, or None. So a test patient's other slides are test slides too."""
        file_id = without_scene(slide_id)
        listed = [self.patient_of[each] for each in self._index.find(slide_id) or self._index.find(file_id)]
        candidates = (*listed, patient_id or "", read_barcode(slide_id).patient_id, slide_id, file_id)
        return next((part for name in candidates if (part := self.part_of_patient(name))), None)

    def part_of_patient(self, patient_id: str) -> str | None:
        return self._parts.get(normalise_name(patient_id))

    @cached_property
    def _index(self) -> SlideIndex:
        return SlideIndex(self.patient_of)

    @cached_property
    def _parts(self) -> dict[str, str]:
        return {normalise_name(patient): part for part, patients in self.patients.items() for patient in patients}


@dataclass(frozen=True)
class SplitSet:
    """Splits, and what they were balanced and grouped by."""

    splits: list[Split]
    label: str | None
    classes: dict[str, str]
    """The class of each patient."""
    notes: list[str]


def label_column(cohort: Cohort, named: str | None) -> str | None:
    """The column that the user named, or else the one called `label`."""
    return named or ("label" if cohort.has("label") else None)


def make_splits(cohort: Cohort, settings: SplitSettings) -> SplitSet:
    """Rows without the label are excluded from `cohort`. The result does not depend on the order of rows."""
    label, notes = label_column(cohort, settings.label), list[str]()
    if label:
        cohort.exclude(["" if value else f"no {label}" for value in cohort.text(label)])
    patients = sorted({member.patient_id for member in cohort.members}, key=str.casefold)
    if len(patients) < max(3, 0 if settings.monte_carlo else settings.folds):
        problem = f"{len(patients)} patients are too few for {settings.folds} folds; lower --folds."
        raise InputError(" ".join([problem, *cohort.notes]))
    names = _classes(cohort, label, patients, notes)
    classes = np.unique(names, return_inverse=True)[1]
    groups = np.arange(len(patients)) if settings.ignore_site else _site_groups(cohort, patients, settings, notes)

    rng = np.random.default_rng(settings.seed)
    if settings.monte_carlo:
        fractions = [1 - settings.test_fraction, settings.test_fraction]
        tests = [stratify_groups(groups, classes, fractions, rng) == 1 for _ in range(settings.folds)]
    else:
        folds = stratify_groups(groups, classes, [settings.test_fraction] * settings.folds, rng)
        tests = [folds == number for number in range(settings.folds)]
    if any(test.all() or not test.any() for test in tests):
        raise InputError(
            "there are too few patients or sites to fill every test set; lower --folds, or give --ignore-site"
        )

    slides_of = defaultdict[str, list[str]](list)
    for member in sorted(cohort.members, key=lambda member: member.slide_id):
        if member.slide_id:
            slides_of[member.patient_id].append(member.slide_id)
    splits, ids = [], np.array(patients, object)
    for test in tests:
        val = _validation(groups, classes, test, settings.validation, rng, notes)
        parts = {part: ids[chosen].tolist() for part, chosen in zip(PARTS, (~test & ~val, val, test), strict=True)}
        slides = {
            part: [slide for patient in members for slide in slides_of[patient]] for part, members in parts.items()
        }
        splits.append(Split(parts, slides, cohort.patient_of))
    if label and (poor := [n for n, test in enumerate(tests) if len(set(classes[test])) <= classes.max()]):
        notes.append(f"Some values of {label} are absent from the test set of split {', '.join(map(str, poor))}.")
    return SplitSet(splits, label, dict(zip(patients, names, strict=True)), list(dict.fromkeys(notes)))


def _by_patient(cohort: Cohort, of_members: list[set[str]], patients: list[str]) -> list[list[str]]:
    values = defaultdict[str, set[str]](set)
    for member, own in zip(cohort.members, of_members, strict=True):
        values[member.patient_id] |= own
    return [sorted(values[patient] - {""}) for patient in patients]


def _classes(cohort: Cohort, label: str | None, patients: list[str], notes: list[str]) -> list[str]:
    if not label:
        return [""] * len(patients)
    values = _by_patient(cohort, [{value} for value in cohort.text(label)], patients)
    distinct = {value for own in values for value in own}
    if len(distinct) > _MOST_CLASSES and all(parse_number(value) is not None for value in distinct):
        cohort.numbers(label)
        numbers = np.array([parse_number(own[0]) for own in values], float)
        notes.append(f"The splits are stratified by the quartiles of {label}.")
        return [f"Q{1 + quartile}" for quartile in np.searchsorted(np.nanquantile(numbers, [0.25, 0.5, 0.75]), numbers)]
    if mixed := sum(len(own) > 1 for own in values):
        notes.append(
            f"{mixed} patients have slides with different {label}. Each combination is stratified as one class."
        )
    return [" + ".join(own) for own in values]


def _site_groups(cohort: Cohort, patients: list[str], settings: SplitSettings, notes: list[str]) -> Indices:
    """A number for each site, and one of their own for patients whose site is unknown."""
    sites = _by_patient(cohort, cohort.sites(), patients)
    # Sites that share a patient must stay together.
    joined = DisjointSets[str]()
    for own in sites:
        joined.join(own)
    known = sorted({joined.root(own[0]) for own in sites if own})
    numbers = {site: len(patients) + number for number, site in enumerate(known)}
    groups = np.array([numbers[joined.root(own[0])] if own else alone for alone, own in enumerate(sites)])
    if len(known) == 1 and len(set(cohort.text("site"))) == 1:
        return np.arange(len(patients))
    if len(set(groups)) < (2 if settings.monte_carlo else settings.folds):
        fewer = f"--folds {len(known)} or " if len(known) > 1 else "another --site-column or "
        raise InputError(
            f"{len(known)} separable sites cannot fill {settings.folds} test sets; give {fewer}--ignore-site"
        )
    if known:
        notes.append(f"Each of the {len(known)} sites is either wholly inside a test set or wholly outside it.")
        if unknown := sum(not own for own in sites):
            notes.append(f"{unknown} patients have no site, so their site may be in both a training and a test set.")
    return groups


def _validation(
    groups: Indices, classes: Indices, test: BoolArray, fraction: float, rng: np.random.Generator, notes: list[str]
) -> BoolArray:
    rest, chosen = np.flatnonzero(~test), np.zeros(len(test), bool)
    if not fraction or len(rest) < 2:
        return chosen
    wanted = min(max(1, fraction * len(test)), len(rest) / 2 if fraction < 0.5 else len(rest) - 1)
    fractions = [1 - wanted / len(rest), wanted / len(rest)]
    picked = rest[stratify_groups(groups[rest], classes[rest], fractions, rng) == 1]
    fits = abs(len(picked) - wanted) <= max(1, wanted / 3) and set(classes[picked]) == set(classes[rest])
    if not fits and len(set(groups[rest])) < len(rest):
        notes.append("Where no whole sites fit the validation set, its patients come from the training sites.")
        picked = rest[stratify_groups(rest, classes[rest], fractions, rng) == 1]
    chosen[picked] = True
    return chosen
