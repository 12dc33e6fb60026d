"""Creates or resumes a run folder, and publishes slides in it."""

import hashlib
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..cohorts.tables import to_csv
from ..core.atomic_writes import remove_abandoned, replace_file, replace_folder, temporary_path, to_json, write_synced
from ..core.errors import InputError, one_line
from ..core.locks import locked
from ..storage.urls import Location
from .compatibility import FOLDERS, RequestedRun
from .copies import content_of
from .run import COLUMNS, Record, Run, flatten_row
from .store import StoreWriter

_PREFIX = "replaced-"

_LIBRARIES = ("tilestream", "torch", "timm", "numpy", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin")


def replaced_runs(path: Path) -> list[Run]:
    return [Run(file.parent) for file in sorted(path.glob(f"{_PREFIX}[0-9]*/run.json"))]


def set_run_aside(path: Path) -> None:
    folder = _new_folder(path)
    for name in ("slides", "tiles", "slides.csv"):
        if (path / name).exists():
            (path / name).rename(folder / name)


def set_slide_aside(run: Run, slide_id: str) -> Path:
    """Move one finished slide out of the run, and return the folder that now holds it."""
    fitting = (each for each in replaced_runs(run.path) if each.info == run.info and not each.record(slide_id))
    folder = next((each.path for each in fitting), None) or _new_folder(run.path)
    aside = Run(folder)
    (folder / "slides").mkdir(exist_ok=True)
    # The record is copied first and removed last, so an interruption never leaves the arrays without one.
    shutil.copy(run.record_path(slide_id), aside.record_path(slide_id))
    run.store_path(slide_id).rename(aside.store_path(slide_id))
    if (run.path / "tiles" / slide_id).is_dir():
        (folder / "tiles").mkdir(exist_ok=True)
        (run.path / "tiles" / slide_id).rename(folder / "tiles" / slide_id)
    run.record_path(slide_id).unlink()
    return folder


def is_superseded(earlier: Run, run: Run) -> bool:
    """Whether `run` has a new result of the same kind, from the same file, for each slide that is done in `earlier`."""
    loses_features = earlier.info["encoder"] and not run.info["encoder"]
    loses_images = earlier.info["settings"].get("images") and not run.info["settings"].get("images")
    if loses_features or loses_images:
        return False

    def is_done_again(record: Record) -> bool:
        again = run.record(record["slide_id"])
        return again is not None and again["status"] == "done" and content_of(again) == content_of(record)

    return all(is_done_again(record) for record in earlier.each_record() if record["status"] == "done")


def _new_folder(path: Path) -> Path:
    folders = (path / f"{_PREFIX}{number}" for number in count(1))
    folder = next(each for each in folders if not each.exists())
    folder.mkdir()
    shutil.copy(path / "run.json", folder)
    return folder


def cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {out} ({one_line(error)}); make room or choose another --out")


class RunWriter:
    """Several jobs with the same settings may write one run at once."""

    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        encoder: dict[str, Any] | None,
        may_start: bool = True,
        redone: Collection[str] | None = None,
    ) -> None:
        """`redone` are the ids given to `--redo`. If they include every finished slide, the settings may change."""
        self._requested = RequestedRun(settings, encoder)
        path.mkdir(parents=True, exist_ok=True)
        self._lock_file, self._thread_lock = path / ".publishing", threading.Lock()
        with self._locked():
            if may_start and self._requested.is_new(path, redone):
                _clear(path)
                versions = {name: version(name) for name in _LIBRARIES}
                replace_file(path / "run.json", to_json(self._requested.info | {"versions": versions}))
            elif may_start and self._requested.lacks_probe(Run(path)):
                earlier = Run(path)
                earlier.info["encoder"]["probe"] = self._requested.info["encoder"]["probe"]
                replace_file(path / "run.json", to_json(earlier.info))
        self.run = Run(path)
        if differences := self._requested.differences(self.run):
            raise InputError(f"{path} was started with {differences}; give every worker the same model and weights")
        for folder in ("slides", "masks"):
            (path / folder).mkdir(exist_ok=True)
        self._replaced = replaced_runs(path)
        self.tidy()

    def tidy(self) -> None:
        """Remove the unfinished files that dead jobs left."""
        remove_abandoned(self.run.path)  # An analysis may work on its result here for days.
        for folder in FOLDERS:
            remove_abandoned(self.run.path / folder, days=1)

    def publish(
        self, record: Record, folders: dict[Path, Path], masks: dict[str, bytes], keep_earlier: bool = False
    ) -> None:
        """Move `folders`, which maps final paths to unfinished ones, into place. They count once the record is written.

        A failure never replaces a finished slide, and is only noted in that slide's record. With `keep_earlier`,
        the slide's earlier tiles move to replaced-N and are not deleted.
        """
        run, record_path = self.run, self.run.record_path(record["slide_id"])
        contents = {run.path / "masks" / f"{record['slide_id']}.{extension}": data for extension, data in masks.items()}
        contents[record_path] = to_json(record)
        files = {path: temporary_path(path.parent) for path in contents}
        replaced: list[Path] = []
        try:
            for path, unfinished in files.items():
                write_synced(unfinished, contents[path])
            with self._locked():
                if differences := self._requested.differences(Run(run.path)):
                    raise InputError(f"another job restarted {run.path} with {differences}; choose another --out")
                finished = self.finished_record(record["slide_id"])
                if finished and record["status"] == "failed":
                    replace_file(record_path, to_json(finished | {"last_failure": record["reason"]}))
                    return
                if finished and keep_earlier and finished["status"] == "done":
                    set_slide_aside(run, record["slide_id"])
                if folders:
                    record_path.unlink(missing_ok=True)
                replaced += [replace_folder(path, finished) for path, finished in folders.items()]
                for path, unfinished in files.items():
                    unfinished.replace(path)
        finally:
            for unfinished in files.values():
                unfinished.unlink(missing_ok=True)
            for old in replaced:
                shutil.rmtree(old, ignore_errors=True)

    def finished_record(self, slide_id: str) -> Record | None:
        record = self.run.record(slide_id)
        return record if record and record["status"] != "failed" and self.run.is_whole(record) else None

    def update_record(self, record: Record, changes: Record) -> None:
        """Change some fields of a record, unless another job has changed the record meanwhile."""
        with self._locked():
            if self.run.record(record["slide_id"]) == record:
                replace_file(self.run.record_path(record["slide_id"]), to_json(record | changes))

    def withdraw(self, record: Record) -> Path | None:
        """Take a slide out of the run, unless another job has changed it. Return the folder that keeps its tiles."""
        slide_id = record["slide_id"]
        with self._locked():
            if self.run.record(slide_id) != record:
                return None
            if record["status"] == "done" and self.run.is_whole(record):
                return set_slide_aside(self.run, slide_id)
            self.run.record_path(slide_id).unlink()
            shutil.rmtree(self.run.store_path(slide_id), ignore_errors=True)
            return None

    def remove_superseded(self) -> list[Path]:
        """Remove the replaced-N folders whose slides are all done again, and return the others."""
        with self._locked():
            for earlier in replaced_runs(self.run.path):
                if is_superseded(earlier, self.run):
                    shutil.rmtree(earlier.path, ignore_errors=True)
            return [earlier.path for earlier in replaced_runs(self.run.path)]

    def is_mask_edited(self, slide_id: str, new_mask: bytes) -> bool:
        """Whether masks/ID.geojson may hold the user's corrections: it is not known to be one that a job wrote."""
        path = self.run.path / "masks" / f"{slide_id}.geojson"
        if not path.exists():
            return False
        records = list(filter(None, (run.record(slide_id) for run in (self.run, *self._replaced))))
        # Version 0.3.0 stored no checksum. If it found no tissue and the file has no polygon, nobody has drawn any.
        if any(record["tissue_mm2"] == 0 for record in records) and b"coordinates" not in path.read_bytes():
            return False
        written = {mask_checksum(new_mask), *(record.get("mask_checksum") for record in records)}
        return mask_checksum(path.read_bytes()) not in written

    def store(self, record: Record, keep_earlier: bool = False, **arrays: NDArray[Any]) -> None:
        """Publish a slide whose arrays are all in memory. A failed slide has no arrays."""
        if not arrays:
            self.publish(record, {}, {})
            return
        with closing(StoreWriter(self.run.path / "slides", arrays)) as store:
            store.append(**arrays)
            record = record | store.record_fields()
            self.publish(record, {self.run.store_path(record["slide_id"]): store.finish(record)}, {}, keep_earlier)

    def write_table(self) -> dict[str, list[str]]:
        """Write slides.csv, and return each slide's flags.

        If slides ended meanwhile it is written again, as it may have replaced a newer one.
        """
        folder = self.run.path / "slides"
        for _ in range(3):
            before = folder.stat().st_mtime_ns
            rows = self.run.rows()
            replace_file(self.run.path / "slides.csv", to_csv([COLUMNS, *(flatten_row(row).values() for row in rows)]))
            if folder.stat().st_mtime_ns == before:
                break
        return {row["slide_id"]: row["flags"] for row in rows}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The threads of one process queue on their own lock, so that they need not poll the file.
        with self._thread_lock, locked(self._lock_file):
            yield


def _clear(path: Path) -> None:
    """Make room for a new run. An earlier run is set aside, unless it holds no tiles."""
    if not (path / "run.json").exists():
        return
    existing = Run(path)
    records = existing.records()
    if any(record["status"] == "done" for record in records):
        set_run_aside(path)
    else:
        for record in records:
            existing.record_path(record["slide_id"]).unlink()


def mask_checksum(mask: bytes) -> str:
    return hashlib.sha256(mask).hexdigest()[:16]


def id_conflict_message(earlier: Location, run: Run, slide_id: str) -> str:
    return (
        f"the run has this id from another file, {earlier}; "
        f"rename this one, or delete {run.record_path(slide_id)} to replace that one"
    )
