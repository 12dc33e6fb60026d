"""Which tiles the tumour filter keeps, and how well it tells them."""

from typing import Any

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
    input_notes,
    with_interval,
)
from ..common.result import AnalysisResult

_MEASURES = {
    "auc": "AUC of tiles",
    "auc_of_means": "AUC of patients' mean scores",
    "sensitivity": "share of tumour tiles kept",
    "specificity": "share of normal tiles dropped",
}
_WEAK_LABELS = (
    "Every tile of a tumour slide counts as tumour here, its stroma too. So a perfect filter falls short on tiles, "
    "and the patients' mean scores are the fairer measure. Look at the maps."
)
_MOST_ROWS = 50


def summary(result: Result) -> str:
    """For the terminal."""
    metrics = result.json("metrics.json")
    lines = input_notes(result)
    lines.append(f"kept {metrics['kept']:,} of {metrics['tiles']:,} tiles on {metrics['slides']:,} slides")
    if metrics["patients"]:
        lines.append(f"fitted on {metrics['fitted_patients']:,} patients; on {metrics['patients']:,} others:")
        lines += [f"  {value} {name}" for value, name in _figures(metrics)]
    return "\n".join([*lines, *(f"note: {note}" for note in _notes(result)), f"use it as --keep {result.path}"])


def section(result: Result) -> Section:
    facts, metrics = result.facts, result.json("metrics.json")
    model = f"A fine-tuned {facts['arch']}" if facts["arch"] else "A linear classifier on the tiles' features"
    blocks: list[Block] = [
        Text(
            f"{model} learnt from {metrics['fitted_patients']:,} patients to tell tumour from other tissue. It keeps "
            f"the tiles that it scores {facts['threshold']:g} or more: {metrics['kept']:,} of {metrics['tiles']:,} "
            f"({metrics['kept'] / max(1, metrics['tiles']):.0%}), on {metrics['slides']:,} slides."
        ),
        *map(Text, input_notes(result)),
        *map(Caution, _notes(result)),
    ]
    if metrics["patients"]:
        blocks += [
            Heading(f"On {metrics['patients']:,} patients that it has not seen"),
            Headline(_figures(metrics)),
            Text(
                "Each patient counts once, however many tiles they have. 95% intervals come from resampling patients."
            ),
            Picture(result.path / "roc.png", "What each threshold would keep.", 380),
        ]
    if (examples := result.path / "examples.jpg").exists():
        caption = "A column for each slide: its highest score, the one nearest the threshold, and its lowest."
        blocks += [Heading("Tiles"), Picture(examples, f"{caption} Orange is kept, and blue is dropped.", 900)]
    outlines = " Black lines enclose tiles annotated as tumour." if facts["settings"]["annotations"] else ""
    blocks += [Heading("Slides"), Text(f"Orange is kept, and blue is dropped.{outlines}")]
    blocks += [Picture(result.path / f"maps/{number}.jpg", slide, 300) for number, slide in enumerate(facts["maps"])]
    return Section("Tumour filter", [*blocks, _least_kept(result)])


def _figures(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    return [(with_interval(metrics[key], metrics[f"{key}_interval"], 3), name) for key, name in _MEASURES.items()]


def _notes(result: Result) -> list[str]:
    return result.facts["notes"] + [_WEAK_LABELS] * result.json("metrics.json").get("by_slide_labels", False)


def _least_kept(result: Result) -> Collapsed:
    slides = result.table("slides.csv", ["labels", "reason"]).query("labels != 'normal'")
    slides = slides.assign(share=slides.kept / slides.tiles.clip(lower=1)).nsmallest(_MOST_ROWS, "share")
    rows = [[each.slide_id, each.tiles, each.kept, f"{each.share:.0%}", each.reason] for each in slides.itertuples()]
    return Collapsed("The slides that keep least", [TableBlock(["slide", "tiles", "kept", "share", "remark"], rows)])


class FilterResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)

    @property
    def failure(self) -> str:
        failed = self.json("metrics.json")["failed_slides"]
        return f"{failed} slides failed; see {self.path}" if failed else ""
