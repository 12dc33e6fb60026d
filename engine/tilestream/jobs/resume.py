"""Decides, for each slide given to a job, whether the run already holds it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..runs.run import Record, Run
from ..slides.files import Fingerprint
from ..slides.slide import FILLED_IN


@dataclass(frozen=True)
class Standing:
    source: SlideSource
    fingerprint: Fingerprint | None
    record: Record | None = None
    """What the run holds under this id, if that is to stay."""
    refusal: str = ""
    """Why the slide is turned away although `record` stays."""


def standing(source: SlideSource, run: Run, slide_mpp: float | None) -> Standing:
    try:
        fingerprint = Fingerprint.of(source.path)
    except OSError:
        fingerprint = None
    record = run.record(source.id)
    if record is None or record["status"] == "failed" or not _has_files(run, record):
        return Standing(source, fingerprint)

    # Finished work is never given up for a slide that cannot be shown to be its successor.
    earlier = Path(record["path"])
    if source.clash:
        return Standing(source, fingerprint, record, source.clash)
    if fingerprint is None:
        return Standing(source, None, record, "cannot open the file, so its earlier result stays; check the path")
    if fingerprint.content != record["source"]["content"] and earlier.exists() and not earlier.samefile(source.path):
        return Standing(source, fingerprint, record, f"the run has this id from {earlier}; rename one of the files")

    stated_mpp = source.mpp or (slide_mpp if record["mpp_source"] == FILLED_IN else None)
    is_same = asdict(fingerprint) == record["source"] and stated_mpp in (None, record["slide_mpp"])
    return Standing(source, fingerprint, record if is_same else None)


def _has_files(run: Run, record: Record) -> bool:
    wants_images = run.info["settings"]["images"] and record["tiles"]
    return run.is_whole(record) and (not wants_images or (run.path / "tiles" / record["slide_id"]).is_dir())
