"""A result of `expression`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from ...core.notation import counted
from ..common.blocks import (
    Block,
    Caution,
    Collapsed,
    Headline,
    Picture,
    Section,
    TableBlock,
    Text,
    input_notes,
    method_block,
)
from ..common.result import AnalysisResult
from .settings import ExpressionSettings

if TYPE_CHECKING:
    import pandas as pd


class ExpressionFacts(TypedDict):
    """What `expression` records in the result's manifest. Version 0.3.0 did not record the optional keys."""

    label: str
    classes: list[str]
    counts: str
    """The name of the file of counts."""
    patients: int
    patients_without_counts: int
    genes: int
    expressed_genes: int
    duplicate_genes: int
    missing_values: int
    columns_left_out: int
    explained_variance: list[float]
    table_notes: NotRequired[list[str]]
    label_notes: NotRequired[list[str]]


class ExpressionResult(AnalysisResult):
    """The tables and pictures that `expression` wrote to the folder `path`."""

    @property
    def info(self) -> ExpressionFacts:
        """The label, the numbers of patients and genes, and the other facts in the manifest."""
        return cast(ExpressionFacts, self.facts)

    @property
    def samples(self) -> pd.DataFrame:
        """A row for each patient, with the label, the prediction, the reads and the principal components."""
        return self.table("samples.csv", ("sample", "label", "predicted")).fillna({"label": "", "predicted": ""})

    @property
    def genes(self) -> pd.DataFrame:
        """The genes in the heatmap, in order of decreasing variance."""
        return self.table("genes.csv", ("gene", "name"))

    @property
    def left_out(self) -> pd.DataFrame:
        """The columns of the counts that were not used, each with its reason."""
        return self.table("left_out.csv", ("column",))

    def summary(self) -> str:
        info, lines = self.info, input_notes(self)
        lines.append(
            f"{info['patients']:,} patients; {info['expressed_genes']:,} of {info['genes']:,} genes are expressed"
        )
        if info["columns_left_out"]:
            lines.append(f"{info['columns_left_out']:,} columns were left out; see left_out.csv")
        return "\n".join([*lines, f"wrote the heatmap and the PCA to {self.path}"])

    def section(self) -> Section:
        info, samples, left_out = self.info, self.samples, self.left_out
        settings = ExpressionSettings(**{name: self.facts["settings"][name] for name in ("min_cpm", "min_samples")})
        wrong = samples[is_mispredicted(samples)]
        headline = [(f"{len(samples):,}", "patients with RNA"), (f"{info['expressed_genes']:,}", "genes expressed")]
        if ((samples.label != "") & (samples.predicted != "")).any():
            headline.append((f"{len(wrong):,}", "patients that the model got wrong"))
        components = "The first two principal components of all expressed genes."
        if len(wrong):
            components += (
                " Rings mark wrong predictions. A ring among the patients of another class suggests that the tumour "
                "resembles that class."
            )
        method = (
            f"The patients are arranged by their RNA counts alone, without using {info['label']} or the slides. "
            f"Of {info['genes']:,} genes, those with at least {settings.min_cpm:g} counts per million in "
            f"{settings.min_samples} samples were kept, and were corrected for each sample's sequencing depth."
        )
        blocks: list[Block] = [Headline(headline), Picture(self.path / "pca.png", components, 600)]
        if missing := info["patients_without_counts"]:
            total = missing + len(samples)
            blocks.append(
                Caution(f"There are no usable counts for {missing:,} of the {total:,} patients with a label.")
            )
        if info["missing_values"]:
            blocks.append(Text(f"{info['missing_values']:,} missing counts were replaced by their gene's median."))
        if info["duplicate_genes"]:
            blocks.append(Text(f"{info['duplicate_genes']:,} rows were left out because they repeat a gene."))
        genes = Picture(
            self.path / "heatmap.png", "Each column is a patient, and similar patients are next to each other."
        )
        blocks.append(Collapsed(f"The {len(self.genes):,} most variable genes", [genes]))
        if len(wrong):
            rows = wrong[["patient_id", "label", "predicted", "pc1", "pc2"]].to_numpy().tolist()
            table = TableBlock(("Patient", "Label", "Predicted", "PC 1", "PC 2"), rows)
            blocks.append(Collapsed("Wrong predictions", [table]))
        if len(left_out):
            table = TableBlock(("Column", "Reason"), left_out.to_numpy().tolist())
            blocks.append(Collapsed(f"{counted(len(left_out), 'column')} left out", [table]))
        finding = (
            f"The RNA of {counted(len(samples), 'patient')} is plotted by {info['label']}, on two components that hold "
            f"{sum(info['explained_variance'][:2]):.0%} of the variance. No statistical test was made."
        )
        return Section("Gene expression", finding, [*blocks, method_block(self, method)])


def is_mispredicted(samples: pd.DataFrame) -> pd.Series:
    """A prediction can be wrong only for a patient who has a label."""
    return (samples.label != "") & (samples.predicted != "") & (samples.predicted != samples.label)
