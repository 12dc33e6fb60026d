from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import ExpressionConfig

if TYPE_CHECKING:
    from .result import ExpressionResult


@job(ExpressionConfig)
def expression(config: ExpressionConfig) -> ExpressionResult:
    """Cluster patients by their RNA counts, and compare the clusters with labels and predictions."""
    from .job import run

    return run(config)
