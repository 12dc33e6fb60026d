import math

import pytest

from tilestream.core.notation import compared_with, format_change, with_interval, with_range


def test_an_interval_a_change_and_a_range_look_different():
    assert with_interval(15, (8.8, 24.6), 1) == "15.0 (95% CI 8.8 to 24.6)"
    assert format_change(8.8, 24.6) == "8.8 → 24.6"
    assert with_range(15, 8.8, 24.6) == "15.0 (range 8.8\N{EN DASH}24.6)"


def test_missing_values_and_negative_zero_are_not_printed():
    assert with_interval(-0.001, (-0.2, 0.1), signed=True) == "+0.00 (95% CI -0.20 to +0.10)"
    assert with_interval(0.5, (None, math.nan)) == "0.50"
    assert with_interval(math.nan, (0.1, 0.2)) == with_range(math.nan, 0, 1) == "-"


@pytest.mark.parametrize(
    ("interval", "start"), [((0.51, 0.9), "better"), ((0.5, 0.9), "not"), ((None, None), "not"), ((0.1, 0.4), "worse")]
)
def test_a_score_differs_from_chance_only_if_its_whole_interval_does(interval, start):
    assert compared_with(interval, 0.5).startswith(start)
