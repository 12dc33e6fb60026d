"""Predicts the slides and writes the files of a result, whether its models were trained or given."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score, roc_curve

from ...cohorts.columns import Member
from ...core.arrays import Floats
from ...core.tensor_files import write_tensors
from ...runs.results.writer import Draft
from ..common.bags import BagFacts, BagSource
from ..common.cohort import pretraining_note
from ..common.figures import chart
from ..common.mil.output import exclusion_note, predict_slides, slide_table
from ..common.mil.stored import model_file
from .clam import Clam, to_clam_layout
from .evaluation import by_patient, check_confounding, evaluate, labelled_patients, with_predicted_class
from .labels import LabelledCohort
from .result import ClassifyFacts, ClassifyMetrics, probability_columns


def predict(
    draft: Draft, source: BagSource, rows: pd.DataFrame, models: dict[int, Clam], classes: Sequence[str]
) -> pd.DataFrame:
    """Adds `predicted` and the probabilities to rows with a slide_id and a fold, and stores their attention."""
    rows = rows[["slide_id", "patient_id", "fold", "part", "label"]]
    return with_predicted_class(predict_slides(draft, source, rows, models, probability_columns(classes)), classes)


def write_files(
    draft: Draft,
    cohort: LabelledCohort,
    source: BagSource,
    bag_facts: BagFacts,
    models: dict[int, Clam],
    predictions: pd.DataFrame,
    trained_in: Path | None = None,
) -> tuple[ClassifyMetrics, Floats]:
    """Returns the metrics, which the caller completes and writes, and the AUC's bootstrap rounds.

    The best of the `models` comes first.
    """
    tested, classes = predictions[predictions.part == "test"], cohort.scored_classes
    slides = slide_table(cohort.slides, source)
    metrics, auc_rounds = evaluate(tested, classes, is_external=bool(trained_in))
    metrics["positive_class"] = classes[1] if len(classes) == 2 else None
    if classes != cohort.classes and "confusion" in metrics:
        metrics["confusion"] = np.flip(metrics["confusion"]).tolist()

    notes = []
    patients = slides.groupby("patient_id").agg({"label": "max", "tiles": "sum"})
    if check := check_confounding(patients, cohort.factors, None if trained_in else predictions, classes, auc_rounds):
        metrics["baseline"], metrics["batch_p"] = check.baseline, check.p_values
        notes += check.notes
        draft.table("baseline.csv", check.predictions)
        if check.p_values:
            draft.table("batches.csv", check.class_counts)
    members = [Member(*each) for each in tested[["slide_id", "patient_id"]].drop_duplicates().to_numpy()]
    notes += [*cohort.notes, pretraining_note(source.run, members), exclusion_note(cohort.excluded)]
    if without_auc := [str(each["fold"]) for each in metrics["folds"] if pd.isna(each["auc"])]:
        notes.append(f"Folds whose test patients are all of one class have no AUC: {', '.join(without_auc)}.")

    facts: ClassifyFacts = {
        "run": bag_facts["run"],
        "signature": bag_facts["signature"],
        "region_rule": bag_facts["region_rule"],
        "magnification": bag_facts["magnification"],
        "tissue": bag_facts["tissue"],
        "label": cohort.label,
        "classes": cohort.classes,
        "has_positive_class": cohort.has_positive_class,
        "notes": list(filter(None, notes)),
        "table_notes": cohort.table_notes,
        "label_notes": [cohort.describe_classes()],
        "clam": next(iter(models.values())).settings.clam,
        "folds_by_validation": list(models),
    }
    if trained_in:
        facts["trained_in"] = str(trained_in.resolve())
    draft.facts.update(facts)
    draft.used_slides(slides.slide_id)
    for fold, model in models.items():
        write_tensors(draft.file(model_file(fold)), to_clam_layout(model), {"classes": cohort.classes})
    draft.table("slides.csv", slides)
    draft.table("excluded.csv", cohort.excluded)
    draft.table("predictions.csv", predictions)
    draft.table("patients.csv", by_patient(tested, cohort.classes))
    if tested.label[tested.label != ""].nunique() > 1:
        _draw_roc(draft.file("roc.png"), tested, classes)
    return metrics, auc_rounds


def _draw_roc(path: Path, tested: pd.DataFrame, classes: Sequence[str]) -> None:
    """Draws the curve of all labelled patients and, for two classes, that of each fold."""
    patients = labelled_patients(tested, classes)
    with chart(path, 4, 4) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], ":", color="0.5", linewidth=0.8)
        if len(classes) == 2:
            folds = [labelled_patients(rows, classes) for _, rows in tested.groupby("fold")]
            for number, fold in enumerate(each for each in folds if each.label.nunique() == 2):
                false_rates, true_rates, _ = roc_curve(fold.label == classes[1], fold[f"p_{classes[1]}"])
                axes.plot(false_rates, true_rates, color="0.8", linewidth=0.8, label="_" if number else "Each fold")
        for name in classes[1:] if len(classes) == 2 else classes:
            is_positive, scores = patients.label == name, patients[f"p_{name}"]
            if is_positive.any():
                false_rates, true_rates, _ = roc_curve(is_positive, scores)
                label = f"All patients, {name}: AUC {roc_auc_score(is_positive, scores):.2f}"
                axes.plot(false_rates, true_rates, linewidth=2, label=label)
        axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.legend(loc="lower right")
