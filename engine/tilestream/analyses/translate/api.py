from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import TranslateConfig

if TYPE_CHECKING:
    from .result import TranslateResult


@job(TranslateConfig)
def translate(config: TranslateConfig) -> TranslateResult:
    """Translate each class's top tiles into the other class with a CycleGAN. Running it again resumes it."""
    from .job import run

    return run(config)
