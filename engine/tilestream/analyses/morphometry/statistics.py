"""Two-sided tests of a difference, second less first. A test that its data cannot support gives NaN."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats


class Difference(NamedTuple):
    """Of means or of shares, with a 95% interval for means."""

    difference: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


def t_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Welch's, as the groups may differ in size and spread."""
    groups = [np.asarray(each, float) for each in (first, second)]
    if not all(map(len, groups)):
        return Difference()
    return _from_t(groups[1].mean() - groups[0].mean(), groups)


def paired_t_test(first: ArrayLike, second: ArrayLike) -> Difference:
    changes = np.subtract(second, first, dtype=float)
    return _from_t(changes.mean(), [changes]) if len(changes) else Difference()


def fisher_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Exact, on two groups of yes and no."""
    groups = [np.asarray(each, bool) for each in (first, second)]
    if not all(map(len, groups)):
        return Difference()
    p = stats.fisher_exact([[each.sum(), (~each).sum()] for each in groups]).pvalue
    return Difference(groups[1].mean() - groups[0].mean(), p=p)


def mcnemar_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Exact, on pairs of yes and no."""
    changes = np.asarray(second, bool).astype(int) - np.asarray(first, bool)
    if not len(changes):
        return Difference()
    p = stats.binomtest(int((changes > 0).sum()), int(np.count_nonzero(changes))).pvalue if changes.any() else 1.0
    return Difference(changes.mean(), p=p)


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Adjusted for their number, in which NaN does not count."""
    p = np.array(p_values, float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    p[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)))
    return p


def _from_t(difference: float, groups: list[NDArray[np.float64]]) -> Difference:
    if min(map(len, groups)) < 2 or not any(map(np.ptp, groups)):
        return Difference(difference)
    variances = np.array([each.var(ddof=1) / len(each) for each in groups])
    freedom = variances.sum() ** 2 / (variances**2 / [len(each) - 1 for each in groups]).sum()
    error = np.sqrt(variances.sum())
    margin = stats.t.ppf(0.975, freedom) * error
    return Difference(
        difference, difference - margin, difference + margin, 2 * stats.t.sf(abs(difference) / error, freedom)
    )
