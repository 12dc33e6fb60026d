"""When `--redo` changes a run's encoder or settings, the earlier slides are kept aside until they are redone."""

import shutil
from itertools import count
from pathlib import Path

from .run import Run, content_of

_PREFIX = "replaced-"


def set_aside(path: Path) -> None:
    """Move the run's slides into a run of their own inside it."""
    aside = next(folder for number in count(1) if not (folder := path / f"{_PREFIX}{number}").exists())
    aside.mkdir()
    shutil.copy(path / "run.json", aside)
    for name in ("slides", "tiles", "slides.csv"):
        if (path / name).exists():
            (path / name).rename(aside / name)


def replaced_runs(path: Path) -> list[Run]:
    return [Run(file.parent) for file in sorted(path.glob(f"{_PREFIX}[0-9]*/run.json"))]


def remove_if_redone(earlier: Run, run: Run) -> bool:
    """Remove `earlier` if `run` holds each of its finished slides again, made from the same file."""
    for record in earlier.each_record():
        if record["status"] == "done":
            again = run.record(record["slide_id"])
            if not again or again["status"] == "failed" or content_of(again) != content_of(record):
                return False
    shutil.rmtree(earlier.path, ignore_errors=True)
    return True
