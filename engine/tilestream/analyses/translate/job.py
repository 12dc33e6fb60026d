"""Chooses the tiles, trains a CycleGAN unless it is already trained, and writes the result."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import pandas as pd

from ...core.arrays import Pixels
from ...core.errors import InputError
from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...core.threads import core_count, limit_cores
from ...pretraining.folder import lock_folder
from ...pretraining.progress import STATE
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import default_output
from ...runs.results.writer import write_result
from ...runs.run import Run, open_run
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ..common.run_tiles import without_rejected
from ..heatmap.result import TOP_TILES, HeatmapResult, open_heatmaps
from .evaluation import TrainedGenerators, resize_tiles, write_evaluation, write_losses
from .result import TranslateFacts, TranslateResult
from .settings import TranslateConfig, TranslateSettings
from .training import CHECKPOINT, TrainingInputs, resolve_preset, train

GENERATORS_FILE, GENERATORS = "generators.safetensors", "generators"

_POSITION = ["slide_id", "x", "y"]


def run(config: TranslateConfig) -> TranslateResult:
    """Raises `StoppedError` on a signal. An earlier result stays in place until the new one is complete."""
    settings, loop = config.part(TranslateSettings), config.part(LoopSettings)
    ranks, console = Ranks.of_this_process(config.device), plain_console(quiet=False)
    if ranks.count > 1:
        raise InputError("translate trains on one device; start it without torchrun")
    limit_cores(core_count())
    pixels = RunPixels(open_run(config.run), config.slides)
    heatmaps = open_heatmaps(pixels.run, config.heatmaps)
    tiles = _top_tiles(heatmaps, pixels.run, config.between)
    held_out_images, held_out_mpp = _read_tiles(pixels, tiles.held_out)
    images, training_mpp = _read_tiles(pixels, tiles.training)
    size, mpp = images.shape[1], float(training_mpp.median())
    parameters = resolve_preset(settings, size, mpp, max(tiles.counts))
    images = resize_tiles(images, parameters.side)
    inputs = TrainingInputs(parameters, tiles.classes, images, tiles.counts)

    out, label = Path(config.out or default_output(pixels.run.path, "translate")), heatmaps.info["label"]
    checkpoint = out.resolve().with_name(f"{out.resolve().name}.training") / STATE
    with (
        write_result(out, "translate", settings, loop, runs=[pixels.run], question={"label": label}) as draft,
        lock_folder(checkpoint.parent),
    ):
        if config.restart and not _has_same_inputs(checkpoint, CHECKPOINT, inputs):
            checkpoint.unlink(missing_ok=True)
        if not config.restart and _has_same_inputs(out / GENERATORS_FILE, GENERATORS, inputs):
            console.print(f"keeping the generators in {out}, which were trained with these tiles and settings")
            trained = read_tensors(out / GENERATORS_FILE)
        else:
            patients = tiles.training.patient_id.nunique()
            console.print(f"{len(images):,} tiles of {patients:,} training patients; {parameters.steps:,} steps")
            if config.preset == "paper" and not ranks.device.is_cuda:
                console.print("the paper's networks take seconds per step on a CPU; try --preset small", style="yellow")
            trained = train(inputs, checkpoint, ranks, loop, console)
        write_tensors(draft.file(GENERATORS_FILE), trained, {GENERATORS: inputs.metadata})
        generators = TrainedGenerators(inputs, trained, ranks.device)
        held_out = tiles.held_out.assign(mpp=held_out_mpp)
        sheets = write_evaluation(draft, generators, held_out, held_out_images, config.by)
        write_losses(draft, trained["history"].numpy())
        draft.made_from(heatmaps, TOP_TILES)
        draft.used_slides([*tiles.training.slide_id, *tiles.held_out.slide_id])
        draft.table("training_tiles.csv", tiles.training)
        draft.facts |= TranslateFacts(
            sheets=sheets,
            label=label,
            classes=tiles.classes,
            mpp=mpp,
            steps=parameters.steps,
            working_mpp=mpp * size / parameters.side,
        )
    if _has_same_inputs(checkpoint, CHECKPOINT, inputs):
        checkpoint.unlink()
    if not any(checkpoint.parent.glob("[!.]*")):
        shutil.rmtree(checkpoint.parent, ignore_errors=True)
    return TranslateResult(out)


def _read_tiles(pixels: RunPixels, rows: pd.DataFrame) -> tuple[Pixels, pd.Series]:
    """Returns the tiles' images, and the pixel size of each in µm."""
    images = pixels.tiles(list(rows.slide_id), rows[["x", "y"]].to_numpy())
    records = {slide_id: pixels.run.usable_record(slide_id) for slide_id in rows.slide_id.unique()}
    sides_um = {slide_id: record["slide_mpp"] * record["tile_side"] for slide_id, record in records.items()}
    return images, rows.slide_id.map(sides_um) / images.shape[1]


def _has_same_inputs(file: Path, kind: str, inputs: TrainingInputs) -> bool:
    with suppress(InputError):  # The file is missing or damaged.
        return read_facts(file, kind, "translate") == inputs.metadata
    return False


@dataclass(frozen=True)
class _TranslationTiles:
    """The top tiles of correctly predicted slides, without repeats and sorted by class."""

    classes: list[str]
    training: pd.DataFrame
    held_out: pd.DataFrame

    @property
    def counts(self) -> list[int]:
        return [int((self.training.label == name).sum()) for name in self.classes]


def _top_tiles(heatmaps: HeatmapResult, run: Run, between: str | None) -> _TranslationTiles:
    classes = _two_classes(heatmaps.info["classes"], between)
    rows = without_rejected(heatmaps.top_tiles, run)
    training, held_out = (rows[rows.role == role] for role in ("training", "held-out"))
    if shared := sorted(set(training.patient_id) & set(held_out.patient_id)):
        raise InputError(
            f"{heatmaps.path} has patient {shared[0]} both in training and held out; run `tilestream heatmap` again"
        )

    def usable(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows.correct == 1].sort_values(["patient_id", "rank", *_POSITION]).drop_duplicates(_POSITION)
        by_class = pd.concat([rows[rows.label == name] for name in classes], ignore_index=True)
        return by_class[["slide_id", "patient_id", "x", "y", "label"]]

    tiles = _TranslationTiles(classes, usable(training), usable(held_out))
    if 0 in tiles.counts:
        raise InputError(
            f"{heatmaps.path} has no training patient correctly predicted as {classes[tiles.counts.index(0)]!r}; "
            "run `tilestream heatmap` on a classifier trained on this run, with a lower --best"
        )
    if tiles.held_out.empty:
        raise InputError(
            f"{heatmaps.path} has no held-out patient correctly predicted as {' or '.join(map(repr, classes))}; "
            "run `tilestream heatmap` with a higher --best"
        )
    return tiles


def _two_classes(classes: list[str], between: str | None) -> list[str]:
    if between is None and len(classes) == 2:
        return classes

    def words(text: str) -> list[str]:
        return [word.strip().casefold() for word in text.split(",")]

    for pair in permutations(classes, 2):
        if words(",".join(pair)) == words(between or ""):
            return list(pair)
    raise InputError(f"the classes are {', '.join(classes)}; name two, as in --between '{','.join(classes[:2])}'")
