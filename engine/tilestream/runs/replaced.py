"""Earlier results that a job would otherwise destroy. They move to RUN/replaced-N, which is a run too.

The caller of each function that changes files must hold the run's lock.
"""

import shutil
from itertools import count
from pathlib import Path

from .copies import content_of
from .run import Record, Run

_PREFIX = "replaced-"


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
