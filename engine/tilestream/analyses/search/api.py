from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import SearchConfig

if TYPE_CHECKING:
    from .result import SearchResult


@job(SearchConfig)
def search(config: SearchConfig) -> SearchResult:
    """Find the tiles that are most similar to a given tile, or without X and Y, the most similar slides."""
    from .job import run

    return run(config)
