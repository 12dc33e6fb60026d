"""The result of `evaluate`."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, cast

import pandas as pd

from ...core.notation import with_interval
from ...core.terminal import format_table
from ...runs.results.reader import Result

KIND = "evaluate"

_TITLES = {"linear": "linear probe", "knn": "kNN", "robustness": "robustness index"}


class Scores(TypedDict):
    """The balanced accuracy of each probe and the robustness index, each with its 95% confidence interval."""

    linear: float
    linear_interval: list[float]
    knn: float
    knn_interval: list[float]
    robustness: NotRequired[float | None]
    robustness_interval: NotRequired[list[float | None]]


class EncoderScores(Scores):
    name: str
    linear_recall: dict[str, float]
    knn_recall: dict[str, float]
    model: dict[str, Any]


class ScoreDifference(Scores):
    """The scores of `encoder` minus those of `baseline`."""

    encoder: str
    baseline: str


class EvaluationMetrics(TypedDict):
    encoders: list[EncoderScores]
    differences: list[ScoreDifference]
    tiles: int
    classes: dict[str, int]
    split_by: str
    groups: int
    sites: int
    folds: int
    neighbours: int
    left_out: int
    failed: int
    notes: list[str]


class EvaluationResult(Result):
    """A comparison of encoders on labelled tiles."""

    @property
    def metrics(self) -> EvaluationMetrics:
        """The content of metrics.json."""
        return cast(EvaluationMetrics, self.json("metrics.json"))

    @property
    def encoders(self) -> list[EncoderScores]:
        """The `name`, `linear` and `knn` of each encoder, in the order given, with intervals and further metrics."""
        return self.metrics["encoders"]

    @property
    def differences(self) -> list[ScoreDifference]:
        """For each pair of encoders, the scores of the later one minus those of the earlier one."""
        return self.metrics["differences"]

    @property
    def predictions(self) -> pd.DataFrame:
        """Each tile with its label and fold. `linear_0` and `knn_0` are the classes predicted for the first encoder."""
        predicted = (f"{probe}_{number}" for number in range(len(self.encoders)) for probe in ("linear", "knn"))
        return self.table("predictions.csv", ["path", "site", "label", *predicted])

    @property
    def left_out(self) -> pd.DataFrame:
        """The `name`, `reason` and `detail` of each file, row or slide that was not used."""
        return self.table("left-out.csv", ["name", "reason", "detail"])

    @property
    def failure(self) -> str:
        failed = self.metrics["failed"]
        return (
            f"{failed:,} of the images or slides could not be read; see {self.path / 'left-out.csv'}" if failed else ""
        )

    def score_rows(self) -> list[dict[str, str]]:
        """The scores as text, with one row for each encoder."""
        return [{"encoder": each["name"]} | _formatted(each, signed=False) for each in self.encoders]

    def difference_rows(self) -> list[dict[str, str]]:
        """The differences from the first encoder as text."""
        first = self.encoders[0]["name"]
        chosen = (each for each in self.differences if each["baseline"] == first)
        return [{f"difference from {first}": each["encoder"]} | _formatted(each, signed=True) for each in chosen]

    def summary(self) -> str:
        """The text that the command prints."""
        tables = [format_table(rows) for rows in (self.score_rows(), self.difference_rows()) if rows]
        end = f"The probes' scores are balanced accuracies; see {self.path}"
        return "\n\n".join([describe_tiles(self.metrics), *tables, end])


def describe_split(facts: Mapping[str, Any]) -> str:
    unit = facts["split_by"]
    groups = "" if unit == "image" else f" from {facts['groups']:,} {unit}s"
    return f"{facts['tiles']:,} tiles of {len(facts['classes'])} classes{groups}, in {facts['folds']} folds by {unit}."


def describe_tiles(facts: Mapping[str, Any]) -> str:
    return "\n".join([describe_split(facts), *(f"note: {note}" for note in facts["notes"])])


def _formatted(scores: Mapping[str, Any], signed: bool) -> dict[str, str]:
    names = filter(scores.__contains__, _TITLES)
    return {_TITLES[name]: with_interval(scores[name], scores[f"{name}_interval"], 3, signed) for name in names}
