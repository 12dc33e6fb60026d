"""The patients of each fold as arrays, and the effect that the folds' overlap has on confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...cohorts.splits import PARTS, Split
from ...core.arrays import BoolArray, Floats


@dataclass(frozen=True)
class FoldMasks:
    """[folds, patients] whether a patient is in each part of each fold."""

    train: BoolArray
    val: BoolArray
    test: BoolArray

    @classmethod
    def of(cls, splits: Sequence[Split], patient_ids: Sequence[str]) -> Self:
        parts = np.array([[split.part_of_patient(patient) or "" for patient in patient_ids] for split in splits])
        return cls(*(parts == part for part in PARTS))

    def __len__(self) -> int:
        return len(self.test)


def variance_factor(risks: Floats, folds: FoldMasks) -> float:
    """The factor, from 1 to 2, by which a bootstrap of fixed predictions understates a cross-validated variance.

    Each of two patients in different folds trains the model that tests the other, so the folds' errors are
    correlated. The factor grows with the fraction of such pairs, and with the fraction of the risks that is noise.
    `risks` are [folds, patients]. If any is NaN, all are taken to be noise.
    """
    train, test = folds.train.astype(float), folds.test.astype(float)
    train_overlap, tested_and_trained = train @ train.T, test @ train.T
    mutual_pairs = (tested_and_trained * tested_and_trained.T).sum()
    if len(folds) < 2 or not mutual_pairs:
        return 1.0
    mutual_fraction = mutual_pairs / (test @ test.T * train_overlap).sum()
    # Models of pure noise correlate as much as their training sets overlap. Models of pure signal correlate fully.
    pairs, sizes = np.triu_indices(len(folds), 1), np.sqrt(train_overlap.diagonal())
    with np.errstate(invalid="ignore", divide="ignore"):
        overlap = (train_overlap / np.outer(sizes, sizes))[pairs].mean()
        noise_fraction = (1 - np.atleast_2d(np.corrcoef(risks))[pairs].mean()) / (1 - overlap)
    return float(1 + mutual_fraction * np.clip(np.nan_to_num(noise_fraction, nan=1), 0, 1))
