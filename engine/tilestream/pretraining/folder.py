"""Reads and writes a pretraining folder: the state to resume from, the encoder, and each slide's status."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console

from ..cohorts.tables import to_csv
from ..core.atomic_writes import remove_abandoned, replace_file, to_json
from ..core.errors import InputError
from ..core.locks import locked
from ..core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ..encoders.checkpoint import TILE_SETTINGS, WEIGHTS, EncoderCheckpoint
from ..runs.results.reader import MANIFEST, Result
from ..stream.hung_slides import HUNG
from ..stream.slide_report import SlideReport
from ..stream.tile_stream import TileStream
from ..training.stepper import Stepper, strip_prefix
from .method import Method
from .progress import (
    FAULT_FIELDS,
    KEPT,
    OWN_FILES,
    PROGRESS,
    STARTED,
    STATE,
    TrainingProgress,
    count_steps,
    stored_progress,
)
from .training_set import TrainingSet

_LOCK = ".pretrain.lease"


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK, if_held=f"another job is training in {folder}; stop it, or choose another --out"):
        (folder / STARTED).touch()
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
        method: Method,
        stepper: Stepper,
        settings: dict[str, Any],
        console: Console,
    ) -> None:
        self.folder, self.stepper = folder, stepper
        self._stream, self._training_set, self._method = stream, training_set, method
        self.progress = self._load_progress(settings, console)
        if self.progress.step and (folder / STATE).exists():
            try:
                stepper.restore(read_tensors(folder / STATE))
            except RuntimeError as error:
                name = method.initial.architecture.name
                raise InputError(f"{folder / STATE} does not fit {name}; check timm's version") from error
        elif method.initial.earlier:
            self._continue_from(method.initial.earlier, console)

    @property
    def failed_slides(self) -> int:
        return sum(fault["status"] == "failed" for fault in self.progress.faults.values())

    def save(self, step: int, state: Tensors) -> None:
        # A slide that hung counts as failed only for as long as a rank still reports it.
        faults = {slide: fault for slide, fault in self.progress.faults.items() if fault["reason"] != HUNG}
        own = {
            report.slide_id: {name: getattr(report, name) for name in FAULT_FIELDS}
            for report in self._stream.reports.values()
            if report.status == "failed" or report.damaged_tiles
        }
        for found in self.stepper.ranks.gather(own):
            faults |= {slide: max(fault, faults.get(slide, fault), key=_severity) for slide, fault in found.items()}
        self.progress = replace(
            self.progress, step=step, faults=faults, tile_counts=self._tile_counts(), precision=self.stepper.precision
        )
        if self.stepper.ranks.is_first:
            # The kept encoder comes first, because a job that resumes from the state does not repeat this step.
            every = self._method.config.keep_every
            if every and (step % every == 0 or step == self.progress.steps):
                self.save_encoder(self.folder / KEPT / f"step-{step:07}", state)
            write_tensors(self.folder / STATE, state, {"training": asdict(self.progress)})
        self._write_encoder(state)

    def save_encoder(self, folder: Path, state: Tensors) -> None:
        progress, method, config = self.progress, self._method, self._stream.config
        architecture = method.initial.architecture
        normalisation: dict[str, Any] = progress.normalisation or {}
        checkpoint = EncoderCheckpoint(
            arch=architecture.name,
            arguments=architecture.arguments,
            library=architecture.library,
            method=method.config.method,
            init=progress.settings.get("init"),
            step=progress.step,
            earlier_steps=progress.earlier_steps,
            precision=progress.precision,
            tiles={name: getattr(config.settings, name) for name in TILE_SETTINGS} | {"size": method.config.input_size},
            stain_target=asdict(config.target),
            seen=progress.seen,
            file=folder / WEIGHTS,
            collapsed=progress.collapsed,
            **normalisation,
        )
        place = ".".join(filter(None, ["model", method.backbone_prefix, architecture.weights_place]))
        folder.mkdir(parents=True, exist_ok=True)
        checkpoint.save(strip_prefix(state, f"{place}."))
        # In the main folder of a job from 0.3.0, a config.json would be the user's own.
        if progress.architecture or folder != self.folder:
            checkpoint.save_configuration()

    def restore_encoder(self) -> None:
        """Write the encoder again if the job was killed after it saved its state, but before it wrote every file."""
        has_state = (self.folder / STATE).exists()
        if any(self.stepper.ranks.gather(has_state and not self._is_encoder_saved())):
            self._write_encoder(self.stepper.state())

    def _is_encoder_saved(self) -> bool:
        with suppress(InputError, OSError, ValueError):
            copies = (
                read_facts(self.folder / WEIGHTS, "encoder"),
                json.loads((self.folder / "encoder.json").read_bytes()),
            )
            others = ["slides.csv", "config.json"] if self.progress.architecture else ["slides.csv"]
            has_others = all((self.folder / name).exists() for name in others)
            return has_others and all(each["step"] == self.progress.step for each in copies)
        return False

    def _write_encoder(self, state: Tensors) -> None:
        progress = self.progress
        if self.stepper.ranks.is_first:
            reports = [
                replace(each, **progress.faults.get(each.slide_id, {})) for each in self._stream.reports.values()
            ]
            _write_slide_table(self.folder, self._training_set, reports)
            replace_file(self.folder / PROGRESS, to_json(asdict(progress)))
            self.save_encoder(self.folder, state)
        # The other ranks wait here, because torchrun kills all ranks once one has exited with an error.
        self.stepper.ranks.gather(None)

    def _continue_from(self, earlier: EncoderCheckpoint, console: Console) -> None:
        """Take the heads and both networks from the earlier job's state, wherever they have the same shape."""
        file, model = earlier.file.with_name(STATE), self.stepper.model
        has_state = file.is_file() and read_facts(file, "training")["step"] == earlier.step
        if not (has_state and earlier.method == self._method.config.method):
            console.print(f"continuing the encoder of {earlier.file.parent}, with new heads")
            return
        stored, own = strip_prefix(read_tensors(file), "model."), model.state_dict()
        fitting = {name: value for name, value in stored.items() if name in own and value.shape == own[name].shape}
        model.load_state_dict(fitting, strict=False)
        console.print(f"continuing {earlier.file.parent}, with {len(fitting):,} of its {len(stored):,} tensors")

    def _tile_counts(self) -> str:
        """They change if a slide whose planning hung has answered."""
        return hashlib.sha256(self._stream.plan().counts.tobytes()).hexdigest()[:16]

    def _load_progress(self, settings: dict[str, Any], console: Console) -> TrainingProgress:
        config, ranks, access = self._stream.config, self.stepper.ranks, self._stream.plan()
        stored, counts = stored_progress(self.folder, settings), access.counts
        # A slide whose planning hangs may join later, so it counts towards the steps and as seen.
        usable = [
            slide.id for at, slide in enumerate(self._stream.slides) if counts[:, at].any() or at in access.unplanned
        ]
        # The ranks may be able to read different slides, but they must agree on the number of steps.
        found = ranks.gather((usable, stored.step if stored else 0))
        if len({step for _, step in found}) > 1:
            raise InputError(f"the ranks see different checkpoints in {self.folder}; put it on shared storage")
        tile_counts = self._tile_counts()
        if stored and stored.step == stored.steps:
            # The counts may differ if a slide failed in only one of the two runs.
            failed = {each.slide_id for each in self._stream.reports.values() if each.status == "failed"}
            failed_then = {slide for slide, fault in stored.faults.items() if fault["status"] == "failed"}
            has_other_detector = stored.detector != config.detector.name and config.settings.background_limit < 1
            if not stored.tile_counts:
                console.print(
                    f"version 0.3.0 finished {self.folder}, and its {STATE} is gone, so only the architecture, "
                    "the tile settings, the slides and the number of steps were compared with this job's",
                    style="yellow",
                )
            elif tile_counts != stored.tile_counts and has_other_detector:
                console.print(f"{self.folder} was trained on the tiles of an earlier tissue detector, and is kept")
            elif tile_counts != stored.tile_counts and failed == failed_then:
                cause = f"{self.folder} was trained on other tiles than the slides, masks or filter give now"
                raise InputError(f"{cause}; remove it to train again, or choose another --out")
            return stored
        slides = {slide for own, _ in found for slide in own}
        steps = count_steps(settings, len(slides))
        initial = self._method.initial
        start = stored or TrainingProgress(
            settings,
            0,
            steps,
            tile_counts,
            initial.earlier.seen if initial.earlier else {"slides": [], "patients": []},
            normalisation=initial.normalisation,
            architecture=asdict(initial.architecture),
            earlier_steps=initial.earlier.earlier_steps + initial.earlier.step if initial.earlier else 0,
        )
        console.print(f"{counts.sum():,} tiles on {len(usable):,} slides; {start.steps:,} steps")
        if stored:
            change = (
                "" if tile_counts == stored.tile_counts else ", with different batches, because the tiles have changed"
            )
            console.print(f"resuming after step {stored.step:,}{change}")
        seen = {"slides": slides, "patients": {self._training_set.patient_of[slide] for slide in slides}}
        by_filter = _seen_by_filter(config.settings.keep)
        all_seen = {key: sorted({*start.seen[key], *seen[key], *by_filter.get(key, ())}) for key in seen}
        return replace(start, tile_counts=tile_counts, seen=all_seen, detector=config.detector.name)


def _seen_by_filter(keep: object) -> dict[str, list[str]]:
    """A filter chooses the training tiles, so the encoder also depends on the filter's own slides and patients."""
    if isinstance(keep, str | os.PathLike) and Path(keep, MANIFEST).is_file():
        return Result(Path(keep)).facts["fitted_on"]
    return {}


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
