"""Stores the progress of a training, so that the same command continues it after an interruption."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ....core.atomic_writes import remove_abandoned
from ....core.errors import InputError
from ....core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ....runs.results.reader import print_note
from ....training.stepper import strip_prefix
from .folds import MilFold

_LEAST_SECONDS = 5.0
# A large checkpoint or a slow disk makes checkpoints rarer, so that they take about 2% of the time.
_TRAINING_PER_WRITING = 50


@dataclass(frozen=True)
class StackState:
    """The folds that are being trained together, and all that their next step depends on."""

    folds: list[int]
    stepper: Tensors
    random: Tensors = field(default_factory=dict)
    """The states of PyTorch's random number generators, if the training was interrupted."""


class Checkpoint:
    """The file of one training."""

    def __init__(self, path: Path, folds: Sequence[MilFold[Any]]) -> None:
        self._path, self._folds = path, folds
        self._due = time.monotonic() + _LEAST_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, stack: StackState) -> None:
        started = time.monotonic()
        parts = {f"best.{number}": fold.stopping.best_weights for number, fold in enumerate(self._folds)}
        parts |= {"stepper": stack.stepper, "random": stack.random}
        tensors = {f"{prefix}.{name}": value.cpu() for prefix, part in parts.items() for name, value in part.items()}
        progress = {"stack": stack.folds, "folds": [fold.progress() for fold in self._folds]}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(self._path, tensors, {"progress": progress})
        ended = time.monotonic()
        self._due = ended + max(_LEAST_SECONDS, _TRAINING_PER_WRITING * (ended - started))

    def restore(self) -> StackState:
        """Restores the folds, and returns the stack that was being trained. Without a file, that stack is empty."""
        if not self._path.exists():
            return StackState([], {})
        try:
            progress, tensors = read_facts(self._path, "progress"), read_tensors(self._path)
        except InputError as error:
            raise InputError(f"the checkpoint {self._path} is damaged; delete it to train from the start") from error
        for number, (fold, own) in enumerate(zip(self._folds, progress["folds"], strict=True)):
            fold.restore(own, strip_prefix(tensors, f"best.{number}."))
        epochs = sum(len(fold.stopping.losses) for fold in self._folds)
        print_note(f"resuming an interrupted training, whose folds have finished {epochs:,} epochs in all")
        return StackState(progress["stack"], strip_prefix(tensors, "stepper."), strip_prefix(tensors, "random."))


class Checkpoints:
    """The checkpoints of one job. Each is named by a hash of all its inputs, so no other training can resume it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.paths = folder, list[Path]()

    def of(self, folds: Sequence[MilFold[Any]], *inputs: object) -> Checkpoint:
        """The `folds` must be untrained. `inputs` are the other values on which their training depends."""
        digest = hashlib.sha256(repr([version("tilestream"), *inputs]).encode())
        for fold in folds:
            model = type(fold.model).__name__, fold.model.settings
            digest.update(repr([model, fold.train.tolist(), fold.val.tolist(), fold.progress()]).encode())
            for value in fold.model.state_dict().values():
                digest.update(value.cpu().numpy().tobytes())
        self.paths.append(self._folder / f"{digest.hexdigest()[:32]}.safetensors")
        return Checkpoint(self.paths[-1], folds)


@contextmanager
def checkpoints_for(out: Path) -> Iterator[Checkpoints]:
    """Keeps checkpoints in a hidden folder beside the result `out`, and removes them if the job succeeds."""
    folder = out.resolve().with_name(f".{out.resolve().name}.checkpoints")
    remove_abandoned(folder)
    yield (checkpoints := Checkpoints(folder))
    for path in checkpoints.paths:
        path.unlink(missing_ok=True)
    with suppress(OSError):  # The folder may hold the checkpoints of another command.
        folder.rmdir()


def random_state(memory: torch.device) -> Tensors:
    state = {"cpu": torch.get_rng_state()}
    return state | {"cuda": torch.cuda.get_rng_state(memory)} if memory.type == "cuda" else state


def set_random_state(state: Tensors, memory: torch.device) -> None:
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], memory)
