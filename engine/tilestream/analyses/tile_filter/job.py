"""Runs `filter`: fits a classifier or loads a stored one, and scores every tile of a run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from ...cohorts.cohort import FROM_BARCODE, Cohort
from ...cohorts.columns import Condition
from ...cohorts.ids import SlideIndex, normalise_name, patient_from_name, read_barcode
from ...cohorts.settings import SplitSettings
from ...cohorts.split_files import load_splits, numbered_split
from ...cohorts.tables import column_key
from ...core.devices import Device, resolve_device
from ...core.errors import InputError, SlideError
from ...core.settings import as_list
from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...runs.pixels import RunPixels
from ...runs.results.reader import default_output
from ...runs.results.writer import write_result
from ...runs.run import Record, Run
from ..common.cohort import cohort_of, splits_of
from ..common.stored_models import open_model
from .classifiers import FineTunedClassifier, LinearClassifier
from .labels import TileLabels, read_labels
from .output import FilterOutput, first_failure
from .result import FilterFacts, FilterResult
from .settings import SAMPLE_TYPE, FilterCohort, FilterConfig, FilterRegionSettings, FilterSettings, TuningSettings

_MODEL_FILE = "model.safetensors"
_DEFAULT_THRESHOLD = 0.5
_MIN_PATIENTS = 3
_STORED_SETTINGS = (FilterSettings, TuningSettings, FilterRegionSettings, FilterCohort)


@dataclass(frozen=True)
class FittedFilter:
    """A classifier with its threshold and the patients whom it was fitted on."""

    classifier: LinearClassifier | FineTunedClassifier
    threshold: float
    patients: list[str]
    slides: list[str]
    """All the slides of those patients, labelled or not, since no table may name their patients later."""
    fingerprints: list[str]

    @classmethod
    def load(cls, path: Path) -> Self:
        file = open_model(path, "filter").path / _MODEL_FILE
        facts = read_facts(file, "filter", "filter")
        kind = FineTunedClassifier if facts["classifier"]["arch"] else LinearClassifier
        classifier, fitted_on = kind(read_tensors(file), facts["classifier"]), facts["fitted_on"]
        return cls(classifier, facts["threshold"], fitted_on["patients"], fitted_on["slides"], fitted_on["contents"])

    def save(self, folder: Path) -> None:
        fitted_on = {"patients": self.patients, "slides": self.slides, "contents": self.fingerprints}
        facts = {"classifier": self.classifier.facts, "threshold": self.threshold, "fitted_on": fitted_on}
        write_tensors(folder / _MODEL_FILE, self.classifier.tensors, {"filter": facts})

    def seen_slides(self, run: Run, records: list[Record], patient_of: dict[str, str]) -> set[str]:
        """The slides of the patients whom it was fitted on, even if they were renamed since."""
        patients, slides = set(map(normalise_name, self.patients)), set(map(normalise_name, self.slides))
        fingerprints = set(self.fingerprints)
        for record in records:
            if normalise_name(record["slide_id"]) in slides or fingerprints & run.fingerprints(record):
                patients.add(normalise_name(patient_of[record["slide_id"]]))
        return {slide for slide, patient in patient_of.items() if normalise_name(patient) in patients}


def run(config: FilterConfig) -> FilterResult:
    view = Run(Path(config.run)).select(masks=config.masks, keep=config.keep, frame=config.frame)
    device, pixels, records = resolve_device(config.device), RunPixels(view, config.slides), view.records()
    stored = FittedFilter.load(Path(config.model)) if config.model else None
    out, tables = Path(config.out or default_output(view.path, "filter")), as_list(config.table)
    question = {"tables": tables, "splits": config.splits}
    with write_result(out, "filter", *map(config.part, _STORED_SETTINGS), runs=[view], question=question) as draft:
        slide_ids = [record["slide_id"] for record in records]
        used = [slide for slide in slide_ids if slide not in view.to_leave_out()]
        draft.used_slides(used)
        tile_counts, failures = _tile_counts(view, used, is_selection=bool(config.masks) or config.keep is not None)
        notes: list[str] = []
        cohort = cohort_of(tables or [_patients_table(slide_ids, config, notes)], [view], config.part(FilterCohort))
        labels = read_labels(view, cohort, tile_counts, config)
        patient_of = {slide: cohort.patient_of.get(slide) or patient_from_name(slide) for slide in slide_ids}
        if unused := labels.unused_annotations:
            example = f"{unused[0]}: {labels.unlabelled[unused[0]]}"
            notes.append(f"The annotations of {len(unused)} slides were not used, such as {example}.")

        model = stored or _fit(pixels, records, cohort, labels, patient_of, config, device)
        model = replace(model, threshold=config.threshold or model.threshold)
        model.save(draft.folder)
        seen = model.seen_slides(view, records, patient_of)
        held_out = ({member.slide_id for member in cohort.members} & labels.is_tumour.keys()) - seen
        # If an earlier filter chose the tiles, its training patients also influence this result.
        seen |= {slide for slide in tile_counts if view.seen_by_filter(slide)}
        output = FilterOutput(pixels, records, model.threshold, labels, patient_of, seen, held_out, failures, notes)
        for scored in model.classifier.logits(pixels, [slide for slide, count in tile_counts.items() if count], device):
            output.add(scored)
        maps = output.write(draft, cohort, len(model.patients), config.seed)
        facts: FilterFacts = {
            "run": str(view.path.resolve()),
            "splits": str(config.splits) if config.splits else None,
            "arch": model.classifier.facts["arch"],
            "threshold": model.threshold,
            "fitted_on": {"patients": model.patients, "slides": model.slides},
            "maps": maps,
            "notes": notes,
            "table_notes": cohort.notes if tables else [],
            "label_notes": labels.notes,
        }
        draft.facts.update(facts)
    return FilterResult(out)


def _tile_counts(run: Run, slide_ids: list[str], is_selection: bool) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the number of tiles of each usable slide, and the reason for each other slide."""
    counts, failures = {}, {}
    for slide in slide_ids:
        try:
            counts[slide] = len(run.selection(slide)[0]) if is_selection else run.usable_record(slide)["tiles"]
        except SlideError as error:
            failures[slide] = str(error).removeprefix(f"{slide} ")
    if not any(counts.values()):
        example = f" ({first_failure(failures)})" if failures else ""
        raise InputError(f"{run.path} has no tile to score{example}; see its slides.csv")
    return counts, failures


def _patients_table(slide_ids: list[str], config: FilterConfig, notes: list[str]) -> pd.DataFrame:
    """Replaces --table if there is none. The patients then come from the split file and from barcodes."""
    columns = {column_key(each.column) for text in as_list(config.where) for each in Condition.parse(text)}
    if columns - set(FROM_BARCODE):
        raise InputError("--where tests the columns of a table; give --table too")
    in_splits = load_splits(config.splits)[0].patient_of if config.splits else {}
    index, rows, unknown = SlideIndex(in_splits), [], 0
    for slide in slide_ids:
        patient = next((in_splits[name] for name in index.find(slide)), read_barcode(slide).patient_id)
        if not patient:
            unknown += 1
        # One extension is removed from each id when a table is read, and an id may itself end in an extension.
        rows.append((f"{slide}.svs", patient or slide))
    if unknown:
        notes.append(
            f"The patient of {unknown} of the slides is unknown, so each counts as one patient. --table names them."
        )
    return pd.DataFrame(rows, columns=["slide_id", "patient_id"])


def _fit(
    pixels: RunPixels,
    records: list[Record],
    cohort: Cohort,
    labels: TileLabels,
    patient_of: dict[str, str],
    config: FilterConfig,
    device: Device,
) -> FittedFilter:
    train = {slide: labels.is_tumour[slide] for slide in _training_slides(cohort, labels, config)}
    classifier = (
        FineTunedClassifier.fit(pixels, train, patient_of, config, device, config.seed)
        if config.arch
        else LinearClassifier.fit(pixels.run, train, patient_of, config.seed)
    )
    patients = {patient_of[slide] for slide in train}
    records = [record for record in records if patient_of[record["slide_id"]] in patients]
    slides = [record["slide_id"] for record in records]
    fingerprints = {each for record in records for each in pixels.run.fingerprints(record)}
    return FittedFilter(classifier, _DEFAULT_THRESHOLD, sorted(patients), slides, sorted(fingerprints))


def _training_slides(cohort: Cohort, labels: TileLabels, config: FilterConfig) -> list[str]:
    """Returns the slides to train on. Slides that are neither trained on nor held out are excluded from the cohort."""
    if missing := labels.missing_class(labels.is_tumour):
        slide = next(iter(labels.unused_annotations or labels.unlabelled), "")
        example = f" ({slide}: {labels.unlabelled[slide]})" if slide else ""
        raise InputError(
            f"no tile is labelled {missing}{example}; give --annotations, or a --table with a --label for slides"
        )
    cohort.exclude(["" if member.slide_id in labels.is_tumour else "no labels" for member in cohort.members])
    patients, column = len({member.patient_id for member in cohort.members}), config.label or SAMPLE_TYPE
    file = Path(config.splits) if config.splits else None
    if patients < _MIN_PATIENTS and not file:
        raise InputError(f"{patients} labelled patients are too few to hold any out; label at least {_MIN_PATIENTS}")
    settings = SplitSettings(
        label=column if all(cohort.text(column)) else None,
        folds=max(2, min(config.folds, patients)),
        validation=0,
        ignore_site=config.ignore_site,
        seed=config.seed,
    )
    splits, _ = splits_of(cohort, file, settings)
    train = numbered_split(splits, config.split or 0, file).slides["train"]
    if missing := labels.missing_class(train):
        raise InputError(
            f"no training patient has a tile labelled {missing}; label more patients, or choose other splits"
        )
    return train
