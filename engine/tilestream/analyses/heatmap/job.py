"""Every tested slide's map, by the best model that held it out, and the top tiles of the best models."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.progress import track

from ...cohorts.ids import SlideIndex
from ...cohorts.slide_list import Slides
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.threads import core_count
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import NO_LEVEL0, Run
from ...runs.signature import region_rule
from ...tiling.settings import RegionSettings
from ..classify.scores import read_scores
from ..classify.selection import BagSource
from ..common.figures import save_picture
from .attention import Attention
from .maps import geojson, overlay, reduced, score_table, with_legend
from .result import HeatmapResult
from .settings import HeatmapConfig, HeatmapSettings
from .top_tiles import random_rows, save_tiles, top_rows

_MOST_SLIDES_AT_ONCE, _BEST_FOLDS = 3, 3


def _heatmap(
    path: Path, out: Path | None, slides: Slides | None, device: str, settings: HeatmapSettings, regions: RegionSettings
) -> Result:
    run = Run(path)
    classifier = Result(settings.classifier or default_output(path, "classify"), "classify", run=run)
    job, out = (
        _Job(classifier, RunPixels(run, slides), settings, regions, device),
        out or default_output(path, "heatmap"),
    )
    question = {"label": classifier.facts["label"]}
    with write_result(out, "heatmap", settings, regions, runs=[run], question=question) as draft:
        draft.used_slides(job.wanted.slide_id)
        job.write(draft)
    return Result(out)


class _Job:
    def __init__(
        self, classifier: Result, pixels: RunPixels, settings: HeatmapSettings, regions: RegionSettings, device: str
    ) -> None:
        self.classifier, self.pixels, self.settings, self.run = classifier, pixels, settings, pixels.run
        rows, patients = (
            classifier.table(name, ["label", "predicted"]).fillna({"label": ""})
            for name in ("predictions.csv", "patients.csv")
        )
        ranking = classifier.facts["folds_by_validation"]
        # At most half, so that patients remain to give training tiles.
        self.chosen = ranking[: settings.best or max(1, min(_BEST_FOLDS, len(ranking) // 2))]
        rows = rows.sort_values("fold", key=lambda folds: folds.map(ranking.index), kind="stable")
        tested = rows[rows.part == "test"]
        held_out = tested[tested.fold.isin(self.chosen)]
        training = rows[(rows.fold == ranking[0]) & ~rows.patient_id.isin(held_out.patient_id)]
        mapped = tested.drop_duplicates("slide_id")
        roles = {"held-out": held_out, "training": training, "map": mapped}
        self.wanted = pd.concat(each.assign(role=role) for role, each in roles.items())
        self.patients = patients.set_index("patient_id").to_dict("index")
        self.drawn = _named(settings.only, mapped.slide_id) if settings.only else set(mapped.slide_id)
        for slide_id in self.wanted.slide_id.unique():
            read_scores(classifier, self.run, slide_id)  # to refuse a changed run before any work
        self.restricted = BagSource.of(self.run, regions, mapped.slide_id)
        self.is_restricted = bool(classifier.facts["region_rule"] or region_rule(self.run, regions))
        self.unseen = pixels.faults(mapped.slide_id)
        self.finer = None
        if settings.overlap:
            from .finer import Finer

            if fault := next((self.unseen[each] for each in sorted(self.drawn) if each in self.unseen), ""):
                raise InputError(f"--overlap reads the slides, but {fault}")
            self.finer = Finer(classifier, pixels, settings, resolve_device(device))

    def write(self, draft: Draft) -> None:
        slides, console = self.wanted.groupby("slide_id", sort=False), plain_console(quiet=False)
        pool = ThreadPoolExecutor(1 if self.finer else min(_MOST_SLIDES_AT_ONCE, core_count()))
        try:
            done = pool.map(lambda slide: self._explain(draft, *slide), slides)
            shown = track(done, "maps", len(slides), console=console, transient=True, disable=not console.is_terminal)
            tile_rows, map_rows = zip(*shown, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
        tiles = pd.concat(each for own in tile_rows for each in own).sort_values("role", kind="stable")
        draft.table("top_tiles.csv", tiles)
        draft.table("maps.csv", pd.DataFrame([each for own in map_rows for each in own]))
        draft.made_from(self.classifier, "predictions.csv")
        facts = self.classifier.facts
        draft.facts |= {name: facts[name] for name in ("classes", "label", "clam", "tissue", "magnification")}
        draft.facts |= {
            "folds": self.chosen,
            "random_from": "annotations" if self.is_restricted else "whole tissue",
            "sheets": save_tiles(draft, tiles[~tiles.slide_id.isin(self.unseen)], self.pixels, facts["classes"]),
            "notes": self._notes(tiles),
        }

    def _explain(self, draft: Draft, slide_id: str, rows: pd.DataFrame) -> tuple[list[pd.DataFrame], list[Any]]:
        """One slide's rows of top_tiles.csv and of maps.csv."""
        kept, by_fold = read_scores(self.classifier, self.run, slide_id)
        tiles, maps, top, coords = [], [], self.settings.top, self.run.coords(slide_id)[kept]
        for row in rows.to_dict("records"):
            attention, role = Attention(row, np.flatnonzero(kept), coords, by_fold[row["fold"]]), row["role"]
            if role != "map":
                tiles.append(top_rows(attention, role, top))
                continue
            if slide_id in self.restricted.kept:
                allowed = self.restricted.kept[slide_id][kept]
                patient = self.patients[row["patient_id"]]
                tiles.append(random_rows(attention, allowed, patient, top, self.settings.seed))
            if slide_id in self.drawn:
                maps.append(self._draw(draft, slide_id, attention))
        return tiles, maps

    def _draw(self, draft: Draft, slide_id: str, attention: Attention) -> dict[str, Any]:
        record, row = self.run.usable_record(slide_id), attention.prediction
        coords, percentiles = attention.coords, attention.percentiles
        if self.finer:
            coords, scores = self.finer.scores(slide_id, attention)
            percentiles = attention.percentiles_of(scores)
        backdrop, downsample = reduced(*self.pixels.backdrop(slide_id))
        picture = overlay(backdrop, downsample, record["tile_side"], attention.coords, coords, percentiles)
        probability, weights = row[f"p_{row['predicted']}"], np.sort(attention.weights)
        share = np.interp(len(weights) / 10, np.arange(len(weights) + 1), np.r_[0, weights[::-1].cumsum()])
        towards = f"for {row['predicted']}" if self.classifier.facts["clam"] == "mb" else "for any class"
        lines = [
            slide_id + f", labelled {row['label']}" * bool(row["label"]),
            f"Fold {row['fold']} predicts {row['predicted']} (p = {probability:.2f})",
            f"Attention {towards}: a rank within this slide, not a probability",
            f"The top tenth of its {len(weights):,} tiles holds {share:.0%} of the attention",
        ]
        mpp = record["slide_mpp"] and record["slide_mpp"] * downsample
        save_picture(draft.file(f"maps/{slide_id}.jpg"), with_legend(picture, lines, mpp))
        _write_text(draft.file(f"maps/{slide_id}.csv"), score_table(attention))
        if not self.settings.no_geojson and record["mpp_source"] != NO_LEVEL0:
            _write_text(draft.file(f"maps/{slide_id}.geojson"), geojson(attention, record))
        named = {name: row[name] for name in ("slide_id", "patient_id", "fold", "label", "predicted")}
        return named | {"probability": probability, "tiles": len(weights), "top_tenth_share": share}

    def _notes(self, tiles: pd.DataFrame) -> list[str]:
        problems = {
            "Slides that cannot be read have a blank backdrop and no pictures of tiles": self.unseen,
            "Slides with no tile in the regions give no random tiles": self.restricted.faults,
        }
        notes = [f"{what} ({len(why)}): {next(iter(why.values()))}." for what, why in problems.items() if why]
        if "trained_in" not in self.classifier.facts and not (tiles.role == "training").any():
            notes.append("The chosen folds test every patient, so there are no training tiles; lower --best.")
        return notes


def _named(names: list[str], tested: Iterable[str]) -> set[str]:
    index = SlideIndex(tested)
    if unknown := [name for name in names if not index.find(name)]:
        raise InputError(f"--only {unknown[0]} is not a tested slide; the classifier's predictions.csv lists those")
    return {slide_id for name in names for slide_id in index.find(name)}


def _write_text(path: Path, parts: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(parts)


def run(config: HeatmapConfig) -> HeatmapResult:
    return HeatmapResult(
        _heatmap(
            config.run,
            config.out,
            config.slides,
            config.device,
            config.part(HeatmapSettings),
            config.part(RegionSettings),
        ).path
    )
