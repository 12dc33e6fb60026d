"""Turns a preset into hyperparameters, and trains the CycleGAN from the start or from a checkpoint."""

import hashlib
import math
import time
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ...core.arrays import Pixels
from ...core.errors import InputError, StoppedError
from ...core.settings import flag
from ...core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ...training.loop import CosineSchedule, StepMetrics, TrainingLoop
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam, strip_prefix
from .cyclegan import LOSSES, CroppingCycleGAN, CycleGAN, CycleGANSpec, draw_steps
from .settings import MOST_STEPS, TranslateSettings

CHECKPOINT = "checkpoint"

_PAPER_EPOCHS, _PAPER_CROP, _PAPER_ENLARGEMENT = 50, 256, 286 / 256
_MIN_CROP = 32

# Nuclei change in size and number only with a low cycle weight, and do so quickly only if they are a few pixels wide.
_SMALL_MPP, _SMALL_STEPS = 1.0, 1500
_SMALL = CycleGANSpec(
    width=12,
    blocks=2,
    outer_kernel=3,
    adds_to_input=True,
    discriminator_width=32,
    discriminator_downsamplings=2,
    patch_loss=True,
    cycle_weight=1.0,
    identity_weight=0.0,
)

_BETAS = (0.5, 0.999)
_HISTORY_ROWS, _SECONDS_BETWEEN_MESSAGES = 100, 10
_OPTIONS = {"steps", "batch", "seed", "cycle_weight", "identity_weight"}
_FROM_TILES = {"side", "classes", "counts", "tiles"}
# Checkpoints and results store these fields under other keys.
_STORED_KEYS = {
    "spec": "design",
    "decay_fraction": "decaying_share",
    "downsamplings": "halvings",
    "discriminator_width": "judge_width",
    "discriminator_downsamplings": "judge_halvings",
    "patch_loss": "judges_cells",
}


@dataclass(frozen=True)
class CycleGANHyperparameters:
    spec: CycleGANSpec
    side: int
    """The size in pixels to which a whole tile is resized."""
    crop: int
    batch: int
    steps: int
    learning_rate: float
    decay_fraction: float
    """The learning rate decays over this last fraction of the steps."""
    seed: int


def resolve_preset(settings: TranslateSettings, size: int, mpp: float, tiles: int) -> CycleGANHyperparameters:
    """`size` and `mpp` describe the tiles, and `tiles` is the number of tiles in the larger class."""
    is_paper = settings.preset == "paper"
    if is_paper:
        spec, side, crop = CycleGANSpec(), size * _PAPER_ENLARGEMENT, max(_MIN_CROP, min(size, _PAPER_CROP))
        batch, rate, decay_fraction = settings.batch or 1, settings.learning_rate or 2e-4, 0.0
    else:
        spec, side, crop = _SMALL, size * min(1, mpp / _SMALL_MPP), _MIN_CROP
        batch, rate, decay_fraction = settings.batch or 4, settings.learning_rate or 1e-3, 0.5
    if settings.steps:
        steps = settings.steps
    elif settings.epochs or is_paper:
        steps = math.ceil((settings.epochs or _PAPER_EPOCHS) * tiles / batch)
    else:
        steps = _SMALL_STEPS
    if steps * batch > MOST_STEPS:
        raise InputError(f"{steps:,} steps of {batch} tiles exceed {MOST_STEPS:,} tiles; lower --epochs or --steps")
    if settings.cycle_weight is not None:
        spec = replace(spec, cycle_weight=settings.cycle_weight)
    if settings.identity_weight is not None:
        spec = replace(spec, identity_weight=settings.identity_weight)
    return CycleGANHyperparameters(
        spec, max(round(side), crop), crop, batch, steps, rate, decay_fraction, settings.seed
    )


@dataclass(frozen=True)
class TrainingInputs:
    """Everything that determines the trained weights."""

    parameters: CycleGANHyperparameters
    classes: list[str]
    tiles: Pixels
    counts: list[int]
    """The number of tiles of each class."""

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """It is stored with the weights, to recognise a rerun with the same inputs."""
        stored = asdict(
            self.parameters, dict_factory=lambda items: {_STORED_KEYS.get(name, name): value for name, value in items}
        )
        digest = hashlib.sha256(self.tiles.data).hexdigest()[:16]
        return stored | {"classes": self.classes, "counts": self.counts, "tiles": digest}


def make_stepper(inputs: TrainingInputs, ranks: Ranks, settings: LoopSettings) -> Stepper:
    parameters = inputs.parameters
    torch.manual_seed(parameters.seed)
    gan = CycleGAN(parameters.spec, parameters.crop, parameters.batch)
    if settings.compile:
        for network in (*gan.generators, *gan.discriminators):
            network.compile(dynamic=False)
    return Stepper(CroppingCycleGAN(gan, inputs.tiles, parameters.crop), adam(betas=_BETAS), ranks, settings)


def train(inputs: TrainingInputs, checkpoint: Path, ranks: Ranks, settings: LoopSettings, console: Console) -> Tensors:
    """Returns the generators' weights and `history`, whose rows hold a number of steps and their summed `LOSSES`."""
    parameters, steps, first = inputs.parameters, inputs.parameters.steps, 0
    stepper, history = make_stepper(inputs, ranks, settings), torch.zeros(_HISTORY_ROWS, 1 + len(LOSSES))
    if checkpoint.exists():
        _require_same_inputs(read_facts(checkpoint, CHECKPOINT, "translate"), inputs.metadata, checkpoint)
        state = read_tensors(checkpoint)
        stepper.restore(state)
        first, history = int(state["step"]), state["history"].clone()
        console.print(f"resuming after step {first:,}")

    def save(step: int, state: Tensors) -> None:
        progress = {"history": history, "step": torch.tensor(step)}
        write_tensors(checkpoint, state | progress, {CHECKPOINT: inputs.metadata})

    shown_step, shown_at = first, time.perf_counter()

    def observe(step: int, metrics: StepMetrics) -> None:
        nonlocal shown_step, shown_at
        history[(step - 1) * _HISTORY_ROWS // steps] += torch.tensor([1, *(metrics[name] for name in LOSSES)])
        if (seconds := time.perf_counter() - shown_at) >= _SECONDS_BETWEEN_MESSAGES:
            rate = (step - shown_step) / seconds
            console.print(f"step {step:,}/{steps:,}: {rate:.3g} steps/s, {(steps - step) / rate / 60:,.1f} min left")
            shown_step, shown_at = step, time.perf_counter()

    if first < steps:
        draws = draw_steps(inputs.counts, steps, parameters.batch, parameters.side - parameters.crop, parameters.seed)
        on_device = torch.from_numpy(draws).to(ranks.device.memory)
        schedule = CosineSchedule(steps, parameters.learning_rate, held=round(steps * (1 - parameters.decay_fraction)))
        loop = TrainingLoop(stepper, schedule, parameters.seed, save, 60 * settings.checkpoint_minutes, observe)
        finished, signal = loop.run(([on_device[step]] for step in range(first, steps)), first)
        if signal:
            raise StoppedError(finished, steps, signal)
    weights = strip_prefix(stepper.state(), "model.gan.generators.")
    return {f"generators.{name}": value for name, value in weights.items()} | {"history": history}


def _require_same_inputs(stored: dict[str, Any], given: dict[str, Any], checkpoint: Path) -> None:
    """The learning rate may differ, so that a job that diverged can continue with a lower one."""
    stored, given = stored | stored["design"], given | given["design"]
    changed = {name for name in given if stored.get(name) != given[name]} - {"design", "learning_rate"}
    if not changed:
        return
    if changed <= _OPTIONS:
        change = ", ".join(f"{flag(name)} {stored[name]} (now {given[name]})" for name in sorted(changed))
    elif changed <= _OPTIONS | _FROM_TILES:
        change = "other tiles"
    else:
        change = "another --preset or tile size"
    raise InputError(f"{checkpoint.parent} holds an unfinished job with {change}; use the same, or give --restart")
