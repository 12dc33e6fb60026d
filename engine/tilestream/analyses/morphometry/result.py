"""The result of `morphometry`."""

from pathlib import Path
from typing import NotRequired, TypedDict, cast

import pandas as pd

from ..common.blocks import Block, Caution, Collapsed, Heading, Headline, Picture, Section, TableBlock, Text
from ..common.nuclei import Unit
from ..common.nuclei.compare import comparison_blocks, format_p, measure_title
from ..common.result import AnalysisResult

READER_METRICS = ("accuracy", "sensitivity", "specificity")

_SIGNIFICANCE_LEVEL = 0.05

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
        blocks: list[Block] = [Headline(self._headline())]
        blocks += map(Caution, facts["notes"])
        if self._settings["by"] == "tile":
            blocks.append(
                Caution("These tests count tiles. Tiles of one patient are alike, so the p values are too small.")
            )
        if facts["examples"]:
            blocks += self._nuclei_blocks(comparisons)
        if translated := comparison_blocks(comparisons[comparisons.table == "translated"]):
            blocks.append(Heading("Translated tiles"))
            blocks.append(Collapsed("Compared with their originals and with real tiles", translated))
        return Section(f"Morphometry: {facts['label']}", blocks + self._rating_blocks() + self._reader_blocks())

    def _headline(self) -> list[tuple[str, str]]:
        real = self.tiles.dropna(subset="count").query("role in ('top', 'random')")
        distinct = real.drop_duplicates("picture")
        counts = {"patients": real.patient_id.nunique(), "tiles": len(distinct), "nuclei": distinct["count"].sum()}
        return [(f"{count:,.0f}", name) for name, count in counts.items()]

    def _nuclei_blocks(self, comparisons: pd.DataFrame) -> list[Block]:
        def tables(name: str, if_empty: str) -> list[Block]:
            return comparison_blocks(comparisons[comparisons.table == name]) or [Text(if_empty)]

        facts = self.info
        examples = [
            Picture(self.path / strip["file"], f"{strip['tiles']}, {strip['class']}", 200 * strip["count"])
            for strip in facts["examples"]
        ]
        blocks: list[Block] = [
            Text(
                f"Nuclei were outlined automatically, in tiles {facts['side_um']:.0f} µm wide. Top tiles are those "
                "with the most attention, so they show what the model looks for. They would differ between the "
                "predicted classes even if the tumours did not. Random tiles show whether the tumours differ too."
            ),
            Picture(self.path / "measures.png", "A dot is one patient's mean, and a line is the mean over patients."),
            Collapsed("Examples of the outlines, with one tile for each of a few patients", examples),
            Heading("Top tiles of correctly predicted slides"),
        ]
        blocks += tables("top", "Fewer than two classes have a correctly predicted slide in the best folds.")
        blocks.append(Heading("Random tiles of all tested patients"))
        if facts["random_from"] != "annotations":
            blocks.append(
                Caution("These tiles come from the whole tissue. To sample only tumour, run `heatmap --annotations`.")
            )
        blocks += tables("random", "Fewer than two classes have random tiles.")
        no_errors = "No class has both correct and incorrect predictions among these patients."
        blocks += [
            Heading("Correct compared with incorrect predictions"),
            Collapsed("In top tiles", tables("top errors", no_errors)),
            Collapsed("In random tiles", tables("random errors", no_errors)),
        ]
        return blocks

    def _rating_blocks(self) -> list[Block]:
        if (agreement := self.agreement) is None:
            text = (
                "No pathologist has rated bridges, halos, nucleoli, keratin pearls and necrosis yet. The blinded "
                f"sheet is in {self.path.name}/rating. Raters must not see this report, because it shows the tiles."
            )
            return [Heading("Ratings"), Text(text)]
        raters = "One rater" if self.info["raters"] == 1 else f"{self.info['raters']} raters"
        blocks: list[Block] = [
            Heading("Ratings"),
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
