"""Cross-validates CLAM on one run, or on several runs and regions with the same patients and folds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import encode_splits
from ...cohorts.splits import Split, label_column
from ...core.arrays import Floats
from ...core.atomic_writes import write_synced
from ...core.devices import Device, resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft
from ...runs.run import Run
from ...tiling.settings import RegionSettings
from ..common.bags import BagFacts, BagSource
from ..common.cohort import cohort_of, splits_of
from ..common.confounders import patient_factors
from ..common.label_values import (
    known_values,
    parse_class_names,
    patient_counts,
    reasons_for_missing,
    require_known_positive_class,
)
from ..common.mil.checkpoints import Checkpoints
from ..common.mil.cross_validation import Variants, check_splits, fold_rows, train_folds
from ..common.mil.folds import MilFold, each_once
from ..common.mil.loader import BagLoader
from ..common.mil.output import draw_losses
from ..common.numeric_values import typed_number
from ..common.stored_models import write_training_slides
from .clam import Clam, balanced_sampler
from .evaluation import auc_difference, by_patient, linear_baseline, score_patients, smallest_class
from .external import predict_run
from .labels import LabelledCohort, labelled_slides
from .output import predict, write_files
from .result import ClassifyMetrics, ClassifyResult
from .settings import ClamSettings, ClamTrainingSettings, ClassifyConfig, ClassifySettings, FoldSettings

_FEWEST_FOR_MONTE_CARLO = 3
_MOST_GRADES = 6


def run(config: ClassifyConfig) -> ClassifyResult:
    return predict_run(config) if config.model else _cross_validate(config)


def _cross_validate(config: ClassifyConfig) -> ClassifyResult:
    paths, tables = as_list(config.runs), as_list(config.table)
    variants = Variants(paths, config.part(RegionSettings), config.whole_tissue_too)
    device = resolve_device(config.device)
    cohort = cohort_of(tables, variants.runs[:1], config.part(CohortSettings))
    if not (label := label_column(cohort, config.label)):
        raise InputError("the tables have no column named label; say which column to predict with --label")
    cohort.exclude(reasons_for_missing(cohort, label, parse_class_names(config.class_names) or ()))
    variants.find_bags(cohort)
    labelled, splits = _label_and_split(config, cohort, variants.runs[0], label)
    validation = _CrossValidation(config, labelled, splits, device)

    out = Path(config.out or default_output(paths[0], "classify"))
    groups = ClassifySettings, FoldSettings, ClamSettings, ClamTrainingSettings, CohortSettings
    settings = [config.part(group) for group in groups]
    question = {"tables": tables, "label": label, "splits": config.splits}
    with device.selected():
        variants.write(out, "classify", settings, question, validation.write, _compare)
    return ClassifyResult(out)


def _label_and_split(
    config: ClassifyConfig, cohort: Cohort, run: Run, label: str
) -> tuple[LabelledCohort, list[Split]]:
    _refuse_measurements(config, cohort, label)
    slides, classes = labelled_slides(cohort, label, parse_class_names(config.class_names))
    _require_usable_classes(config, slides, label, classes)
    splits, notes = splits_of(cohort, Path(config.splits) if config.splits else None, config.part(FoldSettings))
    # A split file may have excluded some patients.
    slides, _ = labelled_slides(cohort, label, classes)
    for number, split in enumerate(splits):
        trained = set(slides.label[slides.patient_id.isin(split.patients["train"])])
        if lacking := [name for name in classes if name not in trained]:
            remedy = "give other --splits" if config.splits else "change --folds or --validation, or give --ignore-site"
            raise InputError(f"fold {number} has no training patient whose {label} is {lacking[0]!r}; {remedy}")
    notes += check_splits(splits)
    factors = patient_factors(cohort, run, slides, config.scanner_column)
    is_order_given = bool(config.class_names)
    return LabelledCohort(slides, label, classes, is_order_given, cohort.excluded, notes, cohort.notes, factors), splits


def _patients_needed(config: ClassifyConfig) -> int:
    """The size of the smallest class with which the folds can be made."""
    return _FEWEST_FOR_MONTE_CARLO if config.monte_carlo else config.folds


def _refuse_measurements(config: ClassifyConfig, cohort: Cohort, column: str) -> None:
    """Refuses a column of numbers that are too many, and too rare, to be classes."""
    counts = patient_counts(cohort, known_values(cohort, column))
    numbers = sum(typed_number(value) is not None for value in counts)
    is_rare = min(counts.values(), default=0) < (2 if config.splits else _patients_needed(config))
    if not config.class_names and numbers > max(_MOST_GRADES, len(counts) / 2) and is_rare:
        raise InputError(
            f"{column} has {numbers:,} different numbers, so it seems to be a measurement and not a class; "
            f"predict it with `tilestream regress RUN --table FILE --target {column}`, or group its values into classes"
        )


def _require_usable_classes(config: ClassifyConfig, slides: pd.DataFrame, column: str, classes: list[str]) -> None:
    if len(classes) < 2:
        raise InputError(
            f"every patient's {column} is {classes[0]!r} or missing; choose a --label with two or more values"
        )
    patients = slides.drop_duplicates("patient_id").label.value_counts().reindex(classes, fill_value=0)
    if not config.class_names:
        require_known_positive_class(column, patients.to_dict())
    needed = _patients_needed(config)
    if not config.splits and (fewest := patients.min()) < needed:
        remedy = f"give --folds {fewest}" if fewest > 2 else "choose another --label"
        raise InputError(
            f"{column} {patients.idxmin()!r} has {fewest} patients, too few for {needed} folds; "
            f"{remedy}, or leave that value out with --where"
        )


@dataclass(frozen=True)
class _Scores:
    metrics: ClassifyMetrics
    auc_rounds: Floats
    smallest_class: int


@dataclass(frozen=True)
class _CrossValidation:
    config: ClassifyConfig
    cohort: LabelledCohort
    splits: list[Split]
    device: Device

    def write(self, draft: Draft, source: BagSource, facts: BagFacts, checkpoints: Checkpoints) -> _Scores:
        """Trains every fold, and writes the result's files."""
        classes, slides = self.cohort.classes, self.cohort.slides
        rows = fold_rows(slides, self.splits)
        folds = self._train(source, rows, facts, checkpoints)
        predictions = predict(draft, source, rows, dict(enumerate(fold.model for fold in folds)), classes)

        validated = predictions[predictions.part == "val"]
        aucs = [
            float(score_patients(by_patient(validated[validated.fold == number], classes), classes)["auc"])
            for number in range(len(folds))
        ]
        losses = [fold.val_loss for fold in folds]
        ranking = np.lexsort(np.array([losses, np.negative(aucs)])).tolist()
        best_first = {number: folds[number].model for number in ranking}
        metrics, rounds = write_files(draft, self.cohort, source, facts, best_first, predictions)
        vectors = write_training_slides(draft, source.view, list(slides.slide_id)).astype(float)
        metrics["linear"], linear = linear_baseline(slides, vectors, rows, self.cohort.scored_classes, rounds)
        draft.table("linear.csv", linear)
        for entry, fold, auc, loss in zip(metrics["folds"], folds, aucs, losses, strict=True):
            entry["val_auc"], entry["val_loss"] = auc, loss
            entry["best_epoch"], entry["epochs"] = fold.stopping.best_epoch, len(fold.stopping.losses)
        draft.json("metrics.json", metrics)
        write_synced(draft.file("splits.json"), encode_splits(self.splits, as_csv=False))
        draw_losses(draft, folds)
        return _Scores(metrics, rounds, smallest_class(rows[rows.part == "test"]))

    def _train(
        self, source: BagSource, rows: pd.DataFrame, facts: BagFacts, checkpoints: Checkpoints
    ) -> list[MilFold[Clam]]:
        clam, training = self.config.part(ClamSettings), self.config.part(ClamTrainingSettings)
        slides, classes = self.cohort.slides, self.cohort.classes
        labels = pd.Index(classes).get_indexer(slides.label)
        bags = BagLoader(source, [[slide_id] for slide_id in slides.slide_id], labels, self.device)
        sampler = each_once if training.no_weighted_sampling else balanced_sampler(labels)

        def make_model(_: object) -> Clam:
            return Clam(bags.width, len(classes), clam)

        return train_folds(bags, rows, make_model, sampler, training, self.config.seed, checkpoints, facts)


def _compare(scores: _Scores, first: _Scores) -> dict[str, object]:
    """The metrics of a row of comparison.csv. They begin with those of Table 1 in Adachi et al. 2024."""
    row: dict[str, object] = {}
    for name in ("auc", "accuracy"):
        row |= {f"{name}_{statistic}": value for statistic, value in scores.metrics["over_folds"][name].items()}
    row["auc_low"], row["auc_high"] = scores.metrics["intervals"]["auc"]
    if scores is not first:
        row["auc_difference"], limits = auc_difference(scores.auc_rounds, first.auc_rounds, first.smallest_class)
        row["difference_low"], row["difference_high"] = limits
    return row
