from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import ClusterConfig

if TYPE_CHECKING:
    from .result import ClusterResult


@job(ClusterConfig)
def cluster(config: ClusterConfig) -> ClusterResult:
    """Group tiles that look alike, and compute each slide's proportion of each cluster."""
    from .job import run

    return run(config)
