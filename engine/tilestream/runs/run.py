"""Reads a run folder."""

from __future__ import annotations

import copy
import hashlib
import html
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Indices
from ..core.atomic_writes import ignore_missing_file
from ..core.errors import InputError, SlideError, one_line
from ..core.settings import StrPath, as_list
from ..storage.urls import locate
from .copies import comparable_fingerprints, content_of, find_copies
from .decisions import Decision, Status, change_decisions, comments_on_rejected, read_decisions, read_review
from .slide_vectors import MEAN, PoolFunction, as_frame, stack_vectors
from .store import ArrayChecksum, FeatureFingerprint, chunk_path, feature_summary
from .stored_vectors import NotPooledError, vectors_by_slide

if TYPE_CHECKING:
    import pandas as pd

    from ..tiling.regions.regions import RegionSelector, SlideTiles

FORMAT = 1
NO_LEVEL0 = "the tiles' own, as the slide's is unknown"
"""The `mpp_source` of STAMP's tiles, which are placed in micrometres, if the slide's pixel size is unknown."""

FIRST_DETECTOR = "tilestream-1"
"""The tissue detector of version 0.3.0, whose records do not name it."""

_LONGEST_NAME = 255
_NOTEBOOK_ROWS, _NOTEBOOK_COLUMNS = 20, ["slide_id", "status", "tiles", "tile_mpp", "reason", "notes"]

Record = dict[str, Any]

COLUMNS = (
    *("slide_id", "status", "reason", "tiles", "decoder", "seconds", "background_tiles", "unselected_tiles"),
    "damaged_tiles",
    *("declined_tiles", "width", "height", "slide_mpp", "mpp_source", "level", "tile_mpp", "tile_side", "tissue_mm2"),
    *("ink_mm2", "dropped_mm2", "stain_flag", "precision", "duplicate_of", "notes", "path"),
    *("flags", "blurred_fraction", "blurred_tiles", "folded_fraction", "left_out_fraction", "stain_strength"),
    "tissue_detector",
)


def open_run(path: StrPath) -> Run:
    """Open the folder that `embed`, `tile`, `import` or `select` wrote. It may still be being written."""
    return Run(Path(path))


class Run:
    """The tiles and features of a set of slides, with a record of what happened to each slide."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The run folder."""
        self._regions: list[RegionSelector] = []
        self._min_focus: float | None = None
        self._last: tuple[Record, Indices, SlideTiles] | None = None
        if not (path / "run.json").is_file():
            inner = sorted(str(file.parent) for file in path.glob("*/run.json"))
            remedy = f"a run inside it, such as {inner[0]}" if inner else "the --out folder of embed or tile"
            cause = "it has no run.json" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run, as {cause}; give {remedy}")
        self.info = read_json(path / "run.json")
        """The format version, settings, encoder and library versions."""
        if self.info.get("format") != FORMAT:
            raise InputError(f"{path} has run format {self.info.get('format')}, not {FORMAT}; upgrade tilestream")

    @property
    def slides(self) -> pd.DataFrame:
        """One row for each slide, as in slides.csv. The records are read again on every access."""
        import pandas as pd

        return pd.DataFrame(list(map(flatten_row, self.rows())), columns=list(COLUMNS))

    @property
    def encoder(self) -> dict[str, Any]:
        """A description of the encoder, with its `name` and the `width` of its features."""
        if self.info["encoder"] is None:
            raise InputError(f"{self.path} holds tiles but no features; make those with `tilestream embed`")
        return self.info["encoder"]

    def coords(self, slide_id: str) -> NDArray[np.int64]:
        """Return the x and y of each tile's top left corner in level-0 pixels, as an [N, 2] array."""
        return self.selection(slide_id)[1].coords.copy() if self._is_view else self._array(slide_id, "coords", "<i8", 2)

    def features(self, slide_id: str, rows: slice | Indices = slice(None)) -> NDArray[np.float16]:
        """Return a slide's features as an [N, width] array, in the order of `coords`.

        Give a slice or an array of indices as `rows` to read only those tiles.
        """
        stored = self.selection(slide_id)[0][rows] if self._is_view else rows
        return self._array(slide_id, "features", "<f2", self.encoder["width"], stored)

    def focus(self, slide_id: str) -> NDArray[np.float32]:
        """Return each tile's focus score from 0 to 1, in the order of `coords`. It is NaN for a blank tile."""
        return self._stored_focus(slide_id)[self.selection(slide_id)[0] if self._is_view else slice(None)]

    def slide_features(
        self, method: StrPath | PoolFunction = MEAN, slide_ids: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """One float32 vector for each slide that has tiles and is not rejected, or for each of `slide_ids`.

        `mean`, a function and FILE.py:FUNCTION are computed now. The vectors of a slide encoder such as `titan`, or
        those in a result folder, are read from what `pool` stored. They are refused if the tiles have changed.
        """
        if slide_ids is None:
            done, rejected = (each["slide_id"] for each in self.records() if each["status"] == "done"), self.rejected()
            wanted = [slide_id for slide_id in done if slide_id not in rejected and self.count_tiles(slide_id)]
        else:
            wanted = as_list(slide_ids)
        name, outcomes = vectors_by_slide(self, method if callable(method) else os.fspath(method), wanted)
        missing = [slide_id for slide_id, each in outcomes.items() if isinstance(each, NotPooledError)]
        if missing and slide_ids is None:
            fault = f"{len(missing):,} of the slides, such as {missing[0]}, have no stored {name} vector"
            warnings.warn(f"{fault}, and are left out", stacklevel=2)
            wanted = [slide_id for slide_id in wanted if not isinstance(outcomes[slide_id], NotPooledError)]
        return as_frame(wanted, stack_vectors(self, (outcomes[slide_id] for slide_id in wanted)))

    def decisions(self) -> dict[str, Decision]:
        """Return the decision on each slide that has one, with its `status`, `comment` and `time`."""
        return read_decisions(self.path)

    def decide(self, slide_ids: str | Sequence[str], status: Status | None, comment: str = "") -> None:
        """Mark one slide or several as "accepted" or "rejected", or as undecided with None.

        The status and the comment replace the earlier ones at once. Later analyses leave the rejected slides out.
        """
        for slide_id in (names := as_list(slide_ids)):
            # A decision can be cleared after its slide has left the run.
            if not self.has_slide(slide_id) and (
                status or not any(slide_id in each for each in read_review(self.path))
            ):
                raise self._unknown_slide(slide_id)
        change_decisions(self.path, names, status, comment)

    def comments(self) -> dict[str, str]:
        """Return the comment on each slide that has one, whether or not the slide has a decision."""
        decisions, comments = read_review(self.path)
        return comments | {slide_id: each.comment for slide_id, each in decisions.items() if each.comment}

    def rejected(self) -> dict[str, str]:
        """Return the comment on each rejected slide, sorted by slide id."""
        return comments_on_rejected(self.decisions())

    @cached_property
    def _rejected_at_start(self) -> dict[str, str]:
        rejected = {name: comment for name, comment in self.rejected().items() if self.record_path(name).exists()}
        done = (record["slide_id"] for record in self.each_record() if record["status"] == "done")
        if rejected and all(slide_id in rejected for slide_id in done):
            raise InputError(f"every slide of {self.path} that has tiles is rejected; accept some in `tilestream view`")
        return rejected

    def to_leave_out(self) -> dict[str, str]:
        """Return the rejected slides as a job sees them: they are read once, since a user may be deciding meanwhile."""
        return self._rejected_at_start

    def has_slide(self, slide_id: str) -> bool:
        """Return whether the run has a record of this slide, whatever its status."""
        return (self.record(str(slide_id)) or {}).get("slide_id") == slide_id

    def _unknown_slide(self, slide_id: str) -> InputError:
        """Users often give a barcode, which is the start of an id, or a file name, which starts with one."""
        typed, names = str(slide_id).casefold(), (file.stem for file in (self.path / "slides").glob("*.json"))
        close = sorted(
            name for name in names if name.casefold().startswith(typed) or typed.startswith(f"{name.casefold()}.")
        )
        remedy = f"did you mean {close[0]!r}?" if len(close) == 1 else "its slides.csv lists the ids"
        return InputError(f"{self.path} has no slide {slide_id!r}; {remedy}")

    def count_tiles(self, slide_id: str) -> int:
        """Return the number of a slide's tiles. No array is read, unless this is a view from `select`."""
        return len(self.selection(slide_id)[0]) if self._is_view else self.usable_record(slide_id)["tiles"]

    def select(self, *, min_focus: float | None = None, **options: Any) -> Run:
        """Return a view of the run that has only the selected tiles. Nothing is written.

        `min_focus` drops the tiles with a lower focus score. `options` are those of the `select` command, such as
        `masks`, `annotations`, `classes` and `keep`.
        """
        from ..stream.settings import FocusSettings
        from ..tiling.regions.regions import RegionSelector
        from ..tiling.settings import RegionSettings

        view, settings = copy.copy(self), RegionSettings(**options)
        if settings.masks or settings.annotations or settings.keep is not None:
            view._regions, view._last = [*self._regions, RegionSelector(settings)], None
        if FocusSettings(min_focus=min_focus).min_focus:
            view._min_focus, view._last = max(min_focus or 0, self._min_focus or 0), None
        return view

    def with_all_tiles(self) -> Run:
        """Return the run that this view selects from. Both leave out the same slides in a job."""
        whole = copy.copy(self)
        whole._regions, whole._min_focus, whole._last = [], None, None
        return whole

    @property
    def _is_view(self) -> bool:
        return bool(self._regions or self._min_focus)

    def selection(self, slide_id: str) -> tuple[Indices, SlideTiles]:
        """Return the indices of the stored rows that this view selects, and those tiles with any notes on them."""
        from ..tiling.regions.regions import SlideTiles

        # The cache is keyed by the record, because the slide may have been processed again.
        record = self.usable_record(slide_id)
        last = self._last
        if last and last[0] == record:
            return last[1:]
        coords = self._array(slide_id, "coords", "<i8", 2)
        size = (record["width"], record["height"]) if record["width"] else None
        bounds, path = record["bounds"] and tuple(record["bounds"]), locate(record["path"]) if record["path"] else None
        tiles = SlideTiles(slide_id, coords, record["tile_side"], size, bounds, path)
        rows = np.arange(len(coords))
        for regions in self._regions:
            if regions.has_outlines:
                require_level0(record)
            for step in (regions.in_mask, regions.restrict):
                rows = rows[step(tiles)]
                tiles.coords = coords[rows]
        if self._min_focus:
            from ..stream.focus import is_below

            is_sharp = ~is_below(self._stored_focus(slide_id)[rows], self._min_focus)
            rows = rows[tiles.keep(is_sharp, "every tile is too blurred; scan the slide again, or lower --min-focus")]
            tiles.coords = coords[rows]
        self._last = record, rows, tiles
        return rows, tiles

    def seen_by_filter(self, slide_id: str) -> bool:
        """Return whether this slide's tiles were chosen by a filter that was trained on the same patient."""
        earlier = (self.record(slide_id) or {}).get("seen_by_filter", False)  # Older runs do not store this.
        return earlier or any(regions.seen_by_filter(slide_id) for regions in self._regions)

    def record(self, slide_id: str) -> Record | None:
        """Return a slide's record, which is the content of `slides/ID.json`, or None if it has none yet."""
        return _read_record(self.record_path(slide_id))

    def each_record(self) -> Iterator[Record]:
        """Yield the records in no order. A slide that another job is replacing at that moment may be missing."""
        return filter(None, map(_read_record, (self.path / "slides").glob("*.json")))

    def records(self) -> list[Record]:
        """Return the records of all slides, including the empty and failed ones, sorted by slide id."""
        return sorted(self.each_record(), key=lambda record: record["slide_id"])

    def slide_digests(self) -> dict[str, str]:
        """Return a short hash of the stored arrays of each slide that is done or empty. Only the records are read.

        It changes when a slide's coordinates or features do, and not when the run or the slide is copied or moved.
        """
        return {record["slide_id"]: digest_of(record) for record in self.records() if record["status"] != "failed"}

    def tile_digests(self, slide_ids: Sequence[str]) -> list[str]:
        """Hashes that change with the slides' stored arrays, and also with the tiles that a view selects."""
        stored, digests = self.slide_digests(), []
        for slide_id in slide_ids:
            digest = stored.get(slide_id, "")
            if digest and self._is_view and self.count_tiles(slide_id) < self.usable_record(slide_id)["tiles"]:
                digest += "-" + hashlib.sha256(self.selection(slide_id)[0].astype("<i8").tobytes()).hexdigest()[:16]
            digests.append(digest)
        return digests

    def fingerprints(self, record: Record, may_read_features: bool = True) -> set[str]:
        """Return hashes of a finished slide's file, pixels and features. Slides that share a hash are copies.

        Version 0.3.0 stored no hash of the features, so those of its runs have to be read.
        """
        features = record.get("feature_fingerprint")
        if features is None and may_read_features and self.info["encoder"] and record["tiles"]:
            with ignore_missing_file():
                if self.is_whole(record):
                    chunk = chunk_path(self.store_path(record["slide_id"]), "features")
                    features = _feature_fingerprint(chunk.absolute(), self.encoder["width"], chunk.stat().st_mtime_ns)
        return {each for each in (content_of(record), record.get("pixel_fingerprint"), features) if each}

    def feature_summary(self, record: Record) -> str:
        """Return the encoded projection of a slide's mean features, which the flag "unusual features" compares."""
        # Version 0.3.0 stored none, so it is computed from the features.
        if "feature_summary" not in record and self.info["encoder"] and record["tiles"]:
            with ignore_missing_file():
                if self.is_whole(record):
                    chunk = chunk_path(self.store_path(record["slide_id"]), "features")
                    return _feature_summary(chunk.absolute(), self.encoder["width"], chunk.stat().st_mtime_ns)
        return record.get("feature_summary", "")

    def flags(self) -> dict[str, list[str]]:
        """Return the quality flags of each flagged slide, as in slides.csv. Only slides that are done have flags."""
        return self._compare_slides(self.records())[1]

    def _compare_slides(self, records: list[Record]) -> tuple[dict[str, str], dict[str, list[str]]]:
        """Return the original of each copy, and the flags."""
        from .flags import find_flags

        copies = find_copies(comparable_fingerprints([(self, each) for each in records if each["status"] != "failed"]))
        done = [each | {"feature_summary": self.feature_summary(each)} for each in records if each["status"] == "done"]
        return copies, find_flags(done, copies)

    def rows(self) -> list[Record]:
        """Return the rows of slides.csv as dictionaries, in which `flags` is a list."""
        rows, records = [], self.records()
        copies, flags = self._compare_slides(records)
        for record in records:
            record["duplicate_of"] = copies.get(record["slide_id"], "")
            record["flags"] = flags.get(record["slide_id"], [])
            if failure := record.get("last_failure"):
                note = f"this is an earlier result, because the last attempt failed: {failure}"
                record["notes"] = join_notes(record["notes"], note)
            # If the table were given as SLIDES, a column named "mpp" would override the slides' own pixel size.
            record["tile_mpp"] = record["mpp"]
            rows.append({column: record.get(column) for column in COLUMNS})
        return rows

    def id_fault(self, slide_id: str, suffix: str = ".geojson") -> str:
        """Return why this id and `suffix` cannot be a file name in the run, or "" if they can."""
        length, limit = len(os.fsencode(slide_id)), self._longest_name - len(suffix)
        if length <= limit:
            return ""
        return f"its id is {length} bytes long, and the run's file names allow {limit}; give the file a shorter name"

    @cached_property
    def _longest_name(self) -> int:
        return min(_LONGEST_NAME, os.pathconf(self.path, "PC_NAME_MAX"))

    def record_path(self, slide_id: str) -> Path:
        """Return the path of the JSON file that holds a slide's record."""
        if self.id_fault(slide_id, ".json"):  # Such a slide fails, and still needs a record that says so.
            slide_id = f"{slide_id[:16]}-{hashlib.sha256(os.fsencode(slide_id)).hexdigest()[:32]}"
        return self.path / "slides" / f"{slide_id}.json"

    def store_path(self, slide_id: str) -> Path:
        """Return the path of the zarr group that holds a slide's coordinates, features and focus scores."""
        return self.path / "slides" / f"{slide_id}.zarr"

    def usable_record(self, slide_id: str) -> Record:
        """Return the record of a slide that is done or empty.

        It raises `InputError` for an unknown id, and `SlideError` for a slide that failed or has files missing.
        """
        record = self.record(slide_id)
        if record is None:
            raise self._unknown_slide(slide_id)
        if record["status"] == "failed":
            raise SlideError(f"{slide_id} failed: {record['reason']}")
        if not self.is_whole(record):
            raise SlideError(f"{self.store_path(slide_id)} is incomplete; run the job again to restore the slide")
        return record

    def _stored_focus(self, slide_id: str) -> NDArray[np.float32]:
        record = self.usable_record(slide_id)
        if fault := missing_focus(record):
            raise SlideError(f"{slide_id} {fault}")
        return self._array(slide_id, "focus", "<f4", 1).ravel()

    def _array(
        self, slide_id: str, name: str, dtype: str, width: int, rows: slice | Indices = slice(None)
    ) -> NDArray[Any]:
        """Read the single raw chunk directly, which is several times faster than going through zarr."""
        if not self.usable_record(slide_id)["tiles"]:
            return np.empty((0, width), dtype)
        chunk = chunk_path(self.store_path(slide_id), name)
        if isinstance(rows, slice) and rows == slice(None):
            return np.fromfile(chunk, dtype).reshape(-1, width)
        return np.array(np.memmap(chunk, dtype, "r").reshape(-1, width)[rows])

    def is_whole(self, record: Record) -> bool:
        """Return whether all the arrays of this record's slide exist and have the expected sizes."""
        store = self.store_path(record["slide_id"])
        row_bytes = {"coords": 16} | ({"features": 2 * self.info["encoder"]["width"]} if self.info["encoder"] else {})
        if record.get("has_focus"):
            row_bytes["focus"] = 4
        try:
            return all(
                (store / name / "zarr.json").exists()
                and (not record["tiles"] or chunk_path(store, name).stat().st_size == record["tiles"] * size)
                for name, size in row_bytes.items()
            )
        except FileNotFoundError:
            return False

    def __fspath__(self) -> str:
        """Lets a run be passed wherever its folder can."""
        if self._is_view:
            raise InputError(
                "a view from `select` is not a folder; pass the run, with the selection's options as keywords"
            )
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run {self.path}>"

    def _repr_html_(self) -> str:
        """Show the counts and the first slides in a notebook."""
        import pandas as pd

        records, encoder = self.records(), self.info["encoder"]
        statuses = Counter(record["status"] for record in records)
        facts = [
            ", ".join(f"{statuses[status]:,} {status}" for status in ("done", "empty", "failed")),
            f"{sum(record['tiles'] for record in records):,} stored tiles",
            f"{encoder['width']:,} features from {encoder['name']}" if encoder else "no features",
        ]
        if self._is_view:
            facts.append("this view selects some of the tiles")
        if len(records) > _NOTEBOOK_ROWS:
            facts.append(f"the first {_NOTEBOOK_ROWS} slides are shown")
        rows = [record | {"tile_mpp": record["mpp"]} for record in records[:_NOTEBOOK_ROWS]]
        table = pd.DataFrame(rows, columns=_NOTEBOOK_COLUMNS).to_html(index=False, na_rep="", escape=True)
        return f"<p><b>Run {html.escape(str(self.path))}</b>: {html.escape('; '.join(facts))}.</p>{table}"


def join_notes(*notes: str) -> str:
    return "; ".join(note for note in notes if note)


def flatten_row(row: Record) -> Record:
    return row | {"flags": join_notes(*row["flags"])}


def missing_focus(record: Record) -> str:
    """Return why a slide's tiles have no focus scores, to follow its id, or "" if they have."""
    if record.get("has_focus") or not record["tiles"]:
        return ""
    if "imported_from" in record:
        return "has no focus scores, because it was imported; run `tilestream embed --coords-from` on this run"
    return "has no focus scores, because version 0.3.0 processed it; run `tilestream embed --redo` on it"


def require_level0(record: Record) -> Record:
    if record["mpp_source"] == NO_LEVEL0:
        raise SlideError(
            "the positions of its tiles on the slide are unknown; import it again with --slides or --slide-mpp"
        )
    return record


def _read_record(path: Path) -> Record | None:
    with ignore_missing_file():
        record = read_json(path)
        record.setdefault("tissue_detector", "" if record.get("tissue_mm2") is None else FIRST_DETECTOR)
        return record
    return None


def read_json(path: Path) -> Record:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({one_line(error)}); restore or delete it") from error


def digest_of(record: Record) -> str:
    """Return a short hash that changes whenever the slide's stored arrays do."""
    if checksum := record.get("checksum"):
        return checksum
    if not record["tiles"]:  # An empty slide that is processed again and stays empty has not changed.
        return ArrayChecksum().hexdigest()
    # Version 0.3.0 stored no checksum. `seconds` nearly always differs when that version embeds a slide again.
    facts = [record.get(name) for name in ("seconds", "tiles", "tile_side", "slide_mpp", "selection", "precision")]
    return hashlib.sha256(json.dumps([content_of(record), *facts]).encode()).hexdigest()[:16]


@lru_cache(maxsize=1 << 17)
def _feature_summary(chunk: Path, width: int, modified_ns: int) -> str:
    return feature_summary(chunk, width)


@lru_cache(maxsize=1 << 17)
def _feature_fingerprint(chunk: Path, width: int, modified_ns: int) -> str:
    fingerprint = FeatureFingerprint()
    fingerprint.update(np.memmap(chunk, np.dtype("<f2"), "r").reshape(-1, width))
    return fingerprint.hexdigest()
