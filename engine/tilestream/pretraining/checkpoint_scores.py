"""Scores a pretraining job's checkpoints on labelled tiles, and keeps the scores in evaluation.csv."""

import csv
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console

from ..cohorts.tables import to_csv, unescape_formula
from ..core.atomic_writes import replace_file
from ..core.daemon_pool import abandoning
from ..core.devices import Device
from ..core.errors import InputError
from ..training.loop import StepMetrics
from .evaluation.evaluator import CheckpointEvaluator
from .evaluation.sources import ReadBatches
from .folder import CheckpointManager
from .progress import SCORES
from .settings import PretrainConfig


class CheckpointScores:
    """Only the first rank has one. The other ranks wait for it in their next step."""

    def __init__(self, config: PretrainConfig, device: Device, console: Console) -> None:
        tiles: dict[str, Any] = {}
        if config.evaluate_annotations:
            tiles = {"annotations": config.evaluate_annotations, "size": config.input_size, "mpp": config.mpp}
        try:
            self._evaluator = CheckpointEvaluator(config.evaluate, device, **tiles)
        except InputError as error:
            cause = str(error).replace("--annotations", "--evaluate-annotations")
            raise InputError(f"--evaluate cannot be used: {cause}") from error
        self._file, self._console = Path(config.out, SCORES), console
        # A job may resume with other tiles, whose scores cannot be compared with the earlier ones.
        self._source = {
            "tiles": os.fspath(config.evaluate or ""),
            "annotations": os.fspath(config.evaluate_annotations or ""),
        }
        console.print(self._evaluator.summary())

    def add(self, checkpoints: CheckpointManager, read: ReadBatches = iter) -> StepMetrics:
        """Score the latest checkpoint, or the initial weights before the first. Return the scores, if they are new."""
        step = checkpoints.progress.step
        # A job that was killed before its first checkpoint may start again with other settings.
        rows = self._stored_rows() if step else []
        identity = {"step": str(step)} | self._source
        if any(identity.items() <= row.items() for row in rows):
            return {}
        try:
            # Reads that hang here must not keep the threads that the training tiles need.
            with abandoning():
                scores = (
                    self._evaluator.score(checkpoints.folder, read) if step else self._score_initial(checkpoints, read)
                )
        except InputError as error:
            self._console.print(f"step {step:,} was not evaluated: {error}", style="yellow")
            return {}
        rows.append({"step": step} | scores | self._source)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        replace_file(self._file, to_csv([columns, *([row.get(name, "") for name in columns] for row in rows)]))
        shown = [f"{name} {scores[name]:.3f}" for name in ("linear", "knn", "robustness") if name in scores]
        self._console.print("  ".join([f"evaluated step {step:,}", *shown]))
        return {f"evaluate/{name}": value for name, value in scores.items()}

    def _score_initial(self, checkpoints: CheckpointManager, read: ReadBatches) -> StepMetrics:
        with TemporaryDirectory() as folder:
            checkpoints.save_encoder(Path(folder), checkpoints.stepper.state())
            return self._evaluator.score(Path(folder), read)

    def _stored_rows(self) -> list[dict[str, Any]]:
        lines = self._file.read_text("utf-8-sig").splitlines() if self._file.exists() else []
        return [{name: unescape_formula(cell) for name, cell in row.items()} for row in csv.DictReader(lines)]
