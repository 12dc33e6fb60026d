from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import RegressConfig

if TYPE_CHECKING:
    from .result import RegressResult


@job(RegressConfig)
def regress(config: RegressConfig) -> RegressResult:
    """Predict a number for each patient, such as a score or an expression level, with an attention model."""
    from .job import run

    return run(config)
