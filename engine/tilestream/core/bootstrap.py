"""Bootstrap intervals over patients. Statistics take weights, so that all rounds are computed at once."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROUNDS = 2000


def resampled_counts(strata: ArrayLike, rounds: int = ROUNDS, seed: int = 0) -> NDArray[np.float64]:
    """How often each patient is drawn, as [rounds, patients]. Each of the patients' `strata` keeps its size."""
    groups, rng = np.unique(strata, return_inverse=True)[1], np.random.default_rng(seed)
    counts = np.empty((rounds, len(groups)))
    for group in range(groups.max() + 1):
        size = int((groups == group).sum())
        counts[:, groups == group] = rng.multinomial(size, np.full(size, 1 / size), rounds)
    return counts


def interval(rounds: ArrayLike) -> tuple[float, float]:
    """The 95% percentile interval, over the rounds in which the statistic is defined."""
    values = np.asarray(rounds, float)
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, (0.025, 0.975)) if len(values) else (np.nan, np.nan)
    return float(low), float(high)


def exact_interval(proportion: float, count: int) -> tuple[float, float]:
    """The Clopper-Pearson 95% interval of a proportion of `count` patients."""
    from scipy.stats import binomtest

    low, high = binomtest(round(proportion * count), count).proportion_ci()
    return min(float(low), proportion), max(float(high), proportion)
