"""Predicts the patients of another run with all the folds' models together."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ...cohorts.ids import patient_from_name
from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import load_splits
from ...cohorts.splits import Split, label_column
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...encoders.catalogue import find_named
from ...encoders.settings import EncoderSettings
from ...runs.results.reader import default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ...runs.signature import UNKNOWN_ENCODER, require_one_tile_size, require_same_features
from ...tiling.settings import RegionSettings
from ..common.bags import BagSource, describe_bags, exclude_slides_without_bags
from ..common.cohort import cohort_of
from ..common.confounders import patient_factors
from ..common.label_values import parse_class_names
from ..common.stored_models import find_model, require_same_regions
from .clam import Clam, read_model
from .labels import LabelledCohort, labelled_slides
from .output import predict, write_files
from .result import ClassifyResult
from .settings import ClassifyConfig, ClassifySettings

_CHECKPOINT_NAME = re.compile(r"s_(\d+)_checkpoint\.pt")


@dataclass(frozen=True)
class _Ensemble:
    path: Path
    models: dict[int, Clam]
    classes: list[str]
    is_order_given: bool
    label: str | None
    splits: list[Split]
    """The splits on which the models were trained, where those are known."""
    fingerprints: set[str]
    """The fingerprints of the slides in those splits."""
    notes: list[str]


def predict_run(config: ClassifyConfig) -> ClassifyResult:
    assert config.model
    run, device = Run(as_list(config.runs)[0]), resolve_device(config.device)
    regions, names = config.part(RegionSettings), parse_class_names(config.class_names)
    if stored := find_model(Path(config.model), "classify"):
        config.refuse("a result of `classify` records its own encoder", "model_encoder")
        ensemble = _load_result(ClassifyResult(stored.path), run, regions)
    else:
        ensemble = _load_checkpoints(Path(config.model), run, names, config.model_encoder)
    if names and names != ensemble.classes:
        raise InputError(f"the model's classes are {','.join(ensemble.classes)}; leave out --class-names")
    tables = as_list(config.table)
    cohort, source = _from_tables(config, run, ensemble) if tables else _from_slide_ids(run, regions, ensemble)
    _refuse_training_patients(cohort.slides, source, ensemble)
    out = Path(config.out or default_output(run.path, "classify"))
    if (out / "splits.json").exists():
        raise InputError(f"the predictions would replace the models trained in {out}; choose another --out")

    models = {fold: model.to(device.memory) for fold, model in ensemble.models.items()}
    settings = config.part(ClassifySettings), regions, config.part(CohortSettings)
    question = {"tables": tables, "label": cohort.label}
    with write_result(out, "classify", *settings, runs=[run], question=question) as draft:
        draft.used_slides(cohort.slides.slide_id)
        rows = pd.concat(cohort.slides.assign(fold=fold, part="test") for fold in models)
        predictions = predict(draft, source, rows, models, cohort.classes)
        facts = describe_bags(run, regions)
        metrics, _ = write_files(draft, cohort, source, facts, models, predictions, ensemble.path)
        draft.json("metrics.json", metrics)
    return ClassifyResult(out)


def _load_result(result: ClassifyResult, run: Run, regions: RegionSettings) -> _Ensemble:
    require_same_features(result.info["signature"], run)
    require_same_regions(result, run, regions)
    cells = result.table("slides.csv", ["fingerprint"]).fingerprint
    return _Ensemble(
        result.path,
        result.load_models(),
        result.classes,
        is_order_given=bool(result.facts["settings"]["class_names"]),
        label=result.info["label"],
        splits=load_splits(result.path / "splits.json"),
        fingerprints={fingerprint for cell in cells for fingerprint in cell.split()},
        notes=[],
    )


def _load_checkpoints(path: Path, run: Run, names: list[str] | None, encoder: str | None) -> _Ensemble:
    """Loads CLAM's own checkpoints, which hold nothing but weights."""
    files, width = _find_checkpoints(path), run.encoder["width"]
    models = {fold: read_model(file) for fold, file in files.items()}
    classes = names or [str(number) for number in range(next(iter(models.values())).classes)]
    for fold, model in models.items():
        if model.width != width:
            raise InputError(f"{files[fold]} takes {model.width} features, not the run's {width}; use its encoder")
        if model.classes != len(classes):
            raise InputError(f"{files[fold]} has {model.classes} classes, not {len(classes)}; check --class-names")
    notes = []
    if encoder:
        _require_encoder(encoder, run)
    else:
        notes.append(
            f"The encoder was not checked, because the checkpoints do not record it. These predictions are valid only "
            f"if the model was trained on features from the run's encoder ({run.encoder['name']}). Other encoders "
            f"may also give {width} features. Name the model's encoder with --model-encoder to have it checked."
        )
    split_files = [file.with_name(f"splits_{fold}.csv") for fold, file in files.items()]
    splits = [split for file in split_files if file.is_file() for split in load_splits(file)]
    unrecorded = "pixel size or regions" if splits else "pixel size, regions or training patients"
    notes.append(f"The checkpoints do not record their {unrecorded}, so those could not be checked.")
    return _Ensemble(path, models, classes, False, None, splits, set(), notes)


def _find_checkpoints(path: Path) -> dict[int, Path]:
    """One file, or the checkpoints in a results folder of CLAM's, by fold."""
    if path.is_file():
        match = _CHECKPOINT_NAME.fullmatch(path.name)
        return {int(match[1]) if match else 0: path}
    found = {int(match[1]): file for file in path.glob("*.pt") if (match := _CHECKPOINT_NAME.fullmatch(file.name))}
    if not found:
        raise InputError(f"{path} holds no models; give a result of `tilestream classify`, or CLAM's s_N_checkpoint.pt")
    return dict(sorted(found.items()))


def _require_encoder(name: str, run: Run) -> None:
    def canonical(name: str) -> str:
        named = find_named(EncoderSettings(name))
        return named.name if named else name.casefold()

    used = run.encoder["name"]
    if used == UNKNOWN_ENCODER:
        raise InputError(
            f"{run.path} does not name its encoder, so --model-encoder cannot be checked; "
            "import its features again with `tilestream import --encoder NAME`"
        )
    if canonical(name) != canonical(used):
        raise InputError(
            f"the model was trained on features from {name}, but {run.path} has features from {used}; "
            "embed its slides with the model's encoder"
        )


def _from_tables(config: ClassifyConfig, run: Run, ensemble: _Ensemble) -> tuple[LabelledCohort, BagSource]:
    cohort = cohort_of(as_list(config.table), [run], config.part(CohortSettings))
    trained_label = ensemble.label if ensemble.label and cohort.has(ensemble.label) else None
    label = label_column(cohort, config.label or trained_label)
    source = BagSource.of(run, config.part(RegionSettings), [member.slide_id for member in cohort.members])
    exclude_slides_without_bags(cohort, [source])
    slides, _ = labelled_slides(cohort, label, ensemble.classes)
    notes = list(ensemble.notes)
    unlabelled = set(slides.patient_id) - set(slides.patient_id[slides.label != ""])
    if label and unlabelled:
        notes.append(f"{len(unlabelled)} patients have no known {label}, so they are predicted but not scored.")
    factors = patient_factors(cohort, run, slides, config.scanner_column)
    label = label or ensemble.label
    labelled = LabelledCohort(
        slides, label, ensemble.classes, ensemble.is_order_given, cohort.excluded, notes, cohort.notes, factors
    )
    return labelled, source


def _from_slide_ids(run: Run, regions: RegionSettings, ensemble: _Ensemble) -> tuple[LabelledCohort, BagSource]:
    """Without a table, each slide is a patient, unless barcodes say otherwise."""
    source = BagSource.of(run, regions, [record["slide_id"] for record in run.records()])
    require_one_tile_size(run, source.kept)
    rows = [(slide_id, patient_from_name(slide_id), "") for slide_id in source.kept]
    slides = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label"])
    excluded = pd.DataFrame(list(source.faults.items()), columns=["slide_id", "reason"])
    return LabelledCohort(
        slides, ensemble.label, ensemble.classes, ensemble.is_order_given, excluded, ensemble.notes
    ), source


def _refuse_training_patients(slides: pd.DataFrame, source: BagSource, ensemble: _Ensemble) -> None:
    def was_in_training(slide_id: str, patient_id: str) -> bool:
        is_listed = any(split.part_of(slide_id, patient_id) in ("train", "val") for split in ensemble.splits)
        return is_listed or not ensemble.fingerprints.isdisjoint(source.fingerprints(slide_id))

    if seen := [row for row in slides.itertuples() if was_in_training(row.slide_id, row.patient_id)]:
        count, first = len({row.patient_id for row in seen}), seen[0]
        raise InputError(
            f"{count} patients were in the model's training, such as {first.patient_id} (slide {first.slide_id}); "
            "leave them out of --table, or give them other ids if they are other people"
        )
