from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import FilterConfig

if TYPE_CHECKING:
    from .result import FilterResult


@job(FilterConfig)
def filter(config: FilterConfig) -> FilterResult:
    """Learn which tiles are tumour, so that later steps can use only those with --keep."""
    from .job import run

    return run(config)
