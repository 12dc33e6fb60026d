"""Groups of tiles compared in each measure and rated feature, as rows of one form."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ..common.nuclei.measure import MEASURES
from .settings import FEATURES, Unit
from .statistics import Difference, fisher_test, holm, mcnemar_test, paired_t_test, t_test

_SUMMARY = ("n", "mean", "min", "max")
COLUMNS = (
    *("first", "second", "unit", "measure", "test"),
    *(f"{side}_{name}" for side in ("first", "second") for name in _SUMMARY),
    *Difference._fields,
    "p_holm",
)

# By whether the values are yes and no, and whether they are paired.
_TESTS = {
    (False, False): ("t", t_test),
    (False, True): ("paired t", paired_t_test),
    (True, False): ("Fisher", fisher_test),
    (True, True): ("McNemar", mcnemar_test),
}

Group = tuple[str, pd.DataFrame]
"""A name, and tiles with `patient_id`, `MEASURES` and any of `FEATURES` (1, 0 or NaN)."""


def compare_classes(tiles: pd.DataFrame, classes: Sequence[str], by: Unit = "patient") -> pd.DataFrame:
    """The paper's Table 2, for each two classes."""
    groups = [(name, tiles[tiles.label == name]) for name in classes]
    return _table([row for pair in combinations(groups, 2) for row in _rows(*pair, by)])


def compare_outcomes(tiles: pd.DataFrame, classes: Sequence[str], by: Unit = "patient") -> pd.DataFrame:
    """Correct against incorrect predictions, within each class. Patients with both stay out."""
    tiles = tiles[tiles.groupby("patient_id").correct.transform("nunique") == 1]
    rows: list[dict[str, Any]] = []
    for name in classes:
        own = tiles[tiles.label == name]
        rows += _rows((f"{name}, correct", own[own.correct == 1]), (f"{name}, incorrect", own[own.correct == 0]), by)
    return _table(rows)


def compare_translated(
    tiles: pd.DataFrame, before: pd.DataFrame, after: pd.DataFrame, by: Unit = "patient"
) -> pd.DataFrame:
    """The paper's Tables 3 and 4: tiles against their translations, and those against real tiles of the target.

    `tiles` has `patient_id`, `label` and `target`; `before` and `after` have its measures, row for row.
    """
    before, after = (each.assign(patient_id=tiles.patient_id.to_numpy()) for each in (before, after))
    rows: list[dict[str, Any]] = []
    for (label, target), own in tiles.groupby(["label", "target"]).indices.items():
        translated = f"{label} made {target}", after.iloc[own]
        rows += _rows((label, before.iloc[own]), translated, by, is_paired=True)
        rows += _rows((target, before[(tiles.label == target).to_numpy()]), translated, by)
    return _table(rows)


def _rows(first: Group, second: Group, by: Unit, is_paired: bool = False) -> Iterator[dict[str, Any]]:
    if first[1].empty or second[1].empty:
        return
    for measure in (name for name in (*MEASURES, *FEATURES) if name in first[1]):
        known = [tiles[measure].notna().to_numpy() for _, tiles in (first, second)]
        if is_paired:
            known = [known[0] & known[1]] * 2
        values = [_values(tiles[rows], measure, by) for (_, tiles), rows in zip((first, second), known, strict=True)]
        test, run_test = _TESTS[measure in FEATURES, is_paired]
        row: dict[str, Any] = {"first": first[0], "second": second[0], "unit": by, "measure": measure, "test": test}
        for side, own in zip(("first", "second"), values, strict=True):
            summary = len(own), own.mean(), own.min(), own.max()
            row |= {f"{side}_{name}": value for name, value in zip(_SUMMARY, summary, strict=True)}
        yield row | run_test(*values)._asdict()


def _values(tiles: pd.DataFrame, measure: str, by: Unit) -> pd.Series:
    """A patient has the mean of their tiles' measures, and a feature that any of their tiles shows."""
    values = tiles[measure].astype(np.float64)
    return values.groupby(tiles.patient_id).agg("max" if measure in FEATURES else "mean") if by == "patient" else values


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.assign(p_holm=holm(table.p))
