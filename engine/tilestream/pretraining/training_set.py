"""The slides that pretraining may see, and whose they are."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ..cohorts.ids import SlideIndex, patient_from_name
from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..cohorts.split_files import load_splits, numbered_split
from ..core.errors import InputError
from ..runs.file_copies import file_fingerprints

_REASONS = {"test": "a test patient's", "val": "a validation patient's", None: "not in the split"}
_COPY = "a copy of a held-out slide"


@dataclass(frozen=True)
class TrainingSet:
    slides: list[SlideSource]
    """Sorted by id, so that batches do not depend on how they were listed."""
    patient_of: dict[str, str]
    """A slide whose patient is unknown stands for one."""
    left_out: dict[str, str]
    """Why, by slide id."""

    def summary(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in Counter(self.left_out.values()).items())


def training_set(slides: Slides, splits: Path | None, number: int, listed_only: bool = False) -> TrainingSet:
    listed = sorted(list_slides(slides), key=lambda slide: slide.id)
    if odd := next((slide for slide in listed if slide.other_patient_id), None):
        raise InputError(f"{odd.id} is listed under {odd.patient_id} and {odd.other_patient_id}; keep one patient")
    patient_of = {slide.id: slide.patient_id or patient_from_name(slide.id) for slide in listed}
    if not splits:
        return TrainingSet(listed, patient_of, {})
    choices = load_splits(splits, {slide.id: slide.patient_id for slide in listed if slide.patient_id})
    split, left_out = numbered_split(choices, number, splits), dict[str, str]()
    index, used = SlideIndex(split.patient_of), SlideIndex(split.slides["train"])
    for slide in listed:
        # Where the split and the slide list disagree on a slide's patient, either can hold it out.
        parts = {split.part_of(slide.id, slide.patient_id), split.part_of_patient(slide.patient_id)} - {None}
        if parts != {"train"}:
            left_out[slide.id] = _REASONS[min(parts - {"train"}, default=None, key=str)]
        elif listed_only and not used.find(slide.id):
            left_out[slide.id] = _REASONS[None]
        patient_of[slide.id] = next((split.patient_of[each] for each in index.find(slide.id)), patient_of[slide.id])
    held_out = [slide for slide in listed if left_out.get(slide.id, _REASONS[None]) != _REASONS[None]]
    left_out |= dict.fromkeys(_copies([slide for slide in listed if slide.id not in left_out], held_out), _COPY)
    if not (kept := [slide for slide in listed if slide.id not in left_out]):
        raise InputError(f"none of these slides is a training patient's in {splits}; check that their ids match")
    return TrainingSet(kept, patient_of, left_out)


def _copies(slides: list[SlideSource], originals: list[SlideSource]) -> list[str]:
    if not originals:
        return []
    held_out = set[str]().union(*file_fingerprints(originals).values())
    return [slide_id for slide_id, own in file_fingerprints(slides).items() if not own.isdisjoint(held_out)]
