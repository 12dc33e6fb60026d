"""Reads the counts, analyses them, and writes the result."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import leaves_list

from ...cohorts.settings import CohortSettings
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import write_result
from ...runs.run import Run
from ..common.label_values import with_counts
from .analysis import analyse
from .charts import draw_components, draw_heatmap
from .counts import read_counts
from .patients import SampleIndex, labels_of
from .result import ExpressionResult
from .settings import ExpressionConfig, ExpressionSettings


def _expression(
    run: Path,
    counts_file: Path,
    settings: ExpressionSettings,
    cohort: CohortSettings,
    tables: list[Path] | None = None,
    classification: Path | None = None,
    out: Path | None = None,
) -> Result:
    out = out or default_output(Run(run).path, "expression")
    labels = labels_of(run, classification, tables, settings.label, cohort)
    question = {"tables": tables, "counts": counts_file, "label": labels.column}
    with write_result(out, "expression", settings, cohort, question=question) as draft:
        if labels.classifier:
            draft.made_from(labels.classifier, "patients.csv")
        index = SampleIndex(labels, settings.sample_ids)
        counts = read_counts(counts_file, index, settings.estimated, cohort.include_normal)
        analysis = analyse(counts.values, settings)
        samples = counts.samples.join(labels.patients, on="patient_id").assign(
            reads=counts.values.sum(axis=0).astype(np.int64),
            size_factor=analysis.size_factors,
            pc1=analysis.components[:, 0],
            pc2=analysis.components[:, 1],
            heatmap_column=np.argsort(leaves_list(analysis.sample_tree)) + 1,
        )
        genes = counts.genes.iloc[analysis.top].reset_index(drop=True)
        genes["deviation"] = analysis.normalised.std(axis=1, ddof=1)
        genes["heatmap_row"] = np.argsort(leaves_list(analysis.gene_tree)) + 1
        values = pd.DataFrame(analysis.normalised.round(4), columns=list(samples.patient_id))
        draft.table("samples.csv", samples)
        draft.table("genes.csv", genes)
        draft.table("normalised.csv", pd.concat([genes.gene, values], axis=1))
        draft.table("left_out.csv", counts.left_out)
        draw_heatmap(draft.file("heatmap.png"), analysis, list(genes["name"]), samples, labels)
        draw_components(draft.file("pca.png"), analysis, samples, labels)
        sizes = {name: int((samples.label == name).sum()) for name in labels.classes}
        draft.facts |= {
            "table_notes": labels.table_notes,
            "label_notes": [f"The classes of {labels.column} are {with_counts(sizes)}."],
            "label": labels.column,
            "classes": labels.classes,
            "counts": counts_file.name,
            "patients": len(samples),
            "patients_without_counts": len(labels.patients) - len(samples),
            "genes": len(counts.genes),
            "expressed_genes": analysis.expressed,
            "duplicate_genes": counts.duplicate_genes,
            "missing_values": counts.missing_values,
            "columns_left_out": len(counts.left_out),
            "explained_variance": analysis.explained,
        }
    return Result(out)


def run(config: ExpressionConfig) -> ExpressionResult:
    return ExpressionResult(
        _expression(
            config.run,
            config.counts,
            config.part(ExpressionSettings),
            config.part(CohortSettings),
            config.table,
            config.classification,
            config.out,
        ).path
    )
