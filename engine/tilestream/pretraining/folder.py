"""Reads and writes a pretraining folder: the state to resume from, the encoder, and each slide's status."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console

from ..cohorts.tables import to_csv
from ..core.atomic_writes import remove_abandoned, replace_file
from ..core.errors import InputError
from ..core.locks import locked
from ..core.settings import flag
from ..core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ..encoders.checkpoint import TILE_SETTINGS, WEIGHTS, EncoderCheckpoint
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..training.stepper import Stepper, strip_prefix
from .moco import Normalisation
from .settings import EPOCHS, PretrainSettings
from .training_set import TrainingSet

STATE = "training.safetensors"

FAULT_FIELDS = ("status", "reason", "damaged_tiles")

OWN_FILES = (WEIGHTS, "encoder.json", "metrics.csv", "slides.csv", "tensorboard")
# This file stays in a folder once a job has started there. The lock itself exists only while a job runs.
_STARTED, _LOCK = ".pretrain.lock", ".pretrain.lease"


@dataclass(frozen=True)
class TrainingProgress:
    """The metadata of the state file."""

    settings: dict[str, Any]
    """What must stay the same when the job resumes."""
    step: int
    steps: int
    tile_counts: str
    """A hash of each slide's number of tiles. The batches stay the same as long as it does."""
    seen: dict[str, list[str]]
    precision: str = ""
    faults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `FAULT_FIELDS` of each slide that failed or had damaged tiles in training."""
    normalisation: Normalisation | None = None
    """The `mean` and `std` of the pretrained weights that the job started from. None after a random start."""
    collapsed: bool = False


def stored_progress(folder: Path, settings: dict[str, Any]) -> TrainingProgress | None:
    """Return None for a new job. Refuse a folder of a different job, or one with files that would be overwritten."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give a folder as --out")
    if not (folder / STATE).exists():
        # A job that ended before its first checkpoint leaves files that may be overwritten.
        protected = (WEIGHTS,) if (folder / _STARTED).exists() else OWN_FILES
        if taken := [name for name in protected if (folder / name).exists()]:
            raise InputError(f"{folder} has no job to resume, but has its own {taken[0]}; choose another --out")
        return None
    progress, now = TrainingProgress(**read_facts(folder / STATE, "training")), json.loads(json.dumps(settings))
    differences = [_difference(name, was, now[name]) for name, was in progress.settings.items() if was != now[name]]
    if differences:
        raise InputError(f"{folder} was made with {', '.join(differences)}; use the same, or another --out")
    return progress


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK, if_held=f"another job is training in {folder}; stop it, or choose another --out"):
        (folder / _STARTED).touch()
        remove_abandoned(folder)
        yield


def set_aside(folder: Path) -> Path | None:
    """Move an earlier pretraining job's files to `folder/earlier-N/`, and return that path, if there are any."""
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


class CheckpointManager:
    """Resumes a job from its folder and saves it there. Every rank has one, but only the first rank writes."""

    def __init__(
        self,
        folder: Path,
        stream: TileStream,
        training_set: TrainingSet,
        method: PretrainSettings,
        stepper: Stepper,
        settings: dict[str, Any],
        normalisation: Normalisation | None,
        console: Console,
    ) -> None:
        self.folder, self.stepper, self._stream, self._training_set, self._method = (
            folder,
            stepper,
            stream,
            training_set,
            method,
        )
        self.progress = replace(self._load_progress(settings, console), normalisation=normalisation)
        if self.progress.step:
            try:
                stepper.restore(read_tensors(folder / STATE))
            except RuntimeError as error:
                raise InputError(f"{folder / STATE} does not fit {method.arch}; check timm's version") from error

    @property
    def failed_slides(self) -> int:
        return sum(fault["status"] == "failed" for fault in self.progress.faults.values())

    def save(self, step: int, state: Tensors) -> None:
        faults = dict(self.progress.faults)
        own = {
            report.slide_id: {name: getattr(report, name) for name in FAULT_FIELDS}
            for report in self._stream.reports.values()
            if report.status == "failed" or report.damaged_tiles
        }
        for found in self.stepper.ranks.gather(own):
            faults |= {slide: max(fault, faults.get(slide, fault), key=_severity) for slide, fault in found.items()}
        self.progress = replace(self.progress, step=step, faults=faults, precision=self.stepper.precision)
        if self.stepper.ranks.is_first:
            write_tensors(self.folder / STATE, state, {"training": asdict(self.progress)})
        self._write_encoder(state)

    def restore_encoder(self) -> None:
        """Write a finished job's encoder again, because the job may have been killed before it wrote every file."""
        self._write_encoder(self.stepper.state())

    def _write_encoder(self, state: Tensors) -> None:
        progress, config = self.progress, self._stream.config
        normalisation: dict[str, Any] = progress.normalisation or {}
        if self.stepper.ranks.is_first:
            EncoderCheckpoint(
                arch=self._method.arch,
                step=progress.step,
                precision=progress.precision,
                tiles={name: getattr(config.settings, name) for name in TILE_SETTINGS},
                stain_target=asdict(config.target),
                seen=progress.seen,
                file=self.folder / WEIGHTS,
                collapsed=progress.collapsed,
                **normalisation,
            ).save(strip_prefix(state, "model.query.backbone."))
            reports = [
                replace(each, **progress.faults.get(each.slide_id, {})) for each in self._stream.reports.values()
            ]
            _write_slide_table(self.folder, self._training_set, reports)
        # The other ranks wait here, because torchrun kills all ranks once one has exited with an error.
        self.stepper.ranks.gather(None)

    def _load_progress(self, settings: dict[str, Any], console: Console) -> TrainingProgress:
        method, ranks, counts = self._method, self.stepper.ranks, self._stream.plan().counts
        stored = stored_progress(self.folder, settings)
        usable = [slide.id for slide, count in zip(self._stream.slides, counts.sum(axis=0), strict=True) if count]
        # The ranks may be able to read different slides, but they must agree on the number of steps.
        found = ranks.gather((usable, stored.step if stored else 0))
        if len({step for _, step in found}) > 1:
            raise InputError(f"the ranks see different checkpoints in {self.folder}; put it on shared storage")
        tile_counts = hashlib.sha256(counts.tobytes()).hexdigest()[:16]
        if stored and stored.step == stored.steps:
            # The counts may differ if a slide failed in only one of the two runs.
            failed = {each.slide_id for each in self._stream.reports.values() if each.status == "failed"}
            failed_then = {slide for slide, fault in stored.faults.items() if fault["status"] == "failed"}
            if tile_counts != stored.tile_counts and failed == failed_then:
                cause = f"{self.folder} was trained on other tiles than the slides, masks or filter give now"
                raise InputError(f"{cause}; remove it to train again, or choose another --out")
            return stored
        slides = {slide for own, _ in found for slide in own}
        steps = method.steps or math.ceil((method.epochs or EPOCHS) * len(slides) / ranks.count)
        start = stored or TrainingProgress(settings, 0, steps, tile_counts, {"slides": [], "patients": []})
        console.print(f"{counts.sum():,} tiles on {len(usable):,} slides; {start.steps:,} steps")
        if stored:
            change = (
                "" if tile_counts == stored.tile_counts else ", with different batches, because the tiles have changed"
            )
            console.print(f"resuming after step {stored.step:,}{change}")
        seen = {"slides": slides, "patients": {self._training_set.patient_of[slide] for slide in slides}}
        return replace(
            start, tile_counts=tile_counts, seen={key: sorted({*start.seen[key], *seen[key]}) for key in seen}
        )


def _severity(fault: dict[str, Any]) -> tuple[bool, int]:
    return fault["status"] == "failed", fault["damaged_tiles"]


def _write_slide_table(folder: Path, training_set: TrainingSet, reports: list[SlideReport]) -> None:
    rows: list[list[Any]] = [["slide_id", "patient_id", "status", "reason", "tiles", "damaged_tiles", "stain_flag"]]
    for each in reports:
        patient = training_set.patient_of[each.slide_id]
        rows.append([each.slide_id, patient, each.status, each.reason, each.tiles, each.damaged_tiles, each.stain_flag])
    rows += [
        [name, training_set.patient_of[name], "left out", why, "", "", ""]
        for name, why in training_set.left_out.items()
    ]
    replace_file(folder / "slides.csv", to_csv(rows))


def _difference(name: str, was: Any, now: Any) -> str:
    if name == "slides":
        example = min(set(was) ^ set(now), default="")
        return f"other slides ({len(was)}, now {len(now)}, such as {example})"
    return f"{was} ranks (now {now})" if name == "ranks" else f"{flag(name)} {str(was)[:40]} (now {str(now)[:40]})"
