"""A result of `regress`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, cast

from ...core.notation import compared_with, counted, with_interval
from ...core.terminal import format_table
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Headline,
    Picture,
    Section,
    TableBlock,
    cautions,
    input_notes,
    method_block,
)
from ..common.mil.result import TISSUES, ModelResult, describe_model
from ..common.mil.stored import FoldModels

if TYPE_CHECKING:
    import pandas as pd

    from .network import Regressor

_Metric = Literal["pearson", "spearman", "r2", "mae"]

METRICS: dict[_Metric, str] = {"pearson": "Pearson r", "spearman": "Spearman r", "r2": "R²", "mae": "MAE"}

_ABOUT_METRICS = (
    "A correlation of 0 is chance, and 1 is perfect. R² is the fraction of the variance that the predictions explain. "
    "It is below 0 if they are worse than the mean of all patients. MAE is the mean absolute error, in the units of "
    "the target. The metrics count each patient once."
)
_ABOUT_BASELINES = (
    "All are tested on the same patients. The baseline is a ridge regression that sees no tissue. If it is better "
    "than chance, the model may have learnt where or how the slides were made."
)


class RegressionMetricSummary(TypedDict):
    """An undefined metric, such as the correlation of constant predictions, is null."""

    pearson: float | None
    spearman: float | None
    r2: float | None
    mae: float | None
    intervals: dict[str, list[float]]


class RegressBaseline(RegressionMetricSummary):
    inputs: list[str]
    model_gain: RegressionMetricSummary
    """The attention model's metrics minus these."""


class RegressMetrics(RegressionMetricSummary):
    """The contents of metrics.json."""

    patients: int
    slides: int
    folds: list[dict[str, float | None]]
    linear: RegressBaseline
    baseline: RegressBaseline
    batch_p: dict[str, float]


class RegressResult(ModelResult):
    """The models, predictions and metrics that `regress` wrote to the folder `path`."""

    @cached_property
    def metrics(self) -> RegressMetrics:
        """The correlations, R² and mean absolute error of the test patients, with their 95% confidence intervals."""
        return cast(RegressMetrics, self.json("metrics.json"))

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each tested patient, with the target, its prediction, and those of the two linear models."""
        return self.table("patients.csv")

    @property
    def slide_predictions(self) -> pd.DataFrame:
        """A row for each slide in each fold. Only rows whose `part` is "test" are held-out predictions."""
        return self.table("predictions.csv")

    @property
    def excluded(self) -> pd.DataFrame:
        """The slides and table rows that were left out, each with its reason."""
        return self.table("excluded.csv")

    def fold_models(self, name: str | None = None) -> FoldModels:
        self._refuse_model_name(name)
        ranking = self.facts["folds_by_validation"]
        return FoldModels(self, self._model_name, self.facts["target"], ["prediction"], ranking, _read_model)

    def summary(self) -> str:
        metrics, lines = self.metrics, input_notes(self)
        lines.append(f"{self._model_name}: {metrics['patients']} test patients, {metrics['slides']} slides")
        lines += [f"  {name:12}{value}" for value, name in self._headline()]
        for table in filter(None, (self._baseline_rows(), self._comparison_rows())):
            lines.append(format_table(table))
        lines += [f"note: {note}" for note in self.facts["notes"]]
        return "\n".join([*lines, f"wrote {self.path}"])

    def section(self) -> Section:
        metrics, target = self.metrics, self.facts["target"]
        method = (
            f"{self._model_name} predicts {target} for {metrics['patients']} patients ({metrics['slides']} slides). "
            f"In each of {len(metrics['folds'])} folds a model was trained, and then tested on patients that it had "
            "not seen. The predictions of a patient's slides are averaged."
        )
        blocks: list[Block] = [Headline(self._headline()), *cautions(self.facts["notes"])]
        if (metrics["intervals"]["pearson"][0] or 0) <= 0:
            blocks.append(
                Caution("The correlation's interval reaches down to 0, so the models may have learnt nothing.")
            )
        if self._has("predictions.png"):
            caption = "Each dot is a test patient. A perfect prediction lies on the dotted line."
            blocks.append(Picture(self.path / "predictions.png", caption, 400))
        blocks.append(Collapsed("Comparison with simpler models", [_table(self._baseline_rows(), _ABOUT_BASELINES)]))
        header = ["Fold", "Test patients", *METRICS.values(), "Validation loss", "Best epoch", "Epochs"]
        folds = TableBlock(header, [list(fold.values()) for fold in metrics["folds"]])
        blocks.append(self._fold_block(folds))
        if self._has("batches.csv"):
            header = ["Factor", "Group", "Patients", f"Median {target}", "Kruskal-Wallis p of the factor"]
            batches = TableBlock(header, self.table("batches.csv", ["group"]).to_numpy().tolist())
            blocks.append(Collapsed("The target by site, scanner and preparation", [batches]))
        if compared := self._comparison_rows():
            caption = "All settings have the same patients and folds, so the differences are paired."
            blocks.append(Collapsed("Settings compared", [_table(compared, caption)]))
        blocks.append(method_block(self, method, _ABOUT_METRICS))
        if self.facts.get("is_compared"):
            return Section(f"Predicting {target}: {self._model_name}", self._finding(), [Collapsed("Results", blocks)])
        return Section(f"Predicting {target}", self._finding(), blocks)

    def _finding(self) -> str:
        metrics = self.metrics
        start = f"The model predicted {self.facts['target']} for {counted(metrics['patients'], 'test patient')}"
        if metrics["pearson"] is None:
            return f"{start}. There is no correlation, because the predictions or the true values are all equal."
        return (
            f"{start} with a Pearson correlation of {_formatted(metrics, 'pearson')}, "
            f"which is {compared_with(metrics['intervals']['pearson'], 0)} chance."
        )

    @property
    def _model_name(self) -> str:
        return describe_model("Attention MIL", self.facts["tissue"], self.facts["magnification"])

    def _headline(self) -> list[tuple[str, str]]:
        return [(_formatted(self.metrics, key), name) for key, name in METRICS.items()]

    def _baseline_rows(self) -> list[dict[str, str]]:
        def row(title: str, own: RegressionMetricSummary, gain: str) -> dict[str, str]:
            scores = {METRICS[key]: _formatted(own, key) for key in METRICS if key in ("pearson", "r2")}
            return {"Model": title, **scores, "R² gain of attention MIL": gain}

        rows = [row("Attention MIL", self.metrics, "-")]
        for name, each in (("Linear model", self.metrics["linear"]), ("Baseline", self.metrics["baseline"])):
            rows.append(row(f"{name} on {', '.join(each['inputs'])}", each, _formatted(each["model_gain"], "r2")))
        return rows

    def _comparison_rows(self) -> list[dict[str, str]]:
        if not self._has("comparison.csv"):
            return []
        rows = []
        for row in self.table("comparison.csv", ["run", "encoder"]).to_dict("records"):
            cells = {"Run": row["run"], "Encoder": row["encoder"], "Magnification": row["magnification"]}
            cells["Tissue"] = TISSUES[row["tissue"]]
            for key, name in (("pearson", "Pearson r"), ("pearson_difference", "Minus the first")):
                limits = row[f"{key}_low"], row[f"{key}_high"]
                cells[name] = "-" if math.isnan(row[key]) else with_interval(row[key], limits)
            rows.append(cells)
        return rows


def _formatted(metrics: RegressionMetricSummary, key: _Metric) -> str:
    """The error has the target's units, so it gets three significant digits."""
    value = metrics[key]
    digits = max(0, 2 - math.floor(math.log10(value))) if key == "mae" and value else 2
    return with_interval(value, metrics["intervals"][key], digits)


def _table(rows: list[dict[str, str]], caption: str) -> TableBlock:
    return TableBlock(list(rows[0]), [list(row.values()) for row in rows], caption)


def _read_model(path: Path) -> Regressor:
    from .network import Regressor

    return Regressor.load(path)
