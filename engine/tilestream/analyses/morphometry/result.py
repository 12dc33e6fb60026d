"""The result of `morphometry`."""

from pathlib import Path
from typing import NotRequired, TypedDict, cast

import pandas as pd

from ...core.notation import counted, with_interval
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
    Tile,
    Tiles,
    cautions,
    collapsed,
)
from ..common.nuclei import Unit
from ..common.nuclei.compare import comparison_blocks, format_p, measure_title
from ..common.result import AnalysisResult

READER_METRICS = ("accuracy", "sensitivity", "specificity")

_SIGNIFICANCE_LEVEL = 0.05
_EXAMPLES = 4

ExampleStrip = TypedDict("ExampleStrip", {"tiles": str, "class": str, "file": str, "count": int})


class MorphometryFacts(TypedDict):
    """What `morphometry` adds to the manifest."""

    classes: list[str]
    label: str | None
    random_from: str
    notes: list[str]
    side_um: float | None
    examples: list[ExampleStrip]
    raters: NotRequired[int]


class _StoredSettings(TypedDict):
    by: Unit
    readers: list[str] | None


class MorphometryResult(AnalysisResult):
    """The nuclear measures and the rated features of the tiles that a classifier attends to."""

    @property
    def info(self) -> MorphometryFacts:
        """The label, the classes, the notes and the other facts in the manifest."""
        return cast(MorphometryFacts, self.facts)

    @property
    def tiles(self) -> pd.DataFrame:
        """A row for each tile, with its position, patient, measures and ratings. Raters must not see it."""
        return self.table("tiles.csv", ("label", "target"))

    @property
    def comparisons(self) -> pd.DataFrame:
        """A row for each test, with the two groups' sizes and means, their difference, `p` and `p_holm`."""
        return self.table("comparisons.csv", ("first", "second"))

    @property
    def agreement(self) -> pd.DataFrame | None:
        """The agreement between raters on each feature, or None if no ratings were given."""
        return self.table("agreement.csv") if "raters" in self.info else None

    @property
    def readers(self) -> pd.DataFrame | None:
        """The metrics of each reader and of the model on the same patients, or None if no readers were given."""
        return self.table("readers.csv", ("reader",)) if self._settings["readers"] else None

    @property
    def _settings(self) -> _StoredSettings:
        return self.facts["settings"]

    def summary(self) -> str:
        comparisons = self.comparisons
        lines = ["; ".join(f"{count} {name}" for count, name in self._headline())]
        for name in ("top", "random"):
            tests = comparisons[comparisons.table == name]
            differing = ", ".join(tests.measure[tests.p_holm < _SIGNIFICANCE_LEVEL].unique()) or "none"
            outcome = differing if tests.p.notna().any() else "too few patients to test"
            lines.append(f"  differences between classes in {name} tiles (Holm p < {_SIGNIFICANCE_LEVEL}): {outcome}")
        lines += [f"note: {note}" for note in self.info["notes"]]
        if "raters" not in self.info:
            lines.append(f"give raters only the folder {self.path / 'rating'}, and pass their sheets as --ratings")
        lines.append(f"wrote {self.path}")
        return "\n".join(lines)

    def section(self) -> Section:
        facts, comparisons = self.info, self.comparisons
        blocks: list[Block] = [Headline(self._headline()), *cautions(facts["notes"])]
        if self._settings["by"] == "tile":
            warning = "These tests count tiles. Tiles of one patient are alike, so the p values are too small."
            blocks.append(Caution(warning, "serious"))
        if facts["examples"]:
            blocks += self._nuclei_blocks(comparisons)
        translated = comparison_blocks(comparisons[comparisons.table == "translated"])
        blocks += collapsed("Translated tiles, compared with their originals and with real tiles", translated)
        blocks += [Collapsed("Ratings", self._rating_blocks()), *self._reader_blocks()]
        return Section(f"Morphometry: {facts['label']}", self._finding(comparisons), blocks)

    def _finding(self, comparisons: pd.DataFrame) -> str:
        """Only random tiles count, because top tiles would differ between the classes even if the tumours did not."""
        tests = comparisons[comparisons.table == "random"].dropna(subset="p")
        if tests.empty:
            return "The classes were not compared, because too few patients have measured tiles."
        differing = tests[tests.p_holm < _SIGNIFICANCE_LEVEL]
        finding = (
            f"In random tiles, {len(differing)} of {counted(len(tests), 'test')} found a difference between the "
            f"classes (Holm p < {_SIGNIFICANCE_LEVEL})."
        )
        if (clear := differing.dropna(subset="low")).empty:
            return finding
        row = clear.loc[clear.p.idxmin()]
        difference = with_interval(row.difference, (row.low, row.high), 3 if row.measure == "circularity" else 1, True)
        measure = measure_title(row.measure)
        return f'{finding} The clearest is "{measure}", where {row["second"]} minus {row["first"]} is {difference}.'

    def _headline(self) -> list[tuple[str, str]]:
        real = self.tiles.dropna(subset="count").query("role in ('top', 'random')")
        distinct = real.drop_duplicates("picture")
        counts = {"patients": real.patient_id.nunique(), "tiles": len(distinct), "nuclei": distinct["count"].sum()}
        return [(f"{count:,.0f}", name) for name, count in counts.items()]

    def _nuclei_blocks(self, comparisons: pd.DataFrame) -> list[Block]:
        def tables(name: str, if_empty: str) -> list[Block]:
            return comparison_blocks(comparisons[comparisons.table == name]) or [Text(if_empty)]

        facts = self.info
        blocks: list[Block] = [
            Text(
                f"Nuclei were outlined automatically, in tiles {facts['side_um']:.0f} µm wide. Top tiles are those "
                "with the most attention, so they show what the model looks for. They would differ between the "
                "predicted classes even if the tumours did not. Random tiles show whether the tumours differ too."
            ),
            Picture(self.path / "measures.png", "A dot is one patient's mean, and a line is the mean over patients."),
            Collapsed("Examples of the outlines, with one tile for each of a few patients", self._examples()),
        ]
        if facts["random_from"] != "annotations":
            remedy = "To sample only tumour, run `heatmap --annotations`."
            blocks.append(Caution(f"The random tiles come from the whole tissue. {remedy}"))
        no_top = "Fewer than two classes have a correctly predicted slide in the best folds."
        no_errors = "No class has both correct and incorrect predictions among these patients."
        errors = [Heading("In top tiles"), *tables("top errors", no_errors)]
        errors += [Heading("In random tiles"), *tables("random errors", no_errors)]
        return [
            *blocks,
            Collapsed("Random tiles of all tested patients", tables("random", "Fewer than two classes have them.")),
            Collapsed("Top tiles of correctly predicted slides", tables("top", no_top)),
            Collapsed("Correct compared with incorrect predictions", errors),
        ]

    def _examples(self) -> list[Block]:
        """The tiles are chosen by their blinded names, so without bias."""
        measured = self.tiles.dropna(subset="count").sort_values("picture")
        sets = {"Top tiles": "role == 'top' and correct == 1", "Random tiles": "role == 'random'"}
        blocks: list[Block] = []
        for title, condition in sets.items():
            for name, rows in measured.query(condition).groupby("label"):
                tiles = [
                    Tile(self.path / f"overlays/{row.picture}.jpg", (row.slide_id, row.x, row.y), row.side_um)
                    for row in rows.drop_duplicates("patient_id").head(_EXAMPLES).itertuples()
                ]
                blocks.append(Tiles(tiles, f"{title}, {name}"))
        return blocks

    def _rating_blocks(self) -> list[Block]:
        if (agreement := self.agreement) is None:
            text = (
                "No pathologist has rated bridges, halos, nucleoli, keratin pearls and necrosis yet. The blinded "
                f"sheet is in {self.path.name}/rating. Raters must not see this report, because it shows the tiles."
            )
            return [Text(text)]
        raters = "One rater" if self.info["raters"] == 1 else f"{self.info['raters']} raters"
        blocks: list[Block] = [
            Text(
                f"{raters} saw the tiles in shuffled order, under meaningless names. A tile has a feature if most of "
                "its raters saw it, and a patient has the feature if any of their tiles has it."
            ),
        ]
        if len(agreement):
            header = "", "Tiles with several raters", "Ties, left out", "Pairs that agree", "Fleiss's kappa"
            rows = list(agreement.assign(feature=agreement.feature.map(measure_title)).itertuples(index=False))
            blocks.append(TableBlock(header, rows, "Agreement between raters."))
        return blocks

    def _reader_blocks(self) -> list[Block]:
        if (readers := self.readers) is None:
            return []
        rows: list[list[object]] = [
            [Path(row.reader).name, row.patients, *_reader_and_model(row), format_p(row.p), format_p(row.p_holm)]
            for _, row in readers.iterrows()
        ]
        if len(readers) > 1:
            rows.append(["Mean", None, *_reader_and_model(readers.mean(numeric_only=True)), None, None])
        header = "Reader", "Patients", *map(str.capitalize, READER_METRICS), "p", "p, Holm"
        caption = (
            "Each cell shows reader / model, on the patients whom that reader classified. "
            "McNemar's test compares their accuracy."
        )
        return [Heading("The model compared with readers"), TableBlock(header, rows, caption)]


def _reader_and_model(row: pd.Series) -> list[str]:
    def formatted(column: str) -> str:
        return "-" if pd.isna(row[column]) else f"{row[column]:.2f}"

    return [f"{formatted(f'reader_{name}')} / {formatted(f'model_{name}')}" for name in READER_METRICS]
