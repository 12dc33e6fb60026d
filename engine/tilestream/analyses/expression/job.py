"""Finds the patients' labels, reads and analyses their counts, and writes the result."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list

from ...cohorts.cohort import Cohort
from ...cohorts.settings import CohortSettings
from ...cohorts.tables import column_key, table_path
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.results.reader import MANIFEST, default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ..classify.result import ClassifyResult
from ..common.cohort import cohort_of
from ..common.label_values import parse_class_names, read_classes, with_counts
from ..common.run_tiles import without_rejected
from .analysis import analyse
from .charts import draw_components, draw_heatmap
from .counts import SampleIndex, read_counts
from .result import ExpressionFacts, ExpressionResult
from .settings import ExpressionConfig, ExpressionSettings


@dataclass(frozen=True)
class _PatientLabels:
    column: str
    classes: list[str]
    patients: pd.DataFrame
    """The index is the patient's id. The columns `label` and `predicted` may be ""."""
    patient_of: dict[str, str]
    """The patient of each slide."""
    table_notes: list[str]
    classifier: ClassifyResult | None = None


def run(config: ExpressionConfig) -> ExpressionResult:
    source = Run(Path(config.run))
    out, labels = Path(config.out or default_output(source.path, "expression")), _find_labels(config, source)
    settings = config.part(ExpressionSettings), config.part(CohortSettings)
    question = {
        "tables": config.table,
        "counts": config.counts,
        "label": labels.column,
        "classification": config.classification,
    }
    with write_result(out, "expression", *settings, runs=[source], question=question) as draft:
        if labels.classifier:
            draft.made_from(labels.classifier, "patients.csv")
        index = SampleIndex(labels.patients.index, labels.patient_of, config.sample_ids)
        counts = read_counts(config.counts, index, config.estimated, config.include_normal)
        analysis = analyse(counts.values, config)
        samples = counts.samples.join(labels.patients, on="patient_id").assign(
            reads=counts.values.sum(axis=0).astype(np.int64),
            size_factor=analysis.size_factors,
            pc1=analysis.components[:, 0],
            pc2=analysis.components[:, 1],
            heatmap_column=np.argsort(leaves_list(analysis.sample_tree)) + 1,
        )
        patients = set(samples.patient_id)
        slides = {slide for slide, patient in labels.patient_of.items() if patient in patients}
        draft.used_slides(slides - source.to_leave_out().keys(), reads_tiles=False)
        genes = counts.genes.iloc[analysis.top].reset_index(drop=True)
        genes["deviation"] = analysis.normalised.std(axis=1, ddof=1)
        genes["heatmap_row"] = np.argsort(leaves_list(analysis.gene_tree)) + 1
        values = pd.DataFrame(analysis.normalised.round(4), columns=list(samples.patient_id))
        draft.table("samples.csv", samples)
        draft.table("genes.csv", genes)
        draft.table("normalised.csv", pd.concat([genes.gene, values], axis=1))
        draft.table("left_out.csv", counts.left_out)
        draw_heatmap(draft.file("heatmap.png"), analysis, list(genes["name"]), samples, labels.column, labels.classes)
        draw_components(draft.file("pca.png"), analysis, samples, labels.column, labels.classes)
        sizes = {name: int((samples.label == name).sum()) for name in labels.classes}
        facts: ExpressionFacts = {
            "table_notes": labels.table_notes,
            "label_notes": [f"The classes of {labels.column} are {with_counts(sizes)}."],
            "label": labels.column,
            "classes": labels.classes,
            "counts": table_path(config.counts).name,
            "patients": len(samples),
            "patients_without_counts": len(labels.patients) - len(samples),
            "genes": len(counts.genes),
            "expressed_genes": analysis.expressed,
            "duplicate_genes": counts.duplicate_genes,
            "missing_values": counts.missing_values,
            "columns_left_out": len(counts.left_out),
            "explained_variance": analysis.explained.tolist(),
        }
        draft.facts.update(facts)
    return ExpressionResult(out)


def _find_labels(config: ExpressionConfig, run: Run) -> _PatientLabels:
    """Takes the labels from the result of `classify` if it predicts the wanted column, and else from the tables."""
    tables, names = as_list(config.table), parse_class_names(config.class_names)
    cohort = cohort_of(tables, [run], config.part(CohortSettings)) if tables else None
    folder = Path(config.classification or default_output(run.path, "classify"))
    if config.classification or (folder / MANIFEST).exists():
        # A classifier of another label is not used, so it does not matter whether it is out of date.
        classified = ClassifyResult(folder, "classify", as_model=True).info["label"]
        if not config.label or column_key(config.label) == column_key(classified or ""):
            classifier = ClassifyResult(folder, "classify")
            if names and set(names) != set(classifier.classes):
                raise InputError(f"the classes of {folder} are {','.join(classifier.classes)}; leave out --class-names")
            return _from_classifier(classifier, cohort, run)
        if config.classification:
            raise InputError(f"{folder} predicts {classified!r}, not {config.label!r}; leave out --label")
    if not cohort or not config.label:
        raise InputError(f"{folder} has no such labels; run `tilestream classify` first, or give --table and --label")
    values, classes = read_classes(cohort, config.label, names)
    label_of = {member.patient_id: value for member, value in zip(cohort.members, values, strict=True) if value}
    patients = pd.DataFrame({"label": pd.Series(label_of, dtype=object), "predicted": ""})
    return _PatientLabels(config.label, classes, patients, cohort.patient_of, cohort.notes)


def _from_classifier(classifier: ClassifyResult, cohort: Cohort | None, run: Run) -> _PatientLabels:
    """With a cohort, only its patients are used. A patient whose slides are all rejected is left out."""
    patients, slides = classifier.predictions.set_index("patient_id"), classifier.slide_predictions
    patients = patients[patients.index.isin(without_rejected(slides, run).patient_id)]
    notes = classifier.info.get("table_notes", [])
    if cohort:
        patients = patients[patients.index.isin([member.patient_id for member in cohort.members])]
        notes = list(dict.fromkeys([*notes, *cohort.notes]))
    patient_of = dict(zip(slides.slide_id, slides.patient_id, strict=True))
    column = classifier.info["label"] or "label"
    return _PatientLabels(column, classifier.classes, patients[["label", "predicted"]], patient_of, notes, classifier)
