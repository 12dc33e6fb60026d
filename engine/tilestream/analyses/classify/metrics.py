"""How well test patients were predicted, with intervals from resampling them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..common.bootstrap import exact_interval, interval, resampled_counts
from ..common.classification_metrics import nan_mean, performance
from .predictions import by_patient, probability_columns

MEASURES = ("auc", "accuracy", "sensitivity", "specificity", "f1")

Rounds = dict[str, NDArray[np.float64]]


def measured(
    patients: pd.DataFrame, classes: Sequence[str], weights: NDArray[np.float64] | None = None
) -> dict[str, NDArray[np.float64]]:
    if patients.empty:
        return dict.fromkeys(MEASURES, np.array(np.nan))
    labels = pd.Index(classes).get_indexer(patients.label)
    return performance(patients[probability_columns(classes)].to_numpy(), labels, weights)


def summarise(tested: pd.DataFrame, classes: Sequence[str], is_external: bool) -> dict[str, Any]:
    """From the test rows of the predictions. Folds' probabilities are on scales of their own, so each has its AUC."""
    patients = by_patient(tested, classes)
    metrics: dict[str, Any] = {"patients": len(patients), "slides": tested.slide_id.nunique()}
    known = patients[patients.label != ""]
    if known.empty:
        return {"auc": None, **metrics, "labelled_patients": 0, "folds": []}
    rounds, by_fold = _resampled(tested, classes, is_external)
    folds = [
        {"fold": fold, "patients": count} | {name: each[0] for name, each in values.items()}
        for fold, count, values in by_fold
    ]
    sizes = known.label.value_counts()
    counted = dict.fromkeys(rounds, sizes.min()) | {"accuracy": len(known)}
    if len(classes) == 2:
        counted |= {"specificity": sizes.get(classes[0], 0), "sensitivity": sizes.get(classes[1], 0)}
    over_folds = pd.DataFrame(folds)[list(MEASURES)].agg(["mean", "std", "max"])
    confusion = pd.crosstab(known.label, known.predicted).reindex(index=classes, columns=classes, fill_value=0)
    return {name: values[0] for name, values in rounds.items()} | {
        "intervals": {name: measure_interval(values, counted[name]) for name, values in rounds.items()},
        **metrics,
        "labelled_patients": len(known),
        "confusion": confusion.to_numpy(),
        "over_folds": over_folds.set_axis(["mean", "sd", "best"]).to_dict(),
        "folds": folds,
    }


def auc_rounds(tested: pd.DataFrame, classes: Sequence[str], is_external: bool) -> NDArray[np.float64]:
    """The AUC, and then its value in each resampling. The same patients are always resampled in the same way."""
    return _resampled(tested, classes, is_external)[0]["auc"]


def measure_interval(rounds: NDArray[np.float64], patients: int) -> tuple[float, float]:
    """Resampling gives no width where, say, every patient is right. The exact binomial interval is used then."""
    low, high = interval(rounds[1:])
    return exact_interval(float(rounds[0]), int(patients)) if np.isclose(low, high) else (low, high)


def _resampled(
    tested: pd.DataFrame, classes: Sequence[str], is_external: bool
) -> tuple[Rounds, list[tuple[Any, int, Rounds]]]:
    """The measures of all labelled patients, and each fold's number, patient count and measures."""
    known = by_patient(tested, classes).query("label != ''")
    # The first round is the cohort as it is.
    counts = np.vstack([np.ones(len(known)), resampled_counts(known.label.to_numpy(str))])
    rounds, by_fold = measured(known, classes, counts), []
    for fold, rows in tested.groupby("fold"):
        own = by_patient(rows, classes).query("label != ''")
        weights = counts[:, pd.Index(known.patient_id).get_indexer(own.patient_id)]
        by_fold.append((fold, len(own), measured(own, classes, weights)))
    rounds["pooled_auc"] = rounds["auc"]
    if not is_external:
        rounds["auc"] = nan_mean([values["auc"] for *_, values in by_fold])
    return rounds, by_fold
