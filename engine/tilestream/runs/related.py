"""Passes the decisions on slides from a run to the jobs that take their slides or tiles from it."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..core.settings import as_list
from .decisions import comments_on_rejected, inherit_decisions, latest_decisions, read_decisions, share_decisions
from .results.provenance import find_run
from .results.reader import Result, kind_of


def connect_runs(runs: Sequence[Path], slides: object, *tile_sources: object) -> None:
    """Let the runs of one job share their decisions, and inherit those of the runs that gave their slides or tiles."""
    if len(runs) > 1:
        share_decisions(runs)
    if sources := _source_runs(slides, tile_sources):
        inherit_decisions(runs[0], latest_decisions(map(read_decisions, sources)))


def rejected_by_sources(slides: object, *tile_sources: object) -> dict[str, str]:
    """Return the comment on each slide that is rejected in a run that gave a job its slides or tiles."""
    return comments_on_rejected(latest_decisions(map(read_decisions, _source_runs(slides, tile_sources))))


def _source_runs(slides: object, tile_sources: Sequence[object]) -> list[Path]:
    """`slides` may name a run's slides.csv. `tile_sources`, such as the value of --keep, may be runs or filters."""
    listed_by = [path.parent for path in _paths(as_list(slides)) if path.name == "slides.csv"]
    folders = [*listed_by, *(_run_of_filter(path) or path for path in _paths(tile_sources))]
    return [folder for folder in folders if (folder / "run.json").is_file()]


def _paths(values: Sequence[object]) -> list[Path]:
    return [Path(each) for each in values if isinstance(each, str | os.PathLike)]


def _run_of_filter(folder: Path) -> Path | None:
    places = Result(folder).facts.get("runs", ()) if kind_of(folder) == "filter" else ()
    return next((run.path for place in places if (run := find_run(place, folder))), None)
