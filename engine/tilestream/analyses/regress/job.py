"""Cross-validates an attention model of a number, beside a linear model and a baseline that sees no tissue."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import encode_splits
from ...cohorts.splits import Split
from ...core.arrays import Floats, Indices
from ...core.atomic_writes import write_synced
from ...core.devices import Device, resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft
from ...tiling.settings import RegionSettings
from ..common.bags import BagFacts, BagSource
from ..common.cohort import cohort_of, pretraining_note, splits_of
from ..common.confounders import Strings, association_note, batch_matrix, confounding_note, patient_factors
from ..common.figures import chart, shorten
from ..common.fold_masks import FoldMasks
from ..common.label_values import reasons_for_missing
from ..common.mil.checkpoints import Checkpoints
from ..common.mil.cross_validation import Variants, check_splits, fold_rows, train_folds
from ..common.mil.folds import MilFold, each_once
from ..common.mil.loader import BagLoader
from ..common.mil.output import draw_losses, exclusion_note, predict_slides, slide_table
from ..common.mil.settings import MilTrainingSettings, NetworkSettings
from ..common.mil.stored import model_file
from ..common.numeric_values import read_measurements
from ..common.stored_models import write_training_slides
from .evaluation import RegressionScores, batch_table, regression_metrics, ridge_predictions
from .network import Regressor
from .result import METRICS, RegressBaseline, RegressMetrics, RegressResult
from .settings import RegressConfig, RegressSettings, RegressSplitSettings

_FEWEST_PATIENTS = 10

_STORED_SETTINGS = RegressSettings, RegressSplitSettings, NetworkSettings, MilTrainingSettings, CohortSettings


@dataclass(frozen=True)
class MeasuredCohort:
    cohort: Cohort
    slides: pd.DataFrame
    """The columns are slide_id, patient_id and target."""
    ids: list[str]
    """The patients, in the order of the fields below."""
    targets: Floats
    factors: dict[str, Strings]
    folds: FoldMasks
    splits: list[Split]
    notes: list[str]

    @classmethod
    def read(cls, config: RegressConfig, variants: Variants) -> Self:
        assert config.target
        run, column = variants.runs[0], config.target
        cohort = cohort_of(as_list(config.table), [run], config.part(CohortSettings))
        cohort.exclude(reasons_for_missing(cohort, column))
        variants.find_bags(cohort)
        target_of = read_measurements(cohort, column)
        _require_enough(cohort, column, target_of)
        splits, notes = _splits(config, cohort, target_of)
        _require_enough(cohort, column, target_of)  # The splits may leave patients out.

        slides = cohort.slides[["slide_id", "patient_id"]].sort_values("slide_id", ignore_index=True)
        slides["target"] = slides.patient_id.map(target_of)
        patients = slides.groupby("patient_id").target.first()
        ids, targets = list(patients.index), patients.to_numpy()
        folds = FoldMasks.of(splits, ids)
        for number, train in enumerate(folds.train):
            if len(set(targets[train])) < 2:
                remedy = "give other --splits" if config.splits else "change --folds, or choose another --target"
                raise InputError(f"{column} does not vary among the training patients of fold {number}; {remedy}")
        factors = patient_factors(cohort, run, slides, config.scanner_column)
        return cls(cohort, slides, ids, targets, factors, folds, splits, notes + check_splits(splits))

    def describe(self, column: str) -> str:
        low, median, high = np.quantile(self.targets, (0, 0.5, 1))
        return f"{column} ranges from {low:g} to {high:g} in {len(self.ids):,} patients, and its median is {median:g}."


def _require_enough(cohort: Cohort, column: str, target_of: dict[str, float]) -> None:
    values = [target_of[patient] for patient in {member.patient_id for member in cohort.members}]
    if len(values) < _FEWEST_PATIENTS:
        raise InputError(
            f"only {len(values)} patients have tiles and a {column}, and {_FEWEST_PATIENTS} are needed; "
            "check the table's ids and --where"
        )
    if len(set(values)) < 2:
        raise InputError(f"every patient's {column} is {values[0]:g} or missing; choose a --target that varies")


def _splits(config: RegressConfig, cohort: Cohort, target_of: dict[str, float]) -> tuple[list[Split], list[str]]:
    settings = config.part(RegressSplitSettings)
    if config.splits or config.label:
        return splits_of(cohort, Path(config.splits) if config.splits else None, settings)
    # The target's cells may be text such as "45%", so the folds are made from a table of its quartiles.
    slides, limits = cohort.slides, np.quantile(list(target_of.values()), (0.25, 0.5, 0.75))
    quartiles = [f"Q{1 + np.searchsorted(limits, target_of[patient])}" for patient in slides.patient_id]
    table = slides[["slide_id", "patient_id", "site"]].assign(quartile=quartiles)
    by_quartile = Cohort([table], None, CohortSettings(include_normal=True))
    return splits_of(by_quartile, None, replace(settings, label="quartile"))


def run(config: RegressConfig) -> RegressResult:
    assert config.target
    paths, device = as_list(config.runs), resolve_device(config.device)
    variants = Variants(paths, config.part(RegionSettings), config.whole_tissue_too)
    validation = _CrossValidation(config, config.target, MeasuredCohort.read(config, variants), device)
    out = Path(config.out or default_output(paths[0], "regress"))
    settings = [config.part(group) for group in _STORED_SETTINGS]
    question = {"tables": as_list(config.table), "splits": config.splits}
    with device.selected():
        variants.write(out, "regress", settings, question, validation.write, _compare)
    return RegressResult(out)


@dataclass(frozen=True)
class _CrossValidation:
    config: RegressConfig
    column: str
    patients: MeasuredCohort
    device: Device

    def write(self, draft: Draft, source: BagSource, facts: BagFacts, checkpoints: Checkpoints) -> RegressionScores:
        """Trains every fold, and writes the result's files."""
        patients, slides = self.patients, slide_table(self.patients.slides, source)
        rows = fold_rows(patients.slides, patients.splits)
        folds = self._train(source, rows, facts, checkpoints)
        predictions = predict_slides(draft, source, rows, dict(enumerate(each.model for each in folds)), ["predicted"])
        tested = predictions[predictions.part == "test"]
        held_out = _by_patient(tested).predicted.reindex(patients.ids).to_numpy()
        scores = RegressionScores.of(patients.targets, held_out, patients.folds)

        vectors = pd.DataFrame(write_training_slides(draft, source.view, list(slides.slide_id)), dtype=float)
        vectors = vectors.groupby(slides.patient_id).mean()
        linear = ridge_predictions(StandardScaler(), vectors.to_numpy(), patients.targets, patients.folds)
        factors = batch_matrix(patients.factors, slides.groupby("patient_id").tiles.sum().to_numpy())
        # Unlike standardising, this scaling does not magnify the indicator of a rare site.
        scaler = make_pipeline(SimpleImputer(keep_empty_features=True), MinMaxScaler())
        baseline = ridge_predictions(scaler, factors, patients.targets, patients.folds)
        batches = batch_table(patients.factors, patients.targets)
        metrics: RegressMetrics = {
            **scores.summary(),
            "patients": tested.patient_id.nunique(),
            "slides": tested.slide_id.nunique(),
            "folds": [_fold_metrics(n, each, tested[tested.fold == n]) for n, each in enumerate(folds)],
            "linear": self._score_baseline(["mean slide vectors"], linear, scores),
            "baseline": self._score_baseline([*patients.factors, "tile count"], baseline, scores),
            "batch_p": dict(zip(batches.factor, batches.p, strict=True)),
        }

        members = [Member(*each) for each in tested[["slide_id", "patient_id"]].drop_duplicates().to_numpy()]
        notes = [*_confounding_notes(metrics), *patients.notes, pretraining_note(source.view, members)]
        draft.facts.update(
            facts,
            target=self.column,
            notes=list(filter(None, [*notes, exclusion_note(patients.cohort.excluded)])),
            table_notes=patients.cohort.notes,
            label_notes=[patients.describe(self.column)],
            folds_by_validation=np.argsort([fold.val_loss for fold in folds], kind="stable").tolist(),
        )
        draft.used_slides(slides.slide_id)
        for number, fold in enumerate(folds):
            fold.model.save(draft.file(model_file(number)))
        table = pd.DataFrame({"patient_id": patients.ids, "target": patients.targets, "predicted": held_out})
        table = table.assign(linear=linear, baseline=baseline).dropna()
        draft.json("metrics.json", metrics)
        draft.table("patients.csv", table)
        draft.table("predictions.csv", predictions)
        draft.table("slides.csv", slides)
        draft.table("excluded.csv", patients.cohort.excluded)
        if patients.factors:
            draft.table("batches.csv", batches)
        write_synced(draft.file("splits.json"), encode_splits(patients.splits, as_csv=False))
        _draw_predictions(draft.file("predictions.png"), table, self.column)
        draw_losses(draft, folds)
        return scores

    def _train(
        self, source: BagSource, rows: pd.DataFrame, facts: BagFacts, checkpoints: Checkpoints
    ) -> list[MilFold[Regressor]]:
        slides, network = self.patients.slides, self.config.part(NetworkSettings)
        bags = BagLoader(source, [[slide_id] for slide_id in slides.slide_id], slides.target.to_numpy(), self.device)

        def make_model(train: Indices) -> Regressor:
            targets = slides.iloc[train].drop_duplicates("patient_id").target.to_numpy()
            return Regressor.for_targets(bags.width, network, targets)

        training = self.config.part(MilTrainingSettings)
        return train_folds(bags, rows, make_model, each_once, training, self.config.seed, checkpoints, facts)

    def _score_baseline(self, inputs: list[str], predicted: Floats, model: RegressionScores) -> RegressBaseline:
        scores = RegressionScores.of(self.patients.targets, predicted, self.patients.folds)
        return {"inputs": inputs, **scores.summary(), "model_gain": model.minus(scores).summary()}


def _by_patient(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.groupby("patient_id").agg({"target": "first", "predicted": "mean"})


def _fold_metrics(number: int, fold: MilFold[Regressor], tested: pd.DataFrame) -> dict[str, float | None]:
    patients = _by_patient(tested)
    metrics = regression_metrics(patients.target.to_numpy(), patients.predicted.to_numpy())
    return {
        "fold": number,
        "patients": len(patients),
        **{name: float(value) for name, value in metrics.items()},
        "val_loss": fold.val_loss,
        "best_epoch": fold.stopping.best_epoch,
        "epochs": len(fold.stopping.losses),
    }


def _confounding_notes(metrics: RegressMetrics) -> list[str]:
    baseline, notes = metrics["baseline"], association_note("target", metrics["batch_p"])
    if baseline["intervals"]["pearson"][0] > 0:
        is_better = baseline["model_gain"]["intervals"]["r2"][0] > 0
        score = f"a Pearson correlation of {baseline['pearson']:.2f}"
        notes.insert(0, confounding_note("target", baseline["inputs"], score, is_better))
    return notes


def _draw_predictions(path: Path, table: pd.DataFrame, column: str) -> None:
    with chart(path, 4, 4) as figure:
        axes, middle = figure.subplots(), table.target.median()
        axes.axline((middle, middle), slope=1, linestyle=":", color="0.5", linewidth=0.8)
        axes.scatter(table.target, table.predicted, s=14, alpha=0.7, linewidths=0)
        axes.set(xlabel=f"Measured {shorten(column)}", ylabel=f"Predicted {shorten(column)}")
        axes.set_aspect("equal", adjustable="datalim")


def _compare(scores: RegressionScores, first: RegressionScores) -> dict[str, object]:
    """The metrics of a row of comparison.csv, and their paired differences from those of the first row."""
    summaries = {"": scores.summary()}
    if scores is not first:
        summaries["_difference"] = scores.minus(first).summary()
    row: dict[str, object] = {}
    for suffix, summary in summaries.items():
        for name in METRICS:
            low, high = summary["intervals"][name]
            row |= {f"{name}{suffix}": summary[name], f"{name}{suffix}_low": low, f"{name}{suffix}_high": high}
    return row
