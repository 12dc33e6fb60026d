"""Checks results of version 0.3.0, which do not record their run's slides, against what they happen to store."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

from ...core.errors import InputError
from ..run import Record, Run

if TYPE_CHECKING:
    import pandas as pd

_ROWS_CHECKED = 64
_MEAN_TOLERANCE, _COSINE_TOLERANCE = 1e-4, 1e-4

KINDS_THAT_READ_FEATURES = ("classify", "cluster", "survival", "search", "filter")


class StoredResult(Protocol):
    """The part of `Result` that these checks read."""

    path: Path
    facts: Record
    kind: str

    def table(self, name: str) -> pd.DataFrame: ...


def run_of(result: StoredResult, usual_name: str) -> Run | None:
    """Returns the run that the result was computed from, if that is certain."""
    folder, facts = result.path.resolve(), result.facts
    around = next((each for each in folder.parents if (each / "run.json").is_file()), None)
    recorded = Path(facts["run"]) if "run" in facts else None
    if recorded and (recorded / "run.json").is_file():
        is_copy = around and (recorded / folder.relative_to(around)).is_dir()
        return Run(around if around and is_copy else recorded)
    if around != folder.parent or folder.name.partition(".")[0] != usual_name:
        return None
    # A study may write the survival of one run into another, so a run that has moved cannot be recognised.
    return None if facts["kind"] == "survival" else Run(folder.parent)


def matches(result: StoredResult, run: Run) -> bool | None:
    """Whether the result still fits the run's tiles and features, or None if it stores too little to tell."""
    try:
        return _CHECKS[result.kind](result, run)
    except InputError:  # The run has lost one of the slides.
        return False
    except (OSError, SafetensorError):  # The reader reports a damaged result in its own words.
        return None


def used_slides(result: StoredResult, run: Run, slide_ids: Iterable[str]) -> set[str]:
    """Those of these slides that the result used. If it does not list its slides, it may have used any with tiles."""

    def listed_in(*names: str) -> set[str]:
        tables = (result.table(name) for name in names if (result.path / name).is_file())
        return {slide_id for table in tables for slide_id in table.get("slide_id", ())}

    used = {slide_id for slide_id in slide_ids if (run.record(slide_id) or {}).get("status") == "done"}
    if listed := listed_in("slides.csv", "shares.csv"):
        return used & listed
    if (splits := result.path / "splits.json").is_file():
        from ...cohorts.split_files import load_splits

        used &= load_splits(splits)[0].patient_of.keys()
    return used - listed_in("excluded.csv")


def bag_checksum(run: Run, slide_id: str) -> int:
    """Hash the tiles' size, their coordinates and some of their features. `classify` stores it with each slide."""
    side, coords = run.usable_record(slide_id)["tile_side"], run.coords(slide_id)
    features = run.features(slide_id, slice(None, None, 1 + len(coords) // _ROWS_CHECKED))
    return zlib.crc32(np.float64(side).tobytes() + coords.tobytes() + features.tobytes())


def _slides_with_files(facts: Record, folder: str, extension: str) -> list[str]:
    names = (name for name in facts["files"] if name.startswith(folder) and name.endswith(extension))
    return [name.removeprefix(folder).removesuffix(extension) for name in names]


def _classify(result: StoredResult, run: Run) -> bool:
    for slide_id in _slides_with_files(result.facts, "attention/", ".safetensors"):
        with safe_open(result.path / f"attention/{slide_id}.safetensors", "numpy") as stored:
            if stored.get_tensor("checksum")[0] != bag_checksum(run, slide_id):
                return False
    return True


def _cluster(result: StoredResult, run: Run) -> bool | None:
    from ...tiling.regions.tile_lists import is_listed

    rows = {}
    for slide_id in _slides_with_files(result.facts, "tiles/", ".npz"):
        with np.load(result.path / f"tiles/{slide_id}.npz") as stored:
            coords = stored["coords"]
        rows[slide_id] = np.flatnonzero(is_listed(run.coords(slide_id), coords))
        if len(rows[slide_id]) != len(coords):
            return False
    if result.facts["fit"]["slides"] != result.facts["slides"] and "splits" not in result.facts["settings"]:
        return None  # The model was fitted on another run.
    return _has_fitted_mean(result.path / "model.safetensors", run, rows)


def _survival(result: StoredResult, run: Run) -> bool | None:
    if "trained_in" in result.facts or any(
        result.facts["settings"].get(name) for name in ("masks", "annotations", "keep")
    ):
        return None
    rows = {record["slide_id"]: np.arange(record["tiles"]) for record in run.records()}
    return _has_fitted_mean(result.path / "clusters.safetensors", run, rows, has_every_slide=True)


def _has_fitted_mean(model: Path, run: Run, rows: Record, has_every_slide: bool = False) -> bool | None:
    """A PCA and a Gaussian mixture both hold the mean of the features that they were fitted on."""
    from ...core.tensor_files import read_facts, read_tensors

    fit, stored = read_facts(model, "clusters")["fit"], read_tensors(model)
    if not rows.keys() >= set(fit["slides"]):
        return False if has_every_slide else None
    if sum(len(rows[slide_id]) for slide_id in fit["slides"]) != fit["tiles"]:
        return False
    if "pca_mean" not in stored and "weights" not in stored:
        return None
    then = (stored["pca_mean"] if "pca_mean" in stored else stored["weights"] @ stored["means"]).numpy()
    sums = (run.features(slide_id, rows[slide_id]).sum(axis=0, dtype=np.float64) for slide_id in fit["slides"])
    now = np.asarray(sum(sums)) / fit["tiles"]
    # Features may be centred, and then their mean is no measure of their size.
    size = max(np.linalg.norm(then), np.linalg.norm(stored["means"].numpy(), axis=1).max())
    return now.shape == then.shape and bool(np.linalg.norm(now - then) <= _MEAN_TOLERANCE * size)


def _search(result: StoredResult, run: Run) -> bool:
    def unit_features(slide_id: str, x: int, y: int) -> np.ndarray:
        rows = np.flatnonzero((run.coords(slide_id) == (x, y)).all(axis=1))
        features = run.features(slide_id, rows).astype(np.float64)
        return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-30)

    query = unit_features(**result.facts["query"])
    for tile in result.table("nearest.csv").head(_ROWS_CHECKED).itertuples():
        cosines = query @ unit_features(tile.slide_id, tile.x, tile.y).T
        if not (np.abs(cosines - tile.cosine) <= _COSINE_TOLERANCE).any():
            return False
    return True


def _filter(result: StoredResult, run: Run) -> bool | None:
    """Only the tiles' places can be compared."""
    from ...tiling.regions.tile_lists import StoredTileScores, is_listed

    scores, slides = StoredTileScores(result.path), result.table("slides.csv")
    scored = slides.slide_id[slides.status == "scored"]
    return None if all(is_listed(scores.of(each).coords, run.coords(each)).all() for each in scored) else False


_CHECKS: dict[str, Callable[[StoredResult, Run], bool | None]] = {
    "classify": _classify,
    "cluster": _cluster,
    "survival": _survival,
    "search": _search,
    "filter": _filter,
}
