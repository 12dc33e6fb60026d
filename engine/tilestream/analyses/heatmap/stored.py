"""A result of `heatmap`, for the jobs that go on from its top tiles."""

from pathlib import Path

from ...core.errors import InputError
from ...runs.results.reader import Result, default_output
from ...runs.run import Run
from ...tiling.settings import RegionSettings
from ..classify.selection import describe_bags

TOP_TILES = "top_tiles.csv"


def open_heatmaps(run: Run, folder: Path | None) -> Result:
    """Refuses one that is out of date or shows another run, and one that is not of the latest classifier unasked."""
    heatmaps = Result(folder or default_output(run.path, "heatmap"), "heatmap", run=run)
    if not folder and heatmaps.source_was_set_aside("classify"):
        raise InputError(
            f"`classify` was redone after `heatmap` for another question; run `tilestream heatmap` again, or give "
            f"--heatmaps {heatmaps.path} to go on with the classifier in {heatmaps.source('classify')}"
        )
    own = describe_bags(run, RegionSettings())["magnification"]
    if (theirs := heatmaps.facts.get("magnification", own)) != own:
        raise InputError(f"{heatmaps.path} has tiles at {theirs} and {run.path} at {own}; give the run that it shows")
    if "runs" not in heatmaps.facts and (classifier := heatmaps.source("classify")).is_dir():
        Result(classifier, "classify", run=run)  # In version 0.3.0 only the classifier knows the run's tiles.
    return heatmaps
