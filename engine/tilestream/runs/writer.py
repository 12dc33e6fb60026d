"""Creates or resumes a run folder, and publishes slides in it."""

import json
import shutil
import threading
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..cohorts.tables import to_csv
from ..errors import InputError, one_line
from ..options import flag
from ..safe_files import remove_abandoned, replace_file, replace_folder, to_json, unfinished_name, write_synced
from .lock import locked
from .run import COLUMNS, FORMAT, Record, Run
from .store import StoreWriter

_FOLDERS = ("slides", "masks", "tiles")
_FLAGS = {"scale": "preset"}
# What is known of an encoder may be corrected without changing its features.
_BACKGROUND = ("source", "licence", "trained_on")
_LIBRARIES = ("tilestream", "torch", "timm", "numpy", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin")


def cannot_write(out: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {out} ({one_line(error)}); make room or choose another --out")


class RunWriter:
    """Several jobs with the same settings may write one run at once."""

    def __init__(
        self, path: Path, settings: dict[str, Any], encoder: dict[str, Any] | None, may_start: bool = True
    ) -> None:
        self._info = json.loads(to_json({"format": FORMAT, "settings": settings, "encoder": encoder}))
        path.mkdir(parents=True, exist_ok=True)
        self._lock, self._own_turn = path / ".publishing", threading.Lock()
        with locked(self._lock):
            if may_start and self._is_new(path):
                versions = {name: version(name) for name in _LIBRARIES}
                replace_file(path / "run.json", to_json(self._info | {"versions": versions}))
        self.run = Run(path)
        if differences := self._differences(self.run):
            raise InputError(f"{path} was started with {differences}; give every worker the same model and weights")
        for folder in ("slides", "masks"):
            (path / folder).mkdir(exist_ok=True)
        self.tidy()

    def tidy(self) -> None:
        remove_abandoned(self.run.path)  # where an analysis may work on its result for days
        for folder in _FOLDERS:
            remove_abandoned(self.run.path / folder, days=1)

    def publish(self, record: Record, folders: dict[Path, Path], masks: dict[str, bytes]) -> None:
        """Move `folders` (final name: unfinished one) into place. The record, written last, vouches for them."""
        run, record_path = self.run, self.run.record_path(record["slide_id"])
        contents = {run.path / "masks" / f"{record['slide_id']}.{extension}": data for extension, data in masks.items()}
        contents[record_path] = to_json(record)
        files = {path: unfinished_name(path.parent) for path in contents}
        replaced: list[Path] = []
        try:
            for path, unfinished in files.items():
                write_synced(unfinished, contents[path])
            with self._own_turn, locked(self._lock):
                if differences := self._differences(Run(run.path)):
                    raise InputError(f"another job restarted {run.path} with {differences}; choose another --out")
                if record["status"] == "failed" and self._is_done_meanwhile(record):
                    return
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

    def store(self, record: Record, **arrays: NDArray[Any]) -> None:
        """Publish a slide whose arrays are all at hand. A failed one has none."""
        if not arrays:
            self.publish(record, {}, {})
            return
        with closing(StoreWriter(self.run.path / "slides", arrays)) as store:
            store.append(**arrays)
            record = record | store.hashes()
            self.publish(record, {self.run.store_path(record["slide_id"]): store.finish(record)}, {})

    def write_table(self) -> None:
        """Again if slides ended meanwhile, since it may have replaced a newer table of another job's."""
        folder = self.run.path / "slides"
        for _ in range(3):
            before = folder.stat().st_mtime_ns
            replace_file(self.run.path / "slides.csv", to_csv([COLUMNS, *(row.values() for row in self.run.rows())]))
            if folder.stat().st_mtime_ns == before:
                return

    def _is_done_meanwhile(self, failure: Record) -> bool:
        """By another job, from the same input."""
        other = self.run.record(failure["slide_id"])
        if not other or other["status"] == "failed" or not self.run.is_whole(other):
            return False
        if failure["source"] is None:  # the file could not be read at all
            return True
        is_same = all(other.get(name) == failure.get(name) for name in ("source", "selection"))
        return is_same and failure.get("slide_mpp") in (None, other["slide_mpp"])

    def _is_new(self, path: Path) -> bool:
        """Whether to start a run here rather than resume one. Raises if neither is safe."""
        if not (path / "run.json").exists():
            if taken := [name for name in (*_FOLDERS, "slides.csv") if (path / name).exists()]:
                raise InputError(f"{path} is not a run, but has its own {taken[0]}; choose another --out")
            return True
        existing = Run(path)
        if not (differences := self._differences(existing)):
            return False
        if any(record["status"] == "done" for record in existing.each_record()):
            raise InputError(f"{path} was made with {differences}; use the same settings, or another --out")
        # It holds no tiles, so nothing is lost by starting afresh.
        for record in existing.records():
            existing.record_path(record["slide_id"]).unlink()
        return True

    def _differences(self, run: Run) -> str:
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
            if was.get(name) != now[name] and name not in _BACKGROUND
        ]
        return ", ".join(found)


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"{text[:36]}..."
