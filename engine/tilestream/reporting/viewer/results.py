"""The results that have predictions or overlays to show, and that still fit the run."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ...analyses.common.mil.stored import FoldModels
from ...analyses.models import MODEL_RESULTS
from ...analyses.predict.result import PREDICTIONS, PredictResult
from ...analyses.survival.result import SurvivalResult
from ...cohorts.split_files import load_splits
from ...core.errors import InputError
from ...runs.results.reader import Result
from ...runs.run import Run
from .text import noted_if_unreadable, printable

_KINDS = ("filter", "cluster", *MODEL_RESULTS, "heatmap", "predict")


@dataclass
class ShownResult:
    name: str
    """The path from the run to its folder, which also names its overlay in a link."""
    result: Result
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The heading of each column that it adds to the table, with the value for each slide id."""
    models: FoldModels | None = None
    tested: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each slide, the prediction of the best model that was not trained on its patient."""


def open_results(run: Run, folders: Iterable[Path], notes: list[str]) -> list[ShownResult]:
    """Adds to `notes` why a result is left out, and what has changed since a result was made."""
    found = []
    for folder in folders:
        name = printable(os.path.relpath(folder, run.path.resolve()))
        with noted_if_unreadable(f"The result in {name}", notes):
            if (result := Result(folder)).kind in _KINDS:
                found.append(_open(run, ShownResult(name, result)))
                notes += [printable(f"{name}: {caution}") for caution in result.cautions()]
    # A model has the attention of every tested slide, so its heatmaps add nothing.
    models = [each.result for each in found if each.models]
    found = [each for each in found if each.result.kind != "heatmap" or not any(map(each.result.follows, models))]
    return sorted(found, key=lambda each: _KINDS.index(each.result.kind))


def require_unchanged(result: Result, file: str) -> None:
    """A table that was cut short or edited can still be read, and would give wrong values."""
    if result.is_users(file):
        raise InputError(f"{file} has changed since it was written; run `tilestream {result.kind}` again")


def _open(run: Run, shown: ShownResult) -> ShownResult:
    result = shown.result
    # A study writes into one run the survival result of others. Its risks are shown, but it has no overlay here.
    fault = result.outdated(run)
    if fault and (result.kind != "survival" or result.outdated()):
        raise InputError(f"it is out of date, because {fault}")
    if result.kind == "survival":
        survival = SurvivalResult(result.path)
        shown.columns = _patient_risks(survival)
        if not fault and result.facts.get("attention_models"):
            _add_models(shown, survival.fold_models())
    elif result.kind in MODEL_RESULTS:
        models = MODEL_RESULTS[result.kind](result.path).fold_models()
        _add_models(shown, models)
        shown.columns = _prediction_columns(models.target, shown.tested, "predicted")
    elif result.kind == "predict":
        require_unchanged(result, PREDICTIONS)
        rows = _by_slide(PredictResult(result.path).predictions)
        shown.columns = _prediction_columns(result.facts["target"], rows, "prediction")
    return shown


def _add_models(shown: ShownResult, models: FoldModels) -> None:
    require_unchanged(models.result, f"{models.folder}predictions.csv")
    rows = models.slide_predictions
    rows = rows[rows.part == "test"].sort_values("fold", key=lambda folds: folds.map(models.ranking.index))
    shown.models, shown.tested = models, _by_slide(rows.drop_duplicates("slide_id"))


def _by_slide(table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    return {row["slide_id"]: row for row in table.to_dict("records")}


def _prediction_columns(target: str | None, rows: dict[str, dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    target = target or "label"
    columns = {
        f"Predicted {target}": {slide_id: row[key] for slide_id, row in rows.items()},
        "Probability": {slide_id: row[name] for slide_id, row in rows.items() if (name := f"p_{row[key]}") in row},
        f"True {target}": {
            slide_id: row["label"] if isinstance(row[key], str) else float(row["label"])
            for slide_id, row in rows.items()
            if row.get("label")
        },
    }
    return {heading: values for heading, values in columns.items() if values}


def _patient_risks(result: SurvivalResult) -> dict[str, dict[str, Any]]:
    """Only the split file says which patient a slide belongs to."""
    if not {"scores.csv", "splits.json"} <= result.facts["files"].keys():
        return {}
    require_unchanged(result, "scores.csv")
    risks, patient_of = (
        result.scores.set_index("patient_id").risk,
        load_splits(result.path / "splits.json")[0].patient_of,
    )
    return {"Patient's risk": pd.Series(dict(patient_of)).map(risks).dropna().to_dict()}
