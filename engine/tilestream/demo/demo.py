"""`demo`: the painted cohort and its study file, and what the studies found of the planted signals."""

import json
from collections.abc import Collection
from pathlib import Path

from ..core.atomic_writes import create_file
from ..core.errors import InputError
from ..embedding.settings import ComputeSettings
from ..encoders.settings import EncoderSettings
from ..runs.results.reader import Result, default_output
from .cohort import write_cohort

_STUDY = "demo-study.toml"
_PATIENTS, _SLIDE_SIDE = 72, 1536


def prepare(folder: Path) -> Path:
    """The study file. What an earlier demo left is reused."""
    if folder.exists() and not (folder / _STUDY).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files; remove it, or name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    create_file(folder / _STUDY, Path(__file__).with_name(_STUDY).read_bytes())
    write_cohort(folder, _PATIENTS, _SLIDE_SIDE)
    return folder / _STUDY


def changes_for(model: EncoderSettings, compute: ComputeSettings, given: Collection[str]) -> list[str]:
    """The flags that were typed, as changes to the study. Its paths count from its own folder."""
    values = {name: value for name, value in (vars(model) | vars(compute)).items() if name in given}
    for name in {"encoder", "weights"} & values.keys():
        if (path := Path(values[name])).exists() or Path(str(path).rpartition(":")[0]).is_file() or name == "weights":
            values[name] = str(path.absolute())
    return [
        f"{'embed.' * (name not in ('encoder', 'device'))}{name}={json.dumps(value)}" for name, value in values.items()
    ]


def findings(folder: Path) -> str:
    run = folder / "run"
    survival, classify = (Result(default_output(run, kind)).json("metrics.json") for kind in ("survival", "classify"))
    return (
        f"\nOn held-out patients of this synthetic cohort, where chance is 0.5:\n"
        f"  recurrence from tissue clusters   C-index {survival['c_index']:.2f}\n"
        f"  p16 from Annot-CLAM               AUC {classify['auc']:.2f}\n"
        f"The report: {default_output(run, 'report')}"
    )
