"""Decides, for each slide given to a job, whether the run already holds it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..errors import SlideError
from ..runs.run import Record, Run
from ..slides.fingerprint import Fingerprint
from ..slides.slide import FILLED_IN, GIVEN
from ..slides.urls import Location, locate
from ..stream.report import SlideReport


@dataclass(frozen=True)
class Standing:
    source: SlideSource
    fingerprint: Fingerprint | None
    selection: str
    """A fingerprint of its masks, annotations and tile lists."""
    record: Record | None = None
    """What the run holds under this id, if that is to stay."""
    refusal: str = ""
    """Why the slide is turned away."""
    lacking: str = ""
    """Why `selection` is unknown."""
    failed_before: bool = False

    def record_of(self, report: SlideReport, precision: str | None) -> Record:
        return asdict(report) | {
            "path": str(self.source.path.absolute()),
            "source": self.fingerprint and asdict(self.fingerprint),
            "selection": self.selection,
            "precision": precision,
        }


def standing(seen: Standing, run: Run, slide_mpp: float | None) -> Standing:
    """What a survey has `seen` of a slide, with the run's `record` if that is to stay."""
    source, fingerprint, record = seen.source, seen.fingerprint, run.record(seen.source.id)
    if record is None or record["status"] == "failed" or not _has_files(run, record):
        return replace(seen, failed_before=record is not None and record["status"] == "failed")

    def verdict(record: Record | None, refusal: str = "") -> Standing:
        return replace(seen, record=record, refusal=refusal)

    # Finished work is never given up for a slide that cannot be shown to be its successor.
    earlier = locate(record["path"])
    if refusal := source.clash or seen.lacking or seen.refusal:
        return verdict(record, refusal)
    if fingerprint is None:
        return verdict(record, "cannot open the file, so its earlier result stays; check the path")
    recorded = record["source"] or {"content": None}  # the file came back between the survey and its turn
    if fingerprint.content != recorded["content"] and _is_another(earlier, source.path):
        return verdict(record, f"the run has this id from {earlier}; rename one of the files")

    stated_mpp = source.mpp or (slide_mpp if record["mpp_source"] == FILLED_IN else None)
    if record["mpp_source"] == GIVEN and source.mpp is None:
        # The override was withdrawn. Without another pixel size, the result stays.
        with suppress(SlideError), source.open(slide_mpp) as slide:
            stated_mpp = slide.mpp
    is_same = (
        recorded.items() <= asdict(fingerprint).items()  # older runs recorded fewer fields
        and seen.selection == record["selection"]
        and stated_mpp in (None, record["slide_mpp"])
    )
    return verdict(record if is_same else None)


def _is_another(earlier: Location, path: Location) -> bool:
    if isinstance(earlier, Path) and isinstance(path, Path):
        return earlier.exists() and not earlier.samefile(path)
    return earlier != path and earlier.exists()


def _has_files(run: Run, record: Record) -> bool:
    wants_images = run.info["settings"]["images"] and record["tiles"]
    return run.is_whole(record) and (not wants_images or (run.path / "tiles" / record["slide_id"]).is_dir())
