"""The `split` job, which writes the split file that analyses and pretraining read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core.jobs import job
from .settings import SplitConfig

if TYPE_CHECKING:
    from .split import SplitResult


@job(SplitConfig)
def split(config: SplitConfig) -> SplitResult:
    """Split patients into stratified folds, keeping each site on one side of each split."""
    from .split import run

    return run(config)
