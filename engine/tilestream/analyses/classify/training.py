"""Trains the folds' models as one stack. Each fold still takes one bag a step, and has its own epochs and stop."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from ...core.arrays import Indices
from ...core.devices import Device, record_stream
from ...core.prefetch import prefetch
from ...core.tensor_files import Tensors
from ...training.early_stopping import EarlyStopping
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam
from ..common.bags import BagSource
from .clam import Clam
from .settings import ClamSettings, ClamTrainingSettings

PaddedBags = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Features [B, N, width], a mask [B, N] that is false for padding, and labels [B]."""

_RESIDENT_HOST_BYTES, _RESIDENT_GPU_FRACTION = 2 << 30, 0.5
_STEPS_AHEAD, _FIRST_STREAM = 4, 200
_LEAST_RELATIVE_STD = 0.05

# With fewer tiles than these, a step's time goes to launching operations, so padding costs nothing.
_SMALL_STEP_ON_CPU, _SMALL_BAG_ON_GPU = 4096, 20_000
_MOST_PADDING_ON_CPU, _MOST_PADDING_ON_GPU = 2, 8
_BYTES_PER_FEATURE, _BYTES_PER_HIDDEN_UNIT = 20, 40
_BAG_WORTH_BFLOAT16_ON_CPU = 2000


class BagLoader:
    """Keeps all bags on the device if they fit. Otherwise it reads them from the run, a few steps ahead."""

    def __init__(self, source: BagSource, slide_ids: Sequence[str], labels: Indices, device: Device) -> None:
        self.labels, self.device, self.width = labels, device, source.run.encoder["width"]
        self.counts = np.array([source.count(slide_id) for slide_id in slide_ids])
        self._source, self._slide_ids = source, slide_ids
        starts = self.counts.cumsum() - self.counts
        self._index = torch.tensor(np.stack([starts, self.counts, labels]), device=device.memory)
        self._resident: torch.Tensor | None = None
        budget = device.choose(gpu=_RESIDENT_GPU_FRACTION * device.usable_bytes(), cpu=_RESIDENT_HOST_BYTES)
        if 2 * self.width * self.counts.sum() <= budget:
            self._resident = torch.empty(int(self.counts.sum()), self.width, dtype=torch.float16, device=device.memory)
            loaded = prefetch(lambda _, bag: self._read(bag), range(len(slide_ids)), _STEPS_AHEAD)
            for destination, features in zip(self._resident.split(self.counts.tolist()), loaded, strict=True):
                destination.copy_(features, non_blocking=True)

    def batches(self, order: Sequence[Indices] | Indices, length: int = 0) -> Iterator[PaddedBags]:
        """Yields a batch for each row of bag numbers in `order`, padded to `length` or else to its longest bag."""
        memory, lengths = self.device.memory, [length or int(self.counts[bags].max()) for bags in order]
        positions = torch.arange(max(lengths), device=memory)
        index = self._index[:, torch.from_numpy(np.concatenate(order)).to(memory)].split(list(map(len, order)), dim=1)
        if self._resident is not None:
            for (starts, counts, labels), size in zip(index, lengths, strict=True):
                mask = positions[:size] < counts[:, None]
                rows = (starts[:, None] + positions[:size] * mask).flatten()
                yield self._resident.index_select(0, rows).view(*mask.shape, -1), mask, labels
            return
        loaded = prefetch(lambda step, bags: self._read_padded(step, bags, lengths[step]), order, _STEPS_AHEAD)
        with closing(loaded):
            for features, (_, counts, labels) in zip(loaded, index, strict=True):
                record_stream(features)
                yield features, positions[: features.shape[1]] < counts[:, None], labels

    def centre_and_scale(self, bags: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """Each feature's mean, and the inverse of its standard deviation. Each of the `bags` has the same weight."""
        variances, means = self._moments[:, bags]
        std = (variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
        # Without a floor, a feature that is nearly constant in training would dominate any slide in which it varies.
        floor = _LEAST_RELATIVE_STD * std.where(std > 0, torch.nan).nanmedian()
        return means.mean(dim=0), (1 / std.clamp(min=floor)).nan_to_num(1)

    @cached_property
    def _moments(self) -> torch.Tensor:
        """[variance or mean, bags, width]"""
        batches = self.batches(np.arange(len(self.counts))[:, None])
        return torch.stack([torch.stack(torch.var_mean(bag[0].float(), 0, correction=0)) for bag, _, _ in batches], 1)

    def _read_padded(self, step: int, bags: Indices, length: int) -> torch.Tensor:
        with self.device.side_stream(_FIRST_STREAM + step % _STEPS_AHEAD):
            padded = torch.zeros(len(bags), length, self.width, dtype=torch.float16, device=self.device.memory)
            for destination, bag in zip(padded, bags, strict=True):
                destination[: self.counts[bag]].copy_(self._read(bag), non_blocking=True)
        return padded

    def _read(self, bag: int) -> torch.Tensor:
        return self.device.pinned(torch.from_numpy(self._source.features(self._slide_ids[bag])))


class ClamFold:
    """One fold's model and sampler. `train` and `val` are bag numbers. After training, `model` has the best weights."""

    def __init__(
        self, model: Clam, train: Indices, val: Indices, labels: Indices, settings: ClamTrainingSettings, seed: int
    ) -> None:
        self.model, self.val, self._train = model, val, train
        self.stopping = EarlyStopping(settings.epochs, settings.patience, settings.min_epochs)
        self._rng = np.random.default_rng(seed)
        weights = 1 / np.bincount(labels[train])[labels[train]]
        self._probabilities = None if settings.no_weighted_sampling else weights / weights.sum()
        self.draw_epoch()

    def draw_epoch(self) -> None:
        """Sets `pending` to the bags of the next epoch."""
        is_weighted = self._probabilities is not None
        self.pending = self._rng.choice(self._train, len(self._train), replace=is_weighted, p=self._probabilities)


def make_folds(
    bags: BagLoader,
    parts: Sequence[tuple[Indices, Indices]],
    clam: ClamSettings,
    settings: ClamTrainingSettings,
    seed: int,
) -> list[ClamFold]:
    """Makes a fold for each pair of training and validation bags. This also seeds the dropout."""
    folds = []
    for number, (train, val) in enumerate(parts):
        fold_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        torch.manual_seed(fold_seed)
        model = Clam(bags.width, int(bags.labels.max()) + 1, clam).to(bags.device.memory).eval()
        if not clam.no_standardise:
            model.centre[:], model.scale[:] = bags.centre_and_scale(train)
        folds.append(ClamFold(model, train, val, bags.labels, settings, fold_seed))
    return folds


@dataclass(frozen=True)
class ClamTrainer:
    bags: BagLoader
    settings: ClamTrainingSettings
    stack_size: int
    """How many folds are trained at once."""
    padded_length: int
    """The length to which every bag is padded, so that a step can be a CUDA graph. With 0, lengths vary."""

    @classmethod
    def for_cpu(cls, bags: BagLoader, settings: ClamTrainingSettings) -> Self:
        longest, mean = int(bags.counts.max()), bags.counts.mean()
        if settings.precision == "auto" and mean >= _BAG_WORTH_BFLOAT16_ON_CPU and bags.device.has_bfloat16:
            settings = replace(settings, precision="bfloat16")
        stack_size = _SMALL_STEP_ON_CPU // longest if longest / mean <= _MOST_PADDING_ON_CPU else 1
        return cls(bags, settings, max(1, stack_size), 0)

    @classmethod
    def for_gpu(cls, bags: BagLoader, settings: ClamTrainingSettings, clam: ClamSettings, free_bytes: int) -> Self:
        longest = int(bags.counts.max())
        if longest > _SMALL_BAG_ON_GPU and longest / bags.counts.mean() > _MOST_PADDING_ON_GPU:
            return cls(bags, settings, 1, 0)
        tile_bytes = _BYTES_PER_FEATURE * bags.width + _BYTES_PER_HIDDEN_UNIT * (clam.hidden + clam.attention_hidden)
        return cls(bags, settings, max(1, free_bytes // 2 // (longest * tile_bytes)), 8 * math.ceil(longest / 8))

    def train(self, folds: list[ClamFold], on_epoch_end: Callable[[ClamFold], object] = lambda _: None) -> None:
        for start in range(0, len(folds), self.stack_size):
            group = folds[start : start + self.stack_size]
            states = [fold.model.state_dict() for fold in group]
            state = {f"model.{name}": torch.cat([each[name] for each in states]) for name in states[0]}
            while group:
                state = self._train_stack(group, state, on_epoch_end)
                active = [member for member, fold in enumerate(group) if not fold.stopping.is_done]
                group = [group[member] for member in active]
                state = {name: value[active] if value.ndim else value for name, value in state.items()}
        for fold in folds:
            fold.model.load_state_dict(fold.stopping.best_weights)

    def _train_stack(
        self, group: list[ClamFold], state: Tensors, on_epoch_end: Callable[[ClamFold], object]
    ) -> Tensors:
        """Trains until a third of the folds have stopped. They stay until then, as a new stack needs a new graph."""
        settings, first = self.settings, group[0].model
        no_cuda_graph = settings.no_cuda_graph or not self.padded_length
        loop = LoopSettings(precision=settings.precision, no_cuda_graph=no_cuda_graph)
        stack = Clam(first.width, first.classes, first.settings, len(group))
        stepper = Stepper(stack, adam(settings.weight_decay), Ranks(0, 1, self.bags.device), loop)
        stepper.restore(state)
        while 3 * sum(fold.stopping.is_done for fold in group) < len(group):
            steps = min(len(fold.pending) for fold in group)
            order = np.column_stack([fold.pending[:steps] for fold in group])
            for batch in self.bags.batches(order, self.padded_length):
                stepper(batch, settings.learning_rate)
            for fold in self._end_epochs(group, steps, stack, stepper):
                on_epoch_end(fold)
        return stepper.state()

    def _end_epochs(self, group: list[ClamFold], steps: int, stack: Clam, stepper: Stepper) -> Iterator[ClamFold]:
        """Validates and yields each fold whose epoch ended with these steps."""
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
        # The losses are read only now, so that a GPU is not waited for between folds.
        for fold, loss in losses:
            fold.stopping.observe(float(loss), fold.model.state_dict())
            yield fold

    def _validation_loss(self, fold: ClamFold) -> torch.Tensor | float:
        if not len(fold.val):
            return 0.0
        order = np.array_split(fold.val, math.ceil(len(fold.val) / self.stack_size))
        losses = [
            functional.cross_entropy(fold.model.predict(features, mask)[0], labels, reduction="none")
            for features, mask, labels in self.bags.batches(order)
        ]
        return torch.cat(losses).mean()
