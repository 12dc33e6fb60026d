"""The `study` job, and the jobs that its steps can run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import StudyConfig

if TYPE_CHECKING:
    from .job import StudyResult


@job(StudyConfig)
def study(config: StudyConfig) -> StudyResult:
    """Run the steps of a study file in order, and skip those that are up to date."""
    from .job import run

    return run(config)
