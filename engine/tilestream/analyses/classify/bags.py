"""Bags of features for training: resident on the device if they fit, and else read ahead from the run."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np
import torch

from ...core.arrays import Indices
from ...core.devices import Device, record_stream
from ...core.prefetch import prefetch
from .selection import BagSource

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Features [B, N, width], which of them are not padding [B, N], and labels [B]."""

_RESIDENT_HOST_BYTES, _RESIDENT_GPU_SHARE = 2 << 30, 0.5
_STEPS_AHEAD, _FIRST_LANE = 4, 200
_LEAST_SPREAD = 0.05


class Bags:
    def __init__(self, selection: BagSource, slide_ids: Sequence[str], labels: Indices, device: Device) -> None:
        self.labels, self.device, self.width = labels, device, selection.run.encoder["width"]
        self.counts = np.array([selection.count(slide_id) for slide_id in slide_ids])
        self._selection, self._ids, self._starts = selection, slide_ids, self.counts.cumsum() - self.counts
        self._facts = torch.tensor(np.stack([self._starts, self.counts, labels]), device=device.memory)
        self._resident: torch.Tensor | None = None
        room = _RESIDENT_GPU_SHARE * device.usable_bytes() if device.is_cuda else _RESIDENT_HOST_BYTES
        if 2 * self.width * self.counts.sum() <= room:
            self._resident = torch.empty(int(self.counts.sum()), self.width, dtype=torch.float16, device=device.memory)
            loaded = prefetch(lambda _, bag: self._read(bag), range(len(slide_ids)), _STEPS_AHEAD)
            for place, features in zip(self._resident.split(self.counts.tolist()), loaded, strict=True):
                place.copy_(features, non_blocking=True)

    def batches(self, order: Sequence[Indices] | Indices, length: int = 0) -> Iterator[Batch]:
        """One for each row of bags in `order`, padded to `length` or else to its own longest bag."""
        memory, lengths = self.device.memory, [length or int(self.counts[bags].max()) for bags in order]
        places = torch.arange(max(lengths), device=memory)
        facts = self._facts[:, torch.from_numpy(np.concatenate(order)).to(memory)].split(list(map(len, order)), dim=1)
        if self._resident is not None:
            for (starts, counts, labels), size in zip(facts, lengths, strict=True):
                mask = places[:size] < counts[:, None]
                rows = (starts[:, None] + places[:size] * mask).flatten()
                yield self._resident.index_select(0, rows).view(*mask.shape, -1), mask, labels
            return
        ahead = prefetch(lambda step, bags: self._padded(step, bags, lengths[step]), order, _STEPS_AHEAD)
        with closing(ahead):
            for features, (_, counts, labels) in zip(ahead, facts, strict=True):
                record_stream(features)
                yield features, places[: features.shape[1]] < counts[:, None], labels

    def centre_and_scale(self, bags: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """Each feature's mean over these bags, which count equally, and one over its SD."""
        variances, means = self._moments[:, bags]
        spread = (variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
        # Or a feature that is all but silent in training would swamp the others once it speaks.
        floor = _LEAST_SPREAD * spread.where(spread > 0, torch.nan).nanmedian()
        return means.mean(dim=0), (1 / spread.clamp(min=floor)).nan_to_num(1)

    @cached_property
    def _moments(self) -> torch.Tensor:
        each_bag = self.batches(np.arange(len(self.counts))[:, None])
        return torch.stack([torch.stack(torch.var_mean(bag[0].float(), 0, correction=0)) for bag, *_ in each_bag], 1)

    def _padded(self, step: int, bags: Indices, length: int) -> torch.Tensor:
        with self.device.side_stream(_FIRST_LANE + step % _STEPS_AHEAD):
            padded = torch.zeros(len(bags), length, self.width, dtype=torch.float16, device=self.device.memory)
            for place, bag in zip(padded, bags, strict=True):
                place[: self.counts[bag]].copy_(self._read(bag), non_blocking=True)
        return padded

    def _read(self, bag: int) -> torch.Tensor:
        features = torch.from_numpy(self._selection.features(self._ids[bag]))
        return features.pin_memory() if self.device.is_cuda else features
