"""The jobs that work on stored features and read no pixels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core.jobs import job
from .settings import ExportConfig, ImportConfig, SelectConfig

if TYPE_CHECKING:
    from .progress import ExportResult, WrittenRun


@job(SelectConfig)
def select(config: SelectConfig) -> WrittenRun:
    """Make a new run from some of the tiles of a run, without embedding them again."""
    from .exchange import jobs

    return jobs.select(config)


@job(ImportConfig, name="import")
def import_features(config: ImportConfig) -> WrittenRun:
    """Make a run from the feature files of Trident, CLAM or STAMP."""
    from .exchange import jobs

    return jobs.import_features(config)


@job(ExportConfig)
def export(config: ExportConfig) -> ExportResult:
    """Write a run's tiles and features in the layout of Trident, CLAM or STAMP."""
    from .exchange import jobs

    return jobs.export(config)
