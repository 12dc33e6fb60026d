"""Creates or resumes a run folder, and publishes slides in it."""

import hashlib
import json
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..cohorts.tables import to_csv
from ..core.atomic_writes import remove_abandoned, replace_file, replace_folder, temporary_path, to_json, write_synced
from ..core.errors import InputError, one_line
from ..core.locks import locked
from ..core.settings import flag
from ..storage.urls import Location
from .probe import same_output
from .replaced import is_superseded, replaced_runs, set_run_aside, set_slide_aside
from .run import COLUMNS, FORMAT, Record, Run
from .store import StoreWriter

_FOLDERS = ("slides", "masks", "tiles")
_FLAGS = {"scale": "preset"}
# What is known of an encoder may be corrected without changing its features.
_ENCODER_NOTES = ("source", "licence", "trained_on")
_LIBRARIES = ("tilestream", "torch", "timm", "numpy", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin")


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
        self._info = json.loads(to_json({"format": FORMAT, "settings": settings, "encoder": encoder}))
        path.mkdir(parents=True, exist_ok=True)
        self._lock_file, self._thread_lock = path / ".publishing", threading.Lock()
        with self._locked():
            if may_start and self._is_new(path, redone):
                versions = {name: version(name) for name in _LIBRARIES}
                replace_file(path / "run.json", to_json(self._info | {"versions": versions}))
            elif may_start and self._lacks_probe(Run(path)):
                earlier = Run(path)
                earlier.info["encoder"]["probe"] = self._info["encoder"]["probe"]
                replace_file(path / "run.json", to_json(earlier.info))
        self.run = Run(path)
        if differences := self._differences(self.run):
            raise InputError(f"{path} was started with {differences}; give every worker the same model and weights")
        for folder in ("slides", "masks"):
            (path / folder).mkdir(exist_ok=True)
        self._replaced = replaced_runs(path)
        self.tidy()

    def tidy(self) -> None:
        """Remove the unfinished files that dead jobs left."""
        remove_abandoned(self.run.path)  # An analysis may work on its result here for days.
        for folder in _FOLDERS:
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
                if differences := self._differences(Run(run.path)):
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
        records = filter(None, (run.record(slide_id) for run in (self.run, *self._replaced)))
        written = {mask_checksum(new_mask), *(record.get("mask_checksum") for record in records)}
        return mask_checksum(path.read_bytes()) not in written

    def store(self, record: Record, keep_earlier: bool = False, **arrays: NDArray[Any]) -> None:
        """Publish a slide whose arrays are all in memory. A failed slide has no arrays."""
        if not arrays:
            self.publish(record, {}, {})
            return
        with closing(StoreWriter(self.run.path / "slides", arrays)) as store:
            store.append(**arrays)
            record = record | store.hashes()
            self.publish(record, {self.run.store_path(record["slide_id"]): store.finish(record)}, {}, keep_earlier)

    def write_table(self) -> None:
        """Write slides.csv. If slides ended meanwhile it is written again, as it may have replaced a newer one."""
        folder = self.run.path / "slides"
        for _ in range(3):
            before = folder.stat().st_mtime_ns
            replace_file(self.run.path / "slides.csv", to_csv([COLUMNS, *(row.values() for row in self.run.rows())]))
            if folder.stat().st_mtime_ns == before:
                return

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The threads of one process queue on their own lock, so that they need not poll the file.
        with self._thread_lock, locked(self._lock_file):
            yield

    def _lacks_probe(self, run: Run) -> bool:
        return bool(run.info["encoder"]) and "probe" not in run.encoder and "probe" in (self._info["encoder"] or {})

    def _is_new(self, path: Path, redone: Collection[str] | None) -> bool:
        """Whether to start a run here rather than resume one. Raises if neither is safe."""
        if not (path / "run.json").exists():
            if taken := [name for name in (*_FOLDERS, "slides.csv") if (path / name).exists()]:
                raise InputError(f"{path} is not a run, but has its own {taken[0]}; choose another --out")
            return True
        existing = Run(path)
        differences = self._differences(existing)
        # Without a probe, the encoder's code may have changed, and that may be why the slides are redone.
        if not differences and (redone is None or not self._lacks_probe(existing)):
            return False
        finished = {record["slide_id"] for record in existing.each_record() if record["status"] == "done"}
        if finished and redone is None:
            raise InputError(f"{path} was made with {differences}; {self._remedy(existing)}")
        if left_out := sorted(finished.difference(redone or ())):
            if not differences:
                return False
            raise InputError(
                f"{path} was made with {differences}, and {len(left_out)} of its slides, such as {left_out[0]}, "
                "are not given; give --redo all of them, or choose another --out"
            )
        if finished:
            set_run_aside(path)
            return True
        # It holds no tiles, so nothing is lost by starting afresh.
        for record in existing.records():
            existing.record_path(record["slide_id"]).unlink()
        return True

    def _remedy(self, run: Run) -> str:
        settings = self._info["settings"]
        if "imported" in settings or "selected_from" in settings:  # `import` and `select` have no --redo.
            return "use the same settings or another --out"
        if flags := self._flags_that_continue(run):
            return f"give {' '.join(flags)} to continue it, or use another --out, or give --redo"
        return "use the same settings or another --out, or give --redo"

    def _flags_that_continue(self, run: Run) -> list[str]:
        """The presets of version 0.3.0 chose other sizes, so the user may never have typed the run's own values."""
        was, now = run.info["encoder"], self._info["encoder"]
        scale = self._info["settings"].get("scale")
        if not (was and now and was["name"] == now["name"]) or scale not in ("trident", "level-0"):
            return []
        if run.info["settings"].get("scale") != scale:
            return []
        flags = []
        if run.info["settings"]["size"] != self._info["settings"]["size"]:
            flags.append(f"--size {run.info['settings']['size']}")
        if was["size"] != now["size"] and not was.get("crop"):
            flags.append(f"--input-size {was['size'] or 0}")
        return flags

    def _differences(self, run: Run) -> str:
        """Describe how the run's settings and encoder differ from this job's, or return "" if they do not."""
        was, now = run.info["encoder"] or {"name": "none"}, self._info["encoder"] or {"name": "none"}
        found = [
            f"{flag(_FLAGS.get(name, name))} {_shown(run.info['settings'].get(name))} (now {_shown(value)})"
            for name, value in self._info["settings"].items()
            if run.info["settings"].get(name) != value
        ]
        if was["name"] != now["name"]:
            return ", ".join([*found, f"--encoder {was['name']} (now {now['name']})"])
        found += [
            f"encoder {name} {_shown(was.get(name))} (now {_shown(now[name])})"
            for name in now
            if was.get(name) != now[name] and name not in (*_ENCODER_NOTES, "probe")
        ]
        if not found and not same_output(was.get("probe"), now.get("probe")):
            return "an encoder that gave other features for the same image (its code has changed)"
        return ", ".join(found)


def mask_checksum(mask: bytes) -> str:
    return hashlib.sha256(mask).hexdigest()[:16]


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"{text[:36]}..."


def id_conflict_message(earlier: Location, run: Run, slide_id: str) -> str:
    return (
        f"the run has this id from another file, {earlier}; "
        f"rename this one, or delete {run.record_path(slide_id)} to replace that one"
    )
