"""Scores survival models across folds, and writes their predictions, metrics and charts.

Risks that the models of different folds predict are never compared with each other.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import rankdata

from ...core.arrays import BoolArray, Floats
from ...core.bootstrap import ROUNDS, interval, resampled_counts
from ...core.errors import InputError
from ...runs.results.writer import Draft
from ..common.classification_metrics import nan_mean
from ..common.confounders import Strings
from ..common.fold_masks import FoldMasks, variance_factor
from .charts import CurvePanel, draw_curves, draw_models
from .result import LogRankMetrics, MetricSummary, ModelMetrics, SurvivalMetrics, SurvivalResult
from .settings import ATTENTION, BATCH, CLUSTERS, LINEAR, STAGE, CoxSettings
from .statistics import Outcomes, brier_terms, concordance, log_rank


@dataclass(frozen=True)
class FoldPredictions:
    """[folds, patients] what each fold's model predicts. NaN for patients whom it did not score."""

    risks: Floats
    survival: Floats
    """The probability of no event up to the horizon."""

    @classmethod
    def empty(cls, folds: FoldMasks) -> Self:
        return cls(np.full(folds.test.shape, np.nan), np.full(folds.test.shape, np.nan))


@dataclass(frozen=True)
class FoldEstimate:
    """The mean of a metric over the folds in which it exists."""

    of_folds: Floats
    rounds: Floats
    """That mean in each bootstrap round."""
    variance_factor: float = 1

    @property
    def value(self) -> float:
        return float(nan_mean(self.of_folds))

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.value + (self.rounds - self.value) * np.sqrt(self.variance_factor))


@dataclass(frozen=True)
class SurvivalScores:
    c_index: FoldEstimate
    brier: FoldEstimate

    def minus(self, other: "SurvivalScores") -> "SurvivalScores":
        """The paired difference between two models that were scored on the same resampled patients."""
        both = (self.c_index, other.c_index)
        variances = [nan_mean((each.rounds - each.value) ** 2) + 1e-12 for each in both]
        factor = float(np.average([each.variance_factor for each in both], weights=variances))

        def difference(first: FoldEstimate, second: FoldEstimate) -> FoldEstimate:
            return FoldEstimate(first.of_folds - second.of_folds, first.rounds - second.rounds, factor)

        return SurvivalScores(difference(self.c_index, other.c_index), difference(self.brier, other.brier))

    def add_to(self, metrics: MetricSummary, is_difference: bool = False) -> None:
        lowest = -1 if is_difference else 0
        metrics["c_index"] = self.c_index.value
        metrics["c_index_interval"] = np.clip(self.c_index.interval, lowest, 1).tolist()
        metrics["brier"] = self.brier.value
        metrics["brier_interval"] = np.clip(self.brier.interval, lowest, 1).tolist()

    def summary(self, is_difference: bool = False) -> MetricSummary:
        metrics: MetricSummary = {}
        self.add_to(metrics, is_difference)
        return metrics


class FoldEvaluator:
    """Scores every model on the same bootstrap rounds. They are drawn once for all folds, as test sets may overlap."""

    def __init__(
        self, outcomes: Outcomes, folds: FoldMasks, horizon: float, seed: int = 0, rounds: int = ROUNDS
    ) -> None:
        self.outcomes, self.folds, self.horizon = outcomes, folds, horizon
        self._seed, self._rounds = seed, rounds

    @cached_property
    def _weights(self) -> list[Floats]:
        """The weights of each fold's test patients: a row of ones, and then one row for each round."""
        counts = resampled_counts(np.zeros(len(self.outcomes)), self._rounds, self._seed)
        return [np.vstack([np.ones(test.sum()), counts[:, test]]) for test in self.folds.test]

    def scores(self, predictions: FoldPredictions, factor: float | None = None) -> SurvivalScores:
        """`factor` is the C-index's variance factor, if it is known already."""
        shape = len(self.folds), 1 + self._rounds
        c_index, brier = np.empty(shape), np.empty(shape)
        for fold, (test, weights) in enumerate(zip(self.folds.test, self._weights, strict=True)):
            tested, train = self.outcomes[test], self.outcomes[self.folds.train[fold]]
            c_index[fold] = concordance(predictions.risks[fold, test], tested, weights)
            terms = brier_terms(predictions.survival[fold, test], tested, train, self.horizon)
            with np.errstate(invalid="ignore"):
                brier[fold] = weights @ terms / weights.sum(axis=1)
        factor = factor or variance_factor(predictions.risks, self.folds)
        return SurvivalScores(
            FoldEstimate(c_index[:, 0], nan_mean(c_index[:, 1:]), factor),
            FoldEstimate(brier[:, 0], nan_mean(brier[:, 1:])),
        )


def risk_halves(risks: Floats, outcomes: Outcomes, folds: FoldMasks) -> BoolArray:
    """[folds, patients] whether a test patient's risk is above the median of their fold and stratum."""
    is_high = np.zeros(risks.shape, bool)
    for fold, test in enumerate(folds.test):
        for stratum in outcomes.stratum_masks():
            rows = test & stratum
            is_high[fold, rows] = rankdata(risks[fold, rows]) > (rows.sum() + 1) / 2
    return is_high


def first_tests(outcomes: Outcomes, folds: FoldMasks) -> tuple[tuple[NDArray[np.intp], NDArray[np.intp]], Outcomes]:
    """Takes each test patient once, in the first fold that tests them.

    Returns an index into arrays of [folds, patients], and the outcomes with one stratum for each stratum and fold.
    """
    patients = np.flatnonzero(folds.test.any(axis=0))
    first_fold = folds.test.argmax(axis=0)[patients]
    strata = np.unique(outcomes.strata, return_inverse=True)[1][patients]
    tested = outcomes[patients]
    return (first_fold, patients), Outcomes(tested.times, tested.events, strata * len(folds) + first_fold)


@dataclass(frozen=True)
class EvaluatedModel:
    title: str
    predictions: FoldPredictions
    scores: SurvivalScores


class ModelComparison:
    """Collects models that were tested on the same patients and folds, and writes their results."""

    def __init__(
        self, patient_ids: list[str], in_days: Outcomes, folds: FoldMasks, settings: CoxSettings, seed: int = 0
    ) -> None:
        self.in_days, self.folds, self._horizon_days = in_days, folds, settings.horizon_days
        self.evaluator = FoldEvaluator(in_days.binned(settings.bin_days), folds, settings.horizon_bin, seed)
        splits, rows = np.nonzero(folds.test)
        self._test_patients = pd.DataFrame(
            {
                "split": splits,
                "patient_id": np.array(patient_ids, object)[rows],
                "stratum": in_days.strata[rows],
                "days": in_days.times[rows],
                "bin": self.evaluator.outcomes.times[rows],
                "event": in_days.events[rows].astype(int),
            }
        )

    def evaluate(self, title: str, predictions: FoldPredictions, factor: float | None = None) -> EvaluatedModel:
        return EvaluatedModel(title, predictions, self.evaluator.scores(predictions, factor))

    def evaluate_earlier(self, result: SurvivalResult) -> EvaluatedModel:
        """The cluster model of an earlier result, which must have tested the same patients in the same splits."""
        if result.trained_in:
            raise InputError(f"{result.path} holds a stored model's scores; give --against a result with splits")
        metrics, rows = result.metrics, result.predictions
        rows, keys = rows[rows.model == CLUSTERS], ["split", "patient_id", "stratum", "bin", "event"]
        same_patients = rows[keys].fillna("").to_numpy().tolist() == self._test_patients[keys].to_numpy().tolist()
        if not same_patients or metrics["horizon_days"] != self._horizon_days:
            raise InputError(
                f"{result.path} tested other patients, outcomes or times; "
                "make both results with the same --table, --splits, --strata and horizon, on the same slides"
            )
        predictions = FoldPredictions.empty(self.folds)
        predictions.risks[self.folds.test], predictions.survival[self.folds.test] = rows.risk, rows.survival
        title = f"Cluster proportions of {result.path} ({result.encoders}), Cox"
        return self.evaluate(title, predictions, metrics["models"][CLUSTERS]["variance_factor"])

    def write(
        self, draft: Draft, models: dict[str, EvaluatedModel], stages: Strings | None, notes: list[str]
    ) -> SurvivalMetrics:
        """Writes the tables and charts, and returns the metrics. It adds a note on each metric that is missing."""
        scores, test = models[CLUSTERS].scores, self.folds.test
        notes += _missing_metric_notes("C-index", scores.c_index, "no test patient has an event before another's time")
        notes += _missing_metric_notes(
            "Brier score", scores.brier, f"follow-up does not pass {self._horizon_days:g} days"
        )
        halves = {name: risk_halves(each.predictions.risks, self.in_days, self.folds) for name, each in models.items()}
        tables = [
            self._test_patients.assign(
                model=name,
                risk=model.predictions.risks[test],
                survival=model.predictions.survival[test],
                half=np.where(halves[name][test], "high", "low"),
            )
            for name, model in models.items()
        ]
        draft.table("predictions.csv", pd.concat(tables))
        model_metrics = {name: _model_metrics(name, models) for name in models}
        if len(models) > 1:
            draw_models(draft.file("models.png"), list(model_metrics.values()), self._horizon_days)
        metrics: SurvivalMetrics = {
            "patients": len(self.in_days),
            "events": int(self.in_days.events.sum()),
            "horizon_days": self._horizon_days,
            "log_rank": self._write_curves(draft, halves[CLUSTERS], stages, scores.c_index.variance_factor),
            "models": model_metrics,
        }
        scores.add_to(metrics)
        return metrics

    def _write_curves(self, draft: Draft, halves: BoolArray, stages: Strings | None, factor: float) -> LogRankMetrics:
        index, outcomes = first_tests(self.in_days, self.folds)
        is_high = halves[index]
        test = log_rank(is_high, outcomes)
        by_risk = {"Lower risk": outcomes[~is_high], "Higher risk": outcomes[is_high]}
        panels = [CurvePanel("Predicted risk", test.p(factor), by_risk)]
        if stages is not None and any(stages):
            known = stages != ""
            by_stage = {f"Stage {stage}": self.in_days[stages == stage] for stage in np.unique(stages[known])}
            panels.append(CurvePanel("Stage", log_rank(stages[known], self.in_days[known]).p(), by_stage))
        draft.table("kaplan_meier.csv", draw_curves(draft.file("kaplan_meier.png"), panels))
        return {
            "p": test.p(factor),
            "nominal_p": test.p(),
            "chi_square": test.chi_square,
            "patients": len(outcomes),
            "observed": test.observed.tolist(),
            "expected": test.expected.tolist(),
        }


def _missing_metric_notes(name: str, estimate: FoldEstimate, reason: str) -> list[str]:
    if np.isnan(estimate.value):
        return [f"There is no {name}, because {reason}."]
    splits = ", ".join(map(str, np.flatnonzero(np.isnan(estimate.of_folds))))
    return [f"The {name} leaves out split {splits}, because {reason}."] if splits else []


def _model_metrics(name: str, models: dict[str, EvaluatedModel]) -> ModelMetrics:
    scores = models[name].scores
    of_folds = zip(scores.c_index.of_folds, scores.brier.of_folds, strict=True)
    metrics: ModelMetrics = {
        "title": models[name].title,
        "variance_factor": scores.c_index.variance_factor,
        "splits": [{"c_index": c_index, "brier": brier} for c_index, brier in of_folds],
    }
    scores.add_to(metrics)
    if STAGE in models and name != STAGE:
        metrics["minus_stage"] = scores.minus(models[STAGE].scores).summary(is_difference=True)
    if name in ATTENTION and LINEAR in models:
        metrics["minus_linear"] = scores.minus(models[LINEAR].scores).summary(is_difference=True)
    if name in ATTENTION and BATCH in models:
        metrics["minus_batch"] = scores.minus(models[BATCH].scores).summary(is_difference=True)
    if name != CLUSTERS:
        metrics["minus_clusters"] = scores.minus(models[CLUSTERS].scores).summary(is_difference=True)
    return metrics
