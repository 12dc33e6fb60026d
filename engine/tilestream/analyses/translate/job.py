"""Finds the tiles, trains unless that is done, and writes the result."""

import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ...cohorts.slide_list import Slides
from ...core.errors import InputError
from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...core.threads import core_count, limit_cores
from ...pretraining.folder import STATE, lock_folder
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ..heatmap.stored import TOP_TILES, open_heatmaps
from .evidence import write_evidence, write_losses
from .generators import FILE, GENERATORS, Generators
from .recipe import recipe_for
from .result import TranslateResult
from .settings import TranslateConfig, TranslateSettings
from .tiles import read_images, resized, top_tiles
from .training import CHECKPOINT, Task, train


def _translate(
    path: Path,
    settings: TranslateSettings,
    loop: LoopSettings,
    heatmaps: Path | None = None,
    slides: Slides | None = None,
    out: Path | None = None,
) -> Result:
    """Raises `StoppedError` on a signal. An earlier result stays until the new one is whole."""
    ranks, console = Ranks.of_this_process(loop.device), plain_console(quiet=False)
    if ranks.count > 1:
        raise InputError("translate trains on one device; start it without torchrun")
    limit_cores(core_count())
    pixels = RunPixels(Run(path), slides)
    source = open_heatmaps(pixels.run, heatmaps)
    tiles = top_tiles(source, settings.between)
    images = read_images(pixels, tiles.held_out)
    size = images.shape[1]
    held_out = tiles.held_out.assign(mpp=_microns(pixels, tiles.held_out) / size)
    mpp = float(_microns(pixels, tiles.training).median()) / size
    recipe = recipe_for(settings, size, mpp, max(tiles.counts))
    task = Task(recipe, tiles.classes, resized(read_images(pixels, tiles.training), recipe.side), tiles.counts)

    out = out or default_output(path, "translate")
    checkpoint = out.resolve().with_name(f"{out.resolve().name}.training") / STATE
    question = {"label": source.facts["label"]}
    with write_result(out, "translate", settings, loop, question=question) as draft, lock_folder(checkpoint.parent):
        if settings.restart and not _holds(checkpoint, CHECKPOINT, task):
            checkpoint.unlink(missing_ok=True)
        if not settings.restart and _holds(out / FILE, GENERATORS, task):
            console.print(f"keeping the generators in {out}, which had these tiles and settings")
            trained = read_tensors(out / FILE)
        else:
            patients = tiles.training.patient_id.nunique()
            console.print(f"{len(task.tiles):,} tiles of {patients:,} training patients; {recipe.steps:,} steps")
            if settings.preset == "paper" and not ranks.device.is_cuda:
                console.print("the paper's networks take seconds a step on a CPU; see --preset small", style="yellow")
            trained = train(task, checkpoint, ranks, loop, console)
        write_tensors(draft.file(FILE), trained, {GENERATORS: task.facts()})
        generators = Generators(draft.file(FILE), ranks.device.memory)
        write_evidence(draft, generators, held_out, images, tiles.classes, settings.by)
        write_losses(draft, generators.losses())
        draft.made_from(source, TOP_TILES)
        draft.table("training_tiles.csv", tiles.training)
        draft.facts |= {"label": source.facts["label"], "classes": tiles.classes, "mpp": mpp, "steps": recipe.steps}
        draft.facts["working_mpp"] = mpp * size / recipe.side
    if _holds(checkpoint, CHECKPOINT, task):
        checkpoint.unlink()
    if not any(checkpoint.parent.glob("[!.]*")):
        shutil.rmtree(checkpoint.parent, ignore_errors=True)
    return Result(out)


def _microns(pixels: RunPixels, rows: pd.DataFrame) -> pd.Series:
    """Along each tile's side."""
    sides = {}
    for slide_id in rows.slide_id.unique():
        with pixels.open(slide_id) as slide:
            sides[slide_id] = slide.require_mpp() * pixels.run.usable_record(slide_id)["tile_side"]
    return rows.slide_id.map(sides)


def _holds(file: Path, kind: str, task: Task) -> bool:
    with suppress(InputError):  # absent or damaged
        return read_facts(file, kind, "translate") == task.facts()
    return False


def run(config: TranslateConfig) -> TranslateResult:
    return TranslateResult(
        _translate(
            config.run,
            config.part(TranslateSettings),
            config.part(LoopSettings),
            config.heatmaps,
            config.slides,
            config.out,
        ).path
    )
