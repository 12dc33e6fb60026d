"""`study` and `demo`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..encoders.settings import EncoderSettings
from ..jobs.settings import ComputeSettings
from .flags import with_settings

app = typer.Typer()


@app.command()
@with_settings
def demo(
    context: typer.Context,
    model: EncoderSettings,
    compute: ComputeSettings,
    given: set[str],
    folder: Annotated[Path, typer.Argument(help="Where the cohort and results go.")] = Path("tilestream-demo"),
) -> None:
    """Paint a cohort with planted signals, and run both studies on it. Without --encoder, nothing is downloaded."""
    from ..demo.demo import changes_for, findings, prepare

    status = _run(context, prepare(folder), changes_for(model, compute, given))
    if not status:
        print(findings(folder))
    raise typer.Exit(status)


@app.command()
def study(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A study file, in TOML.", show_default=False)],
    new: Annotated[
        Literal["zhu-2022", "adachi-2024"] | None, typer.Option(help="Only write FILE, as this paper's study.")
    ] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", help="NAME=VALUE or STEP.KEY=VALUE. May be repeated.")
    ] = None,
    redo: Annotated[list[str] | None, typer.Option(help="Do all of this step's work again. May be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file, and say what would run.")] = False,
) -> None:
    """Run a study file's steps in order, and skip those that are up to date."""
    from ..jobs.study.file import copy_study

    if new:
        copy_study(new, file)
        print(f"wrote {file}; edit the values at its top, then run it")
    else:
        raise typer.Exit(_run(context, file, changes or (), redo or (), dry_run))


def _run(
    context: typer.Context, path: Path, changes: Sequence[str] = (), redo: Sequence[str] = (), dry_run: bool = False
) -> int:
    from ..jobs.study.job import run_study
    from .step_commands import AppCommands

    def say(line: str) -> None:
        sys.stdout.flush()
        print(line, file=sys.stderr, flush=True)

    return run_study(path, AppCommands(context.find_root().command), say, changes, redo, dry_run)
