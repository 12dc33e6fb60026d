"""Metrics of the test patients with bootstrap intervals, and the two baselines that they are compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from ...core.arrays import Floats
from ...core.bootstrap import exact_interval, interval, resampled_counts
from ..common.classification_metrics import association_p, nan_mean, performance
from ..common.confounders import Strings, association_note, batch_matrix, confounding_note
from .result import ClassifyBaseline, ClassifyMetrics, probability_columns

_METRICS = ("auc", "accuracy", "sensitivity", "specificity", "f1")
_EXTERNAL_BASELINE_FOLDS = 5
_MOST_ITERATIONS = 2000

Rounds = dict[str, Floats]
"""For each metric, its value in the cohort itself and then in each bootstrap sample."""


def with_predicted_class(rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Inserts the most probable class after the label."""
    predicted = rows[probability_columns(classes)].to_numpy().argmax(axis=1)
    rows.insert(rows.columns.get_loc("label") + 1, "predicted", np.array(classes, object)[predicted])
    return rows


def by_patient(rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Averages the probabilities of each patient's rows."""
    groups = rows.groupby("patient_id")
    patients = groups[["label"]].max().join(groups[probability_columns(classes)].mean())
    return with_predicted_class(patients, classes).reset_index()


def labelled_patients(rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    patients = by_patient(rows, classes)
    return patients[patients.label != ""]


def score_patients(patients: pd.DataFrame, classes: Sequence[str], weights: Floats | None = None) -> Rounds:
    if patients.empty:
        return dict.fromkeys(_METRICS, np.full(() if weights is None else len(weights), np.nan))
    labels = pd.Index(classes).get_indexer(patients.label)
    return performance(patients[probability_columns(classes)].to_numpy(), labels, weights)


def evaluate(tested: pd.DataFrame, classes: Sequence[str], is_external: bool) -> tuple[ClassifyMetrics, Floats]:
    """Returns the metrics of the predictions' test rows, and the AUC's bootstrap rounds.

    The same patients are always resampled in the same way, so the rounds of two models can be subtracted.
    """
    known = labelled_patients(tested, classes)
    metrics: ClassifyMetrics = {
        "auc": None,
        "patients": tested.patient_id.nunique(),
        "slides": tested.slide_id.nunique(),
        "labelled_patients": len(known),
        "folds": [],
    }
    if known.empty:
        return metrics, np.array([])
    weights = np.vstack([np.ones(len(known)), resampled_counts(known.label.to_numpy(str))])
    rounds, fold_aucs = score_patients(known, classes, weights), []
    for fold, rows in tested.groupby("fold"):
        patients = labelled_patients(rows, classes)
        positions = pd.Index(known.patient_id).get_indexer(patients.patient_id)
        fold_rounds = score_patients(patients, classes, weights[:, positions])
        fold_aucs.append(fold_rounds["auc"])
        metrics["folds"].append(
            {
                "fold": cast(int, fold),
                "patients": len(patients),
                "auc": fold_rounds["auc"][0],
                "accuracy": fold_rounds["accuracy"][0],
                "sensitivity": fold_rounds["sensitivity"][0],
                "specificity": fold_rounds["specificity"][0],
                "f1": fold_rounds["f1"][0],
            }
        )
    rounds["pooled_auc"] = rounds["auc"]
    if not is_external:
        # Each fold's probabilities are on a scale of their own, so each fold has its own AUC.
        rounds["auc"] = nan_mean(fold_aucs)

    sizes = known.label.value_counts()
    counted = dict.fromkeys(rounds, sizes.min()) | {"accuracy": len(known)}
    if len(classes) == 2:
        counted |= {"specificity": sizes.get(classes[0], 0), "sensitivity": sizes.get(classes[1], 0)}
    confusion = pd.crosstab(known.label, known.predicted).reindex(index=classes, columns=classes, fill_value=0)
    over_folds = pd.DataFrame(metrics["folds"])[list(_METRICS)].agg(["mean", "std", "max"])
    metrics |= {
        "auc": rounds["auc"][0],
        "accuracy": rounds["accuracy"][0],
        "sensitivity": rounds["sensitivity"][0],
        "specificity": rounds["specificity"][0],
        "f1": rounds["f1"][0],
        "pooled_auc": rounds["pooled_auc"][0],
        "intervals": {name: _interval(values, counted[name]) for name, values in rounds.items()},
        "confusion": confusion.to_numpy().tolist(),
        "over_folds": over_folds.set_axis(["mean", "sd", "best"]).to_dict(),
    }
    return metrics, rounds["auc"]


def _interval(rounds: Floats, patients: int) -> list[float]:
    """The bootstrap interval. Where all samples agree, as at a sensitivity of 1, it is the exact binomial interval."""
    low, high = interval(rounds[1:])
    return list(exact_interval(float(rounds[0]), int(patients))) if np.isclose(low, high) else [low, high]


@dataclass(frozen=True)
class ConfoundingCheck:
    """How well site, scanner, pixel size and tile count predict the label, without any tissue."""

    baseline: ClassifyBaseline
    predictions: pd.DataFrame
    p_values: dict[str, float]
    class_counts: pd.DataFrame
    notes: list[str]


def check_confounding(
    patients: pd.DataFrame,
    factors: Mapping[str, Strings],
    parts: pd.DataFrame | None,
    classes: Sequence[str],
    model_rounds: Floats,
) -> ConfoundingCheck | None:
    """`patients` has `label` and `tiles` by id, in the order of `factors`. Returns None if too few have a label.

    `parts` has each patient's `fold` and `part`. It is None for another cohort, which has its own sites and scanners,
    so that the baseline is cross-validated within that cohort.
    """
    is_labelled = (patients.label != "").to_numpy()
    patients, factors = patients[is_labelled], {name: groups[is_labelled] for name, groups in factors.items()}
    class_sizes = patients.label.value_counts()
    if len(class_sizes) < 2 or (parts is None and class_sizes.min() < 2):
        return None
    if parts is None:
        parts = _stratified_folds(patients, min(_EXTERNAL_BASELINE_FOLDS, class_sizes.min()))
    # Unlike standardising, this scaling does not magnify the indicator of a rare site.
    model = make_pipeline(
        SimpleImputer(keep_empty_features=True), MinMaxScaler(), LogisticRegression(class_weight="balanced")
    )
    matrix = batch_matrix(factors, patients.tiles.to_numpy())
    tested = _cross_validate_baseline(model, patients, matrix, parts, classes)
    baseline = _score_baseline([*factors, "tile count"], tested, classes, model_rounds)
    notes = []
    if baseline["auc_interval"][0] > 0.5:
        score, is_better = f"an AUC of {baseline['auc']:.2f}", baseline["model_gain_interval"][0] > 0
        notes.append(confounding_note("label", baseline["inputs"], score, is_better))
    labels = patients.label.to_numpy(str)
    p_values = {name: association_p(groups, labels) for name, groups in factors.items()}
    notes += association_note("label", p_values)
    return ConfoundingCheck(baseline, tested, p_values, _class_counts(factors, labels, classes, p_values), notes)


def linear_baseline(
    slides: pd.DataFrame, vectors: Floats, parts: pd.DataFrame, classes: Sequence[str], model_rounds: Floats
) -> tuple[ClassifyBaseline, pd.DataFrame]:
    """Returns the metrics and predictions of a logistic regression on the mean of each patient's slide `vectors`."""
    patients = slides.groupby("patient_id")[["label"]].max()
    matrix = pd.DataFrame(vectors, dtype=float).groupby(slides.patient_id.to_numpy()).mean().loc[patients.index]
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=_MOST_ITERATIONS))
    tested = _cross_validate_baseline(model, patients, matrix.to_numpy(), parts, classes)
    return _score_baseline(["mean slide vectors"], tested, classes, model_rounds), tested


def auc_difference(first: Floats, second: Floats, patients: int) -> tuple[float, list[float]]:
    """The first AUC minus the second, with its paired interval.

    Both are the rounds of `evaluate`. `patients` is the size of the smallest class.
    """
    differences = first - second
    low, high = interval(differences[1:])
    if np.isclose(low, high):
        # All bootstrap samples gave the same difference, so its interval is derived from those of the two AUCs.
        low, high = np.subtract(_interval(first, patients), _interval(second, patients)[::-1])
    return differences[0], [low, high]


def smallest_class(tested: pd.DataFrame) -> int:
    return int(tested.drop_duplicates("patient_id").label.value_counts().min())


def _score_baseline(
    inputs: list[str], tested: pd.DataFrame, classes: Sequence[str], model_rounds: Floats
) -> ClassifyBaseline:
    metrics, rounds = evaluate(tested.assign(slide_id=""), classes, is_external=False)
    gain, gain_interval = auc_difference(model_rounds, rounds, smallest_class(tested))
    return {
        "inputs": inputs,
        "auc": rounds[0],
        "auc_interval": metrics["intervals"]["auc"],
        "model_gain": gain,
        "model_gain_interval": gain_interval,
    }


def _stratified_folds(patients: pd.DataFrame, count: int) -> pd.DataFrame:
    splits = StratifiedKFold(count, shuffle=True, random_state=0).split(patients, patients.label)
    rows = []
    for fold, (train, test) in enumerate(splits):
        rows += [(patient, fold, "train") for patient in patients.index[train]]
        rows += [(patient, fold, "test") for patient in patients.index[test]]
    return pd.DataFrame(rows, columns=["patient_id", "fold", "part"])


def _cross_validate_baseline(
    pipeline: Pipeline, patients: pd.DataFrame, matrix: Floats, parts: pd.DataFrame, classes: Sequence[str]
) -> pd.DataFrame:
    """Predicts each fold's test patients with a copy of the `pipeline` that was fitted on its other patients."""
    tested = []
    for fold, rows in parts.groupby("fold"):
        train = patients.index.isin(rows.patient_id[rows.part != "test"])
        test = patients.index.isin(rows.patient_id[rows.part == "test"])
        model = clone(pipeline).fit(matrix[train], patients.label[train].to_numpy(str))
        probabilities = pd.DataFrame(model.predict_proba(matrix[test]), columns=probability_columns(model.classes_))
        ids = pd.DataFrame({"patient_id": patients.index[test], "fold": fold, "label": patients.label[test].to_numpy()})
        tested.append(ids.join(probabilities.reindex(columns=probability_columns(classes), fill_value=0.0)))
    return pd.concat(tested, ignore_index=True)


def _class_counts(
    factors: Mapping[str, Strings], labels: Strings, classes: Sequence[str], p_values: Mapping[str, float]
) -> pd.DataFrame:
    rows = []
    for factor, groups in factors.items():
        for group in np.unique(groups).tolist():
            counts = [np.sum(labels[groups == group] == name) for name in classes]
            rows.append([factor, group or "unknown", *counts, p_values[factor]])
    return pd.DataFrame(rows, columns=["factor", "group", *(f"n_{name}" for name in classes), "p"])
