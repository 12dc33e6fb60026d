"""Cross-validates CLAM on one run, or on several runs and regions with the same patients and folds."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from rich.progress import Progress

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import encode_splits
from ...cohorts.splits import Split, label_column
from ...core.atomic_writes import write_synced
from ...core.devices import Device, resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.progress import plain_console
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from ...tiling.settings import RegionSettings
from ..common.bags import BagFacts, BagSource, describe_bags
from ..common.cohort import cohort_of, splits_of
from ..common.label_values import parse_class_names, reasons_for_missing, require_known_positive_class
from .evaluation import by_patient, score_patients
from .external import predict_run
from .labels import LabelledCohort, exclude_slides_without_bags, labelled_slides, patient_factors
from .output import draw_losses, predict, write_files
from .result import ClassifyMetrics, ClassifyResult
from .settings import ClamSettings, ClamTrainingSettings, ClassifyConfig, ClassifySettings, FoldSettings
from .training import BagLoader, ClamFold, ClamTrainer, make_folds

_FEWEST_FOR_MONTE_CARLO = 3


def run(config: ClassifyConfig) -> ClassifyResult:
    return predict_run(config) if config.model else _cross_validate(config)


def _cross_validate(config: ClassifyConfig) -> ClassifyResult:
    """The first run within the regions gives the result itself. Each other variant gives a result inside it."""
    paths, tables, regions = as_list(config.runs), as_list(config.table), config.part(RegionSettings)
    runs = [Run(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    device = resolve_device(config.device)
    all_regions = [regions]
    if config.whole_tissue_too:
        all_regions.append(RegionSettings())
        if cropped := [each.path for each in runs if describe_bags(each, RegionSettings())["tissue"] != "whole"]:
            raise InputError(f"{cropped[0]} was embedded within regions; embed the whole tissue for --whole-tissue-too")
    variants = [(each_run, each_regions) for each_run in runs for each_regions in all_regions]

    cohort = cohort_of(tables, paths[:1], config.part(CohortSettings))
    if not (label := label_column(cohort, config.label)):
        raise InputError("the tables have no column named label; say which column to predict with --label")
    cohort.exclude(reasons_for_missing(cohort, label, parse_class_names(config.class_names) or ()))
    sources = [BagSource.of(*variant, [member.slide_id for member in cohort.members]) for variant in variants]
    exclude_slides_without_bags(cohort, sources)
    for other in runs[1:]:
        require_one_tile_size(other, [member.slide_id for member in cohort.members])
    labelled, splits = _label_and_split(config, cohort, runs[0], label)
    validation = _CrossValidation(config, labelled, splits, device)

    out = Path(config.out or default_output(paths[0], "classify"))
    groups = ClassifySettings, FoldSettings, ClamSettings, ClamTrainingSettings, CohortSettings
    settings = [config.part(group) for group in groups]
    question = {"tables": tables, "label": label, "splits": config.splits}
    with device.selected(), write_result(out, "classify", *settings, regions, runs=runs, question=question) as main:
        facts = describe_bags(*variants[0])
        rows = [_comparison_row(facts, ".", validation.write(main, sources[0], facts))]
        for number, (other, chosen) in enumerate(variants[1:], 1):
            facts = describe_bags(other, chosen)
            name = f"compared/{number}-" + re.sub(r"[^\w.-]+", "-", f"{other.path.name}-{facts['tissue']}")
            folder = main.folder / name
            with write_result(folder, "classify", *settings, chosen, runs=[other], question=question) as draft:
                draft.facts["is_compared"] = True
                rows.append(_comparison_row(facts, name, validation.write(draft, sources[number], facts)))
        if len(rows) > 1:
            main.table("comparison.csv", pd.DataFrame(rows))
    return ClassifyResult(out)


def _label_and_split(
    config: ClassifyConfig, cohort: Cohort, run: Run, label: str
) -> tuple[LabelledCohort, list[Split]]:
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
        if not split.patients["test"]:
            raise InputError(f"fold {number} has no test patient in this cohort; give other --splits")
    if not all(split.patients["val"] for split in splits):
        notes.append("Folds without validation patients train for all epochs, and cannot be ranked.")
    factors = patient_factors(cohort, run, slides, config.scanner_column)
    is_order_given = bool(config.class_names)
    return LabelledCohort(slides, label, classes, is_order_given, cohort.excluded, notes, cohort.notes, factors), splits


def _require_usable_classes(config: ClassifyConfig, slides: pd.DataFrame, column: str, classes: list[str]) -> None:
    if len(classes) < 2:
        raise InputError(
            f"every patient's {column} is {classes[0]!r} or missing; choose a --label with two or more values"
        )
    patients = slides.drop_duplicates("patient_id").label.value_counts().reindex(classes, fill_value=0)
    if not config.class_names:
        require_known_positive_class(column, patients.to_dict())
    needed = _FEWEST_FOR_MONTE_CARLO if config.monte_carlo else config.folds
    if not config.splits and (fewest := patients.min()) < needed:
        remedy = f"give --folds {fewest}" if fewest > 2 else "choose another --label"
        raise InputError(
            f"{column} {patients.idxmin()!r} has {fewest} patients, too few for {needed} folds; "
            f"{remedy}, or leave that value out with --where"
        )


@dataclass(frozen=True)
class _CrossValidation:
    config: ClassifyConfig
    cohort: LabelledCohort
    splits: list[Split]
    device: Device

    def write(self, draft: Draft, source: BagSource, facts: BagFacts) -> ClassifyMetrics:
        """Trains every fold, writes the result's files and returns its metrics."""
        classes, slides = self.cohort.classes, self.cohort.slides
        # The index of these rows is each slide's position in `slides`, which is also its bag's number.
        rows = pd.concat(
            slides[slides.patient_id.isin(patients)].assign(fold=fold, part=part)
            for fold, split in enumerate(self.splits)
            for part, patients in split.patients.items()
        )
        folds = self._train(source, rows, f"{facts['magnification']}, {facts['tissue']} tissue")
        predictions = predict(draft, source, rows, dict(enumerate(fold.model for fold in folds)), classes)

        validated = predictions[predictions.part == "val"]
        aucs = [
            float(score_patients(by_patient(validated[validated.fold == number], classes), classes)["auc"])
            for number in range(len(folds))
        ]
        losses = [fold.stopping.best_loss if len(fold.val) else np.nan for fold in folds]
        ranking = np.lexsort(np.array([losses, np.negative(aucs)])).tolist()
        best_first = {number: folds[number].model for number in ranking}
        metrics = write_files(draft, self.cohort, source, facts, best_first, predictions)
        for entry, fold, auc, loss in zip(metrics["folds"], folds, aucs, losses, strict=True):
            entry["val_auc"], entry["val_loss"] = auc, loss
            entry["best_epoch"], entry["epochs"] = fold.stopping.best_epoch, len(fold.stopping.losses)
        draft.json("metrics.json", metrics)
        write_synced(draft.file("splits.json"), encode_splits(self.splits, as_csv=False))
        if histories := [fold.stopping for fold in folds if len(fold.val)]:
            draw_losses(draft.file("validation.png"), histories)
        return metrics

    def _train(self, source: BagSource, rows: pd.DataFrame, title: str) -> list[ClamFold]:
        clam, training = self.config.part(ClamSettings), self.config.part(ClamTrainingSettings)
        slides, console = self.cohort.slides, plain_console(quiet=False)
        labels = pd.Index(self.cohort.classes).get_indexer(slides.label)
        bags = BagLoader(source, list(slides.slide_id), labels, self.device)
        parts = [
            (fold.index[fold.part == "train"].to_numpy(), fold.index[fold.part == "val"].to_numpy())
            for _, fold in rows.groupby("fold")
        ]
        folds = make_folds(bags, parts, clam, training, self.config.seed)
        trainer = self.device.choose(
            gpu=ClamTrainer.for_gpu(bags, training, clam, self.device.free_bytes()),
            cpu=ClamTrainer.for_cpu(bags, training),
        )
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(title, total=training.epochs * len(folds))

            def on_epoch_end(fold: ClamFold) -> None:
                bar.advance(task)
                if fold.stopping.is_done:
                    epochs = len(fold.stopping.losses)
                    bar.advance(task, training.epochs - epochs)
                    if not console.is_terminal:
                        console.print(f"{title}: fold {folds.index(fold)} stopped after {epochs} epochs")

            trainer.train(folds, on_epoch_end)
        return folds


def _comparison_row(facts: BagFacts, folder: str, metrics: ClassifyMetrics) -> dict[str, object]:
    """A row of comparison.csv, which has the layout of Table 1 in Adachi et al. 2024."""
    row: dict[str, object] = {"run": Path(facts["run"]).name}
    row |= {"magnification": facts["magnification"], "tissue": facts["tissue"]}
    for name in ("auc", "accuracy"):
        row |= {f"{name}_{statistic}": value for statistic, value in metrics["over_folds"][name].items()}
    low, high = metrics["intervals"]["auc"]
    return row | {"auc_low": low, "auc_high": high, "result": folder}
