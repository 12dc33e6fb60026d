"""The jobs that examine the installation and slides."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import BenchConfig, DoctorConfig, InspectConfig

if TYPE_CHECKING:
    from .bench.bench import BenchResult
    from .doctor import DoctorResult
    from .inspect import InspectResult


@job(DoctorConfig)
def doctor(config: DoctorConfig) -> DoctorResult:
    """Check the installation, and decode a slide on every device."""
    from .doctor import run

    return run()


@job(InspectConfig)
def inspect(config: InspectConfig) -> InspectResult:
    """Show each slide's format, pixel size, levels and decoder."""
    from .inspect import run

    return run(config)


@job(BenchConfig)
def bench(config: BenchConfig) -> BenchResult:
    """Time each stage, compare it with other slide readers, and say what limits the job."""
    from .bench.bench import run

    return run(config)
