"""The jobs that work on stored features and read no pixels."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core.jobs import job
from ..tiling.settings import RegionSettings
from .settings import ExportConfig, ImportConfig, ImportSettings, SelectConfig

if TYPE_CHECKING:
    from .written import ExportResult, WrittenRun


@job(SelectConfig)
def select(config: SelectConfig) -> WrittenRun:
    """Make a new run from some of the tiles of a run, without embedding them again."""
    from .exchange import jobs
    from .written import WrittenRun

    return WrittenRun({Path(config.out): jobs.select(Path(config.run), Path(config.out), config.part(RegionSettings))})


@job(ImportConfig, name="import")
def import_features(config: ImportConfig) -> WrittenRun:
    """Make a run from the feature files of Trident, CLAM or STAMP."""
    from .exchange import jobs
    from .written import WrittenRun

    return WrittenRun(
        {
            Path(config.out): jobs.import_features(
                Path(config.folder), Path(config.out), config.slides, config.part(ImportSettings)
            )
        }
    )


@job(ExportConfig)
def export(config: ExportConfig) -> ExportResult:
    """Write a run's tiles and features in the layout of Trident, CLAM or STAMP."""
    from .exchange import jobs
    from .written import ExportResult

    return ExportResult(
        Path(config.out),
        jobs.export(Path(config.run), Path(config.out), config.format, config.part(RegionSettings), config.overwrite),
    )
