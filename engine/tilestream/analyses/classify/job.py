"""Cross-validation of one setting, or of several on the same patients and folds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.progress import Progress

from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import encode_splits
from ...cohorts.splits import Split
from ...core.atomic_writes import write_synced
from ...core.devices import Device, resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.progress import plain_console
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from ...tiling.settings import RegionSettings
from ..common.cohort import cohort_of
from ..common.label_values import reasons_for_missing
from .bags import Bags
from .charts import draw_losses
from .external import predict_run
from .folds import Fold, Trainer, make_folds
from .labels import listed_classes
from .metrics import measured
from .output import Study, leave_out_bagless, write_outcome
from .predictions import by_patient, predict
from .result import ClassifyResult
from .selection import BagSource, describe_bags
from .settings import ClamSettings, ClassifyConfig, FoldSettings, TaskSettings, TrainingSettings
from .study import design_study, label_column, slides_by_fold


@dataclass(frozen=True)
class CrossValidation:
    study: Study
    splits: list[Split]
    clam: ClamSettings
    training: TrainingSettings
    seed: int
    device: Device

    def write(self, draft: Draft, selection: BagSource) -> dict[str, Any]:
        """Trains every fold, and gives the metrics."""
        draft.used_slides(self.study.slides.slide_id)
        classes, wanted = self.study.classes, slides_by_fold(self.study.slides, self.splits)
        folds = self._train(selection, wanted, f"{draft.facts['magnification']}, {draft.facts['tissue']} tissue")
        predictions = predict(draft, selection, wanted, {n: fold.model for n, fold in enumerate(folds)}, classes)
        validated = predictions[predictions.part == "val"]
        history = pd.DataFrame(
            {
                "val_auc": float(measured(by_patient(validated[validated.fold == number], classes), classes)["auc"]),
                "val_loss": fold.stopping.best_loss if len(fold.val) else float("nan"),
                "best_epoch": fold.stopping.best_epoch,
                "epochs": len(fold.stopping.losses),
            }
            for number, fold in enumerate(folds)
        )
        ranking = history.sort_values(["val_auc", "val_loss"], ascending=[False, True]).index
        metrics = write_outcome(draft, self.study, selection, {n: folds[n].model for n in ranking}, predictions)
        for entry, own in zip(metrics["folds"], history.to_dict("records"), strict=True):
            entry.update(own)
        draft.json("metrics.json", metrics)
        write_synced(draft.file("splits.json"), encode_splits(self.splits, as_csv=False))
        if histories := [fold.stopping for fold in folds if len(fold.val)]:
            draw_losses(draft.file("validation.png"), histories)
        return metrics

    def _train(self, selection: BagSource, wanted: pd.DataFrame, name: str) -> list[Fold]:
        slides, console = self.study.slides, plain_console(quiet=False)
        bags = Bags(
            selection, list(slides.slide_id), pd.Index(self.study.classes).get_indexer(slides.label), self.device
        )
        parts = [
            (rows.index[rows.part == "train"].to_numpy(), rows.index[rows.part == "val"].to_numpy())
            for _, rows in wanted.groupby("fold")
        ]
        folds, most = make_folds(bags, parts, self.clam, self.training, self.seed), self.training.epochs
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(name, total=most * len(folds))

            def epoch_ended(fold: Fold) -> None:
                taken = len(fold.stopping.losses)
                bar.advance(task, 1 + (most - taken) * fold.stopping.is_done)
                if fold.stopping.is_done and not console.is_terminal:
                    console.print(f"{name}: fold {folds.index(fold)} stopped after {taken} epochs")

            Trainer.suited(bags, self.clam, self.training).train(folds, epoch_ended)
        return folds


def _classify(
    paths: Sequence[Path],
    tables: list[Path],
    out: Path | None,
    splits_file: Path | None,
    device_name: str,
    task: TaskSettings,
    folds: FoldSettings,
    clam: ClamSettings,
    training: TrainingSettings,
    regions: RegionSettings,
    cohort_settings: CohortSettings,
) -> Result:
    """The first run within the regions is the result itself. The other settings are results inside it."""
    runs, device = list(map(Run, dict.fromkeys(path.resolve() for path in paths))), resolve_device(device_name)
    if not tables:
        raise InputError("training needs labels; give --table and --label, or --model to predict")
    if task.whole_tissue_too and not (regions.annotations or regions.keep or regions.masks):
        raise InputError("--whole-tissue-too compares regions with the whole tissue; give --annotations too")
    if device.is_cuda:
        torch.cuda.set_device(device.memory)
    settings = [(run, each) for run in runs for each in [regions] + [RegionSettings()] * task.whole_tissue_too]
    facts = [describe_bags(*setting) for setting in settings]
    if task.whole_tissue_too and (cut := [each["run"] for each in facts[1::2] if each["tissue"] != "whole"]):
        raise InputError(f"{cut[0]} was embedded within regions; embed the whole tissue for --whole-tissue-too")

    cohort = cohort_of(tables, paths[:1], cohort_settings)
    if not (label := label_column(cohort, folds.label)):
        raise InputError("the tables have no column named label; say which to predict with --label")
    cohort.exclude(reasons_for_missing(cohort, label, listed_classes(task.class_names) or ()))
    selections = [BagSource.of(*setting, [member.slide_id for member in cohort.members]) for setting in settings]
    leave_out_bagless(cohort, selections)
    for run in runs[1:]:
        require_one_tile_size(run, [member.slide_id for member in cohort.members])
    study, splits = design_study(cohort, runs[0], label, task, splits_file, folds)
    validation = CrossValidation(study, splits, clam, training, folds.seed, device)

    out, shared, rows = out or default_output(paths[0], "classify"), (task, folds, clam, training, cohort_settings), []
    question = {"tables": tables, "label": label, "splits": splits_file}
    with write_result(out, "classify", *shared, regions, runs=runs, question=question) as main:
        main.facts |= facts[0]
        rows.append(_compared(facts[0], ".", validation.write(main, selections[0])))
        for number in range(1, len(settings)):
            own, (run, chosen) = facts[number], settings[number]
            folder = f"compared/{number}-" + re.sub(r"[^\w.-]+", "-", f"{own['run'].name}-{own['tissue']}")
            with write_result(
                main.folder / folder, "classify", *shared, chosen, runs=[run], question=question
            ) as draft:
                draft.facts |= own | {"is_compared": True}
                rows.append(_compared(own, folder, validation.write(draft, selections[number])))
        if len(rows) > 1:
            main.table("comparison.csv", pd.DataFrame(rows))
    return Result(out)


def _compared(facts: dict[str, Any], folder: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """A row of the paper's Table 1."""
    row = {"run": facts["run"].name, "magnification": facts["magnification"], "tissue": facts["tissue"]}
    for name in ("auc", "accuracy"):
        row |= {f"{name}_{kind}": value for kind, value in metrics["over_folds"][name].items()}
    return row | dict(zip(("auc_low", "auc_high"), metrics["intervals"]["auc"], strict=True)) | {"result": folder}


def run(config: ClassifyConfig) -> ClassifyResult:
    runs, tables, task = as_list(config.runs), as_list(config.table), config.part(TaskSettings)
    regions, cohort = config.part(RegionSettings), config.part(CohortSettings)
    if config.model:
        return ClassifyResult(
            predict_run(runs[0], tables, config.out, config.device, config.label, task, regions, cohort).path
        )
    training = config.part(FoldSettings), config.part(ClamSettings), config.part(TrainingSettings)
    return ClassifyResult(
        _classify(runs, tables, config.out, config.splits, config.device, task, *training, regions, cohort).path
    )
