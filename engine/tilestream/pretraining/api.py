"""The pretraining job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import PretrainConfig

if TYPE_CHECKING:
    from .job import PretrainResult


@job(PretrainConfig)
def pretrain(config: PretrainConfig) -> PretrainResult:
    """Train an encoder on slides with conditional MoCo or DINOv2. Start it with torchrun to use several GPUs."""
    from .job import run

    return run(config)
