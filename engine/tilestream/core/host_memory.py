"""Large host buffers, reused once nothing refers to them. Touching new memory costs a third as much as decoding."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

# Left to malloc, buffers from here up to 32 MiB would pile up in each thread's arena.
_SMALLEST, _LARGEST = 2 << 20, 256 << 20

_spare: deque[NDArray[np.uint8]] = deque(maxlen=8)


def host_bytes(size: int) -> torch.Tensor:
    if not _SMALLEST <= size <= _LARGEST:
        return torch.from_numpy(np.empty(size, np.uint8))
    buffer = _take(int(size))
    # The tensor and all its views keep this one array alive.
    lent = buffer[:size]
    weakref.finalize(lent, _spare.append, buffer)
    return torch.from_numpy(lent)


def _take(size: int) -> NDArray[np.uint8]:
    for _ in range(len(_spare)):
        try:
            buffer = _spare.popleft()
        except IndexError:  # another thread took the last
            break
        if size <= len(buffer) <= 2 * size:
            return buffer
        _spare.append(buffer)
    step = 1 << (size.bit_length() - 2)
    pages = mmap.mmap(-1, -(-size // step) * step, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
