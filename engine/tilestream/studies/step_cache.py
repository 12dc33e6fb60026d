"""Whether a step is up to date: its arguments, what it read and what it wrote are as it left them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from ..cohorts.slide_list import list_slides
from ..core.atomic_writes import replace_file, to_json
from ..runs.results.reader import EDITABLE, MANIFEST, Result
from ..runs.run import Record, Run, digest_of, read_json
from ..slides.fingerprint import Fingerprint
from ..storage.urls import Location

# One for a folder, so that a study file can be renamed, and two can share steps.
_FILE = Path(".study.done")
_FORMAT = 2
_OF_A_SLIDE = ("slide_id", "status", "slide_mpp", "tile_side", "width", "height", "seen_by_filter", "notes")
_LARGEST_READ = 1 << 24
_PICTURES = (".jpg", ".png")
_ENCODER = ("encoder.json", "model.safetensors")


class Stamps:
    """What each finished step read and wrote."""

    def __init__(self) -> None:
        self._migrated: Record = {}

    def migrate(self, out: Path, arguments: list[str], paths: list[Path], slides: list[str]) -> None:
        """Converts a stamp of version 0.3.0 that still holds. Those counted where a run's slides lay."""
        stamp = _stored().get(str(out))
        if not stamp or "format" in stamp or stamp["out"] != _of_output(out, is_old=True):
            return
        if stamp["inputs"] == of_inputs(arguments, paths, slides, is_old=True):
            self._migrated[str(out)] = _stamp(out, of_inputs(arguments, paths, slides), stamp["status"])

    def last_status(self, out: Path, inputs: str) -> int | None:
        """The exit status of the step that made `out`, if it read these inputs and `out` is as it left it."""
        stamp = (_stored() | self._migrated).get(str(out))
        if not stamp or stamp["inputs"] != inputs or stamp["out"] != _of_output(out):
            return None
        # A result may rest on a run that the study file does not name.
        return None if (out / MANIFEST).is_file() and Result(out).outdated() else stamp["status"]

    def add(self, out: Path, inputs: str, status: int) -> None:
        replace_file(_FILE, to_json(_stored() | self._migrated | {str(out): _stamp(out, inputs, status)}))
        self._migrated.clear()


def other_version(out: Path) -> str:
    """Returns the version that made the result in `out`, if it is not this one."""
    made_by = Result(out).facts["version"] if (out / MANIFEST).is_file() else ""
    return "" if made_by == version("tilestream") else made_by


def of_inputs(arguments: list[str], paths: Iterable[Path], slides: list[str], is_old: bool = False) -> str:
    marks = [[str(path), list(_marks(path, with_edits=True, is_old=is_old))] for path in paths]
    sources = list_slides(slides) if slides else []
    return _digest(
        [arguments, marks, [(str(each.path), each.mpp, each.patient_id, _date(each.path)) for each in sources]]
    )


def _stamp(out: Path, inputs: str, status: int) -> Record:
    return {"format": _FORMAT, "inputs": inputs, "out": _of_output(out), "status": status}


def _stored() -> Record:
    return read_json(_FILE) if _FILE.exists() else {}


def _of_output(out: Path, is_old: bool = False) -> str:
    """A table that the user has edited is no reason to make it again."""
    return _digest(list(_marks(out, with_edits=False, is_old=is_old)))


def _digest(marks: object) -> str:
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()


def _marks(path: Path, with_edits: bool, is_old: bool) -> Iterator[object]:
    """Our own folders count by content, so that they can be copied."""
    if (path / "run.json").is_file():
        yield from _run_marks(Run(path), is_old)
    elif (path / MANIFEST).is_file():
        facts, unread = Result(path).facts, _PICTURES if with_edits else _PICTURES + EDITABLE
        yield facts
        for file in (path / name for name in facts["files"]):
            yield file.is_file() and (file.suffix in unread or _content(file, is_ours=file.suffix not in EDITABLE))
    elif all((path / name).is_file() for name in _ENCODER):  # a finished job's state and logs may be deleted
        yield [_content(path / name, is_ours=True) for name in _ENCODER]
    elif path.is_dir():
        for each in sorted(path.iterdir()):
            if not each.name.startswith("."):
                yield each.name, list(_marks(each, with_edits, is_old))
    elif path.is_file():
        yield _content(path, is_ours=False)


def _run_marks(run: Run, is_old: bool) -> Iterator[object]:
    """Leaves out where the slides lie, and what a later version adds to the records when it resumes the run."""
    # A slide that fails anew at each call changes nothing for later steps.
    records = [record for record in run.records() if record["status"] != "failed"]
    if is_old:
        yield from (run.info, *([record, run.is_whole(record)] for record in records))
        return
    yield (
        run.info.get("settings"),
        {name: value for name, value in (run.info.get("encoder") or {}).items() if name != "probe"},
    )
    for record in records:
        yield digest_of(record), [record.get(name) for name in _OF_A_SLIDE], run.is_whole(record)


def _content(path: Path, is_ours: bool) -> object:
    """Our large files change all over, so samples tell. A user's may change in one cell."""
    if path.stat().st_size <= _LARGEST_READ:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return Fingerprint.of(path).content if is_ours else _date(path)


def _date(path: Location) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
