"""Predicts the slides and writes the files of a result, whether its models were trained or given."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import save
from sklearn.metrics import roc_auc_score, roc_curve

from ...cohorts.columns import Member
from ...core.errors import InputError
from ...core.prefetch import prefetch
from ...core.tensor_files import write_tensors
from ...runs.results.version_0_3 import bag_checksum
from ...runs.results.writer import Draft
from ...training.early_stopping import EarlyStopping
from ..common.bags import BagFacts, BagSource
from ..common.cohort import pretraining_note
from ..common.figures import chart
from .clam import Clam, to_clam_layout
from .evaluation import (
    by_patient,
    check_confounding,
    evaluate,
    labelled_patients,
    probability_columns,
    with_predicted_class,
)
from .labels import LabelledCohort
from .result import ClassifyFacts, ClassifyMetrics, attention_file, model_file

_REASONS_SHOWN = 3


def predict(
    draft: Draft, source: BagSource, rows: pd.DataFrame, models: dict[int, Clam], classes: Sequence[str]
) -> pd.DataFrame:
    """Adds `predicted` and the probabilities to rows with a slide_id and a fold, and stores their attention."""
    rows = rows[["slide_id", "patient_id", "fold", "part", "label"]]
    rows = rows.sort_values(["slide_id", "fold"], ignore_index=True)
    memory = next(iter(models.values())).scale.device
    folds_by_slide, all_logits = rows.groupby("slide_id", sort=False).fold.agg(list), []
    with closing(prefetch(lambda _, slide_id: source.features(slide_id), folds_by_slide.index, 2)) as bags:
        for features, (slide_id, folds) in zip(bags, folds_by_slide.items(), strict=True):
            bag = torch.from_numpy(features).to(memory)[None]
            outputs = [models[fold].predict(bag) for fold in folds]
            logits = torch.cat([each for each, _ in outputs])
            scores = torch.cat([each for _, each in outputs])
            # CLAM-MB has a branch for the predicted class. CLAM-SB has only branch 0.
            attention = scores[range(len(folds)), logits.argmax(dim=1) % scores.shape[1]].cpu().numpy()
            stored = {"kept": source.kept[slide_id], "checksum": np.array([bag_checksum(source.run, slide_id)])}
            stored |= dict(zip(map(str, folds), attention, strict=True))
            draft.file(attention_file(slide_id)).write_bytes(save(stored))
            all_logits.append(logits.cpu())
    probabilities = torch.cat(all_logits).double().softmax(dim=1).numpy()
    if not np.isfinite(probabilities).all():
        raise InputError("a model's predictions are not finite; train it with a lower --learning-rate")
    rows[probability_columns(classes)] = probabilities
    return with_predicted_class(rows, classes).sort_values(["fold", "slide_id"], ignore_index=True)


def write_files(
    draft: Draft,
    cohort: LabelledCohort,
    source: BagSource,
    bag_facts: BagFacts,
    models: dict[int, Clam],
    predictions: pd.DataFrame,
    trained_in: Path | None = None,
) -> ClassifyMetrics:
    """The best of the `models` comes first. Returns the metrics, which the caller completes and writes."""
    tested, classes = predictions[predictions.part == "test"], cohort.scored_classes
    slides = cohort.slides.assign(
        tiles=cohort.slides.slide_id.map(source.count),
        fingerprint=[" ".join(sorted(source.fingerprints(slide_id))) for slide_id in cohort.slides.slide_id],
        notes=cohort.slides.slide_id.map(source.notes),
    )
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
    notes += [*cohort.notes, pretraining_note(source.run, members), _exclusion_note(cohort.excluded)]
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
    return metrics


def draw_losses(path: Path, histories: Sequence[EarlyStopping]) -> None:
    with chart(path, 4.4, 4) as figure:
        axes = figure.subplots()
        for each in histories:
            axes.plot(np.arange(len(each.losses)) + 1, each.losses, color="C0", linewidth=0.8, alpha=0.6)
        epochs, losses = [each.best_epoch for each in histories], [each.best_loss for each in histories]
        axes.plot(epochs, losses, "o", color="C1", markersize=4, label="The model that was kept")
        axes.set(xlabel="Epoch", ylabel="Loss on validation slides", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        figure.legend(loc="outside upper right")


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


def _exclusion_note(excluded: pd.DataFrame) -> str:
    if excluded.empty:
        return ""
    commonest = excluded.reason.value_counts().head(_REASONS_SHOWN)
    reasons = "; ".join(f"{reason} ({count})" for reason, count in commonest.items())
    return f"Left out: {reasons}. excluded.csv lists all {len(excluded)}."
