"""Draws each tested slide's map with the best model that held it out, and saves the top tiles of the best models."""

import zlib
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.progress import track

from ...cohorts.ids import SlideIndex
from ...core.arrays import Indices, Pixels
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.prefetch import prefetch
from ...core.threads import core_count
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import default_output, kind_of
from ...runs.results.writer import Draft, write_result
from ...runs.run import NO_LEVEL0, Run
from ...runs.signature import region_rule
from ...tiling.settings import RegionSettings
from ..classify.result import ClassifyResult
from ..common.bags import BagSource
from ..common.figures import save_picture, tile_sheet
from ..common.maps.scales import percentiles
from ..common.mil.stored import FoldModels
from ..common.run_tiles import without_rejected
from ..models import MODEL_RESULTS
from .maps import SlideAttention, score_table
from .result import TOP_TILES, HeatmapFacts, HeatmapResult, TopTileSheet
from .settings import HeatmapConfig, HeatmapSettings

Row = dict[str, Any]

_MOST_SLIDES_AT_ONCE, _BEST_FOLDS = 3, 3
_ROWS_ON_A_SHEET, _COLUMNS_ON_A_SHEET = 6, 8


def run(config: HeatmapConfig) -> HeatmapResult:
    source = Run(Path(config.run))
    models = _open_models(config, source)
    writer = _HeatmapWriter(config, models, RunPixels(source, config.slides))
    out = Path(config.out or default_output(source.path, "heatmap"))
    settings = config.part(HeatmapSettings), config.part(RegionSettings)
    question = {"label": models.target, "model_title": None if models.classes else models.title}
    with write_result(
        out,
        "heatmap",
        *settings,
        runs=[source],
        question=question,
        not_in_question=("classifier", "model_name", "no_geojson"),
    ) as draft:
        writer.write(draft)
    return HeatmapResult(out)


def _open_models(config: HeatmapConfig, run: Run) -> FoldModels:
    usual = [default_output(run.path, kind) for kind in MODEL_RESULTS]
    folder = Path(config.classifier or next(filter(kind_of, usual), usual[0]))
    kind = kind_of(folder) if kind_of(folder) in MODEL_RESULTS else "classify"
    return MODEL_RESULTS[kind](folder, kind, run=run).fold_models(config.model_name)


class _HeatmapWriter:
    def __init__(self, config: HeatmapConfig, models: FoldModels, pixels: RunPixels) -> None:
        self.config, self.models, self.pixels, self.run = config, models, pixels, pixels.run
        ranking = models.ranking
        # By default at most half of the folds are used, so that patients remain to give training tiles.
        self.best_folds = ranking[: config.best or max(1, min(_BEST_FOLDS, len(ranking) // 2))]
        rows = without_rejected(models.slide_predictions, self.run)
        rows = rows.sort_values("fold", key=lambda folds: folds.map(ranking.index), kind="stable")
        self.has_training_rows = (rows.part != "test").any()
        tested = rows[rows.part == "test"]
        held_out = tested[tested.fold.isin(self.best_folds)]
        training = rows[(rows.fold == ranking[0]) & ~rows.patient_id.isin(held_out.patient_id)]
        mapped = tested.drop_duplicates("slide_id")
        roles = {"held-out": held_out, "training": training, "map": mapped}
        self.predictions = pd.concat(each.assign(role=role) for role, each in roles.items())
        self.patients = {}
        if isinstance(models.result, ClassifyResult):
            self.patients = models.result.predictions.set_index("patient_id").to_dict("index")
        self.drawn = _find_slides(config.only, mapped.slide_id, self.run) if config.only else set(mapped.slide_id)
        for slide_id in self.predictions.slide_id.unique():
            models.attention(self.run, slide_id)  # This refuses a changed run before any work is done.

        regions = config.part(RegionSettings)
        self.random_source = BagSource.of(self.run, regions, mapped.slide_id)
        self.has_regions = bool(models.result.facts["region_rule"] or region_rule(self.run, regions))
        self.unreadable = pixels.faults(mapped.slide_id)
        self.overlap_scorer = None
        if config.overlap:
            from .overlap import OverlapScorer

            if missing := sorted(self.drawn & self.unreadable.keys()):
                raise InputError(f"--overlap reads the slides, but {self.unreadable[missing[0]]}")
            self.overlap_scorer = OverlapScorer(config, models, pixels, resolve_device(config.device))

    def write(self, draft: Draft) -> None:
        draft.used_slides(self.predictions.slide_id)
        draft.made_from(self.models.result, f"{self.models.folder}predictions.csv")
        tile_rows, map_rows = self._process_slides(draft)
        tiles = pd.concat(tile_rows).sort_values("role", kind="stable")
        draft.table(TOP_TILES, tiles)
        draft.table("maps.csv", pd.DataFrame(map_rows))
        model = self.models.result.facts
        facts: HeatmapFacts = {
            "classes": self.models.classes,
            "label": self.models.target,
            "clam": model.get("clam"),
            "tissue": model["tissue"],
            "magnification": model["magnification"],
            "title": self.models.title,
            "folds": self.best_folds,
            "random_from": "annotations" if self.has_regions else "whole tissue",
            "sheets": self._save_top_tiles(draft, tiles),
            "notes": self._notes(tiles),
        }
        draft.facts.update(facts)

    def _process_slides(self, draft: Draft) -> tuple[list[pd.DataFrame], list[Row]]:
        """Returns the rows of top_tiles.csv and of maps.csv."""
        slides, console = list(self.predictions.groupby("slide_id", sort=False)), plain_console(quiet=False)
        threads = 1 if self.overlap_scorer else min(_MOST_SLIDES_AT_ONCE, core_count())
        tile_rows, map_rows = [], []
        # Only this thread writes files, because the others may still be running after an error has removed the draft.
        with closing(prefetch(lambda _, slide: self._process_slide(*slide), slides, threads)) as results:
            shown = track(
                results, "maps", len(slides), console=console, transient=True, disable=not console.is_terminal
            )
            for tiles, maps in shown:
                tile_rows += tiles
                map_rows += [self._save_map(draft, attention, picture) for attention, picture in maps]
        return tile_rows, map_rows

    def _process_slide(
        self, slide_id: str, rows: pd.DataFrame
    ) -> tuple[list[pd.DataFrame], list[tuple[SlideAttention, Pixels]]]:
        """Returns the slide's rows of top_tiles.csv, and its map if one is wanted."""
        kept, scores_by_fold = self.models.attention(self.run, slide_id)
        coords, count = self.run.coords(slide_id)[kept], self.config.top
        tiles, maps = [], []
        for row in rows.to_dict("records"):
            attention = SlideAttention(row, np.flatnonzero(kept), coords, scores_by_fold[row["fold"]])
            if row["role"] != "map":
                top = np.argsort(-attention.scores, kind="stable")[:count]
                tiles.append(_tile_rows(attention, row["role"], top, row))
                continue
            if slide_id in self.random_source.kept:
                # Each slide has its own seed, so its random tiles do not depend on the other slides.
                rng = np.random.default_rng([self.config.seed, zlib.crc32(slide_id.encode(errors="replace"))])
                sample = rng.permutation(np.flatnonzero(self.random_source.kept[slide_id][kept]))[:count]
                tiles.append(_tile_rows(attention, "random", sample, self.patients.get(row["patient_id"], row)))
            if slide_id in self.drawn:
                maps.append((attention, self._draw(slide_id, attention)))
        return tiles, maps

    def _draw(self, slide_id: str, attention: SlideAttention) -> Pixels:
        row = attention.prediction
        predicted, attended = row["predicted"], "Attention"
        if self.models.classes:
            if self.models.result.facts["clam"] == "mb":
                attended += f" for the class {predicted}"
            predicted = f"{predicted} (probability {attention.probability:.2f})"
        else:
            predicted = f"{'a risk' if 'risk' in self.models.columns else self.models.target} of {predicted:.4g}"
        lines = [
            f"{slide_id}, labelled {row['label']}" if row["label"] else slide_id,
            f"Fold {row['fold']} predicts {predicted}",
            f"{attended}: a rank within this slide, not a probability",
            f"The top tenth of its {len(attention.scores):,} tiles holds {attention.top_tenth:.0%} of the attention",
        ]
        drawn = attention.as_map(self.pixels, lines)
        if self.overlap_scorer:
            coords, scores = self.overlap_scorer.scores(slide_id, attention)
            drawn = replace(drawn, coords=coords, values=percentiles(scores, attention.scores), within=drawn.coords)
        return drawn.picture()

    def _save_map(self, draft: Draft, attention: SlideAttention, picture: Pixels) -> Row:
        """Returns the slide's row of maps.csv."""
        row = {name: attention.prediction[name] for name in ("slide_id", "patient_id", "fold", "label", "predicted")}
        slide_id = row["slide_id"]
        record = self.run.usable_record(slide_id)
        save_picture(draft.file(f"maps/{slide_id}.jpg"), picture)
        _write_text(draft.file(f"maps/{slide_id}.csv"), score_table(attention))
        if not self.config.no_geojson and record["mpp_source"] != NO_LEVEL0:
            _write_text(draft.file(f"maps/{slide_id}.geojson"), attention.as_map(self.pixels, ()).geojson())
        if self.models.classes:
            row["probability"] = attention.probability
        return row | {"tiles": len(attention.scores), "top_tenth_share": attention.top_tenth}

    def _save_top_tiles(self, draft: Draft, tiles: pd.DataFrame) -> list[TopTileSheet]:
        """Saves the held-out tiles of the slides that were not predicted wrongly, and a sheet for each group."""
        shown = tiles[(tiles.role == "held-out") & (tiles.correct != 0) & ~tiles.slide_id.isin(self.unreadable)]
        sheets: list[TopTileSheet] = []
        for number, (name, group) in enumerate(self._groups(shown).items()):
            sheet_rows: list[Pixels] = []
            slide_by_patient: dict[str, str] = {}
            for (slide_id, fold), rows in group.groupby(["slide_id", "fold"], sort=False):
                images = self.pixels.tiles(list(rows.slide_id), rows[["x", "y"]].to_numpy())
                for rank, image in enumerate(images, 1):
                    save_picture(draft.file(f"top_tiles/{slide_id}.fold-{fold}.rank-{rank}.jpg"), image)
                patient = rows.patient_id.iloc[0]
                if len(sheet_rows) < _ROWS_ON_A_SHEET and patient not in slide_by_patient:
                    slide_by_patient[patient] = slide_id
                    sheet_rows.append(images[:_COLUMNS_ON_A_SHEET])
            if sheet_rows:
                file = f"top_tiles_{number}.jpg"
                save_picture(draft.file(file), tile_sheet(sheet_rows))
                sheets.append({"class": name, "file": file, "slides": list(slide_by_patient.values())})
        return sheets

    def _groups(self, tiles: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Divides tiles by their slide's predicted class, or at the median of a predicted number."""
        if self.models.classes:
            return {name: tiles[tiles.predicted == name] for name in self.models.classes}
        is_high = tiles.predicted > tiles.predicted.median()
        return {
            "Lowest predictions": tiles[~is_high].sort_values("predicted", kind="stable"),
            "Highest predictions": tiles[is_high].sort_values("predicted", ascending=False, kind="stable"),
        }

    def _notes(self, tiles: pd.DataFrame) -> list[str]:
        problems = {
            "Slides that cannot be read have a blank backdrop and no pictures of tiles": self.unreadable,
            "Slides with no tile in the regions give no random tiles": self.random_source.faults,
        }
        notes = [f"{what} ({len(why)}): {next(iter(why.values()))}." for what, why in problems.items() if why]
        if self.has_training_rows and not (tiles.role == "training").any():
            notes.append("The chosen folds test every patient, so there are no training tiles; lower --best.")
        return notes


def _tile_rows(attention: SlideAttention, role: str, tiles: Indices, prediction: Row) -> pd.DataFrame:
    """Rows of top_tiles.csv. `prediction` is that of the slide or of its patient."""
    label, predicted = prediction["label"], prediction["predicted"]
    columns = {name: attention.prediction[name] for name in ("slide_id", "patient_id", "fold")}
    columns |= {
        "role": role,
        "label": label,
        "predicted": predicted,
        "correct": int(label == predicted) if label and isinstance(predicted, str) else "",
    }
    columns |= {"rank": np.arange(len(tiles)) + 1, "x": attention.coords[tiles, 0], "y": attention.coords[tiles, 1]}
    columns |= {"attention": attention.scores[tiles], "percentile": attention.percentiles[tiles].round(3)}
    return pd.DataFrame(columns)


def _find_slides(names: list[str], tested: Iterable[str], run: Run) -> set[str]:
    index = SlideIndex(tested)
    if unknown := [name for name in names if not index.find(name)]:
        if SlideIndex(run.to_leave_out()).find(unknown[0]):
            raise InputError(f"--only {unknown[0]} is rejected; accept it in `tilestream view`, or leave it out")
        raise InputError(f"--only {unknown[0]} is not a tested slide; the classifier's predictions.csv lists those")
    return {slide_id for name in names for slide_id in index.find(name)}


def _write_text(path: Path, parts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(parts)
