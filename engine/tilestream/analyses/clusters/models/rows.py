"""A matrix that need not fit in memory, for models that pass over it many times."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ....core.prefetch import prefetch

_KEPT_ON_HOST, _KEPT_SHARE_OF_GPU = 2 << 30, 0.4
_WORKING_ON_HOST, _WORKING_SHARE_OF_GPU = 1 << 27, 0.1
_PIECES_AHEAD = 4


def working_bytes(device: torch.device) -> int:
    """For one chunk's temporaries. Not a share of what is free, on which the order of sums would then depend."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * _WORKING_SHARE_OF_GPU)
    return _WORKING_ON_HOST


class Rows:
    """Made of pieces of these `sizes`. `read` gives one by its number, in a thread; `convert` runs on the device."""

    def __init__(
        self,
        sizes: Sequence[int],
        width: int,
        read: Callable[[int], Tensor],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.width, self.device, self.dtype = width, device, dtype
        self.starts = np.cumsum([0, *sizes])
        """Each piece's first row, and the end."""
        self._read, self._convert = read, convert
        self._kept, self._kept_pieces = torch.empty(0, width), 0

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        rows = cls([len(matrix)], matrix.shape[1], lambda _: matrix, matrix.device, matrix.dtype)
        rows._kept, rows._kept_pieces = matrix, 1
        return rows

    def __len__(self) -> int:
        return int(self.starts[-1])

    def keep(self) -> Self:
        """Hold as many pieces on the device as there is room for. Every pass reads the others again."""
        room = _KEPT_ON_HOST if self.device.type == "cpu" else _KEPT_SHARE_OF_GPU * self._free_on_gpu()
        count = int(np.searchsorted(self.starts * self.width * self.dtype.itemsize, room, "right")) - 1
        kept = torch.empty(int(self.starts[count]), self.width, dtype=self.dtype, device=self.device)
        for number, piece in enumerate(self._pieces(0, count)):
            kept[self.starts[number] : self.starts[number + 1]] = piece
        self._kept, self._kept_pieces = kept, count
        return self

    def chunks(self, values_a_row: int) -> Iterator[Tensor]:
        """All rows in order, for work that makes so many values of each. The cuts do not depend on what is kept."""
        step = max(1024, working_bytes(self.device) // (values_a_row * self.dtype.itemsize))
        whole = len(self._kept) // step * step
        yield from (self._kept[start : start + step] for start in range(0, whole, step))
        waiting = [self._kept[whole:]] * (whole < len(self._kept))
        count = len(self._kept) - whole
        for piece in self._pieces(self._kept_pieces, len(self.starts) - 1):
            waiting.append(piece)
            count += len(piece)
            if count >= step:
                joined, count = _joined(waiting), count % step
                yield from joined[: len(joined) - count].split(step)
                waiting = [joined[len(joined) - count :]]
        if count:
            yield _joined(waiting)

    def take(self, numbers: np.ndarray) -> Tensor:
        """The rows of these ascending numbers."""
        taken, start = [], 0
        for chunk in self.chunks(4 * self.width):
            first, last = np.searchsorted(numbers, (start, start + len(chunk)))
            taken.append(chunk[torch.from_numpy(numbers[first:last] - start).to(self.device)])
            start += len(chunk)
        return torch.cat(taken)

    def _free_on_gpu(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def _pieces(self, first: int, last: int) -> Iterator[Tensor]:
        def read(_: int, number: int) -> Tensor:
            piece = self._read(number)
            return piece.pin_memory() if self.device.type == "cuda" and piece.is_cpu else piece

        if first < last:
            for piece in prefetch(read, range(first, last), _PIECES_AHEAD):
                moved = piece.to(self.device, non_blocking=self.device.type == "cuda").to(self.dtype)
                yield self._convert(moved) if self._convert else moved


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
