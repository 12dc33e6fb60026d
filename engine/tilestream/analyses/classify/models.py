"""Trained models in files: those of a result, and CLAM's own checkpoints."""

import pickle
import re
from pathlib import Path

import torch

from ...core.errors import InputError, one_line
from ...core.tensor_files import read_tensors, write_tensors
from ...runs.results.reader import Result
from ...runs.results.writer import Draft
from .clam import Clam
from .clam_layout import from_clam_layout, to_clam_layout

_CLAM_NAME = re.compile(r"s_(\d+)_checkpoint\.pt")


def write_model(draft: Draft, fold: int, model: Clam) -> None:
    write_tensors(draft.file(_name(fold)), to_clam_layout(model), {"classes": draft.facts["classes"]})


def read_models(result: Result) -> dict[int, Clam]:
    """By fold, the best on validation first."""
    return {fold: read_model(result.path / _name(fold)) for fold in result.facts["folds_by_validation"]}


def clam_checkpoints(path: Path) -> dict[int, Path]:
    """One file, or those of a results folder of CLAM's, by fold."""
    if path.is_file():
        return {int(named[1]) if (named := _CLAM_NAME.fullmatch(path.name)) else 0: path}
    found = {int(named[1]): file for file in path.glob("*.pt") if (named := _CLAM_NAME.fullmatch(file.name))}
    if not found:
        raise InputError(f"{path} holds no models; give a result of `tilestream classify`, or CLAM's s_N_checkpoint.pt")
    return dict(sorted(found.items()))


def read_model(path: Path) -> Clam:
    try:
        stored = read_tensors(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        return from_clam_layout(stored)
    except InputError:
        raise
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, AttributeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)[:80]
        raise InputError(f"{path} is not a gated CLAM-SB or CLAM-MB ({cause}); give an s_N_checkpoint.pt") from error


def _name(fold: int) -> str:
    return f"models/fold-{fold}.safetensors"
