"""Whether a step is up to date: its arguments, what it read and what it wrote are as it left them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from ...cohorts.slide_list import list_slides
from ...runs.results import EDITABLE, MANIFEST, Result
from ...runs.run import Record, Run, read_json
from ...safe_files import replace_file, to_json
from ...slides.fingerprint import Fingerprint
from ...slides.urls import Location

# One for a folder, so that a study file can be renamed, and two can share steps.
_FILE = Path(".study.done")
_LARGEST_READ = 1 << 24
_PICTURES = (".jpg", ".png")
_ENCODER = ("encoder.json", "model.safetensors")


def last_status(out: Path, inputs: str) -> int | None:
    """The exit status of the step that made `out`, if it read these inputs and `out` is as it left it."""
    stamp = _stamps().get(str(out))
    if not stamp or stamp["inputs"] != inputs or stamp["out"] != _of_output(out):
        return None
    # A result may rest on a run that the study file does not name.
    return None if (out / MANIFEST).is_file() and Result(out).outdated() else stamp["status"]


def other_version(out: Path) -> str:
    """Returns the version that made the result in `out`, if it is not this one."""
    made_by = Result(out).facts["version"] if (out / MANIFEST).is_file() else ""
    return "" if made_by == version("tilestream") else made_by


def stamp(out: Path, inputs: str, status: int) -> None:
    own = {"inputs": inputs, "out": _of_output(out), "status": status}
    replace_file(_FILE, to_json(_stamps() | {str(out): own}))


def of_inputs(arguments: list[str], paths: Iterable[Path], slides: list[str]) -> str:
    marks = [[str(path), list(_marks(path, with_edits=True))] for path in paths]
    sources = list_slides(slides) if slides else []
    return _digest(
        [arguments, marks, [(str(each.path), each.mpp, each.patient_id, _date(each.path)) for each in sources]]
    )


def _stamps() -> Record:
    return read_json(_FILE) if _FILE.exists() else {}


def _of_output(out: Path) -> str:
    """A table that the user has edited is no reason to make it again."""
    return _digest(list(_marks(out, with_edits=False)))


def _digest(marks: object) -> str:
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()


def _marks(path: Path, with_edits: bool) -> Iterator[object]:
    """Our own folders count by content, so that they can be copied."""
    if (path / "run.json").is_file():
        run = Run(path)
        yield run.info
        # A slide that fails anew at each call changes nothing for later steps.
        yield from ([each, run.is_whole(each)] for each in run.records() if each["status"] != "failed")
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
                yield each.name, list(_marks(each, with_edits))
    elif path.is_file():
        yield _content(path, is_ours=False)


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
