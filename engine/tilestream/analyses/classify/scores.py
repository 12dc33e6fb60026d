"""Each slide's bag and its attention, kept from the very pass that made the prediction."""

import zlib

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ...core.arrays import BoolArray
from ...core.errors import InputError
from ...runs.results.reader import Result
from ...runs.results.writer import Draft
from ...runs.run import Run
from .selection import BagSource

Scores = NDArray[np.float32]

_ROWS_CHECKED = 64


def write_scores(draft: Draft, selection: BagSource, slide_id: str, by_fold: dict[int, Scores]) -> None:
    bag = {"kept": selection.kept[slide_id], "checksum": np.array([_checksum(selection.run, slide_id)])}
    draft.file(_name(slide_id)).write_bytes(save(bag | {str(fold): each for fold, each in by_fold.items()}))


def read_scores(result: Result, run: Run, slide_id: str) -> tuple[BoolArray, dict[int, Scores]]:
    """Which of the run's tiles were in the bag, and their scores by fold. Refuses tiles that have changed since."""
    try:
        stored = load_file(result.path / _name(slide_id))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{result.path / _name(slide_id)} is missing or damaged; classify again") from error
    if not (run.record(slide_id) or {}).get("tiles") or _checksum(run, slide_id) != stored.pop("checksum")[0]:
        cause = f"{run.path} lacks the tiles of {slide_id} that {result.path} classified"
        is_elsewhere = result.facts["run"] != str(run.path.resolve())
        raise InputError(f"{cause}; classify again" + f", or give their run, {result.facts['run']}" * is_elsewhere)
    return stored.pop("kept"), {int(fold): each for fold, each in stored.items()}


def _checksum(run: Run, slide_id: str) -> int:
    """Of the tiles' size and places, and of some of their features."""
    side, coords = run.usable_record(slide_id)["tile_side"], run.coords(slide_id)
    features = run.features(slide_id, slice(None, None, 1 + len(coords) // _ROWS_CHECKED))
    return zlib.crc32(np.float64(side).tobytes() + coords.tobytes() + features.tobytes())


def _name(slide_id: str) -> str:
    return f"attention/{slide_id}.safetensors"
