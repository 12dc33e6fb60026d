from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import MorphometryConfig

if TYPE_CHECKING:
    from .result import MorphometryResult


@job(MorphometryConfig)
def morphometry(config: MorphometryConfig) -> MorphometryResult:
    """Measure the nuclei in a classifier's top tiles and in random tiles, and analyse pathologists' ratings."""
    from .job import run

    return run(config)
