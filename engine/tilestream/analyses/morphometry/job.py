"""Measures top, random and translated tiles, and compares them."""

from pathlib import Path

import pandas as pd

from ...cohorts.slide_list import Slides
from ...core.errors import InputError
from ...runs.pixels import RunPixels
from ...runs.results.reader import MANIFEST, Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ..common.nuclei.segment import COARSEST_MPP
from ..heatmap.stored import TOP_TILES, open_heatmaps
from .answers import each_once
from .compare import compare_classes, compare_outcomes, compare_translated
from .pictures import draw_measures, save_examples
from .ratings import blank_sheet, read_ratings
from .readers import compare_readers
from .result import MorphometryResult
from .settings import MorphometryConfig, MorphometrySettings
from .tiles import Gallery

SHEET, SPARE_SHEET = "rating/sheet.csv", "rating/blank-sheet.csv"

_KEY = ["role", "slide_id", "patient_id", "x", "y", "label"]


def _morphometry(path: Path, out: Path | None, slides: Slides | None, settings: MorphometrySettings) -> Result:
    pixels = RunPixels(Run(path), slides)
    heatmaps = open_heatmaps(pixels.run, settings.heatmaps)
    sheets, out = each_once(settings.ratings), out or default_output(path, "morphometry")
    ratings = read_ratings(sheets, settings.blanks) if sheets else None

    with write_result(out, "morphometry", settings, question={"label": heatmaps.facts["label"]}) as draft:
        draft.facts |= {name: heatmaps.facts[name] for name in ("classes", "label", "random_from")} | {"notes": []}
        draft.made_from(heatmaps, TOP_TILES)
        translation = _translation(draft, settings.translation, path, heatmaps)
        if settings.readers:
            readers, notes = compare_readers(
                each_once(settings.readers), Result(heatmaps.source("classify"), "classify")
            )
            draft.table("readers.csv", readers)
            draft.facts["notes"] += notes
        tiles = _measured(draft, _chosen_tiles(draft, heatmaps), pixels, translation, needs_pixels=not settings.readers)
        if ratings:
            ratings = ratings.among(tiles.picture)
            tiles = tiles.join(ratings.verdicts(), on="picture")
            draft.table("agreement.csv", ratings.agreement())
            draft.facts["raters"] = ratings.votes.rater.nunique()
            draft.facts["notes"] += ratings.notes
        draft.table("tiles.csv", tiles)
        _write_sheet(draft, tiles.picture[tiles["count"].notna()], out, sheets)
        _compare(draft, tiles, settings)
    return Result(out)


def _translation(draft: Draft, given: Path | None, run: Path, heatmaps: Result) -> Result | None:
    """If there is one that fits."""
    folder = given or default_output(run, "translate")
    if not given and not (folder / MANIFEST).exists():
        return None
    translation = Result(folder, "translate", as_model=True)  # One that is out of date is left out below.
    if not translation.follows(heatmaps) or translation.outdated():
        fault = "were made from other top tiles; run `tilestream translate` again"
    elif translation.table("tiles.csv").mpp.max() > COARSEST_MPP:
        fault = "are too coarse to show nuclei"
    else:
        draft.made_from(translation, "tiles.csv")
        return translation
    draft.facts["notes"].append(f"The translated tiles are left out, as they {fault}.")
    return None


def _chosen_tiles(draft: Draft, heatmaps: Result) -> pd.DataFrame:
    """Each once, though several folds may have chosen it."""
    tiles = heatmaps.table(TOP_TILES, ("label", "predicted"))
    tiles = tiles[tiles.role.isin(["held-out", "random"])].replace({"role": {"held-out": "top"}})
    if (tiles.label == "").all():
        tiles = tiles.assign(label=tiles.predicted, correct=1)
        draft.facts["notes"].append("These patients have no labels, so they are grouped by the model's prediction.")
    return tiles[[*_KEY, "correct"]].drop_duplicates(ignore_index=True)


def _measured(
    draft: Draft, tiles: pd.DataFrame, pixels: RunPixels, translation: Result | None, needs_pixels: bool
) -> pd.DataFrame:
    gallery = Gallery(draft)
    parts = [tiles.join(gallery.measures(gallery.add_slides(tiles, pixels)))]
    if fault := next(iter(gallery.faults.values()), ""):
        if needs_pixels and len(gallery.faults) == tiles.slide_id.nunique():
            raise InputError(f"nuclei are measured on the slides, but {fault}")
        draft.facts["notes"].append(f"Slides that cannot be read were left out ({len(gallery.faults):,}): {fault}.")
    if translation:
        pairs = translation.table("tiles.csv", ("label", "target"))
        for role in ("before", "after"):
            measures = gallery.measures(gallery.add_translated(translation.path, pairs[role], pairs.mpp))
            parts.append(pairs.assign(role=role)[[*_KEY, "target"]].join(measures))
    return pd.concat(parts, ignore_index=True)


def _write_sheet(draft: Draft, pictures: pd.Series, out: Path, given: list[Path]) -> None:
    """A sheet that was filled in where it lay is the user's. It keeps its name while it belongs to this result."""
    is_given = (out / SHEET).resolve() in {path.resolve() for path in given}
    is_filled = (out / MANIFEST).exists() and Result(out).is_users(SHEET) and (is_given or draft.replaces(out))
    draft.table(SPARE_SHEET if is_filled else SHEET, blank_sheet(pictures))
    if is_filled and not is_given:
        draft.facts["notes"].append(f"{SHEET} has been written in, and is not counted; give it as --ratings.")


def _compare(draft: Draft, tiles: pd.DataFrame, settings: MorphometrySettings) -> None:
    classes, by = draft.facts["classes"], settings.by
    top, random, before, after = (tiles[tiles.role == role] for role in ("top", "random", "before", "after"))
    # Scanners' tiles differ a little in their true size, which must not pass for a difference in density.
    side_um = draft.facts["side_um"] = pd.concat([top, random]).side_um.dropna().median()
    top, random = (each.assign(count=each["count"] * (side_um / each.side_um) ** 2) for each in (top, random))
    tables = {
        "top": compare_classes(top[top.correct == 1], classes, by),
        "random": compare_classes(random, classes, by),
        "top errors": compare_outcomes(top, classes, by),
        "random errors": compare_outcomes(random, classes, by),
    }
    if len(before):
        tables["translated"] = compare_translated(before, before, after, by)
    rows = [{"table": name} | row for name, table in tables.items() for row in table.to_dict("records")]
    draft.table("comparisons.csv", pd.DataFrame(rows, columns=["table", *tables["top"].columns]))
    sets = {"Top tiles": top[top.correct == 1], "Random tiles": random}
    draft.facts["examples"] = save_examples(draft, sets, classes)
    if draft.facts["examples"]:
        draw_measures(draft.file("measures.png"), sets, classes)


def run(config: MorphometryConfig) -> MorphometryResult:
    return MorphometryResult(_morphometry(config.run, config.out, config.slides, config.part(MorphometrySettings)).path)
