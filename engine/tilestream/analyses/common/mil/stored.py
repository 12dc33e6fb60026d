"""The files in which a result keeps the models of its folds, with their predictions and their attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ....core.arrays import BoolArray
from ....core.errors import InputError
from ....runs.results.reader import Result
from ....runs.results.version_0_3 import bag_checksum
from ....runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

    from .network import AttentionMil

AttentionScores = NDArray[np.float32]
"""Each tile's attention before the softmax."""


@dataclass(frozen=True)
class FoldModels:
    """The attention models that cross-validation has left in a result."""

    result: Result
    title: str
    target: str | None
    """The column that they predict."""
    columns: list[str]
    """The names of the values that a model predicts."""
    ranking: list[int]
    """The folds. The best on its validation patients comes first."""
    read_model: Callable[[Path], AttentionMil]
    classes: list[str] = field(default_factory=list)
    """It is empty if the models predict a number."""
    folder: str = ""
    """The place of their files within the result. Unless it is empty, it ends in a slash."""

    def load(self) -> dict[int, AttentionMil]:
        return {fold: self.read_model(self.result.path / self.folder / model_file(fold)) for fold in self.ranking}

    @property
    def slide_predictions(self) -> pd.DataFrame:
        """Rows with a slide_id, patient_id, fold and part. `label` is the known value as text, beside `predicted`."""
        text = ["label", "target", *(["predicted"] if self.classes else [])]
        rows = self.result.table(f"{self.folder}predictions.csv", text)
        return rows.rename(columns={"target": "label"}).fillna({"label": ""})

    def attention(self, run: Run, slide_id: str) -> tuple[BoolArray, dict[int, AttentionScores]]:
        """Returns which of the run's tiles were in the slide's bag, and their attention in each fold."""
        path, remedy = self.result.path, f"run `tilestream {self.result.kind}` again"
        file = path / self.folder / attention_file(slide_id)
        try:
            stored = load_file(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} is missing or damaged; {remedy}") from error
        if not (run.record(slide_id) or {}).get("tiles") or bag_checksum(run, slide_id) != stored.pop("checksum")[0]:
            if self.result.facts["run"] != str(run.path.resolve()):
                remedy += f", or give their run, {self.result.facts['run']}"
            raise InputError(f"{run.path} lacks the tiles of {slide_id} that {path} used; {remedy}")
        return stored.pop("kept"), {int(fold): scores for fold, scores in stored.items()}


def model_file(fold: int) -> str:
    return f"models/fold-{fold}.safetensors"


def attention_file(slide_id: str) -> str:
    return f"attention/{slide_id}.safetensors"
