"""Writes the synthetic cohort and its study file, runs the study, and says how well it found the known signals."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.atomic_writes import create_file
from ..core.errors import InputError
from ..core.settings import StrPath
from ..runs.results.reader import Result
from ..studies.job import StudyResult, run
from ..studies.settings import StudyConfig
from .cohort import write_cohort

_STUDY = "demo-study.toml"
_PATIENTS, _SLIDE_SIDE = 72, 1536


def run_demo(path: StrPath, options: dict[str, Any]) -> StudyResult:
    """`options` are keywords of `embed`. What an earlier demo left in the folder is reused."""
    folder = Path(path)
    if folder.exists() and not (folder / _STUDY).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; remove it, or name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    create_file(folder / _STUDY, Path(__file__).with_name(_STUDY).read_bytes())
    write_cohort(folder, _PATIENTS, _SLIDE_SIDE)
    result = run(StudyConfig(folder / _STUDY, set=study_changes(options)))
    return result if result.failure else replace(result, message=_findings(folder / "run"))


def study_changes(options: dict[str, Any]) -> list[str]:
    """The options as values of --set. Paths become absolute, because those of a study start from its own folder."""
    changes = []
    for name, value in options.items():
        is_local_encoder = name == "encoder" and (Path(value).exists() or Path(value.rpartition(":")[0]).is_file())
        if name == "weights" or is_local_encoder:
            value = str(Path(value).absolute())
        target = name if name in ("encoder", "device") else f"embed.{name}"
        changes.append(f"{target}={json.dumps(value)}")
    return changes


def _findings(run: Path) -> str:
    survival, classify = (Result(run / kind).json("metrics.json") for kind in ("survival", "classify"))
    return (
        f"\nOn held-out patients of this synthetic cohort, where chance is 0.5:\n"
        f"  recurrence from tissue clusters   C-index {survival['c_index']:.2f}\n"
        f"  p16 from Annot-CLAM               AUC {classify['auc']:.2f}\n"
        f"The report: {run / 'report.html'}"
    )
