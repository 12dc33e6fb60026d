"""Writes the synthetic cohort and its study file, runs the study, and says how well it found the known signals."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.atomic_writes import create_file
from ..core.errors import InputError
from ..core.settings import StrPath
from ..runs.decisions import Status, change_decisions
from ..runs.results.reader import Result, kind_of
from ..studies.job import StudyResult, run
from ..studies.settings import StudyConfig
from .cohort import Variant, write_cohort

_STUDY = "demo-study.toml"
_PATIENTS, _NEW_PATIENTS, _SLIDE_SIDE = 72, 6, 1536
# With some other seeds, the size of a section follows the labels by chance, and the report warns of confounding.
SHAPE_SEED = 200
_VARIANTS: dict[int, Variant] = {71: "pen ink", 72: "blurred", 73: "OME-Zarr"}
_DECISIONS: dict[str, tuple[Status, str]] = {
    "demo-71": ("accepted", "The pen mark hides little of the tumour."),
    "demo-72": ("rejected", "The slide is out of focus. Scan it again."),
}
_FINDINGS = {
    "survival": ("c_index", "recurrence from tissue clusters   C-index {:.2f} (chance is 0.5)"),
    "classify": ("auc", "p16 from Annot-CLAM               AUC {:.2f} (chance is 0.5)"),
    "regress": ("pearson", "the necrotic fraction             correlation {:.2f} (chance is 0)"),
}


def run_demo(path: StrPath, options: dict[str, Any]) -> StudyResult:
    """`options` are keywords of `embed`. What an earlier demo left in the folder is reused."""
    folder = Path(path)
    if folder.exists() and not (folder / _STUDY).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; remove it, or name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    create_file(folder / _STUDY, Path(__file__).with_name(_STUDY).read_bytes())
    write_cohort(folder, _PATIENTS, _SLIDE_SIDE, variants=_VARIANTS, shape_seed=SHAPE_SEED)
    write_cohort(folder / "new", _NEW_PATIENTS, _SLIDE_SIDE, first=_PATIENTS + 1, variants=_VARIANTS)
    if not (folder / "run/run.json").exists():  # Later, the decisions are the user's.
        (folder / "run").mkdir(exist_ok=True)
        for slide_id, (status, comment) in _DECISIONS.items():
            change_decisions(folder / "run", [slide_id], status, comment)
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
    lines = ["", "On held-out patients of this synthetic cohort:"]
    for kind, (metric, text) in _FINDINGS.items():
        if kind_of(run / kind):  # The user may have removed the step from the study file.
            lines.append("  " + text.format(Result(run / kind).json("metrics.json")[metric]))
    view = shlex.join(["tilestream", "view", str(run)])
    return "\n".join([*lines, f"The report: {run / 'report.html'}", f"To see the slides and their heatmaps: {view}"])
