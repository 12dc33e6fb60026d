"""The options of `study`, and the jobs that a step can run."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ..analyses.common.api import split
from ..analyses.registry import ANALYSES
from ..core.jobs import JobConfig, jobs_among
from ..core.settings import StrPath, argument, option
from ..embedding.api import embed, tile
from ..pretraining.api import pretrain
from ..pretraining.evaluation.api import evaluate
from ..reporting.api import report
from ..runs.api import export, import_features, select

STEP_JOBS = (
    jobs_among(embed, tile, pretrain, evaluate, split, select, import_features, export) | ANALYSES | jobs_among(report)
)


@dataclass(frozen=True)
class StudyConfig(JobConfig):
    file: StrPath = argument("A study file, in TOML.")
    _: KW_ONLY
    new: Literal["zhu-2022", "adachi-2024"] | None = option(
        None, "Run nothing, but write FILE as a template for this paper's study."
    )
    set: str | Sequence[str] | None = option(None, "Change the file for this run: NAME=VALUE or STEP.KEY=VALUE.")
    redo: str | Sequence[str] | None = option(None, "Run this step from the start, even if it is up to date.")
    dry_run: bool = option(False, "Check the file and print the commands, without running them.")
