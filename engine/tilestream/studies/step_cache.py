"""Decides whether a step is up to date, from digests of its keywords, its inputs and its output."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from ..cohorts.slide_list import list_slides
from ..core.atomic_writes import replace_file, to_json
from ..core.redaction import redact
from ..runs.related import rejected_by_sources
from ..runs.results.reader import EDITABLE, MANIFEST, Result
from ..runs.run import Record, Run, digest_of, read_json
from ..slides.fingerprint import Fingerprint
from ..storage.urls import Location
from .file import Step

# There is one cache for a folder, so that a study file can be renamed, and two study files can share steps.
_CACHE = Path(".study.done")
_FORMAT = 2
_RECORD_KEYS = ("slide_id", "status", "slide_mpp", "tile_side", "width", "height", "seen_by_filter", "notes")
_LARGEST_READ = 1 << 24
_PICTURES = (".jpg", ".png")
_ENCODER = ("encoder.json", "model.safetensors")


def stored_status(out: Path, inputs: str) -> int | None:
    """The exit status of the step that wrote `out`, or None if its inputs or `out` have changed since."""
    entry = _entries().get(str(out))
    if not entry or entry["inputs"] != inputs or entry["out"] != _output_digest(out):
        return None
    # A result may depend on a run that the study file does not name.
    if (out / MANIFEST).is_file() and (Result(out).outdated() or Result(out).changed_decisions()):
        return None
    return entry["status"]


def record_step(out: Path, inputs: str, status: int) -> None:
    entry = {"format": _FORMAT, "inputs": inputs, "out": _output_digest(out), "status": status}
    replace_file(_CACHE, to_json(_entries() | {str(out): entry}))


def made_by_other_version(out: Path) -> str:
    """The version that made the result in `out`, or "" if it is this one."""
    made_by = Result(out).facts["version"] if (out / MANIFEST).is_file() else ""
    return "" if made_by == version("tilestream") else made_by


def input_digest(step: Step, paths: Iterable[Path], slides: list[str]) -> str:
    contents = [[str(path), list(_contents(path, with_edits=True))] for path in paths]
    sources = list_slides(slides) if slides else []
    slide_files = [(str(each.path), each.mpp, each.patient_id, _size_and_date(each.path)) for each in sources]
    # A run's slides.csv does not show its decisions, and a filter shows only those from before it was made.
    rejected = rejected_by_sources(step.keywords.get("slides") or step.keywords.get("tiles"), step.keywords.get("keep"))
    keywords = {name: _without_secrets(value) for name, value in step.keywords.items()}
    return _digest([step.job.name, keywords, contents, slide_files, *rejected])


def _without_secrets(value: object) -> object:
    """A URL that was signed again still names the same file."""
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return redact(value) if isinstance(value, str) else value


def _entries() -> Record:
    return read_json(_CACHE) if _CACHE.exists() else {}


def _output_digest(out: Path) -> str:
    """A table that the user has edited, or a decision on a slide, is no reason to run the step that wrote it again."""
    return _digest(list(_contents(out, with_edits=False)))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _contents(path: Path, with_edits: bool) -> Iterator[object]:
    """Values that change when a file or folder does. Our own folders count by content, so that they can be copied."""
    if (path / "run.json").is_file():
        run = Run(path)
        yield from _run_contents(run)
        if with_edits:
            yield from run.rejected()
    elif (path / MANIFEST).is_file():
        facts, unread = Result(path).facts, _PICTURES if with_edits else _PICTURES + EDITABLE
        yield facts
        for file in (path / name for name in facts["files"]):
            yield file.is_file() and (file.suffix in unread or _file_digest(file, is_ours=file.suffix not in EDITABLE))
    elif all((path / name).is_file() for name in _ENCODER):
        # The training state and the logs of a finished job may be deleted.
        yield [_file_digest(path / name, is_ours=True) for name in _ENCODER]
    elif path.is_dir():
        for each in sorted(path.iterdir()):
            if not each.name.startswith("."):
                yield each.name, list(_contents(each, with_edits))
    elif path.is_file():
        yield _file_digest(path, is_ours=False)


def _run_contents(run: Run) -> Iterator[object]:
    """This leaves out where the slides are, and what a later version adds to the records when it resumes the run."""
    yield run.info.get("settings")
    yield {name: value for name, value in (run.info.get("encoder") or {}).items() if name != "probe"}
    for record in run.records():
        # A slide that fails again in every attempt changes nothing for later steps.
        if record["status"] != "failed":
            yield digest_of(record), [record.get(name) for name in _RECORD_KEYS], run.is_whole(record)


def _file_digest(path: Path, is_ours: bool) -> object:
    """A large file of ours changes throughout, so samples are enough. A user's file may change in one cell."""
    if path.stat().st_size <= _LARGEST_READ:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return Fingerprint.of(path).content if is_ours else _size_and_date(path)


def _size_and_date(path: Location) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
