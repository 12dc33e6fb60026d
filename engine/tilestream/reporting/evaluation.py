"""The report's section on a comparison of encoders."""

from ..analyses.common.blocks import Block, Caution, Section, TableBlock, Text
from ..pretraining.evaluation.result import EvaluationResult, describe_split


def section(result: EvaluationResult) -> Section:
    metrics = result.metrics
    meaning = "The probes' scores are balanced accuracies, and every score has its 95% confidence interval."
    blocks: list[Block] = [Text(f"The encoders were tested on {describe_split(metrics)} {meaning}")]
    for rows in filter(None, (result.score_rows(), result.difference_rows())):
        header = [title if title == "kNN" else title[0].upper() + title[1:] for title in rows[0]]
        blocks.append(TableBlock(header, [list(row.values()) for row in rows]))
    return Section("Comparison of encoders", [*blocks, *map(Caution, metrics["notes"])])
