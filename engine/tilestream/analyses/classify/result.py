"""How well a label was predicted."""

from typing import Any

from ...runs.results.reader import Result
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Heading,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    input_notes,
    with_interval,
)
from ..common.result import AnalysisResult

_MEASURES = {
    "auc": "AUC",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "f1": "F1",
}
_TISSUES = {"whole": "whole tissue", "annotated": "annotated tissue", "selected": "selected tiles"}
_FEW_PATIENTS = 10


def setting_name(facts: dict[str, Any]) -> str:
    model = "Annot-" * (facts["tissue"] == "annotated") + f"CLAM-{facts['clam'].upper()}"
    scale = "" if facts["magnification"] == "unknown" else f" at {facts['magnification']}"
    return f"{model} on {_TISSUES[facts['tissue']]}{scale}"


def summary(result: Result) -> str:
    """For the terminal."""
    facts, metrics = result.facts, result.json("metrics.json")
    lines = input_notes(result)
    lines.append(f"{setting_name(facts)}: {metrics['patients']} test patients, {metrics['slides']} slides")
    lines += [f"  {name:12}{value}{_class_of(name, facts, metrics)}" for value, name in _figures(metrics)]
    if baseline := metrics.get("baseline"):
        lines.append(f"Baseline on {', '.join(baseline['inputs'])}:")
        lines.append(f"  {'AUC':12}{with_interval(baseline['auc'], baseline['auc_interval'])}")
        lines.append(f"  {'model gain':12}{with_interval(baseline['model_gain'], baseline['model_gain_interval'])}")
    lines += [f"{run}, {scale}, {tissue}: AUC {auc}" for run, scale, tissue, auc, *_ in _comparison(result)]
    return "\n".join([*lines, *(f"note: {note}" for note in facts["notes"]), f"wrote {result.path}"])


def section(result: Result) -> Section:
    facts, metrics = result.facts, result.json("metrics.json")
    blocks: list[Block] = [Text(_method(facts, metrics)), *map(Text, input_notes(result))]
    blocks += map(Caution, facts["notes"])
    if metrics["labelled_patients"]:
        blocks += _performance(result, metrics)
    else:
        calls = result.table("patients.csv", ["predicted"]).predicted.tolist()
        rows = [(name, calls.count(name)) for name in facts["classes"]]
        blocks.append(
            TableBlock(("Predicted", "Patients"), rows, "No patient has a label. patients.csv holds each call.")
        )
    if compared := _comparison(result):
        header = "Run", "Magnification", "Tissue", "Mean AUC (95% interval)", "SD", "Best fold"
        caption = "The same patients and folds throughout. The best fold is luck as much as skill: go by the mean."
        blocks += [
            Heading("Settings compared"),
            TableBlock((*header, "Mean accuracy", "SD", "Best fold"), compared, caption),
        ]
    title = f"Predicting {facts['label'] or 'a label'}" + " in another cohort" * ("trained_in" in facts)
    if facts.get("is_compared"):
        return Section(f"{title}: {setting_name(facts)}", [blocks[0], Collapsed("Its results", blocks[1:])])
    return Section(title, blocks)


def _method(facts: dict[str, Any], metrics: dict[str, Any]) -> str:
    models, classes = len(facts["folds_by_validation"]), facts["classes"]
    if "trained_in" in facts:
        how = f"The call is the mean of the models that were trained elsewhere ({models})."
    else:
        how = f"In each of {models} folds a model was trained, and then tested on patients that it had not seen."
    positive = f"Sensitivity is the fraction of {_positive(facts, metrics)} patients that it found."
    if len(classes) > 2:
        positive = "Figures are means over the classes."
    return (
        f"{setting_name(facts)} predicts {' or '.join(classes)} for {metrics['patients']} patients "
        f"({metrics['slides']} slides). {how} A patient's slides are averaged. {positive}"
    )


def _positive(facts: dict[str, Any], metrics: dict[str, Any]) -> str:
    return metrics.get("positive_class") or facts["classes"][1]


def _class_of(measure: str, facts: dict[str, Any], metrics: dict[str, Any]) -> str:
    """Names the class that a measure is about, if it is about one."""
    if len(facts["classes"]) != 2 or measure not in ("sensitivity", "specificity"):
        return ""
    negative, positive = sorted(facts["classes"], key=lambda name: name == _positive(facts, metrics))
    return f" among {positive if measure == 'sensitivity' else negative} patients"


def _baseline(result: Result, metrics: dict[str, Any]) -> list[Block]:
    if not (baseline := metrics.get("baseline")):
        return []
    rows = [
        (setting_name(result.facts), with_interval(metrics["auc"], metrics["intervals"]["auc"])),
        (f"Baseline on {', '.join(baseline['inputs'])}", with_interval(baseline["auc"], baseline["auc_interval"])),
        ("Model minus baseline", with_interval(baseline["model_gain"], baseline["model_gain_interval"])),
    ]
    caption = (
        "The baseline is a logistic regression that sees no tissue, tested on the same patients. If it beats chance, "
        "the model may have learnt where or how the slides were made."
    )
    blocks: list[Block] = [TableBlock(("Model", "AUC (95% interval)"), rows, caption)]
    if "batches.csv" in result.facts["files"]:
        counts = result.table("batches.csv", ["group"])
        names = [f"Patients: {name.removeprefix('n_')}" for name in counts.columns[2:-1]]
        table = TableBlock(("Factor", "Group", *names, "Chi-squared p of the factor"), counts.to_numpy().tolist())
        blocks.append(Collapsed("Classes by site, scanner and preparation", [table]))
    return blocks


def _figures(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    measures = _MEASURES if metrics["labelled_patients"] else {}
    return [(with_interval(metrics[key], metrics["intervals"][key]), name) for key, name in measures.items()]


def _performance(result: Result, metrics: dict[str, Any]) -> list[Block]:
    classes, is_external = result.facts["classes"], "trained_in" in result.facts
    meaning = "An AUC of 0.5 is chance, and 1 is perfect. In brackets are 95% intervals from resampling patients."
    meaning += " The AUC is the mean over the folds; the other figures count each patient once." * (not is_external)
    blocks: list[Block] = [Headline(_figures(metrics)), Text(meaning), *_baseline(result, metrics)]
    if (low := metrics["intervals"]["auc"][0]) is not None and low <= 0.5:
        blocks.append(Caution("The AUC's interval reaches down to chance, so the models may have learnt nothing."))
    if (fewest := min(map(sum, metrics["confusion"]))) < _FEW_PATIENTS:
        blocks.append(Caution(f"The smallest class has {fewest} test patients, so even the intervals are uncertain."))
    pictures = {
        "roc.png": "ROC curves of test patients. The closer to the top left, the better.",
        "validation.png": "Each fold kept the model that did best on its validation patients.",
    }
    blocks += [
        Picture(result.path / name, text, 420) for name, text in pictures.items() if name in result.facts["files"]
    ]
    calls = [(name, *row) for name, row in zip(classes, metrics["confusion"], strict=True)]
    blocks.append(
        TableBlock(
            ("Label", *(f"Predicted {name}" for name in classes)), calls, "Test patients, by their label and the call."
        )
    )
    columns = {"fold": "Fold", "patients": "Test patients"} | {
        key: name[0].upper() + name[1:] for key, name in _MEASURES.items()
    }
    if not is_external:
        columns |= {"val_auc": "Validation AUC", "best_epoch": "Epoch kept", "epochs": "Epochs"}
    rows = [[fold[key] for key in columns] for fold in metrics["folds"]]
    return [*blocks, Collapsed("Fold by fold", [TableBlock(list(columns.values()), rows)])]


def _comparison(result: Result) -> list[tuple[Any, ...]]:
    if "comparison.csv" not in result.facts["files"]:
        return []
    return [
        (
            *(row.run, row.magnification, _TISSUES[row.tissue]),
            with_interval(row.auc_mean, (row.auc_low, row.auc_high)),
            *(row.auc_sd, row.auc_best, row.accuracy_mean, row.accuracy_sd, row.accuracy_best),
        )
        for row in result.table("comparison.csv", ["run"]).itertuples()
    ]


class ClassifyResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
