"""Measures top, random and translated tiles, compares them, and writes the result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from ...cohorts.tables import table_path
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.pixels import RunPixels
from ...runs.results.reader import MANIFEST, Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run, open_run
from ..classify.result import ClassifyResult
from ..common.figures import chart, palette, save_picture, tile_sheet
from ..common.nuclei import Unit
from ..common.nuclei.compare import compare_classes, compare_outcomes, compare_translated
from ..common.nuclei.measure import MEASURE_TITLES
from ..common.nuclei.segment import COARSEST_MPP
from ..common.run_tiles import without_rejected
from ..heatmap.result import TOP_TILES, HeatmapResult, open_heatmaps
from .ratings import blank_sheet, read_ratings
from .readers import compare_readers
from .result import ExampleStrip, MorphometryFacts, MorphometryResult
from .settings import MorphometryConfig, MorphometrySettings
from .tiles import TileMeasurer

SHEET, SPARE_SHEET = "rating/sheet.csv", "rating/blank-sheet.csv"

_TILE_COLUMNS = ["role", "slide_id", "patient_id", "x", "y", "label"]
_EXAMPLES, _EXAMPLE_SIZE = 4, 320


def run(config: MorphometryConfig) -> MorphometryResult:
    pixels = RunPixels(open_run(config.run), config.slides)
    heatmaps = open_heatmaps(pixels.run, config.heatmaps)
    label, classes = heatmaps.info["label"], heatmaps.info["classes"]
    out = Path(config.out or default_output(pixels.run.path, "morphometry"))
    ratings = read_ratings(config.ratings, config.blanks) if config.ratings else None
    settings = config.part(MorphometrySettings)
    notes: list[str] = []

    with write_result(
        out, "morphometry", settings, runs=[pixels.run], question={"label": label}, not_in_question=["heatmaps"]
    ) as draft:
        draft.made_from(heatmaps, TOP_TILES)
        if translation := _usable_translation(config, heatmaps, notes):
            draft.made_from(translation, "tiles.csv")
        if config.readers:
            readers, reader_notes = compare_readers(
                config.readers, ClassifyResult(heatmaps.source("classify"), "classify"), pixels.run.to_leave_out()
            )
            draft.table("readers.csv", readers)
            notes += reader_notes

        measurer = TileMeasurer(draft)
        tiles = _chosen_tiles(without_rejected(heatmaps.top_tiles, pixels.run), notes)
        draft.used_slides(tiles.slide_id)
        tiles = tiles.join(measurer.measures(measurer.add_slides(tiles, pixels)))
        if error := next(iter(measurer.errors.values()), ""):
            if not config.readers and len(measurer.errors) == tiles.slide_id.nunique():
                raise InputError(f"nuclei are measured on the slides, but {error}")
            notes.append(f"Slides that cannot be read were left out ({len(measurer.errors):,}): {error}.")
        if translation:
            tiles = pd.concat([tiles, *_translated_tiles(measurer, translation, pixels.run)], ignore_index=True)
        if ratings:
            ratings = ratings.among(tiles.picture)
            tiles = tiles.join(ratings.majority(), on="picture")
            draft.table("agreement.csv", ratings.agreement())
            notes += ratings.notes
        draft.table("tiles.csv", tiles)
        sheets = [table_path(table) for table in as_list(config.ratings)]
        notes += _write_sheet(draft, tiles.picture[tiles["count"].notna()], out, sheets)

        side_um, tiles = _with_comparable_counts(tiles)
        draft.table("comparisons.csv", _comparisons(tiles, classes, config.by))
        sets = {
            "Top tiles": tiles[(tiles.role == "top") & (tiles.correct == 1)],
            "Random tiles": tiles[tiles.role == "random"],
        }
        if examples := _save_examples(draft, sets, classes):
            _draw_measures(draft.file("measures.png"), sets, classes)
        facts = MorphometryFacts(
            classes=classes,
            label=label,
            random_from=heatmaps.info["random_from"],
            notes=notes,
            side_um=side_um,
            examples=examples,
        )
        if ratings:
            facts["raters"] = ratings.votes.rater.nunique()
        draft.facts |= facts
    return MorphometryResult(out)


def _usable_translation(config: MorphometryConfig, heatmaps: HeatmapResult, notes: list[str]) -> Result | None:
    """Returns the result of `translate` if there is one that can be measured, and adds a note if it cannot."""
    folder = Path(config.translation or default_output(Path(config.run), "translate"))
    if not config.translation and not (folder / MANIFEST).exists():
        return None
    translation = Result(folder, "translate", as_model=True)  # An outdated one gives a note and not an error.
    if not translation.follows(heatmaps) or translation.outdated():
        reason = "were made from other top tiles; run `tilestream translate` again"
    elif translation.table("tiles.csv").mpp.max() > COARSEST_MPP:
        reason = "are too coarse to show nuclei"
    else:
        return translation
    notes.append(f"The translated tiles are left out, because they {reason}.")
    return None


def _chosen_tiles(tiles: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Returns the held-out top tiles and the random tiles. A tile that several folds chose appears once."""
    tiles = tiles[tiles.role.isin(["held-out", "random"])].replace({"role": {"held-out": "top"}})
    if (tiles.label == "").all():
        tiles = tiles.assign(label=tiles.predicted, correct=1)
        notes.append("These patients have no labels, so they are grouped by the model's prediction.")
    return tiles[[*_TILE_COLUMNS, "correct"]].drop_duplicates(ignore_index=True)


def _translated_tiles(measurer: TileMeasurer, translation: Result, run: Run) -> list[pd.DataFrame]:
    """Returns the measured tiles before and after their translation."""
    pairs, tables = without_rejected(translation.table("tiles.csv", ("label", "target")), run), []
    for role in ("before", "after"):
        measures = measurer.measures(measurer.add_translated(translation.path, pairs[role], pairs.mpp))
        tables.append(pairs.assign(role=role)[[*_TILE_COLUMNS, "target"]].join(measures))
    return tables


def _write_sheet(draft: Draft, pictures: pd.Series, out: Path, ratings: list[Path]) -> list[str]:
    """Writes a blank rating sheet, under another name if a filled-in one stays in its place. Returns notes."""
    is_filled = (out / MANIFEST).exists() and Result(out).is_users(SHEET)
    is_given = (out / SHEET).resolve() in {path.resolve() for path in ratings}
    stays_here = is_filled and (is_given or draft.replaces(out) is not None)
    draft.table(SPARE_SHEET if stays_here else SHEET, blank_sheet(pictures))
    if is_given or not is_filled:
        return []
    sheet = SHEET if stays_here else f"The earlier result's {SHEET}"
    return [f"{sheet} has been filled in, but its ratings were not used; give it as --ratings."]


def _with_comparable_counts(tiles: pd.DataFrame) -> tuple[float, pd.DataFrame]:
    """Scales the real tiles' counts to the median tile side in µm, which is returned too.

    Tiles from different scanners differ slightly in size, which must not look like a difference in density.
    """
    is_real = tiles.role.isin(["top", "random"])
    side_um = tiles.side_um[is_real].dropna().median()
    return side_um, tiles.assign(count=tiles["count"] * ((side_um / tiles.side_um) ** 2).where(is_real, 1))


def _comparisons(tiles: pd.DataFrame, classes: Sequence[str], by: Unit) -> pd.DataFrame:
    top, random, before, after = (tiles[tiles.role == role] for role in ("top", "random", "before", "after"))
    tables = {
        "top": compare_classes(top[top.correct == 1], classes, by),
        "random": compare_classes(random, classes, by),
        "top errors": compare_outcomes(top, classes, by),
        "random errors": compare_outcomes(random, classes, by),
    }
    if len(before):
        tables["translated"] = compare_translated(before, before, after, by)
    rows = [{"table": name} | row for name, table in tables.items() for row in table.to_dict("records")]
    return pd.DataFrame(rows, columns=["table", *tables["top"].columns])


def _draw_measures(path: Path, sets: Mapping[str, pd.DataFrame], classes: Sequence[str]) -> None:
    """Draws a dot for each patient, with the classes side by side within each set of tiles."""
    rng, width = np.random.default_rng(0), 0.8 / len(classes)
    with chart(path, 8, 4.8) as figure:
        for axes, (measure, title) in zip(figure.subplots(2, 3).flat, MEASURE_TITLES.items(), strict=True):
            dots = {}
            for position, tiles in enumerate(sets.values()):
                for number, (name, colour) in enumerate(zip(classes, palette(len(classes)) / 255, strict=True)):
                    means = tiles[tiles.label == name].groupby("patient_id")[measure].mean()
                    middle = position + (number + 0.5) * width - 0.4
                    jittered = middle + rng.uniform(-0.25, 0.25, len(means)) * width
                    dots[name] = axes.scatter(jittered, means, 14, color=colour, alpha=0.7, linewidths=0)
                    axes.hlines(means.mean(), middle - 0.38 * width, middle + 0.38 * width, "black", linewidth=1.2)
            axes.set(ylabel=title, xticks=range(len(sets)), xticklabels=list(sets), xlim=(-0.5, len(sets) - 0.5))
        figure.legend(dots.values(), dots.keys(), loc="outside upper center", ncols=min(len(classes), 5))


def _save_examples(draft: Draft, sets: Mapping[str, pd.DataFrame], classes: Sequence[str]) -> list[ExampleStrip]:
    """Saves a strip of overlays for each set and class. They are chosen by their blinded names, so without bias."""
    strips: list[ExampleStrip] = []
    for title, tiles in sets.items():
        for name in classes:
            measured = tiles[(tiles.label == name) & tiles["count"].notna()].sort_values("picture")
            overlays = []
            for picture in measured.drop_duplicates("patient_id").picture[:_EXAMPLES]:
                with Image.open(draft.file(f"overlays/{picture}.jpg")) as overlay:
                    overlays.append(np.asarray(overlay.resize((_EXAMPLE_SIZE, _EXAMPLE_SIZE))))
            if overlays:
                file = f"examples_{len(strips)}.jpg"
                save_picture(draft.file(file), tile_sheet([overlays]))
                strips.append({"tiles": title, "class": name, "file": file, "count": len(overlays)})
    return strips
