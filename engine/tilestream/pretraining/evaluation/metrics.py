"""The probes and the robustness index, with bootstrap intervals that resample whole patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import ndtri, stdtrit

from ...core.arrays import Floats, Indices
from ...core.bootstrap import ROUNDS, exact_interval, interval, resampled_counts
from .folds import Folds

_SIMILARITIES_AT_ONCE = 1 << 25
_MOST_ITERATIONS = 1000

PROBES = ("linear", "knn")

_WEIGHTS_AT_ONCE = 1 << 24

Metrics = dict[str, Any]


def linear_predictions(features: torch.Tensor, labels: Indices, folds: Indices) -> Indices:
    """Predict each fold's classes with a logistic regression that was fitted on the other folds."""
    predicted = np.empty_like(labels)
    for fold in np.unique(folds):
        is_test = torch.from_numpy(folds == fold).to(features.device)
        logits = linear_logits(features[~is_test], labels[folds != fold], features[is_test])
        predicted[folds == fold] = logits.argmax(1).cpu().numpy()
    return predicted


def linear_logits(train: torch.Tensor, labels: Indices, test: torch.Tensor) -> torch.Tensor:
    """Fit scikit-learn's `StandardScaler` and `LogisticRegression(class_weight="balanced")`, and apply them to `test`.

    The solver works in whitened coordinates. That leaves the optimum as it is, and needs far fewer iterations.
    """
    x, counts = train.to(torch.float64, copy=True), np.bincount(labels)
    (rows, width), classes = x.shape, len(counts)
    mean, std = x.mean(0), x.std(0, correction=0)
    std[std < 1e-12] = 1
    x.sub_(mean).div_(std)
    weights = torch.from_numpy(1 / (classes * counts[labels])).to(x.device)[:, None]
    targets = torch.nn.functional.one_hot(torch.from_numpy(labels).to(x.device), classes).double()
    # For two classes scikit-learn fits one vector, which is the difference of the two here.
    penalty = (2 if classes == 2 else 1) / rows

    # This approximates the Hessian near the optimum, where most tiles are predicted with confidence.
    hessian = x.T @ x * (0.01 / rows)
    hessian.diagonal().add_(penalty)
    factor = torch.linalg.cholesky(hessian)

    def unpack(values: Floats) -> tuple[torch.Tensor, torch.Tensor]:
        both = torch.tensor(values, device=x.device).view(width + 1, classes)
        return torch.linalg.solve_triangular(factor.T, both[:-1], upper=True), 10 * both[-1]

    def loss_and_gradient(values: Floats) -> tuple[float, Floats]:
        slopes, intercepts = unpack(values)
        log_probabilities = torch.addmm(intercepts, x, slopes).log_softmax(1)
        loss = penalty / 2 * slopes.square().sum() - (weights * targets * log_probabilities).sum()
        errors = weights * (log_probabilities.exp() - targets)
        of_slopes = torch.linalg.solve_triangular(factor, (errors.T @ x).T + penalty * slopes, upper=False)
        return float(loss), torch.cat([of_slopes, 10 * errors.sum(0, keepdim=True)]).flatten().cpu().numpy()

    options = {"maxiter": _MOST_ITERATIONS, "gtol": 1e-5}
    fitted = minimize(loss_and_gradient, np.zeros((width + 1) * classes), method="L-BFGS-B", jac=True, options=options)
    slopes, intercepts = unpack(fitted.x)
    return torch.addmm(intercepts, (test.double() - mean) / std, slopes)


def nearest_outside(features: torch.Tensor, parts: Indices, k: int) -> Indices:
    """Each row's `k` nearest rows by cosine among those of other parts, nearest first. Missing ones are -1."""
    unit, part = torch.nn.functional.normalize(features.float()), torch.from_numpy(parts).to(features.device)
    step, found = max(1, _SIMILARITIES_AT_ONCE // len(unit)), []
    for start in range(0, len(unit), step):
        own = slice(start, start + step)
        cosines, rows = (unit[own] @ unit.T).masked_fill_(part[own, None] == part, -2).topk(min(k, len(unit)))
        found.append(rows.masked_fill_(cosines == -2, -1))
    return torch.cat(found).cpu().numpy()


def training_counts(labels: Indices, folds: Indices) -> Indices:
    """The number of training tiles of each class in each fold, as [folds, classes]."""
    return np.array([np.bincount(labels[folds != fold]) for fold in range(folds.max() + 1)])


def knn_predictions(features: torch.Tensor, labels: Indices, folds: Indices, k: int) -> Indices:
    """Predict each tile's class from its neighbours in other folds. `k` must not exceed any training set's size.

    Votes are divided by the size of their class, as balanced accuracy asks. The nearer neighbour wins a tie.
    """
    voters = labels[nearest_outside(features, folds, k)]
    sizes, rows = training_counts(labels, folds)[folds], np.arange(len(labels))[:, None]
    votes = np.zeros(sizes.shape)
    np.add.at(votes, (rows, voters), 1)
    return voters[rows[:, 0], (votes / sizes)[rows, voters].argmax(axis=1)]


def robustness_counts(features: torch.Tensor, labels: Indices, sites: Indices, slides: Indices, k: int) -> Indices:
    """Count each tile's neighbours from other slides, as [tiles, 2]. Tiles whose site is -1 take no part.

    The first count is of the same class at another site, and the second of another class at the same site.
    """
    counts, is_known = np.zeros((len(labels), 2), np.int64), sites >= 0
    labels, sites = labels[is_known], sites[is_known]
    rows = nearest_outside(features[torch.from_numpy(is_known).to(features.device)], slides[is_known], k)
    same_class, same_site = labels[rows] == labels[:, None], sites[rows] == sites[:, None]
    kinds = np.stack([same_class & ~same_site, ~same_class & same_site], axis=2)
    counts[is_known] = (kinds & (rows >= 0)[..., None]).sum(axis=1)
    return counts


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
