"""Finds the slides that are copies of each other: by their files, their pixels or their features."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .run import Record, Run


def comparable_fingerprints(slides: Sequence[tuple[Run, Record]]) -> dict[str, set[str]]:
    """Each slide's fingerprints, for comparing these slides with each other.

    Version 0.3.0 stored no fingerprint of the features. They are read only if another slide could be a copy.
    """
    shapes = Counter(_shape(record) for _, record in slides)
    return {
        record["slide_id"]: run.fingerprints(record, may_read_features=shapes[_shape(record)] > 1)
        for run, record in slides
    }


def find_copies(fingerprints: Mapping[str, set[str]]) -> dict[str, str]:
    """Maps each copy to its original, which is the first id among the slides that shared fingerprints connect."""
    parent, first_with = {slide_id: slide_id for slide_id in fingerprints}, dict[str, str]()

    def original(slide_id: str) -> str:
        while parent[slide_id] != slide_id:
            slide_id = parent[slide_id]
        return slide_id

    for slide_id in sorted(fingerprints):
        for fingerprint in fingerprints[slide_id]:
            first, second = sorted([original(first_with.setdefault(fingerprint, slide_id)), original(slide_id)])
            parent[second] = first
    return {slide_id: original(slide_id) for slide_id in parent if parent[slide_id] != slide_id}


def _shape(record: Record) -> tuple[int | None, ...]:
    if "imported_from" in record:  # its size is known for some slides only
        return (record["tiles"],)
    return record["tiles"], record["width"], record["height"]
