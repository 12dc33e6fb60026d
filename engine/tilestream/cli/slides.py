"""The commands that read slides: `embed`, `tile`, `pretrain` and `inspect`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..encoders.settings import EncoderSettings
from ..jobs.presets import Tool, settle_model, settle_tiles
from ..jobs.pretrain.settings import PretrainSettings, PretrainTiles
from ..jobs.settings import ComputeSettings, CrewSettings, ImageSettings
from ..stream.settings import CacheSettings
from ..tiling.settings import TileSettings
from ..training.settings import LoopSettings
from . import show
from .arguments import Json, Slides
from .flags import Repeated, with_settings

if TYPE_CHECKING:
    from ..jobs.workers.messages import Target

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The run folder. A second call resumes it.", show_default=False)]
Preset = Annotated[Tool | None, typer.Option(help="Use this tool's tile geometry and pooling.")]
Redo = Annotated[
    bool, typer.Option("--redo", help="Process finished slides again, even if the encoder or the settings changed.")
]
CoordsFrom = Annotated[Path | None, typer.Option(help="Reuse the tiles of a run, or of another tool's output.")]


@app.command()
@with_settings
def embed(
    slides: Slides,
    out: Out,
    tiles: TileSettings,
    model: Annotated[list[EncoderSettings], Repeated(("encoder", "weights"))],
    compute: ComputeSettings,
    workers: CrewSettings,
    given: set[str],
    preset: Preset = None,
    coords_from: CoordsFrom = None,
    redo: Redo = False,
) -> None:
    """Turn slides into one row of features for each tissue tile."""
    from ..jobs.extract import targets_for

    encoders = [(settle_tiles(tiles, given, preset, coords_from, each), settle_model(each, preset)) for each in model]
    _extract(slides, targets_for(out, encoders), compute, workers, coords_from, redo)


@app.command()
@with_settings
def tile(
    slides: Slides,
    out: Out,
    tiles: TileSettings,
    output: ImageSettings,
    compute: ComputeSettings,
    workers: CrewSettings,
    given: set[str],
    preset: Preset = None,
    coords_from: CoordsFrom = None,
    redo: Redo = False,
) -> None:
    """Find the tissue tiles of slides, and save their positions or images."""
    from ..jobs.workers.messages import Target

    target = Target(
        out, settle_tiles(tiles, given, preset, coords_from), images=output.image_format if output.images else None
    )
    _extract(slides, [target], compute, workers, coords_from, redo)


@app.command()
@with_settings
def pretrain(
    slides: Slides,
    out: Annotated[Path, typer.Option(help="The checkpoint folder. A second call resumes it.", show_default=False)],
    tiles: PretrainTiles,
    method: PretrainSettings,
    training: LoopSettings,
    caches: CacheSettings,
) -> None:
    """Train an encoder on slides with conditional MoCo. Start it with torchrun for many GPUs."""
    from ..jobs.pretrain.job import pretrain

    outcome = pretrain(slides, out, tiles, method, training, caches)
    if outcome.is_first_rank:
        print(show.pretrain_line(outcome, out))
    raise typer.Exit(128 + outcome.signal if outcome.signal else int(outcome.failed_slides > 0))


@app.command()
def inspect(slides: Slides, as_json: Json = False) -> None:
    """Show each slide's format, pixel size, levels and decoder."""
    from ..cohorts.slide_list import list_slides
    from ..jobs.inspect import inspect_slide

    found = []
    for source in list_slides(slides):
        found.append(inspect_slide(source))
        if not as_json:
            print(show.slide_lines(found[-1]))
    if as_json:
        print(json.dumps(found, indent=2))
    raise typer.Exit(int(any(facts["error"] for facts in found)))


def _extract(
    slides: list[str] | list[Path],
    targets: list["Target"],
    compute: ComputeSettings,
    workers: CrewSettings,
    coords_from: Path | None,
    redo: bool,
) -> None:
    from ..jobs.extract import extract

    summaries = extract(slides, targets, compute, workers, coords_from, redo=redo)
    for summary, target in zip(summaries, targets, strict=True):
        print(show.summary_line(summary, target.out / "slides.csv"))
    raise typer.Exit(int(any(summary.statuses["failed"] for summary in summaries)))
