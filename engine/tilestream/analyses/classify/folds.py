"""Trains folds side by side. Each still takes one bag a step, and ends its epochs and stops on its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from ...core.arrays import Indices
from ...core.tensor_files import Tensors
from ...training.early_stopping import EarlyStopping
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam
from .bags import Bags
from .clam import Clam
from .settings import ClamSettings, TrainingSettings

# Below these numbers of tiles a step costs its launches, so padding is free.
_SMALL_STEP_ON_CPU, _SMALL_BAG_ON_GPU = 4096, 20_000
_MOST_PADDING_ON_CPU, _MOST_PADDING_ON_GPU = 2, 8
_BYTES_PER_FEATURE, _BYTES_PER_UNIT = 20, 40
_BAG_WORTH_BFLOAT16_ON_CPU = 2000


class Fold:
    """`train` and `val` are positions among the bags. `model` has the best weights once training has ended."""

    def __init__(
        self, model: Clam, train: Indices, val: Indices, labels: Indices, settings: TrainingSettings, seed: int
    ) -> None:
        self.model, self.val, self._train = model, val, train
        self.stopping = EarlyStopping(settings.epochs, settings.patience, settings.min_epochs)
        self._rng, weights = np.random.default_rng(seed), 1 / np.bincount(labels[train])[labels[train]]
        self._chances = None if settings.no_weighted_sampling else weights / weights.sum()
        self.draw_epoch()

    def draw_epoch(self) -> None:
        is_weighted = self._chances is not None
        self.pending = self._rng.choice(self._train, len(self._train), replace=is_weighted, p=self._chances)


def make_folds(
    bags: Bags, parts: Sequence[tuple[Indices, Indices]], clam: ClamSettings, settings: TrainingSettings, seed: int
) -> list[Fold]:
    """For each pair of training and validation bags. This also seeds the dropout."""
    folds = []
    for number, (train, val) in enumerate(parts):
        own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        torch.manual_seed(own_seed)
        model = Clam(bags.width, int(bags.labels.max()) + 1, clam).to(bags.device.memory).eval()
        if not clam.no_standardise:
            model.centre[:], model.scale[:] = bags.centre_and_scale(train)
        folds.append(Fold(model, train, val, bags.labels, settings, own_seed))
    return folds


@dataclass(frozen=True)
class Trainer:
    bags: Bags
    settings: TrainingSettings
    width: int
    """How many folds go side by side."""
    length: int
    """To which every bag is padded, so that the step fits a CUDA graph; or 0."""

    @classmethod
    def suited(cls, bags: Bags, clam: ClamSettings, settings: TrainingSettings) -> "Trainer":
        longest = int(bags.counts.max())
        padding = longest / bags.counts.mean()
        if not bags.device.is_cuda:
            is_large = bags.counts.mean() >= _BAG_WORTH_BFLOAT16_ON_CPU
            if settings.precision == "auto" and is_large and torch.cpu.get_capabilities().get("avx512_bf16"):
                settings = replace(settings, precision="bfloat16")
            width = _SMALL_STEP_ON_CPU // longest if padding <= _MOST_PADDING_ON_CPU else 1
            return cls(bags, settings, max(1, width), 0)
        if longest > _SMALL_BAG_ON_GPU and padding > _MOST_PADDING_ON_GPU:
            return cls(bags, settings, 1, 0)
        free = bags.device.usable_bytes() - torch.cuda.memory_allocated(bags.device.memory)
        a_tile = _BYTES_PER_FEATURE * bags.width + _BYTES_PER_UNIT * (clam.hidden + clam.attention_hidden)
        return cls(bags, settings, max(1, free // 2 // (longest * a_tile)), -(-longest // 8) * 8)

    def train(self, folds: list[Fold], epoch_ended: Callable[[Fold], object] = lambda _: None) -> None:
        for start in range(0, len(folds), self.width):
            group = folds[start : start + self.width]
            states = [fold.model.state_dict() for fold in group]
            state = {f"model.{name}": torch.cat([each[name] for each in states]) for name in states[0]}
            while group:
                state = self._train_together(group, state, epoch_ended)
                going = [member for member, fold in enumerate(group) if not fold.stopping.is_done]
                group = [group[member] for member in going]
                state = {name: value[going] if value.ndim else value for name, value in state.items()}
        for fold in folds:
            fold.model.load_state_dict(fold.stopping.best_weights)

    def _train_together(self, group: list[Fold], state: Tensors, epoch_ended: Callable[[Fold], object]) -> Tensors:
        """Until a third have stopped. Those idle along meanwhile, as a narrower step needs a new graph."""
        settings, like = self.settings, group[0].model
        loop = LoopSettings(precision=settings.precision, no_cuda_graph=settings.no_cuda_graph or not self.length)
        stack = Clam(like.width, like.classes, like.settings, len(group))
        stepper = Stepper(stack, adam(settings.weight_decay), Ranks(0, 1, self.bags.device), loop)
        stepper.restore(state)
        while 3 * sum(fold.stopping.is_done for fold in group) < len(group):
            steps = min(len(fold.pending) for fold in group)
            for batch in self.bags.batches(np.column_stack([fold.pending[:steps] for fold in group]), self.length):
                stepper(batch, settings.learning_rate)
            for fold in self._at_end_of_epoch(group, steps, stack, stepper):
                epoch_ended(fold)
        return stepper.state()

    def _at_end_of_epoch(self, group: list[Fold], steps: int, stack: Clam, stepper: Stepper) -> Iterator[Fold]:
        """Validates each fold whose epoch these steps ended."""
        weights, losses = stack.state_dict(), []
        for member, fold in enumerate(group):
            fold.pending = fold.pending[steps:]
            if len(fold.pending):
                continue
            fold.draw_epoch()
            if not fold.stopping.is_done:
                fold.model.load_state_dict({name: value[member : member + 1] for name, value in weights.items()})
                with stepper.autocast():
                    losses.append((fold, self._validation_loss(fold)))
        for fold, loss in losses:
            fold.stopping.observe(float(loss), fold.model.state_dict())
            yield fold

    def _validation_loss(self, fold: Fold) -> torch.Tensor | float:
        if not len(fold.val):
            return 0.0
        order = np.array_split(fold.val, -(-len(fold.val) // self.width))
        losses = [
            functional.cross_entropy(fold.model.attend(features, mask)[0], labels, reduction="none")
            for features, mask, labels in self.bags.batches(order)
        ]
        return torch.cat(losses).mean()
