"""A result of `classify`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, cast

from ...core.arrays import BoolArray
from ...core.notation import compared_with, counted, with_interval
from ...runs.run import Run
from ..common.bags import BagFacts
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Headline,
    Picture,
    Section,
    TableBlock,
    cautions,
    collapsed,
    input_notes,
    method_block,
)
from ..common.mil.result import TISSUES, ModelResult, describe_model
from ..common.mil.stored import AttentionScores, FoldModels

if TYPE_CHECKING:
    import pandas as pd

    from .clam import Clam

_Metric = Literal["auc", "accuracy", "sensitivity", "specificity", "f1"]

_FEW_PATIENTS = 10


class ClassifyFacts(BagFacts):
    """What `classify` records in the result's manifest. Version 0.3.0 did not record the first three optional keys."""

    label: str | None
    classes: list[str]
    clam: str
    folds_by_validation: list[int]
    notes: list[str]
    has_positive_class: NotRequired[bool]
    table_notes: NotRequired[list[str]]
    label_notes: NotRequired[list[str]]
    trained_in: NotRequired[str]
    """Where the models came from, if --model gave them."""
    is_compared: NotRequired[bool]
    """Whether this is one of the variants inside another result."""


class ClassifyFoldMetrics(TypedDict):
    """An undefined metric, such as the AUC of one class, is null. The optional keys exist for folds trained here."""

    fold: int
    patients: int
    auc: float | None
    accuracy: float | None
    sensitivity: float | None
    specificity: float | None
    f1: float | None
    val_auc: NotRequired[float | None]
    val_loss: NotRequired[float | None]
    best_epoch: NotRequired[int]
    epochs: NotRequired[int]


class ClassifyBaseline(TypedDict):
    inputs: list[str]
    auc: float | None
    auc_interval: list[float]
    model_gain: float | None
    model_gain_interval: list[float]


class ClassifyMetrics(TypedDict):
    """metrics.json. Most optional keys are missing if no test patient has a label."""

    patients: int
    slides: int
    labelled_patients: int
    folds: list[ClassifyFoldMetrics]
    auc: float | None
    pooled_auc: NotRequired[float | None]
    accuracy: NotRequired[float | None]
    sensitivity: NotRequired[float | None]
    specificity: NotRequired[float | None]
    f1: NotRequired[float | None]
    positive_class: NotRequired[str | None]
    """Of two classes, the one that `sensitivity` and `f1` refer to."""
    intervals: NotRequired[dict[str, list[float]]]
    confusion: NotRequired[list[list[int]]]
    over_folds: NotRequired[dict[str, dict[str, float]]]
    baseline: NotRequired[ClassifyBaseline]
    linear: NotRequired[ClassifyBaseline]
    batch_p: NotRequired[dict[str, float]]


class ClassifyResult(ModelResult):
    """The models, predictions and metrics that `classify` wrote to the folder `path`."""

    @property
    def info(self) -> ClassifyFacts:
        """The label, the classes, the notes and the other facts in the manifest."""
        return cast(ClassifyFacts, self.facts)

    @property
    def classes(self) -> list[str]:
        """The classes, in the order of the models' outputs."""
        return self.info["classes"]

    @property
    def metrics(self) -> ClassifyMetrics:
        """The AUC and the other metrics of the test patients, with their 95% confidence intervals."""
        return cast(ClassifyMetrics, self.json("metrics.json"))

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each tested patient, with the label, the predicted class and each class's probability."""
        return self.table("patients.csv", ["label", "predicted"]).fillna({"label": ""})

    @property
    def slide_predictions(self) -> pd.DataFrame:
        """A row for each slide in each fold. Only rows whose `part` is "test" are held-out predictions."""
        return self.table("predictions.csv", ["label", "predicted"]).fillna({"label": ""})

    @property
    def excluded(self) -> pd.DataFrame:
        """The slides and table rows that were left out, each with its reason."""
        return self.table("excluded.csv")

    def load_models(self) -> dict[int, Clam]:
        """Each fold's model. The best on validation patients comes first."""
        return cast("dict[int, Clam]", self.fold_models().load())

    def fold_models(self, name: str | None = None) -> FoldModels:
        self._refuse_model_name(name)
        info, columns = self.info, probability_columns(self.classes)
        ranking = info["folds_by_validation"]
        return FoldModels(self, self._model_name, info["label"], columns, ranking, _read_model, self.classes)

    def attention(self, run: Run, slide_id: str) -> tuple[BoolArray, dict[int, AttentionScores]]:
        """Returns which of the run's tiles were in the slide's bag, and their attention in each fold."""
        return self.fold_models().attention(run, slide_id)

    def summary(self) -> str:
        metrics, lines = self.metrics, input_notes(self)
        lines.append(f"{self._model_name}: {metrics['patients']} test patients, {metrics['slides']} slides")
        headline = self._headline(metrics)
        width = max([12, *(len(name) + 2 for _, name in headline)])
        lines += [f"  {name:{width}}{value}" for value, name in headline]
        for title, baseline in _baselines(metrics):
            gain = with_interval(baseline["model_gain"], baseline["model_gain_interval"])
            lines.append(f"{title}:")
            lines.append(f"  {'AUC':{width}}{with_interval(baseline['auc'], baseline['auc_interval'])}")
            lines.append(f"  {'model gain':{width}}{gain}")
        for run, encoder, scale, tissue, auc, difference, *_ in self._comparison_rows():
            line = f"{run}, {scale}, {tissue}: AUC {auc} with {encoder}"
            lines.append(line if difference == "-" else f"{line}, minus the first {difference}")
        lines += [f"note: {note}" for note in self.info["notes"]]
        return "\n".join([*lines, f"wrote {self.path}"])

    def section(self) -> Section:
        metrics = self.metrics
        blocks = cautions(self.info["notes"])
        if metrics["labelled_patients"]:
            blocks += self._performance_blocks(metrics)
        else:
            predicted = self.predictions.predicted.tolist()
            rows = [(name, predicted.count(name)) for name in self.classes]
            caption = "No patient has a label. Each patient's prediction is in patients.csv."
            blocks.append(TableBlock(("Predicted", "Patients"), rows, caption))
        if compared := self._comparison_rows():
            header = ["Run", "Encoder", "Magnification", "Tissue", "Mean AUC", "Minus the first"]
            header += ["SD", "Best fold", "Mean accuracy", "SD", "Best fold"]
            caption = (
                "All settings have the same patients and folds, so the differences are paired. Compare the means, "
                "since the score of the best fold depends heavily on chance."
            )
            blocks.append(Collapsed("Settings compared", [TableBlock(header, compared, caption)]))
        blocks.append(method_block(self, self._method(metrics)))
        title, finding = f"Predicting {self.info['label'] or 'a label'}", self._finding(metrics)
        if "trained_in" in self.info:
            title += " in another cohort"
        if self.info.get("is_compared"):
            return Section(f"{title}: {self._model_name}", finding, [Collapsed("Results", blocks)])
        return Section(title, finding, blocks)

    def _finding(self, metrics: ClassifyMetrics) -> str:
        start = f"The model predicted {self.info['label'] or 'a label'} for"
        if not metrics["labelled_patients"]:
            return f"{start} {counted(metrics['patients'], 'patient')}. None has a label, so it was not tested."
        start += f" {counted(metrics['labelled_patients'], 'test patient')}"
        if metrics["auc"] is None:
            return f"{start}. There is no AUC, because that needs patients of two classes in one fold."
        interval = metrics["intervals"]["auc"]
        verdict = f"{compared_with(interval, 0.5)} chance"
        if linear := metrics.get("linear"):
            verdict += f", and {compared_with(linear['model_gain_interval'], 0)} a linear model"
        return f"{start} with an AUC of {with_interval(metrics['auc'], interval)}, which is {verdict}."

    @property
    def _model_name(self) -> str:
        return describe_clam(self.info["clam"], self.info["tissue"], self.info["magnification"])

    def _metric_names(self, metrics: ClassifyMetrics) -> dict[_Metric, str]:
        """With two classes, each name says which class the metric refers to."""
        sensitivity, specificity, f1 = "sensitivity", "specificity", "F1"
        if len(self.classes) == 2:
            positive = metrics.get("positive_class") or self.classes[1]
            (negative,) = (name for name in self.classes if name != positive)
            if not self.info.get("has_positive_class", True):
                sensitivity = specificity = "recall"
            sensitivity, specificity = f"{sensitivity} ({positive})", f"{specificity} ({negative})"
            f1 = f"F1 ({positive})"
        return {"auc": "AUC", "accuracy": "accuracy", "sensitivity": sensitivity, "specificity": specificity, "f1": f1}

    def _headline(self, metrics: ClassifyMetrics) -> list[tuple[str, str]]:
        if not metrics["labelled_patients"]:
            return []
        names = self._metric_names(metrics)
        return [(with_interval(metrics[key], metrics["intervals"][key]), name) for key, name in names.items()]

    def _method(self, metrics: ClassifyMetrics) -> str:
        models = len(self.info["folds_by_validation"])
        if "trained_in" in self.info:
            method = f"Each prediction is the mean of the models that were trained on another cohort ({models})."
        else:
            method = f"In each of {models} folds a model was trained, and then tested on patients that it had not seen."
        text = (
            f"{self._model_name} predicts {' or '.join(self.classes)} for {metrics['patients']} patients "
            f"({metrics['slides']} slides). {method} The probabilities of a patient's slides are averaged."
        )
        if "trained_in" not in self.info:
            text += " The AUC is the mean over the folds. The other metrics count each patient once."
        return text if len(self.classes) == 2 else f"{text} The metrics are means over the classes."

    def _performance_blocks(self, metrics: ClassifyMetrics) -> list[Block]:
        blocks: list[Block] = [Headline(self._headline(metrics))]
        if (low := metrics["intervals"]["auc"][0]) is not None and low <= 0.5:
            blocks.append(Caution("The AUC's interval reaches down to chance, so the models may have learnt nothing."))
        if (fewest := min(map(sum, metrics["confusion"]))) < _FEW_PATIENTS:
            blocks.append(Caution(f"The smallest class has only {fewest} test patients, so the intervals are rough."))
        if self._has("roc.png"):
            caption = "ROC curves of the test patients. A better model has its curve nearer to the top left corner."
            if "trained_in" not in self.info:
                caption += " The AUC above is the mean over the folds, so it may differ from that of all patients."
            blocks.append(Picture(self.path / "roc.png", caption, 400))
        header = ["Label", *(f"Predicted {name}" for name in self.classes)]
        rows = [[name, *counts] for name, counts in zip(self.classes, metrics["confusion"], strict=True)]
        blocks.append(TableBlock(header, rows, "The number of test patients with each label and predicted class."))
        blocks += collapsed("Comparison with simpler models", self._baseline_blocks(metrics))
        return [*blocks, self._fold_block(self._fold_table(metrics))]

    def _fold_table(self, metrics: ClassifyMetrics) -> TableBlock:
        names, rows = self._metric_names(metrics), []
        header = ["Fold", "Test patients", *(name[0].upper() + name[1:] for name in names.values())]
        if is_trained_here := "trained_in" not in self.info:
            header += ["Validation AUC", "Best epoch", "Epochs"]
        for fold in metrics["folds"]:
            row = [fold["fold"], fold["patients"], *(fold[key] for key in names)]
            if is_trained_here:
                row += [fold["val_auc"], fold["best_epoch"], fold["epochs"]]
            rows.append(row)
        return TableBlock(header, rows)

    def _baseline_blocks(self, metrics: ClassifyMetrics) -> list[Block]:
        if not (baselines := _baselines(metrics)):
            return []
        rows = [(self._model_name, with_interval(metrics["auc"], metrics["intervals"]["auc"]), "-")]
        for title, each in baselines:
            gain = with_interval(each["model_gain"], each["model_gain_interval"])
            rows.append((title, with_interval(each["auc"], each["auc_interval"]), gain))
        caption = (
            "All are tested on the same patients. The baseline is a logistic regression that sees no tissue. If it is "
            "better than chance, the model may have learnt where or how the slides were made."
        )
        blocks: list[Block] = [TableBlock(("Model", "AUC", "Gain of CLAM over it"), rows, caption)]
        if self._has("batches.csv"):
            counts = self.table("batches.csv", ["group"])
            names = [f"Patients: {name.removeprefix('n_')}" for name in counts.columns[2:-1]]
            table = TableBlock(("Factor", "Group", *names, "Chi-squared p of the factor"), counts.to_numpy().tolist())
            blocks.append(Collapsed("Classes by site, scanner and preparation", [table]))
        return blocks

    def _comparison_rows(self) -> list[list[object]]:
        if not self._has("comparison.csv"):
            return []
        rows: list[list[object]] = []
        # Version 0.3.0 stored neither the encoders nor the differences.
        for row in self.table("comparison.csv", ["run", "encoder"]).to_dict("records"):
            difference = "-"
            if rows and "auc_difference" in row:
                difference = with_interval(row["auc_difference"], (row["difference_low"], row["difference_high"]))
            setting = [
                row["run"],
                row.get("encoder", "an unrecorded encoder"),
                row["magnification"],
                TISSUES[row["tissue"]],
            ]
            auc = with_interval(row["auc_mean"], (row["auc_low"], row["auc_high"]))
            others = [row[name] for name in ("auc_sd", "auc_best", "accuracy_mean", "accuracy_sd", "accuracy_best")]
            rows.append([*setting, auc, difference, *others])
        return rows


def describe_clam(clam: str, tissue: str, magnification: str) -> str:
    """For example "Annot-CLAM-SB on annotated tissue at 20x"."""
    model = "Annot-CLAM" if tissue == "annotated" else "CLAM"
    return describe_model(f"{model}-{clam.upper()}", tissue, magnification)


def probability_columns(classes: Iterable[str]) -> list[str]:
    return [f"p_{name}" for name in classes]


def _baselines(metrics: ClassifyMetrics) -> list[tuple[str, ClassifyBaseline]]:
    found = (("Linear model", metrics.get("linear")), ("Baseline", metrics.get("baseline")))
    return [(f"{name} on {', '.join(each['inputs'])}", each) for name, each in found if each]


def _read_model(path: Path) -> Clam:
    from .clam import read_model

    return read_model(path)
