"""Large host buffers, reused once nothing refers to them. Touching new memory costs a third as much as decoding."""

import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

_STEP = 32 << 20
_LARGEST = 256 << 20

_spare: deque[NDArray[np.uint8]] = deque(maxlen=8)


def host_bytes(size: int) -> torch.Tensor:
    if not _STEP <= size <= _LARGEST:
        return torch.from_numpy(np.empty(size, np.uint8))
    buffer = _take(size)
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
    # NumPy asks for huge pages, which PyTorch does not.
    return np.empty(-(-size // _STEP) * _STEP, np.uint8)
