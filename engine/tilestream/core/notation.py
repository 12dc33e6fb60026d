"""How the report and the terminal write intervals, changes and ranges, so that none can be taken for another."""

import math
from collections.abc import Sequence


def with_interval(value: float | None, interval: Sequence[float | None], digits: int = 2, signed: bool = False) -> str:
    """An estimate with its confidence interval, as in "0.81 (95% CI 0.72 to 0.90)". None and NaN are left out."""
    style = f"{'+' if signed else ''}z.{digits}f"
    estimate, low, high = (
        None if each is None or math.isnan(each) else f"{each:{style}}" for each in (value, *interval)
    )
    if estimate and low and high:
        return f"{estimate} (95% CI {low} to {high})"
    return estimate or "-"


def format_change(before: float, after: float, digits: int = 1) -> str:
    """A value before and after something, as in "8.8 → 24.6"."""
    return f"{before:z.{digits}f} → {after:z.{digits}f}"


def format_range(lowest: float, highest: float, style: str = ".3g") -> str:
    """The lowest and the highest of some values that are not negative, with a dash between them."""
    return f"{lowest:{style}}\N{EN DASH}{highest:{style}}"


def with_range(mean: float, lowest: float, highest: float, digits: int = 1) -> str:
    """A mean, followed in brackets by the word "range" and the range of its values."""
    return "-" if math.isnan(mean) else f"{mean:.{digits}f} (range {format_range(lowest, highest, f'.{digits}f')})"


def compared_with(interval: Sequence[float | None], reference: float) -> str:
    """The strongest claim that a score's confidence interval allows, if a higher score is better."""
    low, high = interval
    if low is not None and low > reference:
        return "better than"
    if high is not None and high < reference:
        return "worse than"
    return "not clearly different from"


def counted(count: int, noun: str) -> str:
    """For example "1 slide" or "1,200 slides"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
