"""The choice of half precision, and the check that a model can be kept wholly in float16.

The authors of the large ViTs run them under autocast, which keeps the weights and the residual stream in float32.
A model that is wholly in float16 is faster, but its residual stream can overflow or lose precision.
"""

import torch

from ..core.devices import Device, has_bfloat16
from .forward import Forward

CHECKED_TILES = 64
LOWEST_COSINE = 0.999


def automatic_precision(preferred: str, device: Device) -> str:
    """What `--precision auto` means for a model that prefers float16 or bfloat16."""
    if not device.is_cuda:
        return "float32"
    return preferred if has_bfloat16(device.memory) else "float16"


class HalfCheck:
    """Compares the features of a job's first tiles with those under autocast."""

    def __init__(self, autocast: Forward) -> None:
        self.autocast, self._tiles = autocast, 0

    @property
    def is_complete(self) -> bool:
        return self._tiles >= CHECKED_TILES

    def find_fault(self, features: torch.Tensor, expected: torch.Tensor) -> str | None:
        """`expected` holds the features under autocast of the first tiles of the same batch."""
        self._tiles += len(expected)
        if not features.isfinite().all():
            return "it overflows when it is wholly in float16"
        lowest = torch.cosine_similarity(features[: len(expected)].float(), expected.float()).min().item()
        if lowest >= LOWEST_COSINE:
            return None
        return f"a tile's features in float16 have cosine {lowest:.4f} to those under autocast, below {LOWEST_COSINE}"
