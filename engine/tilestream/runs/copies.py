"""Finds the slides that are copies of each other, by their files, their pixels or their features."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from ..cohorts.patients import DisjointSets
from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError
from ..slides.files import main_file, scene_id
from ..slides.fingerprint import Fingerprint, pixel_fingerprint


class HasFingerprints(Protocol):
    """The part of `Run` that this module needs."""

    def fingerprints(self, record: dict[str, Any], may_read_features: bool = True) -> set[str]: ...


def content_of(record: dict[str, Any]) -> str:
    """Return the fingerprint of a slide's file and scene, or "" if it has none."""
    content = (record["source"] or {}).get("content", "")
    return content and scene_id(content, record.get("scene", 1))


def comparable_fingerprints(slides: Sequence[tuple[HasFingerprints, dict[str, Any]]]) -> dict[str, set[str]]:
    """Return each slide's fingerprints, given its run and its record, for comparing these slides with each other.

    Version 0.3.0 stored no fingerprint of the features. They are read only if another slide could be a copy.
    """
    shapes = Counter(_shape(record) for _, record in slides)
    return {
        record["slide_id"]: run.fingerprints(record, may_read_features=shapes[_shape(record)] > 1)
        for run, record in slides
    }


def file_fingerprints(sources: Sequence[SlideSource]) -> dict[str, set[str]]:
    """Return the hashes of each slide's file and pixels, for slides that are in no run."""
    with ThreadPoolExecutor() as pool:
        return dict(zip((source.id for source in sources), pool.map(fingerprints_of_file, sources), strict=True))


def find_copies(fingerprints: Mapping[str, set[str]]) -> dict[str, str]:
    """Map each copy to its original, which is the first id among the slides that shared fingerprints connect."""
    slides_with = defaultdict(list)
    for slide_id, own in fingerprints.items():
        for fingerprint in own:
            slides_with[fingerprint].append(slide_id)
    groups = DisjointSets[str]()
    for slide_ids in slides_with.values():
        groups.join(slide_ids)
    first_of_group = dict[str, str]()
    originals = {each: first_of_group.setdefault(groups.root(each), each) for each in sorted(fingerprints)}
    return {slide_id: original for slide_id, original in originals.items() if original != slide_id}


def _shape(record: dict[str, Any]) -> tuple[int | None, ...]:
    if "imported_from" in record:  # The slide's size is known for some imports only.
        return (record["tiles"],)
    return record["tiles"], record["width"], record["height"]


def fingerprints_of_file(source: SlideSource) -> set[str]:
    found = set()
    with suppress(SlideError, OSError):  # The job that reads the slide reports why it cannot.
        if main_file(source.path).stat().st_size:
            found.add(scene_id(Fingerprint.of(source.path).content, source.scene))
        with source.open() as slide:
            found.add(pixel_fingerprint(slide))
    return found - {""}
