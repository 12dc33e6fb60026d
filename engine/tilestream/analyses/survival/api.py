from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import SurvivalConfig

if TYPE_CHECKING:
    from .result import SurvivalResult


@job(SurvivalConfig)
def survival(config: SurvivalConfig) -> SurvivalResult:
    """Predict the time to an event, such as recurrence, from each patient's proportions of tissue clusters."""
    from .job import run

    return run(config)
