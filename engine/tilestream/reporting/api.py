"""The report job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import ReportConfig

if TYPE_CHECKING:
    from .report import Report


@job(ReportConfig)
def report(config: ReportConfig) -> Report:
    """Put a run's slides and results into one HTML page."""
    from .report import write_report

    return write_report(config)
