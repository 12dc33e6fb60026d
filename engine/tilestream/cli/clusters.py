"""`cluster` and `search`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..cohorts.settings import CohortSettings
from ..errors import InputError
from ..jobs.clusters.settings import ClusterSettings, PictureSettings, SearchSettings
from ..options import flag
from ..tiling.settings import RegionSettings
from .arguments import DeviceName, MovedSlides, ResultOut, RunFolder, SplitsFile, Tables
from .flags import with_settings

if TYPE_CHECKING:
    from ..runs.results import Result

app = typer.Typer()

_PRINTED_TILES = 50


@app.command()
@with_settings
def cluster(
    run: RunFolder,
    clusters: ClusterSettings,
    pictures: PictureSettings,
    cohort: CohortSettings,
    regions: RegionSettings,
    given: set[str],
    tables: Tables = None,
    splits: SplitsFile = None,
    split: Annotated[int | None, typer.Option(help="Fit on this split's training patients. Default: 0.")] = None,
    model: Annotated[Path | None, typer.Option(help="Apply this earlier result's clusters, and fit none.")] = None,
    out: ResultOut = None,
    slides: MovedSlides = None,
    device: DeviceName = "auto",
) -> None:
    """Group tiles that look alike, and give each slide's share of each group."""
    from ..jobs.clusters.job import cluster
    from ..jobs.clusters.slides import Inputs
    from ..jobs.progress import plain_console

    if split is not None and not splits:
        raise InputError("--split is a number in a split file; give --splits too")
    if model and (
        fitting := [each.name for each in fields(clusters) if each.name in given] + ["splits"] * bool(splits)
    ):
        raise InputError(f"--model is fitted already; leave out {', '.join(map(flag, fitting))}")
    inputs, chosen = Inputs(run, tables, cohort, regions, slides), (splits, split or 0) if splits else None
    with plain_console(quiet=False).status("starting", refresh_per_second=2) as status:
        result = cluster(inputs, out, model or clusters, chosen, pictures, device, status.update)
    facts, counted = result.facts, "{tiles:,} tiles of {slides:,} slides".format_map
    print(f"{facts['settings']['k']} clusters in {facts['dimensions']} dimensions, fitted on {counted(facts['fit'])}")
    _finish(result, f"{counted(facts)} assigned")


@app.command()
@with_settings
def search(
    run: RunFolder,
    slide: Annotated[str, typer.Argument(help="The id of the tile's slide.", show_default=False)],
    x: Annotated[
        int, typer.Argument(help="The tile's left, or any point in it, in level-0 pixels.", show_default=False)
    ],
    y: Annotated[int, typer.Argument(help="Likewise its top.", show_default=False)],
    search: SearchSettings,
    cohort: CohortSettings,
    regions: RegionSettings,
    tables: Tables = None,
    out: ResultOut = None,
    slides: MovedSlides = None,
) -> None:
    """Find the tiles that are most like a given one."""
    from ..jobs.clusters import search as job
    from ..jobs.clusters.slides import Inputs
    from .show import table_lines

    result = job.search(Inputs(run, tables, cohort, regions, slides), slide, x, y, out, search)
    nearest = result.table("nearest.csv")
    print(table_lines(nearest.head(_PRINTED_TILES).round(4).to_dict("records")))
    _finish(result, f"the nearest {len(nearest):,} of {result.facts['tiles']:,} tiles")


def _finish(result: "Result", summary: str) -> None:
    notes = (f"note: {note}" for note in result.facts["notes"])
    print(*result.facts["cohort_notes"], *notes, f"{summary}; see {result.path}", sep="\n")
    raise typer.Exit(int(result.facts["failed_slides"] > 0))
