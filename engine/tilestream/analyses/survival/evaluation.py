"""Test patients' predictions become metrics, tables and charts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import InputError
from ...runs.results.reader import Result
from ...runs.results.writer import Draft
from ..common.confounders import Strings
from .charts import draw_curves, draw_models
from .fold_metrics import Judge, Prediction, Scores, first_tests, risk_halves
from .patients import Patients
from .settings import CLUSTERS, STAGE, CoxSettings
from .statistics import Outcomes, log_rank

HALVES = ("Lower risk", "Higher risk")


@dataclass(frozen=True)
class Entry:
    """A row of the paper's Table 1."""

    title: str
    prediction: Prediction
    scores: Scores


@dataclass(frozen=True)
class Evaluation:
    patients: Patients
    in_days: Outcomes
    judge: Judge
    settings: CoxSettings

    def entry(self, title: str, prediction: Prediction, factor: float | None = None) -> Entry:
        return Entry(title, prediction, self.judge.scores(prediction, factor))

    def earlier(self, result: Result) -> Entry:
        """The clusters of another result on the same patients and splits."""
        if "trained_in" in result.facts:
            raise InputError(f"{result.path} holds a stored model's scores; give --against a result with splits")
        metrics, rows = result.json("metrics.json"), result.table("predictions.csv", ["model", "stratum"])
        rows, keys = rows[rows.model == CLUSTERS], ["split", "patient_id", "stratum", "bin", "event"]
        same_horizon = metrics["horizon_days"] == self.horizon_days
        if not same_horizon or rows[keys].fillna("").to_numpy().tolist() != self._tested[keys].to_numpy().tolist():
            cause = f"{result.path} tested other patients, outcomes or times"
            raise InputError(
                f"{cause}; make both with the same --table, --splits, --strata and horizon, on the same slides"
            )
        risks, survival = np.full((2, *self.judge.folds.test.shape), np.nan)
        risks[self.judge.folds.test], survival[self.judge.folds.test] = rows.risk, rows.survival
        title = f"Cluster shares of {metrics['splits'][0]['run']}, Cox"
        return self.entry(title, Prediction(risks, survival), metrics["models"][CLUSTERS]["variance_factor"])

    @property
    def horizon_days(self) -> float:
        return self.settings.horizon_bin * self.settings.bin_days

    def write(
        self, draft: Draft, entries: dict[str, Entry], stages: Strings | None, notes: list[str]
    ) -> dict[str, Any]:
        """Gives the metrics, and adds to `notes`."""
        own, folds = entries[CLUSTERS].scores, self.judge.folds
        models = {name: _described(name, entries) for name in entries}
        for kind, name, why in (
            (own.c_index, "C-index", "no test patient has an event before another's time"),
            (own.brier, "Brier score", f"follow-up does not pass {self.horizon_days:g} days"),
        ):
            if np.isnan(kind.value):
                notes.append(f"There is no {name}, as {why}.")
            elif lacking := np.flatnonzero(np.isnan(kind.of_folds)).tolist():
                notes.append(f"The {name} leaves out split {', '.join(map(str, lacking))}, as {why}.")

        halves = {name: risk_halves(each.prediction.risks, self.in_days, folds) for name, each in entries.items()}
        tables = (
            self._tested.assign(
                model=name,
                risk=each.prediction.risks[folds.test],
                survival=each.prediction.survival[folds.test],
                half=np.where(halves[name][folds.test], "high", "low"),
            )
            for name, each in entries.items()
        )
        draft.table("predictions.csv", pd.concat(tables))
        if len(entries) > 1:
            draw_models(draft.file("models.png"), models, self.horizon_days)
        counts = {"patients": len(self.in_days), "events": self.in_days.events.sum()}
        counts |= {"slides": len(self.patients.slide_ids), "horizon_days": self.horizon_days}
        curves = self._curves(draft, halves[CLUSTERS], stages, own.c_index.variance_factor)
        return summary(own) | counts | {"log_rank": curves, "models": models}

    @cached_property
    def _tested(self) -> pd.DataFrame:
        splits, rows = np.nonzero(self.judge.folds.test)
        own, bins = self.in_days[rows], self.judge.outcomes.times[rows]
        columns = {"split": splits, "patient_id": np.array(self.patients.ids, object)[rows], "stratum": own.strata}
        return pd.DataFrame(columns | {"days": own.times, "bin": bins, "event": own.events.astype(int)})

    def _curves(self, draft: Draft, is_high: np.ndarray, stages: Strings | None, factor: float) -> dict[str, Any]:
        index, outcomes = first_tests(self.in_days, self.judge.folds)
        test = log_rank(is_high[index], outcomes)
        panels = [
            ("Predicted risk", test.p(factor), {n: outcomes[is_high[index] == at] for at, n in enumerate(HALVES)})
        ]
        if stages is not None and (known := stages != "").any():
            by_stage = {f"Stage {stage}": self.in_days[stages == stage] for stage in np.unique(stages[known])}
            panels.append(("Stage", log_rank(stages[known], self.in_days[known]).p(), by_stage))
        draft.table("kaplan_meier.csv", draw_curves(draft.file("kaplan_meier.png"), panels))
        facts = {"p": test.p(factor), "nominal_p": test.p(), "chi_square": test.chi_square}
        return facts | {"patients": len(outcomes), "observed": test.observed, "expected": test.expected}


def summary(scores: Scores, is_difference: bool = False) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, each in (("c_index", scores.c_index), ("brier", scores.brier)):
        found |= {name: each.value, f"{name}_interval": np.clip(each.interval, -1 if is_difference else 0, 1)}
    return found


def _described(name: str, entries: dict[str, Entry]) -> dict[str, Any]:
    scores = entries[name].scores
    facts = {"title": entries[name].title} | summary(scores) | {"variance_factor": scores.c_index.variance_factor}
    if STAGE in entries and name != STAGE:
        facts["minus_stage"] = summary(scores.less(entries[STAGE].scores), is_difference=True)
    if name != CLUSTERS:
        facts["minus_clusters"] = summary(scores.less(entries[CLUSTERS].scores), is_difference=True)
    of_folds = zip(scores.c_index.of_folds, scores.brier.of_folds, strict=True)
    return facts | {"splits": [{"c_index": c_index, "brier": brier} for c_index, brier in of_folds]}
