"""Chooses the slides that pretraining may use, and finds their patients."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..cohorts.ids import SlideIndex, patient_from_name
from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..cohorts.split_files import load_splits, numbered_split
from ..core.errors import InputError
from ..core.prefetch import prefetch
from ..core.settings import StrPath
from ..runs.copies import fingerprints_of_file
from ..runs.decisions import REJECTED
from ..stream.hung_slides import HungSlides

_HELD_OUT = {"test": "from a test patient", "val": "from a validation patient"}
_NOT_IN_SPLIT, _COPY = "not in the split", "a copy of a held-out slide"
_SLIDES_AT_ONCE = 16


@dataclass(frozen=True)
class TrainingSet:
    slides: list[SlideSource]
    """They are sorted by id, so that the batches do not depend on the order in which they were listed."""
    patient_of: dict[str, str]
    """A slide whose patient is unknown counts as a patient of its own."""
    left_out: dict[str, str]
    """The reason for each slide id."""

    def summary(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in Counter(self.left_out.values()).items())

    def changed_by(self, rejected: Collection[str]) -> set[str]:
        """The slides that would leave or join the set if these were the rejected ones."""
        left_out = {slide_id for slide_id, reason in self.left_out.items() if reason == REJECTED}
        return {slide.id for slide in self.slides}.intersection(rejected) | left_out.difference(rejected)


def training_set(
    slides: Slides, splits: StrPath | None, number: int, listed_only: bool = False, rejected: Collection[str] = ()
) -> TrainingSet:
    chosen = _of_split(slides, splits, number, listed_only)
    left_out = {slide.id: REJECTED for slide in chosen.slides if slide.id in rejected}
    if not (kept := [slide for slide in chosen.slides if slide.id not in left_out]):
        raise InputError(f"every training slide is rejected, such as {min(left_out)}; accept some in `tilestream view`")
    return TrainingSet(kept, chosen.patient_of, chosen.left_out | left_out)


def _of_split(slides: Slides, splits: StrPath | None, number: int, listed_only: bool) -> TrainingSet:
    listed = sorted(list_slides(slides), key=lambda slide: slide.id)
    for slide in listed:
        if slide.other_patient_id:
            patients = f"{slide.patient_id} and {slide.other_patient_id}"
            raise InputError(f"{slide.id} is listed under {patients}; keep one patient")
    patient_of = {slide.id: slide.patient_id or patient_from_name(slide.id) for slide in listed}
    if not splits:
        return TrainingSet(listed, patient_of, {})
    choices = load_splits(Path(splits), {slide.id: slide.patient_id for slide in listed if slide.patient_id})
    split, left_out = numbered_split(choices, number, Path(splits)), dict[str, str]()
    index, used = SlideIndex(split.patient_of), SlideIndex(split.slides["train"])
    for slide in listed:
        # If the split and the slide list disagree about a slide's patient, either of them can hold it out.
        parts = {split.part_of(slide.id, slide.patient_id), split.part_of_patient(slide.patient_id)} - {None}
        if held_out_in := [part for part in _HELD_OUT if part in parts]:
            left_out[slide.id] = _HELD_OUT[held_out_in[0]]
        elif "train" not in parts or (listed_only and not used.find(slide.id)):
            left_out[slide.id] = _NOT_IN_SPLIT
        patient_of[slide.id] = next((split.patient_of[each] for each in index.find(slide.id)), patient_of[slide.id])
    held_out = [slide for slide in listed if left_out.get(slide.id) in _HELD_OUT.values()]
    left_out |= dict.fromkeys(_copies([slide for slide in listed if slide.id not in left_out], held_out), _COPY)
    if not (kept := [slide for slide in listed if slide.id not in left_out]):
        raise InputError(f"none of these slides belongs to a training patient in {splits}; check that their ids match")
    return TrainingSet(kept, patient_of, left_out)


def _copies(slides: list[SlideSource], originals: list[SlideSource]) -> list[str]:
    if not originals:
        return []
    held_out = set[str]().union(*_fingerprints(originals))
    return [slide.id for slide, own in zip(slides, _fingerprints(slides), strict=True) if not own.isdisjoint(held_out)]


def _fingerprints(slides: list[SlideSource]) -> list[set[str]]:
    """A slide that hangs stops the job before it starts. Going on without its fingerprints could leak a test slide."""
    hung = HungSlides(slides, lambda _: None)

    def read(number: int, slide: SlideSource) -> set[str]:
        found = hung.plan(number, partial(fingerprints_of_file, slide), slide.open)
        if found is None:
            cause = f"reading {slide.id} hangs, so copies of held-out slides cannot be found"
            raise InputError(f"{cause}; check its storage, or leave it out")
        return found

    return list(prefetch(read, slides, _SLIDES_AT_ONCE))
