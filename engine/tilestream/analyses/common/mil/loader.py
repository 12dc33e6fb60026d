"""Brings bags to the device in batches."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ....core.arrays import Indices
from ....core.devices import Device, record_stream
from ....core.prefetch import prefetch
from ..bags import BagSource

PaddedBags = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Features [B, N, width], a mask [B, N] that is false for padding, and the bags' targets."""

_RESIDENT_HOST_BYTES, _RESIDENT_GPU_FRACTION = 2 << 30, 0.5
_STEPS_AHEAD, _FIRST_STREAM = 4, 200
_LEAST_RELATIVE_STD = 0.05
_STORED_PER_DRAWN_TILE = 4


class BagLoader:
    """Keeps all bags on the device if they fit. Otherwise it reads them from the run, a few steps ahead.

    Bag i holds the tiles of all the `slides[i]`, and has the target `targets[i]`.
    """

    def __init__(
        self, source: BagSource, slides: Sequence[Sequence[str]], targets: NDArray[np.number], device: Device
    ) -> None:
        self.targets, self.device, self.width = targets, device, source.run.encoder["width"]
        self._source, self._slides = source, slides
        self.counts = self._count_tiles()
        self._index = torch.tensor(np.stack([self.counts.cumsum() - self.counts, self.counts]), device=device.memory)
        self._targets = torch.tensor(targets, device=device.memory)
        self._resident: torch.Tensor | None = None
        if self._stays_on_device():
            self._resident = torch.empty(int(self.counts.sum()), self.width, dtype=torch.float16, device=device.memory)
            loaded = prefetch(lambda _, bag: self._read(bag), range(len(slides)), _STEPS_AHEAD)
            for destination, features in zip(self._resident.split(self.counts.tolist()), loaded, strict=True):
                destination.copy_(features, non_blocking=True)

    def batches(self, order: Sequence[Indices] | Indices, length: int = 0) -> Iterator[PaddedBags]:
        """Yields a batch for each row of bag numbers in `order`, padded to `length` or else to its longest bag."""
        lengths = [length or int(self.counts[bags].max()) for bags in order]
        positions, index = torch.arange(max(lengths), device=self.device.memory), self._locate(order)
        if self._resident is not None:
            for (starts, counts, targets), size in zip(index, lengths, strict=True):
                mask = positions[:size] < counts[:, None]
                rows = (starts[:, None] + positions[:size] * mask).flatten()
                yield self._resident.index_select(0, rows).view(*mask.shape, -1), mask, targets
            return
        loaded = prefetch(lambda step, bags: self._read_padded(step, bags, lengths[step]), order, _STEPS_AHEAD)
        with closing(loaded):
            for features, (_, counts, targets) in zip(loaded, index, strict=True):
                record_stream(features)
                yield features, positions[: features.shape[1]] < counts[:, None], targets

    def training_batches(self, order: Indices, length: int) -> Iterator[PaddedBags]:
        return self.batches(order, length)

    def centre_and_scale(self, bags: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """Each feature's mean, and the inverse of its standard deviation. Each of the `bags` has the same weight."""
        variances, means = self._moments[:, bags]
        std = (variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
        # Without a floor, a feature that is nearly constant in training would dominate any slide in which it varies.
        floor = _LEAST_RELATIVE_STD * std.where(std > 0, torch.nan).nanmedian()
        return means.mean(dim=0), (1 / std.clamp(min=floor)).nan_to_num(1)

    def describe(self) -> object:
        """Plain values that differ whenever the batches would."""
        return [[self._source.digest(slide_id) for slide_id in bag] for bag in self._slides], self.targets.tolist()

    @cached_property
    def _moments(self) -> torch.Tensor:
        """[variance or mean, bags, width]"""
        batches = self.batches(np.arange(len(self.counts))[:, None])
        return torch.stack([torch.stack(torch.var_mean(bag[0].float(), 0, correction=0)) for bag, _, _ in batches], 1)

    def _count_tiles(self) -> Indices:
        return np.array([sum(map(self._source.count, bag)) for bag in self._slides])

    def _stays_on_device(self) -> bool:
        budget = self.device.choose(gpu=_RESIDENT_GPU_FRACTION * self.device.usable_bytes(), cpu=_RESIDENT_HOST_BYTES)
        return bool(2 * self.width * self.counts.sum() <= budget)

    def _locate(self, order: Sequence[Indices] | Indices) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yields the first rows, the tile counts and the targets of each batch. All are uploaded at once."""
        bags, sizes = torch.from_numpy(np.concatenate(order)).to(self.device.memory), list(map(len, order))
        return zip(*(each.split(sizes) for each in (*self._index[:, bags], self._targets[bags])), strict=True)

    def _read_padded(self, step: int, bags: Indices, length: int) -> torch.Tensor:
        with self.device.side_stream(_FIRST_STREAM + step % _STEPS_AHEAD):
            padded = torch.zeros(len(bags), length, self.width, dtype=torch.float16, device=self.device.memory)
            for destination, bag in zip(padded, bags, strict=True):
                destination[: self.counts[bag]].copy_(self._read(bag), non_blocking=True)
        return padded

    def _read(self, bag: int) -> torch.Tensor:
        return self.device.pinned(torch.from_numpy(self._features(bag)))

    def _features(self, bag: int) -> NDArray[np.float16]:
        return self._source.joined_features(self._slides[bag])


class SampledBagLoader(BagLoader):
    """For a loss that compares many bags in one step. A training step draws `tiles` tiles from each of its bags.

    A fixed sample of each bag, a few times that large, stays on the device.
    """

    def __init__(
        self,
        source: BagSource,
        slides: Sequence[Sequence[str]],
        targets: NDArray[np.number],
        device: Device,
        tiles: int,
        seed: int,
    ) -> None:
        self._tiles, self._seed = tiles, seed
        super().__init__(source, slides, targets, device)

    def training_batches(self, order: Indices, length: int) -> Iterator[PaddedBags]:
        """Tiles are drawn with replacement, so that every step has the same shape without padding."""
        assert self._resident is not None
        shape = order.shape[1], min(self._tiles, int(self.counts.max()))
        mask = torch.ones(shape, dtype=torch.bool, device=self.device.memory)
        for starts, counts, targets in self._locate(order):
            tiles = torch.randint(1 << 62, shape, device=self.device.memory) % counts[:, None]
            yield self._resident[starts[:, None] + tiles], mask, targets

    def describe(self) -> object:
        return super().describe(), self._tiles, self._seed

    def _count_tiles(self) -> Indices:
        return super()._count_tiles().clip(max=_STORED_PER_DRAWN_TILE * self._tiles)

    def _stays_on_device(self) -> bool:
        return True

    def _features(self, bag: int) -> NDArray[np.float16]:
        features, rng = super()._features(bag), np.random.default_rng([self._seed, bag])
        return features[rng.choice(len(features), self.counts[bag], replace=False)]
