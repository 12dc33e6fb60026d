"""How gene expression groups the patients, beside their labels and the model's calls."""

from ...runs.results.reader import Result
from ..common.blocks import Block, Caution, Collapsed, Headline, Picture, Section, TableBlock, Text, input_notes
from ..common.result import AnalysisResult

_MOST_ROWS = 200


def summary(result: Result) -> str:
    """For the terminal."""
    lines = input_notes(result)
    lines.append("{patients:,} patients; {expressed_genes:,} of {genes:,} genes are expressed".format(**result.facts))
    if left_out := result.facts["columns_left_out"]:
        lines.append(f"{left_out:,} columns were left out; see left_out.csv")
    return "\n".join([*lines, f"heatmap and PCA in {result.path}"])


def section(result: Result) -> Section:
    facts, settings = result.facts, result.facts["settings"]
    samples = result.table("samples.csv", ("sample", "label", "predicted")).fillna({"predicted": ""})
    genes, left_out = result.table("genes.csv"), result.table("left_out.csv", ("column",))
    predicted = samples[samples.predicted != ""]
    wrong = predicted[predicted.predicted != predicted.label]
    headline = [(f"{len(samples):,}", "patients with RNA"), (f"{facts['expressed_genes']:,}", "genes expressed")]
    blocks: list[Block] = [
        Headline(headline + [(f"{len(wrong):,}", "patients that the model got wrong")] * bool(len(predicted))),
        Text(
            f"Neither {facts['label']} nor the slides had any part in arranging these patients. Genes with at least "
            f"{settings['min_cpm']:g} counts per million in {settings['min_samples']} samples were kept, of "
            f"{facts['genes']:,}, and corrected for each sample's depth."
        ),
        *map(Text, input_notes(result)),
        Picture(
            result.path / "heatmap.png",
            f"The {len(genes):,} most variable genes. Patients are columns, and alike ones are neighbours.",
        ),
        Picture(
            result.path / "pca.png",
            "Principal components of all expressed genes."
            + " Rings mark wrong predictions: one among the other class suggests a tumour that is unlike its label."
            * bool(len(wrong)),
        ),
    ]
    if missing := facts["patients_without_counts"]:
        labelled = missing + len(samples)
        blocks.append(Caution(f"There are no usable counts for {missing:,} of the {labelled:,} patients with a label."))
    if facts["missing_values"] or facts["duplicate_genes"]:
        repairs = "{missing_values:,} missing counts got their gene's median; {duplicate_genes:,} rows repeated a gene."
        blocks.append(Text(repairs.format(**facts)))
    if len(wrong):
        rows = wrong[["patient_id", "label", "predicted", "pc1", "pc2"]].head(_MOST_ROWS).to_numpy().tolist()
        blocks.append(
            Collapsed("Wrong predictions", [TableBlock(("Patient", "Label", "Predicted", "PC 1", "PC 2"), rows)])
        )
    if len(left_out):
        table = TableBlock(("Column", "Reason"), left_out.head(_MOST_ROWS).to_numpy().tolist())
        blocks.append(Collapsed(f"{len(left_out):,} columns left out", [table]))
    return Section("Gene expression", blocks)


class ExpressionResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
