"""Trained folds predict another run's patients, together."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from ...cohorts.ids import patient_from_name
from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import load_splits
from ...cohorts.splits import Split
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.settings import flag
from ...runs.results.reader import MANIFEST, Result, default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ...runs.signature import region_rule, require_one_tile_size, require_same_features
from ...tiling.settings import RegionSettings
from ..common.cohort import cohort_of
from .clam import Clam
from .labels import labelled_slides, listed_classes
from .models import clam_checkpoints, read_model, read_models
from .output import Study, fingerprint, leave_out_bagless, patient_factors, write_outcome
from .predictions import predict
from .selection import BagSource, describe_bags
from .settings import TaskSettings
from .study import label_column


@dataclass(frozen=True)
class Trained:
    models: dict[int, Clam]
    classes: list[str]
    label: str | None
    splits: list[Split]
    """Of the patients that the models were trained on, where those are known."""
    fingerprints: set[str]
    notes: list[str]
    is_order_given: bool = False


def predict_run(
    path: Path,
    tables: list[Path],
    out: Path | None,
    device_name: str,
    label: str | None,
    task: TaskSettings,
    regions: RegionSettings,
    cohort_settings: CohortSettings,
) -> Result:
    assert task.model
    run, device, names = Run(path), resolve_device(device_name), listed_classes(task.class_names)
    source = next(
        (each for each in (task.model, default_output(task.model, "classify")) if (each / MANIFEST).is_file()), None
    )
    trained = (
        _ours(Result(source, "classify", as_model=True), run, regions) if source else _clams(task.model, run, names)
    )
    if names and names != trained.classes:
        raise InputError(f"the model's classes are {','.join(trained.classes)}; leave out --class-names")
    if tables:
        study, selection = _from_tables(run, tables, label, trained, regions, cohort_settings, task.scanner_column)
    elif label or cohort_settings.where or task.scanner_column:
        raise InputError("--label, --where and --scanner-column name columns of a table; give --table too")
    else:
        study, selection = _from_names(run, trained, regions)
    study = replace(study, is_order_given=trained.is_order_given)
    _refuse_known(study.slides, selection, trained)
    if ((out := out or default_output(path, "classify")) / "splits.json").exists():
        raise InputError(f"the predictions would replace the models trained in {out}; choose another --out")

    models = {fold: model.to(device.memory) for fold, model in trained.models.items()}
    question = {"tables": tables, "label": study.label}
    with write_result(out, "classify", task, regions, cohort_settings, runs=[run], question=question) as draft:
        draft.used_slides(study.slides.slide_id)
        draft.facts |= describe_bags(run, regions) | {"trained_in": (source or task.model).resolve()}
        wanted = pd.concat(study.slides.assign(fold=fold, part="test") for fold in models)
        wanted = wanted[["slide_id", "patient_id", "fold", "part", "label"]]
        predictions = predict(draft, selection, wanted, models, study.classes)
        draft.json("metrics.json", write_outcome(draft, study, selection, models, predictions))
    return Result(out)


def _ours(result: Result, run: Run, regions: RegionSettings) -> Trained:
    facts, rule = result.facts, region_rule(run, regions)
    if "trained_in" in facts:
        raise InputError(f"{result.path} holds predictions; give --model {facts['trained_in']}, which made them")
    require_same_features(facts["signature"], run)
    if rule != facts["region_rule"]:
        cause = f"the model was trained on {_in_words(facts['region_rule'])}, and this is {_in_words(rule)}"
        raise InputError(f"{cause}; choose the tiles by the model's rule")
    files = {each for cell in result.table("slides.csv", ["fingerprint"]).fingerprint for each in cell.split()}
    splits = load_splits(result.path / "splits.json")
    is_order_given = bool(facts["settings"]["class_names"])
    return Trained(read_models(result), facts["classes"], facts["label"], splits, files, [], is_order_given)


def _clams(path: Path, run: Run, names: list[str] | None) -> Trained:
    files, width = clam_checkpoints(path), run.encoder["width"]
    models = {fold: read_model(file) for fold, file in files.items()}
    classes = names or [str(number) for number in range(next(iter(models.values())).classes)]
    for fold, model in models.items():
        if model.width != width:
            raise InputError(f"{files[fold]} takes {model.width} features, not the run's {width}; use its encoder")
        if model.classes != len(classes):
            raise InputError(f"{files[fold]} has {model.classes} classes, not {len(classes)}; check --class-names")
    beside = [own for fold, file in files.items() if (own := file.with_name(f"splits_{fold}.csv")).is_file()]
    unknown = "encoder, pixel size or regions" if beside else "encoder, pixel size, regions or training patients"
    note = f"The checkpoints do not record their {unknown}, so those could not be checked."
    return Trained(models, classes, None, [split for file in beside for split in load_splits(file)], set(), [note])


def _from_tables(
    run: Run,
    tables: list[Path],
    label: str | None,
    trained: Trained,
    regions: RegionSettings,
    settings: CohortSettings,
    scanner_column: str | None,
) -> tuple[Study, BagSource]:
    cohort = cohort_of(tables, [run.path], settings)
    label = label_column(cohort, label or (trained.label if trained.label and cohort.has(trained.label) else None))
    selection = BagSource.of(run, regions, [member.slide_id for member in cohort.members])
    leave_out_bagless(cohort, [selection])
    slides = labelled_slides(cohort, label, trained.classes)[0]
    factors = patient_factors(cohort, run, slides, scanner_column)
    notes = list(trained.notes)
    if label and (unlabelled := set(slides.patient_id) - set(slides.patient_id[slides.label != ""])):
        notes.append(f"{len(unlabelled)} patients have no known {label}, so they are predicted but not scored.")
    study = Study(slides, label or trained.label, trained.classes, cohort.excluded, notes, cohort.notes, factors)
    return study, selection


def _from_names(run: Run, trained: Trained, regions: RegionSettings) -> tuple[Study, BagSource]:
    """Each slide is a patient, unless barcodes say otherwise."""
    selection = BagSource.of(run, regions, [record["slide_id"] for record in run.records()])
    require_one_tile_size(run, selection.kept)
    rows = [(name, patient_from_name(name), "") for name in selection.kept]
    slides = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label"])
    excluded = pd.DataFrame(list(selection.faults.items()), columns=["slide_id", "reason"])
    return Study(slides, trained.label, trained.classes, excluded, trained.notes), selection


def _refuse_known(slides: pd.DataFrame, selection: BagSource, trained: Trained) -> None:
    def is_known(slide_id: str, patient_id: str) -> bool:
        is_fitted = any(split.part_of(slide_id, patient_id) in ("train", "val") for split in trained.splits)
        return is_fitted or not trained.fingerprints.isdisjoint(fingerprint(selection, slide_id).split())

    if known := [row for row in slides.itertuples() if is_known(row.slide_id, row.patient_id)]:
        count, first = len({row.patient_id for row in known}), known[0]
        cause = f"{count} patients were in the model's training, such as {first.patient_id} (slide {first.slide_id})"
        raise InputError(f"{cause}; leave them out of --table, or give other people ids of their own")


def _in_words(rule: dict[str, str]) -> str:
    flags = [flag(name) if value == "given" else f"{flag(name)} {value}" for name, value in rule.items()]
    return f"tiles chosen by {' '.join(flags)}" if rule else "the whole tissue"
