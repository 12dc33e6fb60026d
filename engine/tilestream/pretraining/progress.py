"""Reads how far the job in a pretraining folder has come, and refuses the folder of a different job."""

import csv
import json
import math
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cohorts.tables import unescape_formula
from ..core.errors import InputError
from ..core.settings import flag
from ..core.tensor_files import read_facts
from ..encoders.checkpoint import WEIGHTS
from ..runs.run import read_json
from ..tiling.settings import TileSettings
from .initial_weights import Normalisation

STATE = "training.safetensors"
PROGRESS = "training.json"
"""A copy of the state's metadata, which identifies a finished job after its large state file was deleted."""

FAULT_FIELDS = ("status", "reason", "damaged_tiles")

KEPT, SCORES = "checkpoints", "evaluation.csv"

OWN_FILES = (WEIGHTS, "encoder.json", "config.json", PROGRESS, "metrics.csv", "slides.csv", "tensorboard", KEPT, SCORES)
STARTED = ".pretrain.lock"
"""This file stays in a folder once a job has started there. The lock itself exists only while a job runs."""


@dataclass(frozen=True)
class TrainingProgress:
    """The metadata of the state file."""

    settings: dict[str, Any]
    """What must stay the same when the job resumes."""
    step: int
    steps: int
    tile_counts: str
    """A hash of each slide's number of tiles, or "" if unknown. The batches stay the same as long as it does."""
    seen: dict[str, list[str]]
    precision: str = ""
    faults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `FAULT_FIELDS` of each slide that failed or had damaged tiles in training."""
    normalisation: Normalisation | None = None
    """The `mean` and `std` of the pretrained weights that the job started from. None means RGB from 0 to 1."""
    collapsed: bool = False
    detector: str = ""
    """The tissue detector that gave `tile_counts`. Version 0.3.0 did not store it."""
    architecture: dict[str, Any] | None = None
    """The fields of the model's `Architecture`. Version 0.3.0 had only the timm model that --arch names."""
    earlier_steps: int = 0
    """The number of steps of the jobs that this one continues. Its batches follow theirs."""
    job_id: str = field(default_factory=lambda: uuid.uuid4().hex)


def count_steps(settings: dict[str, Any], usable_slides: int) -> int:
    return settings["steps"] or math.ceil(settings["epochs"] * usable_slides / settings["ranks"])


def stored_progress(folder: Path, settings: dict[str, Any]) -> TrainingProgress | None:
    """Return None for a new job. Refuse a folder of a different job, or one with files that would be overwritten."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder as --out")
    now = json.loads(json.dumps(settings))
    if (folder / STATE).exists():
        progress = TrainingProgress(**read_facts(folder / STATE, "training"))
    elif finished := _finished_without_state(folder, now):
        progress = finished
    else:
        # A job that ended before its first checkpoint leaves files that may be overwritten.
        protected = (WEIGHTS,) if (folder / STARTED).exists() else OWN_FILES
        if taken := [name for name in protected if (folder / name).exists()]:
            raise InputError(f"{folder} has no job to resume, but has its own {taken[0]}; choose another --out")
        return None
    # A setting that an older version lacked was off, which is None.
    was = {"method": "moco"} | progress.settings
    names = now if was["method"] == now["method"] else ["method"]
    if differences := [_difference(name, was.get(name), now[name]) for name in names if was.get(name) != now[name]]:
        advice = "use the same, or another --out"
        if any(was.get(name) != now[name] for name in ("steps", "epochs") if name in names):
            advice += f". To train it further, give --init {folder} with a new --out"
        raise InputError(f"{folder} was made with {', '.join(differences)}; {advice}")
    return progress


def rejected_at_start(folder: Path) -> list[str] | None:
    """Return the rejected slides that the job in this folder has left out, or None for a new job."""
    if (folder / STATE).is_file():
        facts = read_facts(folder / STATE, "training")
    elif (folder / WEIGHTS).is_file():
        facts = read_json(folder / PROGRESS) if (folder / PROGRESS).is_file() else {"settings": {}}
    else:
        return None
    return facts["settings"].get("rejected") or []


def _finished_without_state(folder: Path, now: dict[str, Any]) -> TrainingProgress | None:
    if not all((folder / name).is_file() for name in (WEIGHTS, "encoder.json")):
        return None
    encoder = read_facts(folder / WEIGHTS, "encoder")
    if (folder / PROGRESS).is_file():
        progress = TrainingProgress(**read_json(folder / PROGRESS))
    elif "collapsed" not in encoder and (folder / "slides.csv").is_file():
        progress = _progress_of_version_0_3(folder, encoder, now)
    else:
        return None
    return progress if encoder["step"] == progress.steps else None


def _progress_of_version_0_3(folder: Path, encoder: dict[str, Any], now: dict[str, Any]) -> TrainingProgress:
    """That version kept most settings only in the state file. Those are taken to be the present job's."""
    with (folder / "slides.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {unescape_formula(row["slide_id"]): row for row in csv.DictReader(file) if row["status"] != "left out"}
    tiles = TileSettings(**encoder["tiles"], masks=now["masks"])
    known = {name: value for name, value in encoder["tiles"].items() if name in now}
    known |= {"max_background": tiles.background_limit, "segmenter": None, "min_focus": None}
    known |= {"method": "moco", "init": None}
    known |= {"arch": encoder["arch"], "stain_target": encoder["stain_target"], "slides": sorted(rows)}
    faults = {
        slide_id: {"status": "failed", "reason": row["reason"], "damaged_tiles": 0}
        for slide_id, row in rows.items()
        if row["status"] == "failed"
    }
    steps = count_steps(now, len(encoder["seen"]["slides"]))
    return TrainingProgress(now | known, encoder["step"], steps, "", encoder["seen"], encoder["precision"], faults)


def _difference(name: str, was: Any, now: Any) -> str:
    if name == "slides":
        example = min(set(was) ^ set(now), default="")
        return f"other slides ({len(was)}, now {len(now)}, such as {example})"
    return f"{was} ranks (now {now})" if name == "ranks" else f"{flag(name)} {str(was)[:40]} (now {str(now)[:40]})"
