"""`import`, `select` and `export`: runs from stored features, with no pixels read."""

import errno
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex
from ...cohorts.slide_list import Slides, SlideSource, list_slides
from ...core.arrays import Arrays
from ...core.atomic_writes import replace_file, to_json
from ...core.errors import InputError, SlideError
from ...slides.fingerprint import Fingerprint
from ...slides.slide import MPP_FROM_OPTION
from ...stream.slide_report import SlideReport
from ...tiling.settings import RegionSettings
from ..progress import JobProgress, Summary
from ..run import NO_LEVEL0, Record, Run, content_of
from ..settings import ImportSettings, Tool
from ..signature import UNKNOWN_ENCODER
from ..tile_lists import check_extent
from ..writer import RunWriter, id_conflict_message
from .exporters import LAYOUTS, Bag
from .importers import ForeignFolder, ForeignTiles, read_features, read_tiles


def import_features(folder: Path, out: Path, slides: Slides | None, settings: ImportSettings) -> Summary:
    foreign = ForeignFolder(folder, with_features=True)
    files = foreign.files
    sources = {source.id: source for source in list_slides(slides)} if slides else {}
    index = SlideIndex(sources)
    example, width = _first_readable(files.values())
    if example.tool == "clam" and not (settings.slide_mpp or settings.mpp or sources):
        raise InputError("CLAM's files have no pixel size; give the slides' with --slide-mpp, or give --slides")
    encoder = {"name": settings.encoder or example.encoder, "width": width}
    if encoder["name"] == UNKNOWN_ENCODER and len(folders := sorted({file.parent for file in files.values()})) > 1:
        raise InputError(
            f"the files in {folders[0]} and {folders[1]} do not name their encoder, and may be from two; "
            "give --encoder NAME if they are from one, or import each folder into its own run"
        )
    if (out / "run.json").exists():
        _check_unnamed_run(Run(out), files, encoder)
    writer = RunWriter(out, {"imported": example.tool, "size": example.size or settings.size, "images": None}, encoder)

    def import_slide(report: SlideReport) -> None:
        path = files[report.slide_id].absolute()
        record: Record = {"path": None, "imported_from": str(path), "source": None}
        try:
            if fault := writer.run.id_fault(report.slide_id, ".zarr"):
                raise SlideError(fault)
            tiles = foreign.tiles(path)
            features = read_features(tiles) if len(tiles.coords) else np.empty((0, width), np.float16)
            if len(features) and (features.shape[1], tiles.encoder) != (width, example.encoder):
                raise SlideError(f"{path} is from another encoder than {example.path}; import them into separate runs")
            fingerprint = Fingerprint.of(path)
            earlier = writer.finished_record(report.slide_id)
            if earlier and content_of(earlier) != fingerprint.content:
                if Path(earlier["imported_from"]).resolve() != path.resolve():
                    raise SlideError(id_conflict_message(Path(earlier["imported_from"]), writer.run, report.slide_id))
                if encoder["name"] == UNKNOWN_ENCODER:
                    raise SlideError(f"{path} has changed, and its encoder is not named; import it into a new run")
                report.notes = "imported again, as its file has changed"
            source = next((sources[name] for name in index.find(report.slide_id)), None)
            if sources and not source:
                report.notes = "; ".join(filter(None, [report.notes, "it is not among --slides"]))
            coords = _place(tiles, source, settings, report)
        except SlideError as error:
            writer.store(asdict(report) | record | {"status": "failed", "reason": str(error)})
            raise
        record |= {"path": source and str(source.path.absolute()), "source": asdict(fingerprint)}
        _count(report, len(coords), "the file holds no tiles")
        writer.store(asdict(report) | record, coords=coords, features=features)

    return _for_each(files, import_slide, writer)


def _check_unnamed_run(run: Run, files: dict[str, Path], encoder: dict[str, Any]) -> None:
    """Only identical files show that a folder is from the encoder of a run that does not name one.

    A folder that has all of the run's files may give the encoder its name.
    """
    if (run.info["encoder"] or {}).get("name") != UNKNOWN_ENCODER:
        return
    is_identical = [
        record["slide_id"] in files and Fingerprint.of(files[record["slide_id"]]).content == content_of(record)
        for record in run.each_record()
        if record["status"] == "done"
    ]
    is_named = encoder["name"] != UNKNOWN_ENCODER
    if is_identical and not (all(is_identical) if is_named else any(is_identical)):
        raise InputError(
            f"{run.path} holds features of an unnamed encoder, and these may be from another; "
            "first import its own files again with --encoder NAME, or choose another --out"
        )
    if is_identical and is_named:
        replace_file(run.path / "run.json", to_json(run.info | {"encoder": run.encoder | {"name": encoder["name"]}}))


def select(path: Path, out: Path, regions: RegionSettings) -> Summary:
    """A new run with the selected tiles of an old one."""
    run = Run(path).select(**asdict(regions))
    if out.resolve() == path.resolve():
        raise InputError("select leaves its run as it is; choose another --out")
    settings = run.info["settings"] | regions.stored() | {"images": None, "selected_from": str(path.resolve())}
    writer = RunWriter(out, settings, run.info["encoder"])

    def select_slide(report: SlideReport) -> None:
        record = run.record(report.slide_id) or {}
        try:
            arrays = _selected(run, report)
        except SlideError as error:
            writer.store(record | {"status": "failed", "reason": str(error), "tiles": 0})
            raise
        changes = {name: getattr(report, name) for name in ("status", "reason", "tiles")}
        changes["unselected_tiles"] = record["unselected_tiles"] + record["tiles"] - report.tiles
        changes["seen_by_filter"] = run.seen_by_filter(report.slide_id)
        writer.store(record | changes | {"notes": "; ".join(filter(None, [record["notes"], report.notes]))}, **arrays)

    return _for_each([record["slide_id"] for record in run.records()], select_slide, writer)


def export(path: Path, out: Path, tool: Tool, regions: RegionSettings, overwrite: bool) -> Summary:
    run = Run(path).select(**asdict(regions))
    encoder = run.info["encoder"]
    if tool == "stamp" and not encoder:
        raise InputError(f"{path} holds no features, and STAMP has no file for tiles alone; run `tilestream embed`")

    def export_slide(report: SlideReport) -> None:
        arrays = _selected(run, report)
        record = run.usable_record(report.slide_id) | {"seen_by_filter": run.seen_by_filter(report.slide_id)}
        name, pooling = (encoder["name"], encoder.get("pooling")) if encoder else ("", None)
        bag = Bag(record, run.info["settings"], name, arrays["coords"], arrays.get("features"), pooling)
        files = {out / name: data for name, data in LAYOUTS[tool](bag).items()}
        for file, data in files.items():
            if not overwrite and file.exists() and file.read_bytes() != data:
                raise SlideError(f"{file} exists and differs; choose another --out, or give --overwrite")
        for file, data in files.items():
            if report.tiles:
                file.parent.mkdir(parents=True, exist_ok=True)
                replace_file(file, data)
            else:  # an earlier export's tiles must not be trained on
                file.unlink(missing_ok=True)

    return _for_each([record["slide_id"] for record in run.records()], export_slide)


def _for_each(
    slide_ids: Iterable[str], work: Callable[[SlideReport], None], writer: RunWriter | None = None
) -> Summary:
    summary, progress, started = Summary(), JobProgress(quiet=False), time.perf_counter()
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
            summary.add(report)
            progress.say(report)
    finally:
        if writer:
            writer.write_table()
    summary.seconds = time.perf_counter() - started
    return summary


def _selected(run: Run, report: SlideReport) -> Arrays:
    rows, tiles = run.selection(report.slide_id)
    report.notes = "; ".join(tiles.notes)
    _count(report, len(rows), tiles.emptied_by or run.usable_record(report.slide_id)["reason"])
    return {"coords": tiles.coords} | ({"features": run.features(report.slide_id)} if run.info["encoder"] else {})


def _count(report: SlideReport, tiles: int, if_none: str) -> None:
    report.tiles = tiles
    if not tiles:
        report.status, report.reason = "empty", if_none


def _first_readable(paths: Iterable[Path]) -> tuple[ForeignTiles, int]:
    """A file to learn the tool and the features' width from."""
    faults = []
    for path in paths:
        try:
            tiles = read_tiles(path)
            if len(tiles.coords):
                return tiles, read_features(tiles).shape[1]
        except SlideError as error:
            faults.append(str(error))
    raise InputError(faults[0] if faults else "every file is empty; check the folder")


def _place(
    tiles: ForeignTiles, source: SlideSource | None, settings: ImportSettings, report: SlideReport
) -> NDArray[np.int64]:
    """Fill in the slide's geometry from the best that is known, and return level-0 coordinates."""
    for name in ("slide_mpp", "mpp_source", "width", "height", "bounds"):
        setattr(report, name, tiles.known.get(name))
    report.seen_by_filter = bool(tiles.known.get("seen_by_filter"))
    if source:
        with source.open(settings.slide_mpp) as slide:
            check_extent(tiles.path, tiles.known, slide)
            report.width, report.height, report.bounds = slide.width, slide.height, slide.reader.header.bounds
            if slide.mpp:
                report.slide_mpp, report.mpp_source = slide.mpp, slide.mpp_source

    size, side = tiles.size or settings.size, tiles.in_pixels(1)[1]
    fallbacks = [
        (settings.slide_mpp, MPP_FROM_OPTION),
        (tiles.nominal_mpp, "Trident's magnification, so approximate"),
        (side / size if tiles.in_microns else None, NO_LEVEL0),
        (settings.mpp and settings.mpp * size / side, "--mpp"),
    ]
    if not report.slide_mpp or (report.mpp_source == NO_LEVEL0 and settings.slide_mpp):
        report.slide_mpp, report.mpp_source = next((each for each in fallbacks if each[0]), (None, None))
    if not report.slide_mpp:
        raise SlideError("its pixel size is unknown; give it with --slide-mpp or an mpp column")
    coords, report.tile_side = tiles.in_pixels(report.slide_mpp)
    report.decoder, report.mpp = tiles.tool, report.slide_mpp * report.tile_side / size
    if tiles.is_side_guessed:
        guess = f"tiles taken to be {report.tile_side:g} px at level 0, from their spacing"
        report.notes = "; ".join(filter(None, [report.notes, guess]))
    return coords
