"""The jobs that stream slides into run folders."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import EmbedConfig, TileConfig

if TYPE_CHECKING:
    from ..runs.progress import WrittenRun


@job(EmbedConfig)
def embed(config: EmbedConfig) -> WrittenRun:
    """Compute a feature vector for each tissue tile of each slide.

    In Python, the encoder may also be a module that maps [N, 3, H, W] to [N, width]. It runs in the calling process,
    with the preprocessing that `input_size`, `mean` and `std` describe.
    """
    from .job import embed

    return embed(config)


@job(TileConfig)
def tile(config: TileConfig) -> WrittenRun:
    """Find the tissue tiles of each slide, and save their positions or their images."""
    from .job import tile

    return tile(config)
