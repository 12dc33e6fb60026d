"""A filter's verdicts, and how they match the labels of the patients that it has not seen."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ...cohorts.cohort import Cohort
from ...core.arrays import BoolArray
from ...core.errors import InputError
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ...runs.run import Run
from ...tiling.regions.keep_list import is_listed
from ...tiling.regions.verdicts import ROW, Verdicts, write_verdicts
from .examples import Scores
from .labels import Labels
from .metrics import TilesByPatient, probabilities
from .pictures import draw_roc, draw_slides
from .stored import Filter

_FEW_PATIENTS = 10


@dataclass
class Scoring:
    run: Run
    threshold: float
    labels: Labels
    patient_of: dict[str, str]
    seen: set[str]
    held_out: set[str]
    """Labelled slides of patients that the filter has not seen."""
    faults: dict[str, str]
    rows: dict[str, Any] = field(default_factory=dict)
    tested: dict[str, tuple[Any, BoolArray]] = field(default_factory=dict)
    """The logits and labels of the held-out slides."""

    def add(self, scores: Scores) -> None:
        slide = scores.slide_id
        if scores.fault:
            self.faults[slide] = scores.fault
            return
        rows = self.rows[slide] = np.empty(len(scores.coords), ROW)
        rows["x"], rows["y"] = scores.coords.T
        chances = probabilities(scores.logits)
        rows["score"], rows["keep"] = chances, chances >= self.threshold
        if slide in self.held_out and len(rows):
            tumour = self.run.coords(slide)[self.labels.is_tumour[slide]]
            self.tested[slide] = scores.logits, is_listed(scores.coords, tumour)

    def verdicts(self) -> dict[str, Verdicts]:
        found = {}
        for record in self.run.records():
            if (slide := record["slide_id"]) not in self.faults and slide in self.patient_of:
                size = (record["width"], record["height"]) if record["width"] else None
                rows = self.rows.get(slide, np.empty(0, ROW))
                found[slide] = Verdicts(slide, rows, record["tile_side"] or 0, size, slide in self.seen)
        return found


def write_output(
    draft: Draft, scoring: Scoring, stored: Filter, pixels: RunPixels, cohort: Cohort, notes: list[str], seed: int
) -> None:
    if not scoring.rows:
        raise InputError("no slide could be scored; {}: {}".format(*min(scoring.faults.items())))
    verdicts = scoring.verdicts()
    write_verdicts(draft.folder, verdicts.values())
    draft.table("slides.csv", slides := _slide_table(scoring, cohort))
    metrics = {"tiles": slides.tiles.sum(), "kept": slides.kept.sum(), "slides": len(verdicts)}
    metrics |= {"failed_slides": len(scoring.faults), "fitted_patients": len(stored.fitted_on["patients"])}
    draft.json("metrics.json", metrics | _evaluate(draft, scoring, notes, seed))
    if scoring.faults:
        notes.append(
            "{} of the slides were not scored, such as {}: {}.".format(
                len(scoring.faults), *min(scoring.faults.items())
            )
        )
    if emptied := slides.slide_id[(slides.tiles > 0) & (slides.kept == 0) & (slides.labels != "normal")].tolist():
        notes.append(f"{len(emptied)} slides that are not known to be normal keep no tile, such as {emptied[0]}.")
    outlined = {slide: own[1] for slide, own in scoring.tested.items() if scoring.labels.source[slide] == "annotations"}
    draft.facts["maps"] = draw_slides(draft, pixels, verdicts, outlined, stored.threshold, notes)
    draft.facts |= {"arch": stored.classifier.facts["arch"], "threshold": stored.threshold, "notes": notes}
    draft.facts["fitted_on"] = {kind: stored.fitted_on[kind] for kind in ("patients", "slides")}


def _slide_table(scoring: Scoring, cohort: Cohort) -> pd.DataFrame:
    excluded, table = {each.slide_id: each.reason for each in cohort.exclusions}, []
    for slide, patient in scoring.patient_of.items():
        rows = scoring.rows.get(slide, np.empty(0, ROW))
        part = "held out" if slide in scoring.held_out else "fitted" if slide in scoring.seen else ""
        reason = scoring.faults.get(slide) or scoring.labels.lacking.get(slide) or excluded.get(slide, "")
        status, labels = "failed" if slide in scoring.faults else "scored", scoring.labels.source.get(slide, "")
        table.append([slide, patient, status, len(rows), int(rows["keep"].sum()), labels, part, reason])
    return pd.DataFrame(
        table, columns=["slide_id", "patient_id", "status", "tiles", "kept", "labels", "part", "reason"]
    )


def _evaluate(draft: Draft, scoring: Scoring, notes: list[str], seed: int) -> dict[str, Any]:
    slides = list(scoring.tested)
    if scoring.labels.absent_class(slides):
        if scoring.labels.is_tumour:
            notes.append("No AUC can be given, as the patients that it has not seen lack tumour or normal labels.")
        return {"patients": 0, "auc": None}
    names, numbers = np.unique([scoring.patient_of[slide] for slide in slides], return_inverse=True)
    logits, is_tumour = map(np.concatenate, zip(*scoring.tested.values(), strict=True))
    kept = np.concatenate([scoring.rows[slide]["keep"] for slide in slides])
    tiles = TilesByPatient(logits, is_tumour, numbers.repeat([len(scoring.rows[slide]) for slide in slides]), seed)
    estimates = {"auc": tiles.auc(), "auc_of_means": tiles.auc_of_means()}
    estimates |= {"sensitivity": tiles.share(kept, True), "specificity": tiles.share(~kept, False)}
    counts = dict(zip(("normal_tiles", "tumour_tiles"), tiles.tiles.T, strict=True))
    draft.table("patients.csv", pd.DataFrame({"patient_id": names, **counts, "auc": tiles.own_aucs()}))
    draw_roc(draft.file("roc.png"), tiles.roc(), estimates)
    if len(names) < _FEW_PATIENTS:
        notes.append(f"Few patients were held out ({len(names)}), so the figures are less sure than they look.")
    if estimates["auc_of_means"].interval[0] <= 0.5:
        notes.append("It is not clearly better than chance, so what it keeps may not be tumour.")
    metrics: dict[str, Any] = {"patients": len(names)}
    metrics["by_slide_labels"] = any(scoring.labels.source[slide] == "tumour" for slide in slides)
    for name, estimate in estimates.items():
        metrics |= {name: estimate.value, f"{name}_interval": estimate.interval}
    return metrics
