"""ROC curves, and the validation loss over the epochs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ...training.early_stopping import EarlyStopping
from ..common.classification_metrics import auc, roc
from ..common.figures import chart
from .predictions import by_patient


def draw_roc(path: Path, tested: pd.DataFrame, classes: Sequence[str]) -> None:
    """Of all labelled patients, and for two classes of each fold's too."""
    patients = by_patient(tested, classes).query("label != ''")
    with chart(path, 4, 4) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], ":", color="0.5", linewidth=0.8)
        if len(classes) == 2:
            folds = [by_patient(rows, classes).query("label != ''") for _, rows in tested.groupby("fold")]
            for number, own in enumerate(each for each in folds if each.label.nunique() == 2):
                curve = roc(own[f"p_{classes[1]}"], own.label == classes[1])
                axes.plot(*curve, color="0.8", linewidth=0.8, label="_" if number else "Each fold")
        for name in classes[1:] if len(classes) == 2 else classes:
            scores, has = patients[f"p_{name}"], patients.label == name
            if has.any():
                axes.plot(*roc(scores, has), linewidth=2, label=f"All patients, {name}: AUC {auc(scores, has):.2f}")
        axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.legend(loc="lower right")


def draw_losses(path: Path, histories: Sequence[EarlyStopping]) -> None:
    with chart(path, 4.4, 4) as figure:
        axes = figure.subplots()
        for each in histories:
            axes.plot(np.arange(len(each.losses)) + 1, each.losses, color="C0", linewidth=0.8, alpha=0.6)
        kept = np.array([(each.best_epoch, each.best_loss) for each in histories])
        axes.plot(*kept.T, "o", color="C1", markersize=4, label="The model that was kept")
        axes.set(xlabel="Epoch", ylabel="Loss on validation slides", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        figure.legend(loc="outside upper right")
