"""Decides, for each slide given to a job, whether the run already holds it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError, one_line
from ..runs.run import FIRST_DETECTOR, Record, Run
from ..runs.tile_lists import TileLists
from ..runs.writer import id_conflict_message
from ..slides.files import real_name, slide_id, without_extension
from ..slides.fingerprint import Fingerprint, pixel_fingerprint, structure_fingerprint
from ..slides.formats.dicom.series import named_instances, series_files
from ..slides.slide import MPP_FROM_OPTION, MPP_GIVEN, Slide
from ..storage.urls import Location, StoreError, Url, locate
from ..stream.slide_report import SlideReport
from ..tiling.regions.regions import RegionSelector
from ..tiling.settings import TileSettings
from . import version_0_3
from .recorded import RecordedSlides
from .timeouts import map_with_timeout

_OUTLINE_SETTINGS = ("masks", "annotations", "classes", "exclude_classes", "frame")
_THREADS_FOR_FILES, _THREADS_FOR_URLS = 16, 64


@dataclass(frozen=True)
class ResumeState:
    """What a job knows about one slide before it is processed, and what it must do with it in one run."""

    source: SlideSource
    fingerprint: Fingerprint | None = None
    """None if the file cannot be read."""
    selection: str = ""
    """A fingerprint of its masks, annotations and tile lists."""
    selection_error: str = ""
    """Why `selection` could not be computed."""
    seen_by_filter: bool = False
    """Whether `--coords-from` gives tiles that a filter chose after learning from this slide's patient."""
    record: Record | None = None
    """The slide's record in the run, if that result stays."""
    updates: Record = field(default_factory=dict)
    """New values for fields of `record`, such as the path of a slide that has moved."""
    refusal: str = ""
    """Why the slide fails without being processed."""
    failed_before: bool = False
    redo_reason: str = ""
    """Why a slide that was finished is processed again."""
    obsolete: Record | None = None
    """A record to take out of the run first, because it is wrong or has an old id."""
    failed_instances: tuple[Record, ...] = ()
    """The failures of a DICOM series' other files, each of which counted as a slide while it could not be read."""
    is_other_slide: bool = False
    """Whether the run's result under this id is from a different slide. That result must not be deleted."""
    most_damaged_tiles: int | None = None
    """A new result with more damaged tiles than this must not replace the earlier one."""

    @property
    def slide_id(self) -> str:
        """A result that stays keeps its id, even if its file would get another one today."""
        return self.record["slide_id"] if self.record else self.source.id

    def record_of(self, report: SlideReport, precision: str | None) -> Record:
        own = {"selection": self.selection, "precision": precision}
        return asdict(report) | self.origin() | own | {"seen_by_filter": report.seen_by_filter or self.seen_by_filter}

    def origin(self) -> Record:
        return {
            "path": str(self.source.path.absolute()),
            "scene": self.source.scene,
            "source": self.fingerprint and asdict(self.fingerprint),
        } | ({"scene_count": self.source.scene_count} if self.source.scene_count else {})


class _Match(Enum):
    """How a file relates to the one that a record came from."""

    SAME_FILE = auto()
    EDITED = auto()
    """It is the same slide, but the file was edited or repaired."""
    REPLACED = auto()
    """It is at the same path, and cannot be shown to be the same slide."""
    UNRELATED = auto()


def fingerprint_slides(
    sources: list[SlideSource],
    regions: RegionSelector,
    tile_lists: TileLists | None,
    timeout: float,
    recorded: RecordedSlides | None = None,
) -> list[ResumeState]:
    """Fingerprint each slide's file, masks, annotations and tile list."""

    def fingerprint(state: ResumeState) -> ResumeState:
        if state.source.refusal and isinstance(state.source.path, Url):
            return replace(state, refusal=state.source.refusal)
        try:
            found = (recorded and recorded.fingerprint(state.source)) or Fingerprint.of(state.source.path)
            state = replace(state, fingerprint=found)
        except StoreError as error:
            return replace(state, refusal=str(error))
        except OSError:
            pass  # Opening the slide names the cause.
        try:
            listed = tile_lists.fingerprint(state.source.id) if tile_lists else ""
            is_seen = bool(tile_lists and tile_lists.seen_by_filter(state.source.id))
            return replace(state, selection=regions.fingerprint(state.source.id) + listed, seen_by_filter=is_seen)
        except (SlideError, OSError) as error:
            return replace(state, selection_error=one_line(error))

    return _for_each(fingerprint, [ResumeState(source) for source in sources], timeout)


def compare_with_run(
    states: list[ResumeState], run: Run, tiles: TileSettings, redo: bool, timeout: float
) -> list[ResumeState]:
    """Decide for each fingerprinted slide whether it is kept, refused or processed."""
    selected = run.select(**{name: getattr(tiles, name) for name in _OUTLINE_SETTINGS})
    return _for_each(
        partial(_decide, run=run, selected=selected, slide_mpp=tiles.slide_mpp, redo=redo), states, timeout
    )


def slide_fingerprints(slide: Slide, level: int | None) -> Record:
    """Return the fields of a record that need an open slide. `level` is the one that the tiles were read from."""
    return {
        "structure_fingerprint": structure_fingerprint(slide, level or 0),
        "pixel_fingerprint": pixel_fingerprint(slide),
    }


def _for_each(
    function: Callable[[ResumeState], ResumeState], states: list[ResumeState], timeout: float
) -> list[ResumeState]:
    refusal = f"reading it has hung for {timeout:g} s (--timeout); check its storage"
    threads = _THREADS_FOR_URLS if any(isinstance(each.source.path, Url) for each in states) else _THREADS_FOR_FILES
    return map_with_timeout(function, states, timeout, partial(replace, refusal=refusal), threads)


def _decide(state: ResumeState, run: Run, selected: Run, slide_mpp: float | None, redo: bool) -> ResumeState:
    source = state.source
    if state.fingerprint and state.fingerprint.series:
        state = replace(state, failed_instances=_failed_instances(source, run))
    record = run.record(source.id)
    if record is None or record["status"] == "failed":
        content = state.fingerprint.content if state.fingerprint else None
        old = version_0_3.record_under_old_id(run, source, content)
        if old is None or old["status"] == "failed":
            refusal = state.refusal or run.id_fault(source.id)
            return replace(state, failed_before=record is not None, refusal=refusal, obsolete=old)
        record = old
    state = replace(state, failed_before=bool(record.get("last_failure")))
    try:
        state = _decide_for_finished(state, record, run, selected, slide_mpp, redo)
    except (SlideError, OSError) as error:
        return replace(state, record=record, refusal=one_line(error))
    # A slide that is processed again gets its new id, so the old one must leave the run.
    return replace(state, obsolete=record) if state.redo_reason and record["slide_id"] != source.id else state


def _failed_instances(source: SlideSource, run: Run) -> tuple[Record, ...]:
    path = source.path
    instances: Sequence[Location] = named_instances(path) if isinstance(path, Url) else series_files(path)
    ids = {without_extension(each.name) for each in instances} | {*map(slide_id, instances)}
    records = filter(None, map(run.record, ids - {source.id}))
    failed = [record for record in records if record["status"] == "failed" and record["path"]]
    return tuple(record for record in failed if real_name(locate(record["path"])) in map(real_name, instances))


def _decide_for_finished(
    state: ResumeState, record: Record, run: Run, selected: Run, slide_mpp: float | None, redo: bool
) -> ResumeState:
    """Raises `SlideError` to refuse the slide, in which case its result stays."""
    if not run.is_whole(record):
        return replace(state, redo_reason="its files in the run are incomplete")
    if refusal := state.source.refusal or state.selection_error or state.refusal:
        raise SlideError(refusal)
    if state.fingerprint is None:
        raise SlideError("cannot open the file; check the path")

    updates: Record = {"last_failure": ""} if state.failed_before else {}
    if version_0_3.needs_check(record) and version_0_3.has_same_file(record, state.source, state.fingerprint.content):
        unchanged = selected if state.selection == record["selection"] else run
        if fault := version_0_3.known_fault(record, state.source, unchanged):
            return replace(state, redo_reason=fault, obsolete=record)
        updates[version_0_3.VERIFIED] = True

    match, new_fields = _compare_file(state, record, slide_mpp)
    if match is _Match.UNRELATED:
        raise SlideError(id_conflict_message(locate(record["path"]), run, record["slide_id"]))
    if redo:
        return replace(state, redo_reason="--redo was given", is_other_slide=match is _Match.REPLACED)
    if match is _Match.REPLACED and record["tiles"]:
        raise SlideError(
            "its file has changed and may now be another slide; restore the file, or give --redo to replace the result"
        )
    if match is not _Match.SAME_FILE:
        return replace(state, redo_reason="its file has changed", most_damaged_tiles=record["damaged_tiles"])
    if reason := _other_change(state, record, run, slide_mpp):
        return replace(state, redo_reason=reason)
    if record["status"] == "empty" and record["tissue_detector"] == FIRST_DETECTOR:
        return replace(state, redo_reason="version 0.3.0 left it empty, and the tissue detector has changed since")
    if state.seen_by_filter and not record.get("seen_by_filter"):
        updates["seen_by_filter"] = True
    if state.source.scene_count not in (None, record.get("scene_count")):
        updates["scene_count"] = state.source.scene_count
    if "feature_summary" not in record:
        updates["feature_summary"] = run.feature_summary(record)
    return replace(state, record=record, updates=updates | new_fields)


def _compare_file(state: ResumeState, record: Record, slide_mpp: float | None) -> tuple[_Match, Record]:
    """Return how the file relates to the record's and, if it is the same file, which fields to update.

    Dates only decide whether the slide must be opened.
    """
    assert state.fingerprint
    source, origin = state.source, state.origin()
    # A record has no source if the file was missing when the job began, and was back when its turn came.
    recorded = record["source"] or {"content": None}
    # This is a subset test because older runs recorded fewer fields.
    if recorded.items() <= origin["source"].items() and str(record["path"]) == origin["path"]:
        return _Match.SAME_FILE, {}

    with source.open(slide_mpp) as slide:
        found = slide_fingerprints(slide, record["level"])
        if "structure_fingerprint" in record:
            has_same_structure = found["structure_fingerprint"] == record["structure_fingerprint"]
        else:
            is_overridden = source.mpp is not None or record["mpp_source"] in (MPP_GIVEN, MPP_FROM_OPTION)
            has_same_mpp = is_overridden or slide.mpp in (None, record["slide_mpp"])
            has_same_structure = has_same_mpp and (slide.width, slide.height) == (record["width"], record["height"])
    if has_same_structure and recorded["content"] == state.fingerprint.content:
        # Damage may have been repaired in a part of the file that was not sampled.
        may_be_repaired = record["damaged_tiles"] and recorded["modified_ns"] != state.fingerprint.modified_ns
        return (_Match.EDITED, {}) if may_be_repaired else (_Match.SAME_FILE, origin | found)
    if found["pixel_fingerprint"] and found["pixel_fingerprint"] == record.get("pixel_fingerprint"):
        return _Match.EDITED, {}
    return _Match.REPLACED if _is_same_place(locate(record["path"]), source.path) else _Match.UNRELATED, {}


def _is_same_place(earlier: Location, path: Location) -> bool:
    # A DICOM series may be named by one of its files or by its folder.
    if isinstance(earlier, Path) and isinstance(path, Path):
        path = path.absolute()
        if earlier.parent == path or path.parent == earlier:
            return True
    return real_name(earlier) == real_name(path)


def _other_change(state: ResumeState, record: Record, run: Run, slide_mpp: float | None) -> str:
    """Return why a slide whose file is unchanged must be processed again, or "" if it need not be."""
    source = state.source
    if run.info["settings"]["images"] and record["tiles"] and not (run.path / "tiles" / record["slide_id"]).is_dir():
        return "its images are missing from the run"
    if state.selection != record["selection"]:
        return "its mask, annotations or tile list have changed"
    stated_mpp = source.mpp or (slide_mpp if record["mpp_source"] == MPP_FROM_OPTION else None)
    if record["mpp_source"] == MPP_GIVEN and source.mpp is None:
        # The override was withdrawn. If the file has no pixel size of its own, the result stays.
        with suppress(SlideError), source.open(slide_mpp) as slide:
            stated_mpp = slide.mpp
    if stated_mpp not in (None, record["slide_mpp"]):
        return f"its pixel size is now {stated_mpp:g} µm/px, and was {record['slide_mpp']:g}"
    return ""
