"""A result of `predict`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ...core.errors import InputError
from ...core.notation import counted
from ...runs.results.provenance import find_run
from ...runs.run import Run
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Picture,
    Section,
    TableBlock,
    cautions,
    collapsed,
)
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

PREDICTIONS, FAILED = "predictions.csv", "failed.csv"

_MOST_MAPS, _MAP_WIDTH = 6, 520


class PredictFacts(TypedDict):
    """What `predict` records in the result's manifest."""

    model: str
    """The folder of the model."""
    title: str
    target: str | None
    horizon_days: float | None
    """For a survival model, the day to which the column `survival` refers."""
    tile_value: str
    """What the maps show: "attention" or "risk"."""
    distance_limit: float | None
    """A slide with a larger `distance` is unlike the training slides."""
    notes: list[str]


class PredictResult(AnalysisResult):
    """The predictions and heatmaps that `predict` wrote to the folder `path`."""

    @property
    def info(self) -> PredictFacts:
        """The model, the notes and the other facts in the manifest."""
        return cast(PredictFacts, self.facts)

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each slide, with its `prediction`, its probabilities or risk, and its `flags`."""
        table = self.table(PREDICTIONS, ["prediction", "flags"]).fillna({"flags": ""})
        has_classes = any(name.startswith("p_") for name in table.columns)
        return table if has_classes else table.astype({"prediction": float})

    @property
    def failed(self) -> pd.DataFrame:
        """A row for each slide that has no prediction, with the `reason`."""
        return self.table(FAILED, ["reason", "path"])

    @property
    def run(self) -> Run:
        """The run that holds the slides' features."""
        recorded = self.facts["runs"][0]
        if not (run := find_run(recorded, self.path)):
            raise InputError(f"the features in {recorded['absolute']} are gone; run `tilestream predict` again")
        return run

    @property
    def failure(self) -> str:
        count = len(self.failed)
        return f"{count} of the slides could not be predicted; see {self.path / FAILED}" if count else ""

    def summary(self) -> str:
        lines = [f"model: {self.info['title']}, from {self.info['model']}"]
        lines += [f"{slide}: {answer}" + (f" [{flags}]" if flags else "") for slide, answer, flags in self._answers()]
        lines += [f"{row.slide_id}: failed: {row.reason}" for row in self.failed.itertuples()]
        lines += [f"note: {note}" for note in self.info["notes"]]
        return "\n".join([*lines, f"wrote {self.path / PREDICTIONS}"])

    def section(self) -> Section:
        info, predictions, failed = self.info, self.predictions, self.failed
        trained_on, unlike = predictions.trained_on.sum(), predictions.unlike_training.sum()
        doubts = {
            "Slides that the model was trained on, whose predictions do not test it": trained_on,
            "Slides that are unlike the training slides, whose predictions may be wrong": unlike,
            "Slides that could not be predicted": len(failed),
        }
        answers = sorted(self._answers(), key=lambda answer: not answer[2])
        finding = (
            f"{info['title']} predicted {info['target'] or 'a class'} for {counted(len(answers), 'slide')}. "
            "These predictions were not compared with true values."
        )
        caption = f"The model is from {info['model']}. Flagged slides come first, and {PREDICTIONS} has every slide."
        blocks: list[Block] = [
            *(Caution(f"{text}: {count:,.0f}.", "serious") for text, count in doubts.items() if count),
            *cautions(info["notes"]),
            TableBlock(["Slide", "Prediction", "Flags"], answers, caption),
        ]
        if len(failed):
            table = TableBlock(["Slide", "Reason"], failed[["slide_id", "reason"]].to_numpy().tolist())
            blocks.append(Collapsed(f"Slides that could not be predicted ({len(failed):,})", [table]))
        maps = [
            Picture(self.path / name, f"{slide_id}: predicted {answer}", _MAP_WIDTH)
            for slide_id, answer, _ in answers[:_MOST_MAPS]
            if (name := f"maps/{slide_id}.jpg") in self.facts["files"]
        ]
        blocks += collapsed(f"Maps of {len(maps)} of the {len(answers):,} slides", maps)
        return Section("Predictions for new slides", finding, blocks)

    def _answers(self) -> list[tuple[str, str, str]]:
        return [
            (row["slide_id"], describe_answer(row, self.info["target"], self.info["horizon_days"]), row["flags"])
            for row in self.predictions.to_dict("records")
        ]


def describe_answer(row: Mapping[str, Any], target: str | None, horizon_days: float | None) -> str:
    """A row of predictions.csv in words."""
    prediction = row["prediction"]
    if horizon_days is not None:
        return f"risk {row['risk']:z.2f}, probability of no event by day {horizon_days:,.0f}: {row['survival']:.2f}"
    if isinstance(prediction, str):
        return f"{target or 'class'} = {prediction} (probability {row[f'p_{prediction}']:.2f})"
    return f"{target} = {prediction:z.4g}"
