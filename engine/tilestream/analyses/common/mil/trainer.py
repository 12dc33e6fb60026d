"""Trains the folds' models as one stack. Each fold still takes its own steps, and has its own epochs and stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ....core.arrays import Indices
from ....training.ranks import Ranks
from ....training.settings import LoopSettings
from ....training.stepper import Stepper, adam
from .checkpoints import Checkpoint, Checkpoints, StackState, random_state, set_random_state
from .folds import MilFold
from .loader import BagLoader
from .network import AttentionMil
from .settings import MilTrainingSettings, NetworkSettings

Fold = MilFold[Any]

# With fewer tiles than these, a step's time goes to launching operations, so padding costs nothing.
_SMALL_STEP_ON_CPU, _SMALL_BAG_ON_GPU = 4096, 20_000
_MOST_PADDING_ON_CPU, _MOST_PADDING_ON_GPU = 2, 8
_BYTES_PER_FEATURE, _BYTES_PER_HIDDEN_UNIT = 20, 40
_BAG_WORTH_BFLOAT16_ON_CPU = 2000


@dataclass(frozen=True)
class MilTrainer:
    bags: BagLoader
    settings: MilTrainingSettings
    stack_size: int
    """How many folds are trained at once."""
    padded_length: int
    """The length to which every bag is padded, so that a step can be a CUDA graph. With 0, lengths vary."""

    @classmethod
    def for_device(cls, bags: BagLoader, settings: MilTrainingSettings, network: NetworkSettings) -> Self:
        gpu = cls.for_gpu(bags, settings, network, bags.device.free_bytes())
        return bags.device.choose(gpu=gpu, cpu=cls.for_cpu(bags, settings))

    @classmethod
    def for_cpu(cls, bags: BagLoader, settings: MilTrainingSettings) -> Self:
        longest, mean = int(bags.counts.max()), bags.counts.mean()
        if settings.precision == "auto" and mean >= _BAG_WORTH_BFLOAT16_ON_CPU and bags.device.has_bfloat16:
            settings = replace(settings, precision="bfloat16")
        stack_size = _SMALL_STEP_ON_CPU // longest if longest / mean <= _MOST_PADDING_ON_CPU else 1
        return cls(bags, settings, max(1, stack_size), 0)

    @classmethod
    def for_gpu(cls, bags: BagLoader, settings: MilTrainingSettings, network: NetworkSettings, free_bytes: int) -> Self:
        longest = int(bags.counts.max())
        if longest > _SMALL_BAG_ON_GPU and longest / bags.counts.mean() > _MOST_PADDING_ON_GPU:
            return cls(bags, settings, 1, 0)
        hidden_units = network.hidden + network.attention_hidden
        tile_bytes = _BYTES_PER_FEATURE * bags.width + _BYTES_PER_HIDDEN_UNIT * hidden_units
        return cls(bags, settings, max(1, free_bytes // 2 // (longest * tile_bytes)), 8 * math.ceil(longest / 8))

    def train(
        self, folds: Sequence[Fold], checkpoints: Checkpoints, on_epoch_end: Callable[[], object] = lambda: None
    ) -> None:
        """Continues from the checkpoint of the same training, if there is one."""
        checkpoint = checkpoints.of(folds, self.bags.describe(), self.settings, self.bags.device.memory.type)
        stack = checkpoint.restore()
        while not all(fold.stopping.is_done for fold in folds):
            stack = self._train_stack(folds, stack if stack.folds else self._new_stack(folds), checkpoint, on_epoch_end)
        checkpoint.save(StackState([], {}))
        for fold in folds:
            fold.model.load_state_dict(fold.stopping.best_weights)

    def _new_stack(self, folds: Sequence[Fold]) -> StackState:
        numbers = [number for number, fold in enumerate(folds) if not fold.stopping.is_done][: self.stack_size]
        states = [folds[number].model.state_dict() for number in numbers]
        return StackState(numbers, {f"model.{name}": torch.cat([each[name] for each in states]) for name in states[0]})

    def _train_stack(
        self, folds: Sequence[Fold], state: StackState, checkpoint: Checkpoint, on_epoch_end: Callable[[], object]
    ) -> StackState:
        """Trains until a third of the stack's folds have stopped, and returns the stack of the others.

        Stopped folds stay until then, because a new stack needs a new CUDA graph.
        """
        settings, group, memory = self.settings, [folds[number] for number in state.folds], self.bags.device.memory
        no_cuda_graph = settings.no_cuda_graph or not self.padded_length
        loop = LoopSettings(precision=settings.precision, no_cuda_graph=no_cuda_graph)
        stack = group[0].model.stacked(len(group))
        stepper = Stepper(stack, adam(settings.weight_decay), Ranks(0, 1, self.bags.device), loop)
        stepper.restore(state.stepper)
        set_random_state(state.random, memory)
        while 3 * sum(fold.stopping.is_done for fold in group) < len(group):
            steps = min(len(fold.pending) for fold in group)
            order = np.column_stack([fold.pending[:steps] for fold in group])
            for batch in self.bags.training_batches(order, self.padded_length):
                stepper(batch, settings.learning_rate)
            for fold, loss in list(self._end_epochs(group, steps, stack, stepper)):
                # The losses are read only now, so that a GPU is not waited for between folds.
                fold.stopping.observe(float(loss), fold.model.state_dict())
            if checkpoint.is_due:
                checkpoint.save(StackState(state.folds, stepper.state(), random_state(memory)))
            on_epoch_end()
        active = [member for member, fold in enumerate(group) if not fold.stopping.is_done]
        remaining = {name: value[active] if value.ndim else value for name, value in stepper.state().items()}
        return StackState([state.folds[member] for member in active], remaining)

    def _end_epochs(
        self, group: list[Fold], steps: int, stack: AttentionMil, stepper: Stepper
    ) -> Iterator[tuple[Fold, torch.Tensor | float]]:
        """Yields each fold whose epoch ended with these steps, with its validation loss."""
        weights = stack.state_dict()
        for member, fold in enumerate(group):
            fold.pending = fold.pending[steps:]
            if len(fold.pending):
                continue
            fold.draw_epoch()
            if not fold.stopping.is_done:
                fold.model.load_state_dict({name: value[member : member + 1] for name, value in weights.items()})
                with stepper.autocast():
                    loss = fold.model.loss(*self.outputs(fold.model, fold.val)) if len(fold.val) else 0.0
                yield fold, loss

    def outputs(self, model: AttentionMil, bags: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the model's outputs for these bags, and their targets."""
        order = np.array_split(bags, math.ceil(len(bags) / self.stack_size))
        pairs = [(model.predict(features, mask)[0], targets) for features, mask, targets in self.bags.batches(order)]
        outputs, targets = map(torch.cat, zip(*pairs, strict=True))
        return outputs, targets
