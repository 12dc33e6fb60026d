"""Writes the scores of a filter, with its metrics and pictures for the patients whom it has not seen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit

from ...cohorts.cohort import Cohort
from ...core.arrays import BoolArray, Floats, Pixels
from ...core.errors import InputError, SlideError
from ...core.notation import with_interval
from ...runs.decisions import REJECTED
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ...runs.run import Record
from ...tiling.regions.tile_lists import ROW, TileScores, is_listed, write_tile_scores
from ..common.figures import chart, save_picture, shown_tile_size, tile_sheet
from ..common.maps.scales import Classes
from ..common.maps.tile_map import TileMap
from .classifiers import SlideLogits
from .labels import TileLabels
from .metrics import TileMetric, TilesByPatient
from .result import FilterMetrics, example_rows

_CLASSES = Classes(("dropped", "kept"))
_MAPS = 6

_FEW_PATIENTS = 10


def draw_roc(path: Path, curve: tuple[Floats, Floats], auc: TileMetric, at_threshold: tuple[float, float]) -> None:
    label = f"AUC {with_interval(auc.value, auc.interval, 3)}"
    with chart(path, 3.8, 3.8) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
        axes.plot(*curve, label=label)
        axes.plot(*at_threshold, "o", label="The threshold")
        axes.set(xlabel="Fraction of normal tiles kept", ylabel="Fraction of tumour tiles kept", aspect="equal")
        axes.legend(loc="lower right", fontsize=8)


def draw_slides(
    draft: Draft,
    pixels: RunPixels,
    scores: list[TileScores],
    outlined: dict[str, BoolArray],
    threshold: float,
    notes: list[str],
) -> list[str]:
    """Prefers slides that the filter has not seen. Returns the slides whose maps are `maps/0.jpg` and so on."""
    shown = sorted(
        (slide for slide in scores if len(slide.rows)),
        key=lambda slide: (slide.was_fitted_on, slide.slide_id not in outlined, not slide.rows["keep"].any()),
    )[:_MAPS]
    for number, slide in enumerate(shown):
        slide_map = TileMap(pixels, slide.slide_id, slide.coords, slide.rows["keep"].astype(int), _CLASSES)
        save_picture(draft.file(f"maps/{number}.jpg"), slide_map.overlay(outlined.get(slide.slide_id)))
    try:
        save_picture(draft.file("examples.jpg"), _examples(pixels, shown, threshold))
    except SlideError as error:
        notes.append(f"No tiles are shown: {error}.")
    return [slide.slide_id for slide in shown]


def _examples(pixels: RunPixels, slides: list[TileScores], threshold: float) -> Pixels:
    """Each slide has a column with its highest-scoring tile, the tile nearest the threshold, and the lowest one."""
    columns, size = [], shown_tile_size(pixels.run)
    for slide in slides:
        rows = example_rows(slide.rows["score"], threshold)
        tiles = pixels.tiles([slide.slide_id] * len(rows), slide.coords[rows], size)
        colours = _CLASSES.colours[slide.rows["keep"][rows].astype(int)]
        tiles[:, -size // 16 :] = colours[:, None, None]
        columns.append(tiles)
    return tile_sheet(list(np.stack(columns, axis=1)))


@dataclass
class FilterOutput:
    """Collects the scores of a run's slides, and then writes them."""

    pixels: RunPixels
    records: list[Record]
    threshold: float
    labels: TileLabels
    patient_of: dict[str, str]
    seen: set[str]
    """The slides of the patients on whom a filter was fitted."""
    held_out: set[str]
    """The labelled slides of the other patients."""
    failures: dict[str, str]
    notes: list[str]
    _rows: dict[str, NDArray[Any]] = field(default_factory=dict)
    _test_logits: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    _test_labels: dict[str, BoolArray] = field(default_factory=dict)

    def add(self, scored: SlideLogits) -> None:
        slide = scored.slide_id
        if scored.failure:
            self.failures[slide] = scored.failure
            return
        rows = self._rows[slide] = np.empty(len(scored.coords), ROW)
        probabilities = expit(scored.logits.astype(float))
        rows["x"], rows["y"] = scored.coords.T
        rows["score"], rows["keep"] = probabilities, probabilities >= self.threshold
        if slide in self.held_out and len(rows):
            # Streamed tiles may arrive in another order than that of the labels.
            tumour_coords = self.pixels.run.coords(slide)[self.labels.is_tumour[slide]]
            self._test_logits[slide], self._test_labels[slide] = scored.logits, is_listed(scored.coords, tumour_coords)

    def write(self, draft: Draft, cohort: Cohort, fitted_patients: int, seed: int) -> list[str]:
        """Returns the slides of which maps were drawn."""
        if not self._rows:
            raise InputError(f"no slide could be scored; {first_failure(self.failures)}")
        scores = [self._tile_scores(record) for record in self.records if record["slide_id"] not in self.failures]
        write_tile_scores(draft.folder, scores)
        slides = self._slide_table(cohort)
        draft.table("slides.csv", slides)
        metrics: FilterMetrics = {
            "tiles": int(slides.tiles.sum()),
            "kept": int(slides.kept.sum()),
            "slides": sum(not each.was_rejected for each in scores),
            "failed_slides": len(self.failures),
            "fitted_patients": fitted_patients,
            **self._evaluate(draft, seed),
        }
        draft.json("metrics.json", metrics)
        if self.failures:
            example = first_failure(self.failures)
            self.notes.append(f"{len(self.failures)} of the slides were not scored, such as {example}.")
        if empty := slides.slide_id[(slides.tiles > 0) & (slides.kept == 0) & (slides.labels != "normal")].tolist():
            self.notes.append(
                f"No tile is kept on {len(empty)} slides that are not labelled normal, such as {empty[0]}."
            )
        outlined = {
            slide: labels for slide, labels in self._test_labels.items() if self.labels.source[slide] == "annotations"
        }
        return draw_slides(draft, self.pixels, scores, outlined, self.threshold, self.notes)

    def _tile_scores(self, record: Record) -> TileScores:
        slide = record["slide_id"]
        size = (record["width"], record["height"]) if record["width"] else None
        rows = self._rows.get(slide, np.empty(0, ROW))
        return TileScores(
            slide, rows, record["tile_side"] or 0, size, slide in self.seen, slide in self.pixels.run.to_leave_out()
        )

    def _slide_table(self, cohort: Cohort) -> pd.DataFrame:
        reasons = {each.slide_id: each.reason for each in cohort.exclusions} | self.labels.unlabelled | self.failures
        rejected = dict.fromkeys(self.pixels.run.to_leave_out(), REJECTED)
        statuses, reasons = dict.fromkeys(self.failures, "failed") | rejected, reasons | rejected
        parts = dict.fromkeys(self.seen, "fitted") | dict.fromkeys(self.held_out, "held out")
        table = []
        for slide, patient in self.patient_of.items():
            rows = self._rows.get(slide, np.empty(0, ROW))
            table.append(
                {
                    "slide_id": slide,
                    "patient_id": patient,
                    "status": statuses.get(slide, "scored"),
                    "tiles": len(rows),
                    "kept": int(rows["keep"].sum()),
                    "labels": self.labels.source.get(slide, ""),
                    "part": "" if slide in rejected else parts.get(slide, ""),
                    "reason": reasons.get(slide, ""),
                }
            )
        return pd.DataFrame(table)

    def _evaluate(self, draft: Draft, seed: int) -> FilterMetrics:
        slides = list(self._test_logits)
        if self.labels.missing_class(slides):
            if self.labels.is_tumour:
                self.notes.append("There is no AUC, because the held-out patients do not have tiles of both classes.")
            return {"patients": 0, "auc": None}
        patient_ids, numbers = np.unique([self.patient_of[slide] for slide in slides], return_inverse=True)
        logits = np.concatenate(list(self._test_logits.values()))
        is_tumour = np.concatenate(list(self._test_labels.values()))
        kept = np.concatenate([self._rows[slide]["keep"] for slide in slides])
        tiles = TilesByPatient(logits, is_tumour, numbers.repeat([len(self._rows[slide]) for slide in slides]), seed)
        auc, auc_of_means = tiles.auc(), tiles.auc_of_means()
        sensitivity, specificity = tiles.fraction(kept, of_tumour=True), tiles.fraction(~kept, of_tumour=False)

        normal_tiles, tumour_tiles = tiles.tile_counts.T
        columns = {"patient_id": patient_ids, "normal_tiles": normal_tiles, "tumour_tiles": tumour_tiles}
        draft.table("patients.csv", pd.DataFrame(columns).assign(auc=tiles.patient_aucs()))
        draw_roc(draft.file("roc.png"), tiles.roc(), auc, (1 - specificity.value, sensitivity.value))
        if len(patient_ids) < _FEW_PATIENTS:
            self.notes.append(f"Few patients were held out ({len(patient_ids)}), so the intervals may be too narrow.")
        if auc_of_means.interval[0] <= 0.5:
            self.notes.append("The filter is not clearly better than chance, so the kept tiles may not be tumour.")
        return {
            "patients": len(patient_ids),
            "by_slide_labels": any(self.labels.source[slide] == "tumour" for slide in slides),
            "auc": auc.value,
            "auc_interval": auc.interval,
            "auc_of_means": auc_of_means.value,
            "auc_of_means_interval": auc_of_means.interval,
            "sensitivity": sensitivity.value,
            "sensitivity_interval": sensitivity.interval,
            "specificity": specificity.value,
            "specificity_interval": specificity.interval,
        }


def first_failure(failures: dict[str, str]) -> str:
    slide = min(failures)
    return f"{slide}: {failures[slide]}"
