from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import PredictConfig

if TYPE_CHECKING:
    from .result import PredictResult


@job(PredictConfig)
def predict(config: PredictConfig) -> PredictResult:
    """Apply a saved model to new slides, and write each slide's prediction and heatmap."""
    from .job import run

    return run(config)
