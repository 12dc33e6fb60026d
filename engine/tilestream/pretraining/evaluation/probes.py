"""The linear probe, kNN and the counts of the robustness index. They run on the device that holds the features."""

import numpy as np
import torch
from scipy.optimize import minimize

from ...core.arrays import Floats, Indices

_SIMILARITIES_AT_ONCE = 1 << 25
_MOST_ITERATIONS = 1000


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
