"""Trains on the common loop, from where an earlier call stopped."""

import hashlib
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ...core.arrays import Pixels
from ...core.errors import InputError, StoppedError
from ...core.settings import flag
from ...core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ...training.loop import Loop, Metrics, Schedule
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam, strip_prefix
from .cyclegan import LOSSES, CycleGAN
from .draws import Cropping, draw
from .recipe import Recipe

CHECKPOINT = "checkpoint"

_BETAS = (0.5, 0.999)
_HISTORY_ROWS, _LINE_SECONDS = 100, 10
_FLAGS = ("steps", "batch", "seed", "cycle_weight", "identity_weight")


@dataclass(frozen=True)
class Task:
    """All that decides the weights."""

    recipe: Recipe
    classes: list[str]
    tiles: Pixels
    counts: list[int]

    def facts(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.tiles.data).hexdigest()[:16]
        return asdict(self.recipe) | {"classes": self.classes, "counts": self.counts, "tiles": digest}


def make_stepper(task: Task, ranks: Ranks, settings: LoopSettings) -> Stepper:
    recipe = task.recipe
    torch.manual_seed(recipe.seed)
    gan = CycleGAN(recipe.design, recipe.crop, recipe.batch)
    for network in (*gan.generators, *gan.discriminators) if settings.compile else ():
        network.compile(dynamic=False)
    return Stepper(Cropping(gan, task.tiles, recipe.crop), adam(betas=_BETAS), ranks, settings)


def train(task: Task, checkpoint: Path, ranks: Ranks, settings: LoopSettings, console: Console) -> Tensors:
    """The generators' weights, and `history`: rows of a number of steps and the sums of their `LOSSES`."""
    recipe, facts, first = task.recipe, task.facts(), 0
    stepper, history = make_stepper(task, ranks, settings), torch.zeros(_HISTORY_ROWS, 1 + len(LOSSES))
    if checkpoint.exists():
        _require_same(read_facts(checkpoint, CHECKPOINT, "translate"), facts, checkpoint)
        stepper.restore(state := read_tensors(checkpoint))
        first, history = int(state["step"]), state["history"].clone()
        console.print(f"resuming after step {first:,}")

    def save(step: int, state: Tensors) -> None:
        write_tensors(checkpoint, state | {"history": history, "step": torch.tensor(step)}, {CHECKPOINT: facts})

    shown_step, shown_at = first, time.perf_counter()

    def observe(step: int, metrics: Metrics) -> None:
        nonlocal shown_step, shown_at
        history[(step - 1) * _HISTORY_ROWS // recipe.steps] += torch.tensor([1, *(metrics[name] for name in LOSSES)])
        if (seconds := time.perf_counter() - shown_at) >= _LINE_SECONDS:
            rate = (step - shown_step) / seconds
            left = (recipe.steps - step) / rate / 60
            console.print(f"step {step:,}/{recipe.steps:,}: {rate:.3g} steps/s, {left:,.1f} min left")
            shown_step, shown_at = step, time.perf_counter()

    if first < recipe.steps:
        draws = draw(task.counts, recipe.steps, recipe.batch, recipe.side - recipe.crop, recipe.seed)
        on_device = torch.from_numpy(draws).to(ranks.device.memory)
        held = round(recipe.steps * (1 - recipe.decaying_share))
        schedule = Schedule(recipe.steps, recipe.learning_rate, held=held)
        loop = Loop(stepper, schedule, recipe.seed, save, 60 * settings.checkpoint_minutes, observe)
        step, signal = loop.run(([on_device[at]] for at in range(first, recipe.steps)), first)
        if signal:
            raise StoppedError(step, recipe.steps, signal)
    weights = strip_prefix(stepper.state(), "model.gan.generators.")
    return {f"generators.{name}": value for name, value in weights.items()} | {"history": history}


def _require_same(was: dict[str, Any], now: dict[str, Any], checkpoint: Path) -> None:
    """The rate may change, to go on after diverging."""
    was, now = (each | each["design"] | {"design": None, "learning_rate": None} for each in (was, now))
    if not (changed := {name for name in now if was.get(name) != now[name]}):
        return
    if changed - {*_FLAGS, "side", "classes", "counts", "tiles"}:
        change = "another --preset or tile size"
    elif changed - {*_FLAGS}:
        change = "other tiles"
    else:
        change = ", ".join(f"{flag(name)} {was[name]} (now {now[name]})" for name in sorted(changed))
    raise InputError(f"{checkpoint.parent} holds an unfinished job with {change}; use the same, or give --restart")
