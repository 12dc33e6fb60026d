"""Decides, for each slide given to a job, whether the run already holds it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError, one_line
from ..runs.run import Record, Run
from ..runs.writer import id_conflict_message
from ..slides.files import real_name
from ..slides.fingerprint import Fingerprint, pixel_fingerprint, structure_fingerprint
from ..slides.slide import MPP_FROM_OPTION, MPP_GIVEN, Slide
from ..storage.urls import Location, locate
from ..stream.slide_report import SlideReport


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
    redo_reason: str = ""
    """Why a slide that was finished is processed again."""
    most_damaged_tiles: int | None = None
    """A new result with more damaged tiles than this must not replace the earlier one."""
    updates: Record = field(default_factory=dict)
    """Fields of `record` that are out of date, such as the path of a slide that has moved."""

    def record_of(self, report: SlideReport, precision: str | None) -> Record:
        return asdict(report) | self.origin() | {"selection": self.selection, "precision": precision}

    def origin(self) -> Record:
        return {
            "path": str(self.source.path.absolute()),
            "scene": self.source.scene,
            "source": self.fingerprint and asdict(self.fingerprint),
        }


def slide_fingerprints(slide: Slide, level: int | None) -> Record:
    """The fields of a record that take an open slide. `level` is the one that the tiles were read from."""
    return {
        "structure_fingerprint": structure_fingerprint(slide, level or 0),
        "pixel_fingerprint": pixel_fingerprint(slide),
    }


def standing(seen: Standing, run: Run, slide_mpp: float | None, redo: bool = False) -> Standing:
    """What a survey has `seen` of a slide, with the run's `record` if that is to stay."""
    source, record = seen.source, run.record(seen.source.id)
    if record is None or record["status"] == "failed":
        return replace(seen, failed_before=record is not None, refusal=seen.refusal or run.id_fault(source.id))
    seen = replace(seen, failed_before=bool(record.get("last_failure")))
    if not run.is_whole(record):
        return replace(seen, redo_reason="its files in the run are incomplete")

    # Finished work is never given up for a slide that cannot be shown to be its successor.
    if refusal := source.clash or seen.lacking or seen.refusal:
        return replace(seen, record=record, refusal=refusal)
    if seen.fingerprint is None:
        return replace(seen, record=record, refusal="cannot open the file; check the path")
    try:
        is_same_file, updates = _compare_file(seen, record, run, slide_mpp)
    except (SlideError, OSError) as error:
        return replace(seen, record=record, refusal=one_line(error))

    if redo:
        return replace(seen, redo_reason="--redo was given")
    if not is_same_file:
        return replace(seen, redo_reason="its file has changed", most_damaged_tiles=record["damaged_tiles"])
    if reason := _other_change(seen, record, run, slide_mpp):
        return replace(seen, redo_reason=reason)
    return replace(seen, record=record, updates=updates | ({"last_failure": ""} if seen.failed_before else {}))


def _compare_file(seen: Standing, record: Record, run: Run, slide_mpp: float | None) -> tuple[bool, Record]:
    """Whether the file is the one that the record came from, and if so which fields to update.

    Raises `SlideError` for another slide with the same id. Dates only decide whether the slide must be opened.
    """
    assert seen.fingerprint
    source, origin = seen.source, seen.origin()
    recorded = record["source"] or {"content": None}  # the file came back between the survey and its turn
    # Older runs recorded fewer fields.
    if recorded.items() <= origin["source"].items() and str(record["path"]) == origin["path"]:
        return True, {}

    earlier, has_same_samples = locate(record["path"]), recorded["content"] == seen.fingerprint.content
    is_in_place = _is_same_place(earlier, source.path)
    if is_in_place and not has_same_samples:
        return False, {}
    with source.open(slide_mpp) as slide:
        found = slide_fingerprints(slide, record["level"])
        if "structure_fingerprint" in record:
            has_same_structure = found["structure_fingerprint"] == record["structure_fingerprint"]
        else:
            stated = (
                slide.mpp if source.mpp is None and record["mpp_source"] not in (MPP_GIVEN, MPP_FROM_OPTION) else None
            )
            has_same_size = (slide.width, slide.height) == (record["width"], record["height"])
            has_same_structure = has_same_size and stated in (None, record["slide_mpp"])
    if has_same_samples and has_same_structure:
        # Damage may have been repaired where nothing was sampled.
        may_be_repaired = record["damaged_tiles"] and recorded["modified_ns"] != seen.fingerprint.modified_ns
        return not may_be_repaired, origin | found
    has_same_pixels = found["pixel_fingerprint"] and found["pixel_fingerprint"] == record.get("pixel_fingerprint")
    if is_in_place or has_same_pixels:
        return False, {}
    raise SlideError(id_conflict_message(earlier, run, source.id))


def _is_same_place(earlier: Location, path: Location) -> bool:
    # A DICOM series may be named by one of its files or by its folder.
    if (
        isinstance(earlier, Path)
        and isinstance(path, Path)
        and (earlier.parent == path.absolute() or path.absolute().parent == earlier)
    ):
        return True
    return real_name(earlier) == real_name(path)


def _other_change(seen: Standing, record: Record, run: Run, slide_mpp: float | None) -> str:
    """Why a slide whose file is unchanged must be processed again, if it must."""
    source = seen.source
    if run.info["settings"]["images"] and record["tiles"] and not (run.path / "tiles" / source.id).is_dir():
        return "its images are missing from the run"
    if seen.selection != record["selection"]:
        return "its mask, annotations or tile list have changed"
    stated_mpp = source.mpp or (slide_mpp if record["mpp_source"] == MPP_FROM_OPTION else None)
    if record["mpp_source"] == MPP_GIVEN and source.mpp is None:
        # The override was withdrawn. Without another pixel size, the result stays.
        with suppress(SlideError), source.open(slide_mpp) as slide:
            stated_mpp = slide.mpp
    if stated_mpp not in (None, record["slide_mpp"]):
        return f"its pixel size is now {stated_mpp:g} µm/px, and was {record['slide_mpp']:g}"
    return ""
