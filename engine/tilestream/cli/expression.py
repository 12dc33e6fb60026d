"""`expression`."""

from pathlib import Path
from typing import Annotated

import typer

from ..cohorts.settings import CohortSettings
from ..jobs.expression.settings import ExpressionSettings
from .arguments import ResultOut, RunFolder, Tables
from .flags import with_settings

app = typer.Typer()


@app.command()
@with_settings
def expression(
    run: RunFolder,
    counts: Annotated[Path, typer.Option(help="Raw RNA counts, genes by samples.", show_default=False)],
    method: ExpressionSettings,
    cohort: CohortSettings,
    tables: Tables = None,
    classification: Annotated[Path | None, typer.Option(help="A `classify` result. By default the run's.")] = None,
    out: ResultOut = None,
) -> None:
    """Cluster patients by their RNA counts, coloured by label and by prediction."""
    from ..jobs.expression.job import expression
    from ..report.expression import summary

    print(summary(expression(run, counts, method, cohort, tables, classification, out)))
