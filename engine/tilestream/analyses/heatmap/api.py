from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import HeatmapConfig

if TYPE_CHECKING:
    from .result import HeatmapResult


@job(HeatmapConfig)
def heatmap(config: HeatmapConfig) -> HeatmapResult:
    """Draw a classifier's attention on the slides, and save the tiles with the most attention."""
    from .job import run

    return run(config)
