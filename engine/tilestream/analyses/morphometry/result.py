"""Nuclei and rated features of the tiles that a classifier attends to."""

from pathlib import Path
from typing import Any

import pandas as pd

from ...runs.results.reader import Result
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Heading,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    with_interval,
)
from ..common.result import AnalysisResult
from .settings import FEATURES, TITLES

_SIDES = ("first", "second")
_LEVEL = 0.05


def section(result: Result) -> Section:
    facts, tiles, tables = result.facts, _measured(result), _comparisons(result)

    def tables_of(name: str, otherwise: str) -> list[Block]:
        return comparison_blocks(tables[tables.table == name]) or [Text(otherwise)]

    blocks: list[Block] = [Headline(_headline(tiles)), *map(Caution, facts["notes"])]
    if facts["settings"]["by"] == "tile":
        blocks.append(
            Caution("These tests count tiles. Tiles of one patient are alike, so the p values are too small.")
        )
    if facts["examples"]:
        no_errors = "No class has both correct and incorrect predictions among these patients."
        blocks += [
            Text(
                f"Nuclei were outlined automatically, in tiles {facts['side_um']:.0f} µm wide. Top tiles are those "
                "that the model weighed most: they show what it looks for, and would differ between its calls even if "
                "the tumours did not. Random tiles of all tested patients show whether the tumours differ too."
            ),
            Picture(result.path / "measures.png", "A dot is one patient's mean, and a line the mean of the patients."),
            *_examples(result),
            Heading("Top tiles of correctly predicted slides"),
            *tables_of("top", "Fewer than two classes have a correctly predicted slide in the best folds."),
            Heading("Random tiles of all tested patients"),
            *[Caution("These come from the whole tissue, not from tumour alone. Give `heatmap` the --annotations.")]
            * (facts["random_from"] != "annotations"),
            *tables_of("random", "Fewer than two classes have random tiles."),
            Heading("Correct against incorrect predictions"),
            Collapsed("In top tiles", tables_of("top errors", no_errors)),
            Collapsed("In random tiles", tables_of("random errors", no_errors)),
        ]
    if translated := comparison_blocks(tables[tables.table == "translated"]):
        blocks += [
            Heading("Translated tiles"),
            Collapsed("Against their originals, and against real tiles", translated),
        ]
    return Section(f"Morphometry: {facts['label']}", [*blocks, *_rating_blocks(result), *_reader_blocks(result)])


def summary(result: Result) -> str:
    """For the terminal."""
    tables, lines = _comparisons(result), ["; ".join(map(" ".join, _headline(_measured(result))))]
    for name in ("top", "random"):
        differing = tables.measure[(tables.table == name) & (tables.p_holm < _LEVEL)].unique()
        is_tested = tables.p[tables.table == name].notna().any()
        found = ", ".join(differing) or ("nothing" if is_tested else "too few patients to test")
        lines.append(f"  classes differ in {name} tiles (Holm p < {_LEVEL}): {found}")
    to_rate = [f"give raters {result.path / 'rating'} and nothing else; their sheets come back as --ratings"]
    to_rate *= "raters" not in result.facts
    return "\n".join([*lines, *result.facts["notes"], *to_rate, f"wrote {result.path}"])


def comparison_blocks(table: pd.DataFrame) -> list[Block]:
    """A table for each two groups of a table from jobs/morphometry/compare.py."""
    blocks: list[Block] = []
    for (first, second, unit), own in table.groupby([*_SIDES, "unit"], sort=False):
        sizes = [own[f"{side}_n"].max() for side in _SIDES]
        groups = [
            f"{name} ({size:,} {unit}{'s' * int(size != 1)})" for name, size in zip((first, second), sizes, strict=True)
        ]
        header = "", *groups, "Difference (95% interval)", "Test", "p", "p, Holm"
        rated = f"; for a rated feature, the {unit}s in which it was seen" * bool(own.measure.isin(FEATURES).any())
        caption = f"Mean (range) of {unit}s{rated}. The difference is the second group less the first."
        blocks.append(TableBlock(header, [_cells(row) for row in own.to_dict("records")], caption))
    return blocks


def _measured(result: Result) -> pd.DataFrame:
    """Real tiles only."""
    return result.table("tiles.csv").dropna(subset="count").query("role in ('top', 'random')")


def _comparisons(result: Result) -> pd.DataFrame:
    return result.table("comparisons.csv", _SIDES)


def _headline(tiles: pd.DataFrame) -> list[tuple[str, str]]:
    pictures = tiles.drop_duplicates("picture")
    counts = {"patients": tiles.patient_id.nunique(), "tiles": len(pictures), "nuclei": pictures["count"].sum()}
    return [(f"{count:,.0f}", name) for name, count in counts.items()]


def _examples(result: Result) -> list[Block]:
    strips: list[Block] = [
        Picture(result.path / each["file"], f"{each['tiles']}, {each['class']}", 200 * each["count"])
        for each in result.facts["examples"]
    ]
    return [Collapsed("The outlines, in one tile each of a few patients", strips)]


def _cells(row: dict[str, Any]) -> list[object]:
    if row["measure"] in FEATURES:
        shares = ((row[f"{side}_n"], row[f"{side}_mean"]) for side in _SIDES)
        groups = [f"{n * share:.0f} of {n} ({share:.0%})" if n else None for n, share in shares]
        difference = None if pd.isna(row["difference"]) else f"{100 * row['difference']:+.0f} points"
    else:
        digits = 3 if row["measure"] == "circularity" else 1
        groups = [_spanned(digits, *(row[f"{side}_{name}"] for name in ("mean", "min", "max"))) for side in _SIDES]
        difference = _spanned(digits, row["difference"], row["low"], row["high"])
    test = row["test"].replace(" ", "\N{NO-BREAK SPACE}")
    return [_title(row["measure"]), *groups, difference, test, _p(row["p"]), _p(row["p_holm"])]


def _title(measure: str) -> str:
    return TITLES.get(measure) or measure.replace("_", " ").capitalize()


def _spanned(digits: int, *values: float | None) -> str:
    value, *span = (None if pd.isna(each) else each for each in values)
    return with_interval(value, span, digits)


def _p(value: float) -> str | None:
    return None if pd.isna(value) else "<\N{NO-BREAK SPACE}0.001" if value < 0.001 else f"{value:.3f}"


def _rating_blocks(result: Result) -> list[Block]:
    if "raters" not in result.facts:
        waiting = "Bridges, halos, nucleoli, keratin pearls and necrosis await a pathologist's blinded rating."
        where = f"The sheet is in {result.path.name}/rating. Raters must not see this report, which shows its tiles."
        return [Heading("Ratings"), Text(f"{waiting} {where}")]
    raters, agreement = result.facts["raters"], result.table("agreement.csv")
    blocks: list[Block] = [
        Heading("Ratings"),
        Text(
            f"{raters} rater{'s' * (raters > 1)} saw the tiles in shuffled order, under meaningless names. A tile has "
            "a feature if most of its raters saw it, and a patient has it if any of their tiles does."
        ),
    ]
    rows = [[_title(feature), *rest] for feature, *rest in agreement.itertuples(index=False)]
    header = "", "Tiles with several raters", "Ties, left out", "Pairs that agree", "Fleiss's kappa"
    return blocks + [TableBlock(header, rows, "Agreement between raters.")] * bool(rows)


def _reader_blocks(result: Result) -> list[Block]:
    if not result.facts["settings"]["readers"]:
        return []
    readers, scores = result.table("readers.csv", ("reader",)), ("accuracy", "sensitivity", "specificity")

    def pairs(row: dict[str, Any]) -> list[str]:
        return [" / ".join(_spanned(2, row[f"{who}_{name}"], None) for who in ("reader", "model")) for name in scores]

    rows: list[list[object]] = [
        [Path(row["reader"]).name, row["patients"], *pairs(row), _p(row["p"]), _p(row["p_holm"])]
        for row in readers.to_dict("records")
    ]
    rows += [["Mean", None, *pairs(readers.mean(numeric_only=True).to_dict()), None, None]] * (len(readers) > 1)
    caption = "Reader / model, on the patients whom that reader called. McNemar's test compares who was right."
    header = "Reader", "Patients", *map(str.capitalize, scores), "p", "p, Holm"
    return [Heading("The model against readers"), TableBlock(header, rows, caption)]


class MorphometryResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
