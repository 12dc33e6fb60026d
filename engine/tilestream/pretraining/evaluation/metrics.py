"""Balanced accuracy and the robustness index, with bootstrap intervals that resample whole patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri, stdtrit

from ...core.arrays import Floats, Indices
from ...core.bootstrap import ROUNDS, exact_interval, interval, resampled_counts
from .folds import Folds
from .probes import knn_predictions, linear_predictions, robustness_counts, training_counts

PROBES = ("linear", "knn")

_WEIGHTS_AT_ONCE = 1 << 24

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Predictions:
    """What one encoder gives for each tile."""

    classes: dict[str, Indices]
    """The class that each probe predicts."""
    robustness_counts: Indices | None


def usable_neighbours(folds: Folds, wanted: int) -> int:
    """With more neighbours than a class has training tiles, other classes would always get votes."""
    return min(wanted, int(training_counts(folds.labels, folds.folds).min()))


def has_robustness(folds: Folds) -> bool:
    """The index needs a class that is at two sites, and a site that has two classes on different slides."""
    rows = np.unique(np.column_stack([folds.labels, folds.sites, folds.slides])[folds.sites >= 0], axis=0)

    def varies(column: int, within: int) -> set[int]:
        values, counts = np.unique(np.unique(rows[:, [within, column]], axis=0)[:, 0], return_counts=True)
        return set(values[counts > 1].tolist())

    return bool(len(rows) and varies(1, within=0) and varies(0, within=1) & varies(2, within=1))


def predict(features: torch.Tensor, folds: Folds, k: int) -> Predictions:
    labels = folds.labels
    classes = {
        "linear": linear_predictions(features, labels, folds.folds),
        "knn": knn_predictions(features, labels, folds.folds, k),
    }
    counts = robustness_counts(features, labels, folds.sites, folds.slides, k) if has_robustness(folds) else None
    return Predictions(classes, counts)


def measure(encoders: Sequence[Predictions], folds: Folds, seed: int) -> tuple[list[Metrics], list[Metrics]]:
    """Return the metrics of each encoder, and the differences of each pair. All use the same bootstrap samples."""
    groups, classes = int(folds.groups.max()) + 1, len(folds.classes)

    def by_group(values: Floats) -> Floats:
        return np.column_stack([np.bincount(folds.groups, column, groups) for column in values.T])

    # Each metric is a mean of ratios. These are the numerators and denominators that each group adds to them.
    is_class, ratios = np.eye(classes)[folds.labels], dict[tuple[int, str], tuple[Floats, Floats]]()
    sizes = by_group(is_class)
    for number, each in enumerate(encoders):
        for probe, predicted in each.classes.items():
            ratios[number, probe] = by_group(is_class * (predicted == folds.labels)[:, None]), sizes
        if each.robustness_counts is not None:
            counts = by_group(each.robustness_counts.astype(float))
            ratios[number, "robustness"] = counts[:, :1], counts.sum(axis=1, keepdims=True)

    def values_with(weights: Floats) -> dict[tuple[int, str], Floats]:
        with np.errstate(invalid="ignore"):
            return {key: (weights @ above / (weights @ below)).mean(axis=-1) for key, (above, below) in ratios.items()}

    # Each class keeps its number of groups, unless a group has several classes.
    strata = sizes.argmax(axis=1) if np.count_nonzero(sizes) == groups else np.zeros(groups)
    step = max(1, _WEIGHTS_AT_ONCE // groups)
    parts = [
        values_with(resampled_counts(strata, min(step, ROUNDS - start), seed * ROUNDS + start))
        for start in range(0, ROUNDS, step)
    ]
    rounds, values = (
        {key: np.concatenate([part[key] for part in parts]) for key in ratios},
        values_with(np.ones(groups)),
    )

    widening = _widening(groups, len(np.unique(strata)))

    def widened(value: Floats, samples: Floats, lowest: int) -> list[float]:
        return np.clip(value + widening * (np.array(interval(samples)) - value), lowest, 1).tolist()

    measured: list[Metrics] = [{} for _ in encoders]
    for (number, name), value in values.items():
        low, high = widened(value, rounds[number, name], 0)
        # The bootstrap sees no uncertainty where, for example, every tile is predicted correctly.
        if high - low < 1e-9:
            low, high = exact_interval(float(value), groups)
        measured[number] |= {name: float(value), f"{name}_interval": [low, high]}
        if name in PROBES:
            recalls = (ratios[number, name][0].sum(axis=0) / sizes.sum(axis=0)).tolist()
            measured[number][f"{name}_recall"] = dict(zip(folds.classes, recalls, strict=True))

    differences = []
    for earlier, later in combinations(range(len(encoders)), 2):
        difference: Metrics = {"encoder": later, "baseline": earlier}
        for name in (name for number, name in ratios if number == later):
            value, samples = (each[later, name] - each[earlier, name] for each in (values, rounds))
            difference |= {name: float(value), f"{name}_interval": widened(value, samples, -1)}
        differences.append(difference)
    return measured, differences


def _widening(groups: int, strata: int) -> float:
    """The factor by which a percentile interval is too narrow.

    The bootstrap resamples each patient as a test patient only. Each is also a training patient of the other folds,
    which can double the variance. The other factors are those of Student's t interval, and matter for few patients.
    """
    freedom = max(1, groups - strata)
    return float(np.sqrt(2 * groups / freedom) * stdtrit(freedom, 0.975) / ndtri(0.975))
