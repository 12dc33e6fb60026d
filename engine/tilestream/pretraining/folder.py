"""A pretraining folder: the state to resume from, the encoder, and what became of each slide."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..cohorts.tables import to_csv
from ..core.atomic_writes import remove_abandoned, replace_file
from ..core.errors import InputError
from ..core.settings import flag
from ..core.tensor_files import read_facts
from ..encoders.checkpoint import WEIGHTS
from ..stream.slide_report import SlideReport
from .training_set import TrainingSet

STATE = "training.safetensors"

FAULT_FIELDS = ("status", "reason", "damaged_tiles")

OWN_FILES = (WEIGHTS, "encoder.json", "metrics.csv", "slides.csv", "tensorboard")
_LOCK = ".pretrain.lock"


@dataclass(frozen=True)
class Progress:
    """Stored with the state."""

    settings: dict[str, Any]
    """What must stay the same when the job resumes."""
    step: int
    steps: int
    tile_counts: str
    """A hash of how many tiles each slide had. While it holds, so do the batches."""
    seen: dict[str, list[str]]
    precision: str = ""
    faults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `FAULT_FIELDS` of each slide that gave trouble in training."""
    normalisation: dict[str, list[float]] | None = None
    """The `mean` and `std` of the pretrained weights that the job started from. None after a random start."""
    collapsed: bool = False

    def facts(self) -> dict[str, Any]:
        return {"training": asdict(self)}


def stored_progress(folder: Path, settings: dict[str, Any]) -> Progress | None:
    """None for a new job. Refuses a folder that is another job's, or holds others' files under our names."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder as --out")
    if not (folder / STATE).exists():
        # Only a job that ended before its first checkpoint leaves its lock without one.
        suspect = (WEIGHTS,) if (folder / _LOCK).exists() else OWN_FILES
        if taken := [name for name in suspect if (folder / name).exists()]:
            raise InputError(f"{folder} has no job to resume, but has its own {taken[0]}; choose another --out")
        return None
    progress, now = Progress(**read_facts(folder / STATE, "training")), json.loads(json.dumps(settings))
    differences = [_difference(name, was, now[name]) for name, was in progress.settings.items() if was != now[name]]
    if differences:
        raise InputError(f"{folder} was made with {', '.join(differences)}; use the same, or another --out")
    return progress


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another job is training in {folder}; stop it, or choose another --out") from error
    with lock:
        remove_abandoned(folder)
        yield


def set_aside(folder: Path) -> Path | None:
    """Moves an earlier pretraining job's files to `folder/earlier-N/`, and returns that path. None if there is none."""
    if not any((folder / name).is_file() for name in (STATE, "encoder.json")):
        return None
    with lock_folder(folder):
        candidates = (folder / f"earlier-{number}" for number in count(1))
        earlier = next(path for path in candidates if not path.exists())
        earlier.mkdir()
        # The state is moved last, so that an interrupted move leaves a job that can be resumed.
        for name in (*OWN_FILES, STATE):
            if (folder / name).exists():
                (folder / name).rename(earlier / name)
    return earlier


def write_slide_table(folder: Path, chosen: TrainingSet, reports: list[SlideReport]) -> None:
    rows: list[list[Any]] = [["slide_id", "patient_id", "status", "reason", "tiles", "damaged_tiles", "stain_flag"]]
    for each in reports:
        patient = chosen.patient_of[each.slide_id]
        rows.append([each.slide_id, patient, each.status, each.reason, each.tiles, each.damaged_tiles, each.stain_flag])
    rows += [[name, chosen.patient_of[name], "left out", why, "", "", ""] for name, why in chosen.left_out.items()]
    replace_file(folder / "slides.csv", to_csv(rows))


def _difference(name: str, was: Any, now: Any) -> str:
    if name == "slides":
        odd = min(set(was) ^ set(now), default="")
        return f"other slides ({len(was)}, now {len(now)}, such as {odd})"
    return f"{was} ranks (now {now})" if name == "ranks" else f"{flag(name)} {str(was)[:40]} (now {str(now)[:40]})"
