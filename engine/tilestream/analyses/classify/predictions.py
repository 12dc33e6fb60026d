"""What the folds' models say of each slide, and of each patient."""

from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np
import pandas as pd
import torch

from ...core.errors import InputError
from ...core.prefetch import prefetch
from ...runs.results.writer import Draft
from .clam import Clam
from .scores import write_scores
from .selection import BagSource


def probability_columns(classes: Iterable[str]) -> list[str]:
    return [f"p_{name}" for name in classes]


def predict(
    draft: Draft, selection: BagSource, wanted: pd.DataFrame, models: dict[int, Clam], classes: Sequence[str]
) -> pd.DataFrame:
    """Adds `predicted` and the probabilities to rows with a slide_id and a fold, and stores their attention."""
    wanted, memory = (
        wanted.sort_values(["slide_id", "fold"], ignore_index=True),
        next(iter(models.values())).scale.device,
    )
    folds_of, logits = wanted.groupby("slide_id", sort=False).fold.agg(list), list[torch.Tensor]()
    with closing(prefetch(lambda _, slide_id: selection.features(slide_id), folds_of.index, 2)) as bags:
        for features, (slide_id, folds) in zip(bags, folds_of.items(), strict=True):
            bag = torch.from_numpy(features).to(memory)[None]
            own, scores = map(torch.cat, zip(*(models[fold].attend(bag) for fold in folds), strict=True))
            shown = scores[range(len(folds)), own.argmax(dim=1) % scores.shape[1]]  # the predicted class's, or the only
            write_scores(draft, selection, slide_id, dict(zip(folds, shown.cpu().numpy(), strict=True)))
            logits.append(own.cpu())
    probabilities = torch.cat(logits).double().softmax(dim=1).numpy()
    if not np.isfinite(probabilities).all():
        raise InputError("a model's predictions are not finite; train it with a lower --learning-rate")
    wanted[probability_columns(classes)] = probabilities
    return _with_calls(wanted, classes).sort_values(["fold", "slide_id"], ignore_index=True)


def by_patient(rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """The mean of each patient's rows."""
    patients = rows.groupby("patient_id")
    return _with_calls(
        patients[["label"]].max().join(patients[probability_columns(classes)].mean()), classes
    ).reset_index()


def _with_calls(rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    calls = rows[probability_columns(classes)].to_numpy().argmax(axis=1)
    rows.insert(rows.columns.get_loc("label") + 1, "predicted", np.array(classes, object)[calls])
    return rows
