"""How well scores and calls match labels. `weights` [..., N] give a figure for each of their rows."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FEWEST_EXPECTED = 3


def auc(scores: ArrayLike, is_positive: ArrayLike, weights: ArrayLike | None = None) -> NDArray[np.float64]:
    """The area under the ROC curve, with ties counted half. NaN where a class has no weight."""
    order = np.argsort(scores, kind="stable")
    ranked, positive = np.asarray(scores)[order], np.asarray(is_positive, bool)[order]
    weighted = np.ones(len(order)) if weights is None else np.asarray(weights, float)[..., order]
    if not len(order):
        return np.full(weighted.shape[:-1], np.nan)
    starts = np.flatnonzero(np.r_[True, ranked[1:] != ranked[:-1]])
    positives, negatives = (np.add.reduceat(weighted * side, starts, axis=-1) for side in (positive, ~positive))
    wins = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
    with np.errstate(invalid="ignore"):
        return wins / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def roc(scores: ArrayLike, is_positive: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The rates of false and of true positives, from (0, 0) on, as the threshold falls. It needs both classes."""
    ranks, positive = np.unique(-np.asarray(scores), return_inverse=True)[1], np.asarray(is_positive, bool)
    false, true = (np.r_[0, np.bincount(ranks, side).cumsum()] / side.sum() for side in (~positive, positive))
    return false, true


def performance(
    probabilities: NDArray[np.floating], labels: NDArray[np.integer], weights: ArrayLike | None = None
) -> dict[str, NDArray[np.float64]]:
    """AUC, accuracy, sensitivity, specificity and F1 of probabilities [N, classes] that call their largest.

    Of two classes the second is the positive one. More give the mean over the classes present, each against the rest.
    """
    weighted = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    calls, classes = probabilities.argmax(axis=1), probabilities.shape[1]
    each_class = []
    with np.errstate(invalid="ignore"):
        for own in np.unique(labels) if classes > 2 else [1]:
            has, called = labels == own, calls == own
            hits = weighted @ (has & called)
            each_class.append(
                {
                    "auc": auc(probabilities[:, own], has, weighted),
                    "accuracy": weighted @ (calls == labels) / weighted.sum(axis=-1),
                    "sensitivity": hits / (weighted @ has),
                    "specificity": weighted @ (~has & ~called) / (weighted @ ~has),
                    "f1": 2 * hits / (weighted @ has + weighted @ called),
                }
            )
    return {name: nan_mean([each[name] for each in each_class]) for name in each_class[0]}


def association_p(groups: NDArray[np.str_], labels: NDArray[np.str_]) -> float:
    """The p of a chi-squared test that labels do not depend on groups. Groups too small to test count as one."""
    from scipy.stats.contingency import chi2_contingency, crosstab, expected_freq

    counts = crosstab(groups, labels).count
    is_small = expected_freq(counts).min(axis=1) < _FEWEST_EXPECTED
    pooled = np.vstack([counts[~is_small], counts[is_small].sum(axis=0)])
    return float(chi2_contingency(pooled[pooled.any(axis=1)]).pvalue)


def nan_mean(values: ArrayLike) -> NDArray[np.float64]:
    """Over the first axis, leaving out NaN, and without a warning where all are."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
