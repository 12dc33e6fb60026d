from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import PoolConfig

if TYPE_CHECKING:
    from .result import PoolResult


@job(PoolConfig)
def pool(config: PoolConfig) -> PoolResult:
    """Make one vector for each slide from the features of its tiles.

    In Python, the method may also be a function. It takes a slide's features, their coordinates and the tile spacing,
    and returns a vector.
    """
    from .job import run

    return run(config)
