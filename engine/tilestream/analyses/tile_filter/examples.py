"""What a filter learns from, and what it says of a slide."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Indices


@dataclass(frozen=True)
class Examples:
    rows: dict[str, Indices]
    """Of each slide's tiles. The arrays follow these, slide after slide."""
    is_tumour: BoolArray
    weights: NDArray[np.float64]
    """They sum to 1. Both classes weigh the same, and before that so does every patient."""

    @classmethod
    def drawn(cls, labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], most: int, seed: int) -> Self:
        """Up to `most` of each class from each slide, so that a small tumour is not drowned."""
        rng, rows = np.random.default_rng(seed), {}
        for slide, own in labels.items():
            rows[slide] = np.sort(
                np.concatenate([rng.permutation(np.flatnonzero(side))[:most] for side in (own, ~own)])
            )
        is_tumour = np.concatenate([labels[slide][own] for slide, own in rows.items()])
        slides = Counter(patient_of[slide] for slide in rows)
        weights = np.concatenate([np.full(len(own), 1 / len(own) / slides[patient_of[s]]) for s, own in rows.items()])
        weights /= np.bincount(is_tumour, weights)[is_tumour.astype(int)]
        return cls(rows, is_tumour, weights / weights.sum())


@dataclass(frozen=True)
class Scores:
    slide_id: str
    coords: Indices
    logits: NDArray[np.float32]
    """Of being tumour."""
    fault: str = ""
