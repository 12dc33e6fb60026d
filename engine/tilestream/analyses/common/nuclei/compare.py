"""Two-sided tests between groups of tiles, for each nuclear measure and rated feature, and their report tables."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from ....core.arrays import Floats
from ....core.notation import with_interval, with_range
from ..blocks import Block, TableBlock
from . import Unit
from .measure import MEASURE_TITLES, MEASURES

FEATURES = ("intercellular_bridges", "perinuclear_halos", "distinct_nucleoli", "keratin_pearls", "necrosis")
"""The features that a pathologist rates as present or absent."""


class Difference(NamedTuple):
    """The second group's mean or proportion minus the first's. A value that the data cannot support is NaN."""

    difference: float = np.nan
    low: float = np.nan
    high: float = np.nan
    """`low` and `high` are the 95% confidence interval. Only the t tests give one."""
    p: float = np.nan


def t_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Welch's test, because the groups may differ in size and variance."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    if not len(a) or not len(b):
        return Difference()
    if min(len(a), len(b)) < 2 or np.ptp(a) == np.ptp(b) == 0:
        return Difference(b.mean() - a.mean())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # One constant group is no problem for this test.
        result = stats.ttest_ind(b, a, equal_var=False)
    low, high = result.confidence_interval()
    return Difference(b.mean() - a.mean(), low, high, result.pvalue)


def paired_t_test(first: ArrayLike, second: ArrayLike) -> Difference:
    changes = np.subtract(second, first, dtype=float)
    if not len(changes):
        return Difference()
    if np.ptp(changes) == 0:
        return Difference(changes.mean())
    result = stats.ttest_1samp(changes, 0)
    low, high = result.confidence_interval()
    return Difference(changes.mean(), low, high, result.pvalue)


def fisher_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """Fisher's exact test of two groups of yes and no."""
    a, b = np.asarray(first, bool), np.asarray(second, bool)
    if not len(a) or not len(b):
        return Difference()
    return Difference(b.mean() - a.mean(), p=stats.fisher_exact([[a.sum(), (~a).sum()], [b.sum(), (~b).sum()]]).pvalue)


def mcnemar_test(first: ArrayLike, second: ArrayLike) -> Difference:
    """McNemar's exact test of pairs of yes and no."""
    changes = np.asarray(second, bool).astype(int) - np.asarray(first, bool)
    if not len(changes):
        return Difference()
    p = stats.binomtest(int((changes > 0).sum()), int(np.count_nonzero(changes))).pvalue if changes.any() else 1.0
    return Difference(changes.mean(), p=p)


def holm(p_values: ArrayLike) -> Floats:
    """Holm's correction for multiple tests, which SciPy lacks. A NaN does not count as a test."""
    p = np.array(p_values, float)
    order = np.argsort(p)[: np.isfinite(p).sum()]
    p[order] = np.minimum(1, np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)))
    return p


class GroupComparison(TypedDict):
    """One row of a table of comparisons."""

    first: str
    second: str
    unit: Unit
    measure: str
    test: str
    first_n: int
    first_mean: float
    first_min: float
    first_max: float
    second_n: int
    second_mean: float
    second_min: float
    second_max: float
    difference: float
    low: float
    high: float
    p: float
    p_holm: float


class _Group(NamedTuple):
    name: str
    tiles: pd.DataFrame
    """It has the columns `patient_id` and `MEASURES`, and may have `FEATURES` as 1, 0 or NaN."""


def compare_classes(tiles: pd.DataFrame, classes: Sequence[str], by: Unit = "patient") -> pd.DataFrame:
    """Compares each pair of classes, as in Table 2 of Adachi et al. 2024."""
    groups = [_Group(name, tiles[tiles.label == name]) for name in classes]
    return _table([row for first, second in combinations(groups, 2) for row in _compare(first, second, by)])


def compare_outcomes(tiles: pd.DataFrame, classes: Sequence[str], by: Unit = "patient") -> pd.DataFrame:
    """Compares correct with incorrect predictions within each class. Patients who have both are left out."""
    tiles = tiles[tiles.groupby("patient_id").correct.transform("nunique") == 1]
    rows: list[GroupComparison] = []
    for name in classes:
        of_class = tiles[tiles.label == name]
        correct = _Group(f"{name}, correct", of_class[of_class.correct == 1])
        incorrect = _Group(f"{name}, incorrect", of_class[of_class.correct == 0])
        rows += _compare(correct, incorrect, by)
    return _table(rows)


def compare_translated(
    tiles: pd.DataFrame, before: pd.DataFrame, after: pd.DataFrame, by: Unit = "patient"
) -> pd.DataFrame:
    """Compares translated tiles with their originals and with real tiles of the target class (Tables 3 and 4).

    `tiles` has the columns `patient_id`, `label` and `target`. `before` and `after` hold the measures of its rows.
    """
    before, after = (each.assign(patient_id=tiles.patient_id.to_numpy()) for each in (before, after))
    rows: list[GroupComparison] = []
    for (label, target), positions in tiles.groupby(["label", "target"]).indices.items():
        translated = _Group(f"{label} made {target}", after.iloc[positions])
        rows += _compare(_Group(label, before.iloc[positions]), translated, by, is_paired=True)
        rows += _compare(_Group(target, before[(tiles.label == target).to_numpy()]), translated, by)
    return _table(rows)


def _compare(first: _Group, second: _Group, by: Unit, is_paired: bool = False) -> Iterator[GroupComparison]:
    if first.tiles.empty or second.tiles.empty:
        return
    for measure in (name for name in (*MEASURES, *FEATURES) if name in first.tiles):
        first_known, second_known = first.tiles[measure].notna().to_numpy(), second.tiles[measure].notna().to_numpy()
        if is_paired:
            first_known = second_known = first_known & second_known
        a = _observations(first.tiles[first_known], measure, by)
        b = _observations(second.tiles[second_known], measure, by)
        if measure in FEATURES:
            test, found = ("McNemar", mcnemar_test(a, b)) if is_paired else ("Fisher", fisher_test(a, b))
        else:
            test, found = ("paired t", paired_t_test(a, b)) if is_paired else ("t", t_test(a, b))
        yield GroupComparison(
            first=first.name,
            second=second.name,
            unit=by,
            measure=measure,
            test=test,
            first_n=len(a),
            first_mean=a.mean(),
            first_min=a.min(),
            first_max=a.max(),
            second_n=len(b),
            second_mean=b.mean(),
            second_min=b.min(),
            second_max=b.max(),
            difference=found.difference,
            low=found.low,
            high=found.high,
            p=found.p,
            p_holm=np.nan,
        )


def _observations(tiles: pd.DataFrame, measure: str, by: Unit) -> pd.Series:
    """A patient's measure is the mean over their tiles, and a patient has a feature if any of their tiles has it."""
    values = tiles[measure].astype(np.float64)
    return values.groupby(tiles.patient_id).agg("max" if measure in FEATURES else "mean") if by == "patient" else values


def _table(rows: list[GroupComparison]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(GroupComparison.__annotations__))
    return table.assign(p_holm=holm(table.p))


def comparison_blocks(comparisons: pd.DataFrame) -> list[Block]:
    """Returns a report table for each pair of groups."""
    blocks: list[Block] = []
    for (first, second, unit), rows in comparisons.groupby(["first", "second", "unit"], sort=False):
        groups = _group_title(first, rows.first_n.max(), unit), _group_title(second, rows.second_n.max(), unit)
        header = "", *groups, "Difference", "Test", "p", "p, Holm"
        caption = f"Measures are means over {unit}s. The difference is the second group minus the first."
        if rows.measure.isin(FEATURES).any():
            caption += f" A rated feature is the number of {unit}s in which it was seen."
        blocks.append(TableBlock(header, [_report_row(row) for row in rows.to_dict("records")], caption))
    return blocks


def measure_title(measure: str) -> str:
    return MEASURE_TITLES.get(measure) or measure.replace("_", " ").capitalize()


def format_p(p: float) -> str | None:
    if pd.isna(p):
        return None
    return "<\N{NO-BREAK SPACE}0.001" if p < 0.001 else f"{p:.3f}"


def _group_title(name: str, size: int, unit: str) -> str:
    return f"{name} (1 {unit})" if size == 1 else f"{name} ({size:,} {unit}s)"


def _report_row(row: GroupComparison) -> list[object]:
    if row["measure"] in FEATURES:
        first = _format_count(row["first_n"], row["first_mean"])
        second = _format_count(row["second_n"], row["second_mean"])
        difference = None if pd.isna(row["difference"]) else f"{100 * row['difference']:+.0f} points"
    else:
        digits = 3 if row["measure"] == "circularity" else 1
        first = with_range(row["first_mean"], row["first_min"], row["first_max"], digits)
        second = with_range(row["second_mean"], row["second_min"], row["second_max"], digits)
        difference = with_interval(row["difference"], (row["low"], row["high"]), digits)
    test = row["test"].replace(" ", "\N{NO-BREAK SPACE}")
    return [measure_title(row["measure"]), first, second, difference, test, format_p(row["p"]), format_p(row["p_holm"])]


def _format_count(total: int, proportion: float) -> str | None:
    return f"{total * proportion:.0f} of {total} ({proportion:.0%})" if total else None
