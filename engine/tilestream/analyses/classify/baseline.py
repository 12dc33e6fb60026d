"""The check for confounding: how well site, scanner, pixel size and tile count alone predict the label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...runs.results.writer import Draft
from ..common.bootstrap import interval
from ..common.classification_metrics import association_p
from ..common.confounders import Strings, association_note, batch_matrix
from .metrics import auc_rounds, measure_interval
from .predictions import probability_columns

_EXTERNAL_FOLDS = 5


def write_baseline(
    draft: Draft,
    patients: pd.DataFrame,
    factors: Mapping[str, Strings],
    predictions: pd.DataFrame,
    classes: Sequence[str],
    is_external: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Gives entries for the metrics, and notes. `patients` has `label` and `tiles` by id, in the order of `factors`."""
    is_labelled = (patients.label != "").to_numpy()
    patients, factors = patients[is_labelled], {name: groups[is_labelled] for name, groups in factors.items()}
    class_sizes = patients.label.value_counts()
    if len(class_sizes) < 2 or (is_external and class_sizes.min() < 2):
        return {}, []
    parts = _own_folds(patients, min(_EXTERNAL_FOLDS, class_sizes.min())) if is_external else predictions
    tested = _cross_validate(patients, batch_matrix(factors, patients.tiles.to_numpy()), parts, classes)
    draft.table("baseline.csv", tested)

    rounds = auc_rounds(tested, classes, is_external=False)
    model_rounds = auc_rounds(predictions[predictions.part == "test"], classes, is_external)
    smallest_class = tested.drop_duplicates("patient_id").label.value_counts().min()
    auc_interval, gains = measure_interval(rounds, smallest_class), model_rounds - rounds
    low, high = interval(gains[1:])
    if np.isclose(low, high):  # resampling found no exception, so the two AUCs' own intervals bound the gain
        low, high = np.subtract(measure_interval(model_rounds, smallest_class), auc_interval[::-1])
    inputs = [*factors, "tile count"]
    baseline = {"inputs": inputs, "auc": rounds[0], "auc_interval": auc_interval}
    baseline |= {"model_gain": gains[0], "model_gain_interval": (low, high)}
    notes = []
    if auc_interval[0] > 0.5:
        verdict = "does better, but may use that too" if low > 0 else "is not clearly better"
        notes.append(
            f"The label may be confounded: without seeing any tissue, a baseline on {', '.join(inputs)} "
            f"reaches an AUC of {rounds[0]:.2f}. The model {verdict}."
        )

    labels = patients.label.to_numpy(str)
    p_values = {name: association_p(groups, labels) for name, groups in factors.items()}
    if factors:
        draft.table("batches.csv", _class_counts(factors, labels, classes, p_values))
    return {"baseline": baseline, "batch_p": p_values}, notes + association_note("label", p_values)


def _own_folds(patients: pd.DataFrame, count: int) -> pd.DataFrame:
    """Another cohort has its own sites and scanners, so its baseline is cross-validated within it."""
    from sklearn.model_selection import StratifiedKFold

    rows = [
        (patient, fold, part)
        for fold, sides in enumerate(
            StratifiedKFold(count, shuffle=True, random_state=0).split(patients, patients.label)
        )
        for part, positions in zip(("train", "test"), sides, strict=True)
        for patient in patients.index[positions]
    ]
    return pd.DataFrame(rows, columns=["patient_id", "fold", "part"])


def _cross_validate(
    patients: pd.DataFrame, matrix: NDArray[np.float64], parts: pd.DataFrame, classes: Sequence[str]
) -> pd.DataFrame:
    """Each fold's test patients, with the probabilities of a ridge logistic regression on its other patients."""
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler

    tested = []
    for fold, rows in parts.groupby("fold"):
        train = patients.index.isin(rows.patient_id[rows.part != "test"])
        test = patients.index.isin(rows.patient_id[rows.part == "test"])
        # Unlike standardising, this scaling does not magnify the indicator of a rare site.
        model = make_pipeline(
            SimpleImputer(keep_empty_features=True), MinMaxScaler(), LogisticRegression(class_weight="balanced")
        ).fit(matrix[train], patients.label[train].to_numpy(str))
        probabilities = pd.DataFrame(model.predict_proba(matrix[test]), columns=probability_columns(model.classes_))
        ids = pd.DataFrame({"patient_id": patients.index[test], "fold": fold, "label": patients.label[test].to_numpy()})
        tested.append(ids.join(probabilities.reindex(columns=probability_columns(classes), fill_value=0.0)))
    return pd.concat(tested, ignore_index=True)


def _class_counts(
    factors: Mapping[str, Strings], labels: Strings, classes: Sequence[str], p_values: Mapping[str, float]
) -> pd.DataFrame:
    rows = [
        [factor, group or "unknown", *(np.sum(labels[groups == group] == name) for name in classes), p_values[factor]]
        for factor, groups in factors.items()
        for group in np.unique(groups).tolist()
    ]
    return pd.DataFrame(rows, columns=["factor", "group", *(f"n_{name}" for name in classes), "p"])
