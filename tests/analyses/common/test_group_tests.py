from math import comb

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from tilestream.analyses.common.nuclei.compare import fisher_test, holm, mcnemar_test, paired_t_test, t_test


@given(st.integers(2, 30), st.integers(2, 30), st.integers(0, 99))
def test_t_tests_follow_the_textbook_formulas(few, many, seed):
    def expected(difference, variance, freedom):
        margin = stats.t.ppf(0.975, freedom) * variance**0.5
        p = 2 * stats.t.sf(abs(difference) / variance**0.5, freedom)
        return pytest.approx((difference, difference - margin, difference + margin, p))

    rng = np.random.default_rng(seed)
    first, second, later = rng.normal(0, 1, few), rng.normal(1, 3, many), rng.normal(1, 1, few)
    a, b = first.var(ddof=1) / few, second.var(ddof=1) / many
    freedom = (a + b) ** 2 / (a**2 / (few - 1) + b**2 / (many - 1))
    assert t_test(first, second) == expected(second.mean() - first.mean(), a + b, freedom)
    changes = later - first
    assert paired_t_test(first, later) == expected(changes.mean(), changes.var(ddof=1) / few, few - 1)


@pytest.mark.filterwarnings("error")
def test_one_constant_group_is_tested_without_a_warning():
    assert t_test([1, 1, 1], [2, 3, 5]).p == pytest.approx(stats.ttest_1samp([2, 3, 5], 1).pvalue)


def test_too_little_data_gives_no_p():
    for found in (t_test([1], [2, 3]), t_test([], [1, 2]), t_test([1, 1], [2, 2]), paired_t_test([1, 2], [2, 3])):
        assert np.isnan(found.p)
    assert np.isnan([fisher_test([], [1]).p, mcnemar_test([], []).p, paired_t_test([], []).p]).all()


def test_fisher_gives_the_papers_p_for_nucleoli():
    found = fisher_test([1] * 39 + [0] * 56, [1] * 8 + [0] * 37)
    assert round(found.p, 3) == 0.007 and found.difference == pytest.approx(8 / 45 - 39 / 95)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 5))
def test_mcnemar_is_a_sign_test_of_the_changes(gains, losses, alike):
    before, after = [0] * gains + [1] * losses + [1] * alike, [1] * gains + [0] * losses + [1] * alike
    tail = sum(comb(gains + losses, few) for few in range(min(gains, losses) + 1)) / 2 ** (gains + losses)
    assert mcnemar_test(before, after).p == pytest.approx(min(1, 2 * tail))


def test_holm_steps_down_and_skips_missing_values():
    assert holm([0.01, np.nan, 0.04, 0.03, 0.005]) == pytest.approx([0.03, np.nan, 0.06, 0.06, 0.02], nan_ok=True)
    assert holm([0.6, 0.9]).tolist() == [1, 1] and not len(holm([]))
