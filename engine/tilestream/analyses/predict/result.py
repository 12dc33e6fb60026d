"""A result of `predict`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ...core.errors import InputError
from ...runs.results.provenance import find_run
from ...runs.run import Run
from ..common.blocks import Block, Caution, Collapsed, Picture, Section, TableBlock, Text
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

PREDICTIONS, FAILED = "predictions.csv", "failed.csv"

_MOST_ROWS, _MOST_MAPS, _MAP_WIDTH = 200, 6, 520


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
        cautions = {
            "Slides that the model was trained on, whose predictions do not test it": predictions.trained_on,
            "Slides that are unlike the training slides, whose predictions may be wrong": predictions.unlike_training,
        }
        answers = sorted(self._answers(), key=lambda answer: not answer[2])
        more = f"The first {_MOST_ROWS} slides of {PREDICTIONS}, flagged first." if len(answers) > _MOST_ROWS else ""
        blocks: list[Block] = [
            Text(f"The model is {info['title']}, from {info['model']}. Slides predicted: {len(answers):,}."),
            *(Caution(f"{text}: {flagged.sum():,}.") for text, flagged in cautions.items() if flagged.any()),
            *map(Caution, info["notes"]),
            TableBlock(["Slide", "Prediction", "Flags"], answers[:_MOST_ROWS], more),
        ]
        if len(failed):
            table = TableBlock(["Slide", "Reason"], failed[["slide_id", "reason"]].to_numpy().tolist()[:_MOST_ROWS])
            blocks.append(Collapsed(f"Slides that could not be predicted ({len(failed):,})", [table]))
        for slide_id in predictions.slide_id[:_MOST_MAPS]:
            if (path := self.path / f"maps/{slide_id}.jpg").exists():
                blocks.append(Picture(path, slide_id, _MAP_WIDTH))
        return Section("Predictions for new slides", blocks)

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
