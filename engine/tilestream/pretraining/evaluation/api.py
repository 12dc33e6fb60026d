"""The evaluation job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import EvaluateConfig

if TYPE_CHECKING:
    from .result import EvaluationResult


@job(EvaluateConfig)
def evaluate(config: EvaluateConfig) -> EvaluationResult:
    """Compare encoders or checkpoints on labelled tiles, with a linear probe and k nearest neighbours."""
    from .job import run

    return run(config)
