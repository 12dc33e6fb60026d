"""Takes a job up where its folder left off, and keeps the folder up to date. Every rank has one; the first writes."""

import hashlib
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from ..core.errors import InputError
from ..core.tensor_files import Tensors, read_tensors, write_tensors
from ..encoders.checkpoint import TILE_SETTINGS, WEIGHTS, Checkpoint
from ..stream.tile_stream import TileStream
from ..training.stepper import Stepper, strip_prefix
from .folder import FAULT_FIELDS, STATE, Progress, stored_progress, write_slide_table
from .moco import Normalisation
from .settings import EPOCHS, PretrainSettings
from .training_set import TrainingSet


class Keeper:
    def __init__(
        self,
        folder: Path,
        stream: TileStream,
        chosen: TrainingSet,
        method: PretrainSettings,
        stepper: Stepper,
        settings: dict[str, Any],
        normalisation: Normalisation | None,
        console: Console,
    ) -> None:
        self.folder, self.stepper, self._stream, self._chosen, self._method = folder, stepper, stream, chosen, method
        self.progress = replace(self._take_up(settings, console), normalisation=normalisation)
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
            faults |= {slide: max(fault, faults.get(slide, fault), key=_gravity) for slide, fault in found.items()}
        self.progress = replace(self.progress, step=step, faults=faults, precision=self.stepper.precision)
        if self.stepper.ranks.is_first:
            write_tensors(self.folder / STATE, state, self.progress.facts())
        self._derive(state)

    def restore_encoder(self) -> None:
        """For a job that is done, but may have been killed between its last files."""
        self._derive(self.stepper.state())

    def _derive(self, state: Tensors) -> None:
        progress, config = self.progress, self._stream.config
        normalisation: dict[str, Any] = progress.normalisation or {}
        if self.stepper.ranks.is_first:
            Checkpoint(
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
            write_slide_table(self.folder, self._chosen, reports)
        # torchrun kills every rank once one has ended with a status.
        self.stepper.ranks.gather(None)

    def _take_up(self, settings: dict[str, Any], console: Console) -> Progress:
        method, ranks, counts = self._method, self.stepper.ranks, self._stream.plan().counts
        stored = stored_progress(self.folder, settings)
        usable = [slide.id for slide, count in zip(self._stream.slides, counts.sum(axis=0), strict=True) if count]
        # Ranks may differ on what they can read, but never on their number of steps.
        found = ranks.gather((usable, stored.step if stored else 0))
        if len({step for _, step in found}) > 1:
            raise InputError(f"the ranks see different checkpoints in {self.folder}; put it on storage that all share")
        tile_counts = hashlib.sha256(counts.tobytes()).hexdigest()[:16]
        if stored and stored.step == stored.steps:
            # Other counts are explained by a slide that failed then or now, but not both times.
            failed = {each.slide_id for each in self._stream.reports.values() if each.status == "failed"}
            failed_then = {slide for slide, fault in stored.faults.items() if fault["status"] == "failed"}
            if tile_counts != stored.tile_counts and failed == failed_then:
                cause = f"{self.folder} was trained on other tiles than the slides, masks or filter give now"
                raise InputError(f"{cause}; remove it to train again, or choose another --out")
            return stored
        slides = {slide for own, _ in found for slide in own}
        steps = method.steps or math.ceil((method.epochs or EPOCHS) * len(slides) / ranks.count)
        start = stored or Progress(settings, 0, steps, tile_counts, {"slides": [], "patients": []})
        console.print(f"{counts.sum():,} tiles on {len(usable):,} slides; {start.steps:,} steps")
        if stored:
            change = "" if tile_counts == stored.tile_counts else ", with other batches: the slides' tiles have changed"
            console.print(f"resuming after step {stored.step:,}{change}")
        seen = {"slides": slides, "patients": {self._chosen.patient_of[slide] for slide in slides}}
        return replace(
            start, tile_counts=tile_counts, seen={key: sorted({*start.seen[key], *seen[key]}) for key in seen}
        )


def _gravity(fault: dict[str, Any]) -> tuple[bool, int]:
    return fault["status"] == "failed", fault["damaged_tiles"]
