"""Classification metrics for many weightings of the same patients at once.

`weights` [..., N] give one value for each of their rows. scikit-learn takes one row at a time, which is too slow for
the bootstrap. Use scikit-learn where there are no weights.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FEWEST_EXPECTED = 3


def auc(scores: ArrayLike, is_positive: ArrayLike, weights: ArrayLike | None = None) -> NDArray[np.float64]:
    """The area under the ROC curve, with ties counted half. It is NaN where a class has no weight."""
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


def performance(
    probabilities: NDArray[np.floating], labels: NDArray[np.integer], weights: ArrayLike | None = None
) -> dict[str, NDArray[np.float64]]:
    """AUC, accuracy, sensitivity, specificity and F1 of probabilities [N, classes], of which the largest is predicted.

    Of two classes, the second is positive. With more, each metric is the one-vs-rest mean over the classes present.
    """
    weighted = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    predicted, classes = probabilities.argmax(axis=1), probabilities.shape[1]
    each_class = []
    with np.errstate(invalid="ignore"):
        for positive in np.unique(labels) if classes > 2 else [1]:
            is_positive, is_predicted = labels == positive, predicted == positive
            true_positives = weighted @ (is_positive & is_predicted)
            each_class.append(
                {
                    "auc": auc(probabilities[:, positive], is_positive, weighted),
                    "accuracy": weighted @ (predicted == labels) / weighted.sum(axis=-1),
                    "sensitivity": true_positives / (weighted @ is_positive),
                    "specificity": weighted @ (~is_positive & ~is_predicted) / (weighted @ ~is_positive),
                    "f1": 2 * true_positives / (weighted @ is_positive + weighted @ is_predicted),
                }
            )
    return {name: nan_mean([each[name] for each in each_class]) for name in each_class[0]}


def association_p(groups: NDArray[np.str_], labels: NDArray[np.str_]) -> float:
    """The p-value of a chi-squared test of independence. Groups that are too small for the test are pooled."""
    from scipy.stats.contingency import chi2_contingency, crosstab, expected_freq

    counts = crosstab(groups, labels).count
    is_small = expected_freq(counts).min(axis=1) < _FEWEST_EXPECTED
    pooled = np.vstack([counts[~is_small], counts[is_small].sum(axis=0)])
    return float(chi2_contingency(pooled[pooled.any(axis=1)]).pvalue)


def nan_mean(values: ArrayLike) -> NDArray[np.float64]:
    """The mean over the first axis, ignoring NaN. Unlike `np.nanmean`, it does not warn where all values are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
