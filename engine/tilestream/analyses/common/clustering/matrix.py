"""A matrix that is read in chunks because it may not fit in memory, and its principal components."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ....core.arrays import Indices
from ....core.devices import Device
from ....core.prefetch import prefetch

_CACHE_BYTES_ON_CPU, _CACHE_FRACTION_OF_GPU = 2 << 30, 0.4
_WORKING_BYTES_ON_CPU, _WORKING_FRACTION_OF_GPU = 1 << 27, 0.1
_MIN_CHUNK_ROWS = 1024
_BLOCKS_AHEAD = 4


def working_bytes(device: Device) -> int:
    """The memory for the temporary tensors of one chunk."""
    return device.memory_budget(_WORKING_FRACTION_OF_GPU, _WORKING_BYTES_ON_CPU)


class ChunkedMatrix:
    """Consists of blocks of rows, such as one block for each slide, whose lengths are `sizes`.

    `read(n)` returns block n and runs in a thread. `convert` is applied to each block on the device.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        width: int,
        read: Callable[[int], Tensor],
        device: Device,
        dtype: torch.dtype = torch.float32,
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.width, self.device, self.dtype = width, device, dtype
        self._starts = np.cumsum([0, *sizes])
        self._read, self._convert = read, convert
        self._cache, self._cached_blocks = torch.empty(0, width), 0

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """Wraps a matrix that is already in memory."""
        rows = cls([len(matrix)], matrix.shape[1], lambda _: matrix, Device.of(matrix.device), matrix.dtype)
        rows._cache, rows._cached_blocks = matrix, 1
        return rows

    def __len__(self) -> int:
        return int(self._starts[-1])

    def keep(self) -> Self:
        """Caches as many blocks on the device as fit. Every pass reads the other blocks again."""
        budget = self.device.choose(gpu=_CACHE_FRACTION_OF_GPU * self.device.free_bytes(), cpu=_CACHE_BYTES_ON_CPU)
        count = int(np.searchsorted(self._starts * self.width * self.dtype.itemsize, budget, "right")) - 1
        cache = torch.empty(int(self._starts[count]), self.width, dtype=self.dtype, device=self.device.memory)
        for number, block in enumerate(self._blocks(0, count)):
            cache[self._starts[number] : self._starts[number + 1]] = block
        self._cache, self._cached_blocks = cache, count
        return self

    def chunks(self, values_per_row: int) -> Iterator[Tensor]:
        """Yields all rows in order, for a computation that needs `values_per_row` temporary values for each row.

        The chunk boundaries do not depend on what is cached, so sums are reproducible.
        """
        size = max(_MIN_CHUNK_ROWS, working_bytes(self.device) // (values_per_row * self.dtype.itemsize))
        pending_rows = len(self._cache) % size
        end = len(self._cache) - pending_rows
        for start in range(0, end, size):
            yield self._cache[start : start + size]
        pending = [self._cache[end:]] if pending_rows else []
        for block in self._blocks(self._cached_blocks, len(self._starts) - 1):
            pending.append(block)
            pending_rows += len(block)
            if pending_rows >= size:
                joined = _concatenate(pending)
                pending_rows %= size
                end = len(joined) - pending_rows
                yield from joined[:end].split(size)
                pending = [joined[end:]]
        if pending_rows:
            yield _concatenate(pending)

    def take(self, indices: Indices) -> Tensor:
        """Returns the rows at these indices, which must be in ascending order."""
        taken, start = [], 0
        for chunk in self.chunks(4 * self.width):
            first, last = np.searchsorted(indices, (start, start + len(chunk)))
            taken.append(chunk[torch.from_numpy(indices[first:last] - start).to(self.device.memory)])
            start += len(chunk)
        return torch.cat(taken)

    def _blocks(self, first: int, last: int) -> Iterator[Tensor]:
        def read(_: int, number: int) -> Tensor:
            return self.device.pinned(self._read(number))

        if first < last:
            for block in prefetch(read, range(first, last), _BLOCKS_AHEAD):
                uploaded = self.device.upload(block).to(self.dtype)
                yield self._convert(uploaded) if self._convert else uploaded


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@dataclass(frozen=True)
class Projection:
    """Projects rows onto principal components."""

    mean: Tensor
    axes: Tensor
    """[width, dimensions], in order of decreasing variance."""
    explained: float
    """The fraction of the variance that the axes explain."""

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.axes


def fit_pca(rows: ChunkedMatrix, dimensions: int) -> Projection:
    """Computes the exact principal components in one pass."""
    total = torch.zeros(rows.width, dtype=torch.float64, device=rows.device.memory)
    scatter, origin = torch.outer(total, total), torch.zeros_like(total)
    for number, chunk in enumerate(rows.chunks(8 * rows.width)):
        if number == 0:
            origin = chunk.mean(0)  # Centring on a point among the rows keeps a large offset from costing precision.
        centred = chunk - origin
        total += centred.sum(0)
        scatter += centred.T @ centred
    shift = total / len(rows)
    variances, axes = torch.linalg.eigh(scatter / len(rows) - torch.outer(shift, shift))
    axes = axes[:, -dimensions:].flip(1)
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # The signs would otherwise vary by library.
    explained = float((variances[-dimensions:].sum() / variances.sum()).nan_to_num(1))
    return Projection((origin + shift).to(rows.dtype), axes.to(rows.dtype).contiguous(), explained)
