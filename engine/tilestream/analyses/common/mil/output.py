"""Predicts the slides of each fold, and writes the files that all results with attention models have."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import save

from ....core.errors import InputError
from ....core.prefetch import prefetch
from ....runs.results.version_0_3 import bag_checksum
from ....runs.results.writer import Draft
from ..bags import BagSource
from ..figures import chart
from .folds import MilFold
from .network import AttentionMil
from .stored import AttentionScores, attention_file

_REASONS_SHOWN = 3


def predict_slides(
    draft: Draft, source: BagSource, rows: pd.DataFrame, models: Mapping[int, AttentionMil], columns: Sequence[str]
) -> pd.DataFrame:
    """Adds the predictions as `columns` to rows with a slide_id and a fold, and stores their attention."""
    rows = rows.sort_values(["slide_id", "fold"], ignore_index=True)
    memory = next(iter(models.values())).scale.device
    folds_by_slide, all_values = rows.groupby("slide_id", sort=False).fold.agg(list), []
    with closing(prefetch(lambda _, slide_id: source.features(slide_id), folds_by_slide.index, 2)) as bags:
        for features, (slide_id, folds) in zip(bags, folds_by_slide.items(), strict=True):
            bag = torch.from_numpy(features).to(memory)
            values, scores = map(torch.stack, zip(*(models[fold].predict_bag(bag) for fold in folds), strict=True))
            by_fold = dict(zip(folds, scores.cpu().numpy(), strict=True))
            write_attention(draft.file(attention_file(slide_id)), source, slide_id, by_fold)
            all_values.append(values.cpu())
    predictions = torch.cat(all_values).numpy()
    if not np.isfinite(predictions).all():
        raise InputError("a model's predictions are not finite; train it with a lower --learning-rate")
    rows[list(columns)] = predictions
    return rows.sort_values(["fold", "slide_id"], ignore_index=True)


def write_attention(path: Path, source: BagSource, slide_id: str, by_fold: Mapping[int, AttentionScores]) -> None:
    stored = {"kept": source.kept[slide_id], "checksum": np.array([bag_checksum(source.run, slide_id)])}
    path.write_bytes(save(stored | {str(fold): scores for fold, scores in by_fold.items()}))


def slide_table(slides: pd.DataFrame, source: BagSource) -> pd.DataFrame:
    """The table slides.csv, which adds what is known about each slide's bag."""
    return slides.assign(
        tiles=slides.slide_id.map(source.count),
        fingerprint=[" ".join(sorted(source.fingerprints(slide_id))) for slide_id in slides.slide_id],
        notes=slides.slide_id.map(source.notes),
    )


def draw_losses(draft: Draft, folds: Sequence[MilFold[Any]]) -> None:
    """Writes validation.png, if any fold has validation patients."""
    if not (histories := [fold.stopping for fold in folds if len(fold.val)]):
        return
    with chart(draft.file("validation.png"), 4.4, 4) as figure:
        axes = figure.subplots()
        for each in histories:
            axes.plot(np.arange(len(each.losses)) + 1, each.losses, color="C0", linewidth=0.8, alpha=0.6)
        epochs, losses = [each.best_epoch for each in histories], [each.best_loss for each in histories]
        axes.plot(epochs, losses, "o", color="C1", markersize=4, label="The model that was kept")
        axes.set(xlabel="Epoch", ylabel="Loss on validation slides", ylim=(0, None))
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        figure.legend(loc="outside upper right")


def exclusion_note(excluded: pd.DataFrame) -> str:
    if excluded.empty:
        return ""
    commonest = excluded.reason.value_counts().head(_REASONS_SHOWN)
    reasons = "; ".join(f"{reason} ({count})" for reason, count in commonest.items())
    return f"Left out: {reasons}. See excluded.csv."
