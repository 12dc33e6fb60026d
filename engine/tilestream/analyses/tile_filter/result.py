"""The result of `filter`: the types of its files, its summary for the terminal, and its section of the report."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ...core.notation import counted, with_interval
from ...tiling.regions.tile_lists import StoredTileScores
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Headline,
    Legend,
    Picture,
    Section,
    TableBlock,
    Tile,
    Tiles,
    cautions,
    collapsed,
    input_notes,
    method_block,
)
from ..common.figures import palette, read_sheet
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray


class FilterMetrics(TypedDict, total=False):
    """The contents of metrics.json."""

    tiles: int
    kept: int
    slides: int
    failed_slides: int
    fitted_patients: int
    patients: int
    """The number of held-out patients. If it is 0, `auc` is None and the keys after it are missing."""
    auc: float | None
    auc_interval: Sequence[float | None]
    auc_of_means: float
    auc_of_means_interval: Sequence[float | None]
    sensitivity: float
    sensitivity_interval: Sequence[float | None]
    specificity: float
    specificity_interval: Sequence[float | None]
    by_slide_labels: bool


class FilterTrainingSet(TypedDict):
    patients: list[str]
    slides: list[str]


class FilterFacts(TypedDict, total=False):
    """The keys of the manifest that `filter` writes or reads."""

    settings: dict[str, Any]
    run: str
    splits: str | None
    arch: str | None
    threshold: float
    fitted_on: FilterTrainingSet
    maps: list[str]
    notes: list[str]
    table_notes: list[str]
    label_notes: list[str]


_SLIDE_LABELS_NOTE = (
    "Every tile of a tumour slide counts as tumour here, including its stroma. So even a perfect filter has an AUC of "
    "tiles below 1, and the AUC of the patients' mean scores is the fairer measure. Check the maps too."
)
_MAX_SLIDE_ROWS = 50


class FilterResult(AnalysisResult):
    """What `filter` returns. Pass it as `keep` to use only the tiles that it keeps."""

    @cached_property
    def metrics(self) -> FilterMetrics:
        """The numbers of tiles, and the AUC, sensitivity and specificity on the held-out patients."""
        return cast(FilterMetrics, self.json("metrics.json"))

    @property
    def slides(self) -> pd.DataFrame:
        """One row for each slide: its tiles, its kept tiles, its labels, and why it was not used."""
        return self.table("slides.csv", ["labels", "part", "reason"])

    @property
    def patients(self) -> pd.DataFrame:
        """The AUC within each held-out patient. The table exists only if `metrics["patients"]` is above 0."""
        return self.table("patients.csv")

    @property
    def failure(self) -> str:
        failed = self.metrics["failed_slides"]
        return f"{failed} slides could not be scored; see {self.path / 'slides.csv'}" if failed else ""

    @property
    def _facts(self) -> FilterFacts:
        return cast(FilterFacts, self.facts)

    def summary(self) -> str:
        metrics, lines = self.metrics, input_notes(self)
        lines.append(f"kept {metrics['kept']:,} of {metrics['tiles']:,} tiles on {metrics['slides']:,} slides")
        if metrics["patients"]:
            lines.append(f"fitted on {metrics['fitted_patients']:,} patients, and tested on {metrics['patients']:,}:")
            lines += [f"  {value} {name}" for value, name in self._test_metrics()]
        lines += [f"note: {note}" for note in self._notes()]
        return "\n".join([*lines, f"use it as --keep {self.path}"])

    def section(self) -> Section:
        facts, metrics = self._facts, self.metrics
        model = f"A fine-tuned {facts['arch']}" if facts["arch"] else "A linear classifier on the tiles' features"
        method = (
            f"{model} was trained on {metrics['fitted_patients']:,} patients to tell tumour from other tissue. It "
            f"keeps the tiles that score {facts['threshold']:g} or more. Its metrics come from patients that it has "
            "not seen, who all have the same weight. The confidence intervals come from resampling patients."
        )
        blocks = cautions(facts["notes"])
        if metrics["patients"]:
            blocks.insert(0, Headline(self._test_metrics()))
        if metrics.get("by_slide_labels"):
            blocks.append(Caution(_SLIDE_LABELS_NOTE, "general"))
        maps = [
            Picture(self.path / f"maps/{number}.jpg", slide, 168, most_pixels=1000)
            for number, slide in enumerate(facts["maps"])
        ]
        dropped, kept = palette(2).tolist()
        legend: dict[str, Sequence[int]] = {"Kept": kept, "Dropped": dropped}
        if facts["settings"]["annotations"]:
            legend["Outline of the tiles annotated as tumour"] = (0, 0, 0)
        blocks += [Legend(legend), *maps, *collapsed("Tiles with high, borderline and low scores", self._examples())]
        if metrics["patients"]:
            caption = "The tiles that each threshold would keep."
            blocks.append(Collapsed("ROC curve", [Picture(self.path / "roc.png", caption, 400)]))
        blocks += [self._slides_with_least_kept(), method_block(self, method)]
        return Section("Tumour filter", self._finding(), blocks)

    def _finding(self) -> str:
        metrics = self.metrics
        kept = (
            f"The filter keeps {metrics['kept'] / max(1, metrics['tiles']):.0%} of {metrics['tiles']:,} tiles as tumour"
        )
        if not metrics["patients"]:
            return f"{kept}. It was not tested on these slides."
        return (
            f"{kept}. In {counted(metrics['patients'], 'unseen patient')}, the AUC of tiles is "
            f"{with_interval(metrics['auc'], metrics['auc_interval'], 3)}."
        )

    def _examples(self) -> list[Block]:
        """The columns of examples.jpg are in the order of the maps."""
        if "examples.jpg" not in self.facts["files"]:
            return []
        titles = "The highest score of each slide", "The score nearest to the threshold", "The lowest score"
        sheet, stored = read_sheet(self.path / "examples.jpg", rows=len(titles)), StoredTileScores(self.path)
        rows = [list[Tile]() for _ in titles]
        for column, slide_id in enumerate(self._facts["maps"]):
            scores = stored.of(slide_id).rows
            chosen = scores[example_rows(scores["score"], self._facts["threshold"])]
            for tiles, images, tile in zip(rows, sheet, chosen, strict=True):
                note = f"score {tile['score']:.2f}, {'kept' if tile['keep'] else 'dropped'}"
                tiles.append(self._tile(images[column], slide_id, int(tile["x"]), int(tile["y"]), note))
        return list(map(Tiles, rows, titles))

    def _test_metrics(self) -> list[tuple[str, str]]:
        metrics = self.metrics
        rows = [
            (metrics["auc"], metrics["auc_interval"], "AUC of tiles"),
            (metrics["auc_of_means"], metrics["auc_of_means_interval"], "AUC of patients' mean scores"),
            (metrics["sensitivity"], metrics["sensitivity_interval"], "fraction of tumour tiles kept"),
            (metrics["specificity"], metrics["specificity_interval"], "fraction of normal tiles dropped"),
        ]
        return [(with_interval(value, interval, 3), name) for value, interval, name in rows]

    def _notes(self) -> list[str]:
        notes = self._facts["notes"]
        return [*notes, _SLIDE_LABELS_NOTE] if self.metrics.get("by_slide_labels") else notes

    def _slides_with_least_kept(self) -> Collapsed:
        slides = self.slides.query("labels != 'normal' and status != 'rejected'")
        slides = slides.assign(fraction=slides.kept / slides.tiles.clip(lower=1)).nsmallest(_MAX_SLIDE_ROWS, "fraction")
        rows = [[row.slide_id, row.tiles, row.kept, f"{row.fraction:.0%}", row.reason] for row in slides.itertuples()]
        table = TableBlock(["Slide", "Tiles", "Kept", "Fraction kept", "Note"], rows)
        return Collapsed("The slides with the smallest fraction of kept tiles", [table])


def example_rows(scores: NDArray[Any], threshold: float) -> list[int]:
    """The tiles in a slide's column of examples.jpg: the highest score, that nearest the threshold, and the lowest."""
    scores = scores.astype(float)
    return [int(scores.argmax()), int(abs(scores - threshold).argmin()), int(scores.argmin())]
