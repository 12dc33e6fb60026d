"""Fingerprints of slides that are in no run, in the form that runs store."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError
from ..slides.fingerprint import Fingerprint, pixel_fingerprint
from .run import content_of


def file_fingerprints(sources: Sequence[SlideSource]) -> dict[str, set[str]]:
    """The hashes of each slide's file and pixels, for slides that are in no run."""
    with ThreadPoolExecutor() as pool:
        return dict(zip((source.id for source in sources), pool.map(_of_file, sources), strict=True))


def _of_file(source: SlideSource) -> set[str]:
    found = set()
    with suppress(SlideError, OSError):  # The job that reads the slide reports why it cannot.
        if source.path.stat().st_size:
            found.add(content_of({"source": {"content": Fingerprint.of(source.path).content}, "scene": source.scene}))
        with source.open() as slide:
            found.add(pixel_fingerprint(slide))
    return found - {""}
