"""`import`, `select` and `export`: the jobs that work on stored features and read no pixels."""

import errno
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex
from ...cohorts.slide_list import SlideSource, list_slides
from ...core.arrays import Arrays
from ...core.atomic_writes import replace_file, to_json
from ...core.errors import InputError, SlideError
from ...slides.fingerprint import Fingerprint
from ...slides.slide import MPP_FROM_OPTION
from ...stream.slide_report import SlideReport
from ...tiling.settings import RegionSettings
from ..copies import content_of
from ..progress import ExportResult, JobCounts, JobProgress, WrittenRun
from ..related import connect_runs
from ..run import NO_LEVEL0, Record, Run, join_notes, missing_focus
from ..settings import ExportConfig, ImportConfig, SelectConfig
from ..signature import UNKNOWN_ENCODER
from ..stored_vectors import find_stored, vectors_by_slide
from ..tile_lists import check_extent
from ..writer import RunWriter, id_conflict_message
from .exporters import LAYOUTS, Bag, Files, stamp_vector, trident_vector
from .importers import ToolFolder, ToolTiles, read_features, read_tiles


def import_features(config: ImportConfig) -> WrittenRun:
    out, tool_folder = Path(config.out), ToolFolder(Path(config.folder), with_features=True)
    files = tool_folder.files
    sources = {source.id: source for source in list_slides(config.slides)} if config.slides is not None else {}
    index = SlideIndex(sources)
    example, width = _first_readable(files.values())
    if example.tool == "clam" and not (config.slide_mpp or config.mpp or sources):
        raise InputError("CLAM's files have no pixel size; give the slides' with --slide-mpp, or give --slides")
    encoder = {"name": config.encoder or example.encoder, "width": width}
    folders = sorted({file.parent for file in files.values()})
    if encoder["name"] == UNKNOWN_ENCODER and len(folders) > 1:
        raise InputError(
            f"the files in {folders[0]} and {folders[1]} do not name their encoder, and may be from two; "
            "give --encoder NAME if they are from one, or import each folder into its own run"
        )
    if (out / "run.json").exists():
        _check_unnamed_run(Run(out), files, encoder)
    writer = RunWriter(out, {"imported": example.tool, "size": example.size or config.size, "images": None}, encoder)

    def import_slide(report: SlideReport) -> None:
        path = files[report.slide_id].absolute()
        record: Record = {"path": None, "imported_from": str(path), "source": None}
        try:
            if fault := writer.run.id_fault(report.slide_id, ".zarr"):
                raise SlideError(fault)
            tiles = tool_folder.tiles(path)
            features = read_features(tiles) if len(tiles.coords) else np.empty((0, width), np.float16)
            if len(features) and (features.shape[1], tiles.encoder) != (width, example.encoder):
                raise SlideError(f"{path} is from another encoder than {example.path}; import them into separate runs")
            fingerprint = Fingerprint.of(path)
            earlier = writer.finished_record(report.slide_id)
            has_changed = earlier is not None and content_of(earlier) != fingerprint.content
            if earlier and has_changed:
                if Path(earlier["imported_from"]).resolve() != path.resolve():
                    raise SlideError(id_conflict_message(Path(earlier["imported_from"]), writer.run, report.slide_id))
                report.notes = "imported again because its file has changed; any earlier features are in replaced-N"
            source = next((sources[name] for name in index.find(report.slide_id)), None)
            if sources and not source:
                report.notes = join_notes(report.notes, "it is not among --slides")
            coords = _fill_geometry(tiles, source, config, report)
        except SlideError as error:
            writer.store(asdict(report) | record | {"status": "failed", "reason": str(error)})
            raise
        record |= {"path": source and str(source.path.absolute()), "source": asdict(fingerprint)}
        _set_tile_count(report, len(coords), "the file holds no tiles")
        writer.store(asdict(report) | record, has_changed, coords=coords, features=features)

    return WrittenRun({out: _for_each(files, import_slide, writer)})


def _check_unnamed_run(run: Run, files: dict[str, Path], encoder: dict[str, Any]) -> None:
    """Refuse to add to a run of an unnamed encoder, unless the folder still holds all of that run's files.

    Only then is the folder known to come from the same encoder, and it may give that encoder a name.
    """
    if (run.info["encoder"] or {}).get("name") != UNKNOWN_ENCODER:
        return
    is_identical = [
        record["slide_id"] in files and Fingerprint.of(files[record["slide_id"]]).content == content_of(record)
        for record in run.each_record()
        if record["status"] == "done"
    ]
    if not all(is_identical):
        raise InputError(
            f"{run.path} holds features of an unnamed encoder, and these may be from another; "
            "first import its own files again with --encoder NAME, or choose another --out"
        )
    if is_identical and encoder["name"] != UNKNOWN_ENCODER:
        replace_file(run.path / "run.json", to_json(run.info | {"encoder": run.encoder | {"name": encoder["name"]}}))


def select(config: SelectConfig) -> WrittenRun:
    path, out, regions = Path(config.run), Path(config.out), config.part(RegionSettings)
    in_regions = Run(path).select(**vars(regions))
    run, records = in_regions.select(min_focus=config.min_focus), in_regions.records()
    if out.resolve() == path.resolve():
        raise InputError("select does not change the run that it reads; choose another --out")
    # The regions that chose the run's tiles still apply to these, and a model that is trained on them needs to know.
    # A selection of version 0.3.0, which has no `min_focus`, stored only its own regions, and must still resume.
    is_old = (out / "run.json").is_file() and "min_focus" not in Run(out).info["settings"]
    earlier = {} if is_old else run.info["settings"]
    chosen = {name: value or earlier.get(name) for name, value in regions.stored().items()}
    settings = run.info["settings"] | chosen | {"images": None, "selected_from": str(path.resolve())}
    settings["min_focus"] = max(config.min_focus or 0, settings.get("min_focus") or 0) or None
    done = [record for record in records if record["status"] == "done"]
    if config.min_focus and done and all(map(missing_focus, done)):
        raise InputError(f"--min-focus cannot be used on {path}: {done[0]['slide_id']} {missing_focus(done[0])}")
    writer = RunWriter(out, settings, run.info["encoder"])
    connect_runs([out], None, config.keep, path)

    def select_slide(report: SlideReport) -> None:
        record = run.record(report.slide_id) or {}
        try:
            arrays = _selected(run, report)
            if not missing_focus(record):
                arrays["focus"] = run.focus(report.slide_id)[:, None]
            blurred = in_regions.count_tiles(report.slide_id) - report.tiles if config.min_focus else 0
        except SlideError as error:
            writer.store(record | {"status": "failed", "reason": str(error), "tiles": 0})
            raise
        changes = {name: getattr(report, name) for name in ("status", "reason", "tiles")}
        changes["unselected_tiles"] = record["unselected_tiles"] + record["tiles"] - report.tiles - blurred
        if blurred:
            changes["blurred_tiles"] = record["blurred_tiles"] + blurred
        changes["seen_by_filter"] = run.seen_by_filter(report.slide_id)
        writer.store(record | changes | {"notes": join_notes(record["notes"], report.notes)}, False, **arrays)

    return WrittenRun({out: _for_each([record["slide_id"] for record in records], select_slide, writer)})


def export(config: ExportConfig) -> ExportResult:
    path, out, tool = Path(config.run), Path(config.out), config.format
    run = Run(path).select(**vars(config.part(RegionSettings)))
    encoder = run.info["encoder"]
    if tool == "stamp" and not encoder:
        raise InputError(f"{path} holds no features, and STAMP has no file for tiles alone; run `tilestream embed`")

    if config.method and config.by_patient:
        return _export_patients(run, config.method, out, config.overwrite)
    slide_ids, rejected = [record["slide_id"] for record in run.records()], run.to_leave_out()
    to_files = _vector_layout(run, config.method, tool, slide_ids) if config.method else LAYOUTS[tool]

    def files_of(report: SlideReport) -> Files:
        arrays = _selected(run, report, feature_rows=slice(0 if config.method else None))
        record = run.usable_record(report.slide_id) | {"seen_by_filter": run.seen_by_filter(report.slide_id)}
        name, pooling = (encoder["name"], encoder.get("pooling")) if encoder else ("", None)
        return to_files(Bag(record, run.info["settings"], name, arrays["coords"], arrays.get("features"), pooling))

    def export_slide(report: SlideReport) -> None:
        _write_files(out, files_of(report), config.overwrite, is_empty=not report.tiles)

    for slide_id in rejected:
        try:
            earlier = files_of(SlideReport(slide_id))
        except SlideError:  # A slide that cannot be exported has no files to remove.
            continue
        _write_files(out, earlier, config.overwrite, is_empty=True)
    return ExportResult(out, _for_each([each for each in slide_ids if each not in rejected], export_slide), rejected)


def _vector_layout(run: Run, method: str, tool: str, slide_ids: list[str]) -> Callable[[Bag], Files]:
    """Return a function that gives the file with a slide's vector."""
    width = run.encoder["width"]  # This refuses a run without features.
    method, vectors = vectors_by_slide(run, method, slide_ids)
    name = _exported_name(method)

    def to_files(bag: Bag) -> Files:
        slide_id = bag.record["slide_id"]
        if isinstance(vector := vectors[slide_id], SlideError):
            if len(bag.coords) and slide_id not in run.to_leave_out():
                raise vector
            # The file of an empty or rejected slide is only named, so that an earlier one can be removed.
            vector = np.zeros(width, np.float32)
        return trident_vector(bag, name, vector) if tool == "trident" else stamp_vector(slide_id, "slide", name, vector)

    return to_files


def _export_patients(run: Run, method: str, out: Path, overwrite: bool) -> ExportResult:
    stored = find_stored(run, method, by_patient=True)
    vectors = dict(zip(stored.patient_ids, stored.patient_vectors, strict=True))

    def export_patient(report: SlideReport) -> None:
        patient = report.slide_id
        if "/" in patient or "\0" in patient:
            raise SlideError("this patient's id cannot be the name of a file; change it in the table")
        _write_files(out, stamp_vector(patient, "patient", _exported_name(stored.method), vectors[patient]), overwrite)
        report.reason = "one vector"

    return ExportResult(out, _for_each(vectors, export_patient), run.to_leave_out())


def _exported_name(method: str) -> str:
    """A function's vectors are named after it, without its file or the digest of its code."""
    return method.rpartition(":")[2].partition("@")[0]


def _write_files(out: Path, contents: Files, overwrite: bool, is_empty: bool = False) -> None:
    files = {out / name: data for name, data in contents.items()}
    for file, data in files.items():
        if not overwrite and file.exists() and file.read_bytes() != data:
            raise SlideError(f"{file} exists and differs; choose another --out, or give --overwrite")
    for file, data in files.items():
        if is_empty:  # Otherwise a model would be trained on the tiles of an earlier export.
            file.unlink(missing_ok=True)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(file, data)


def _for_each(
    slide_ids: Collection[str], work: Callable[[SlideReport], None], writer: RunWriter | None = None
) -> JobCounts:
    counts, progress, started = JobCounts(), JobProgress(quiet=False), time.perf_counter()
    try:
        for slide_id in slide_ids:
            report = SlideReport(slide_id)
            try:
                work(report)
            except SlideError as error:
                report.fail(str(error).removeprefix(f"{slide_id} failed: "))
                report.tiles = 0
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                report.fail("its id is too long for the name of a file; give the slide a shorter name")
                report.tiles = 0
            counts.add(report)
            progress.print_slide(report)
    finally:
        if writer:
            flags = writer.write_table()
            counts.flags = {slide_id: flags.get(slide_id, []) for slide_id in slide_ids}
    counts.seconds = time.perf_counter() - started
    return counts


def _selected(run: Run, report: SlideReport, feature_rows: slice = slice(None)) -> Arrays:
    rows, tiles = run.selection(report.slide_id)
    report.notes = "; ".join(tiles.notes)
    _set_tile_count(report, len(rows), tiles.emptied_by or run.usable_record(report.slide_id)["reason"])
    features = {"features": run.features(report.slide_id, feature_rows)} if run.info["encoder"] else {}
    return {"coords": tiles.coords} | features


def _set_tile_count(report: SlideReport, tiles: int, if_none: str) -> None:
    report.tiles = tiles
    if not tiles:
        report.status, report.reason = "empty", if_none


def _first_readable(paths: Iterable[Path]) -> tuple[ToolTiles, int]:
    """Return the first file that has tiles, which shows the tool and the features' width."""
    faults = []
    for path in paths:
        try:
            tiles = read_tiles(path)
            if len(tiles.coords):
                return tiles, read_features(tiles).shape[1]
        except SlideError as error:
            faults.append(str(error))
    raise InputError(faults[0] if faults else "every file is empty; check the folder")


def _fill_geometry(
    tiles: ToolTiles, source: SlideSource | None, config: ImportConfig, report: SlideReport
) -> NDArray[np.int64]:
    """Fill in the slide's geometry from the best that is known, and return level-0 coordinates."""
    for name in ("slide_mpp", "mpp_source", "width", "height", "bounds"):
        setattr(report, name, tiles.known.get(name))
    report.seen_by_filter = bool(tiles.known.get("seen_by_filter"))
    if source:
        with source.open(config.slide_mpp) as slide:
            check_extent(tiles.path, tiles.known, slide)
            report.width, report.height, report.bounds = slide.width, slide.height, slide.reader.header.bounds
            if slide.mpp:
                report.slide_mpp, report.mpp_source = slide.mpp, slide.mpp_source

    size, side = tiles.size or config.size, tiles.in_pixels(1)[1]
    fallbacks = [
        (config.slide_mpp, MPP_FROM_OPTION),
        (tiles.nominal_mpp, "Trident's magnification, so approximate"),
        (side / size if tiles.in_microns else None, NO_LEVEL0),
        (config.mpp and config.mpp * size / side, "--mpp"),
    ]
    if not report.slide_mpp or (report.mpp_source == NO_LEVEL0 and config.slide_mpp):
        report.slide_mpp, report.mpp_source = next((each for each in fallbacks if each[0]), (None, None))
    if not report.slide_mpp:
        raise SlideError("its pixel size is unknown; give it with --slide-mpp or an mpp column")
    coords, report.tile_side = tiles.in_pixels(report.slide_mpp)
    report.decoder, report.mpp = tiles.tool, report.slide_mpp * report.tile_side / size
    if tiles.is_side_guessed:
        guess = f"tiles taken to be {report.tile_side:g} px at level 0, from their spacing"
        report.notes = join_notes(report.notes, guess)
    return coords
