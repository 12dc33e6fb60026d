"""Pools a slide's tile features into one vector, by their mean or with a function."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Indices, all_finite
from ..core.errors import InputError, SlideError, one_line
from ..core.prefetch import prefetch
from ..core.threads import core_count
from .store import chunk_path

if TYPE_CHECKING:
    import pandas as pd

MEAN = "mean"

Vectors = NDArray[np.float32]
PoolFunction = Callable[[NDArray[np.float32], Indices, float], Any]
"""Takes a slide's features [N, width], coordinates [N, 2] and tile spacing, and returns its vector."""

_BLOCK_BYTES = 1 << 20
_FEWEST_READERS, _MOST_READERS = 4, 16
_NOT_FINITE = "has features that are not finite; embed or import it again"


class FeatureSource(Protocol):
    """The part of `Run` that pooling needs. `Run` itself imports this module."""

    path: Path
    info: dict[str, Any]

    @property
    def encoder(self) -> dict[str, Any]: ...
    def coords(self, slide_id: str) -> Indices: ...
    def features(self, slide_id: str) -> NDArray[np.float16]: ...
    def count_tiles(self, slide_id: str) -> int: ...
    def selection(self, slide_id: str) -> tuple[Indices, Any]: ...
    def usable_record(self, slide_id: str) -> dict[str, Any]: ...
    def store_path(self, slide_id: str) -> Path: ...
    def rejected(self) -> dict[str, str]: ...
    def tile_digests(self, slide_ids: Sequence[str]) -> list[str]: ...


def mean_vectors(run: FeatureSource, slide_ids: Sequence[str]) -> Vectors:
    """Return the mean feature vector of each slide, as [len(slide_ids), width]."""
    return stack_vectors(run, pool_each(run, slide_ids, None))


def stack_vectors(run: FeatureSource, outcomes: Iterable[Vectors | SlideError]) -> Vectors:
    """The first slide that has no vector raises its error."""
    vectors = []
    for outcome in outcomes:
        if isinstance(outcome, SlideError):
            raise outcome
        vectors.append(outcome)
    return np.stack(vectors) if vectors else np.empty((0, run.encoder["width"]), np.float32)


def pool_each(
    run: FeatureSource, slide_ids: Sequence[str], function: PoolFunction | None
) -> Iterator[Vectors | SlideError]:
    """Yield each slide's vector, or the reason why it has none. Without a `function`, the vector is the mean."""
    if function is None:
        readers = min(max(core_count(), _FEWEST_READERS), _MOST_READERS)
        yield from prefetch(lambda _, slide_id: _or_error(mean_vector, run, slide_id), slide_ids, readers)
        return
    widths: dict[int, str] = {}
    # The function runs in the caller's thread while the next slide is read.
    bags = prefetch(lambda _, slide_id: _or_error(_read_bag, run, slide_id), slide_ids, 1)
    for slide_id, bag in zip(slide_ids, bags, strict=True):
        outcome = bag if isinstance(bag, SlideError) else _or_error(_apply, function, slide_id, bag)
        if not isinstance(outcome, SlideError):
            widths.setdefault(len(outcome), slide_id)
        if len(widths) > 1:
            found = " and ".join(f"{width} values for {name}" for width, name in widths.items())
            raise InputError(f"the pooling method returned {found}; make it return one length for all slides")
        yield outcome


def tile_spacing(run: FeatureSource, slide_id: str) -> float:
    """Return the distance between the corners of neighbouring tiles, in level-0 pixels."""
    side, settings = run.usable_record(slide_id)["tile_side"], run.info["settings"]
    is_own_grid = "overlap" in settings and not settings.get("coords_from")
    if is_own_grid and not settings["overlap"]:
        return float(side)
    # All stored tiles are used, so that a selection of tiles has the same spacing as the whole slide.
    coords = np.fromfile(chunk_path(run.store_path(slide_id), "coords"), "<i8").reshape(-1, 2)
    spacing = side * (1 - settings["overlap"]) if is_own_grid else _commonest_step(coords, side)
    # The grid's stride was rounded to whole pixels of its level, and the error would add up across the slide.
    gaps = np.concatenate([np.diff(np.unique(axis)) for axis in coords.T])
    steps = np.rint(gaps / spacing)
    if steps.any():
        measured = gaps.sum() / steps.sum()
        if np.abs(gaps - steps * measured).max() <= 2:
            return float(measured)
    return float(spacing)


def as_frame(ids: Sequence[str], vectors: Vectors, index: str = "slide_id") -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(vectors, index=pd.Index(list(ids), name=index))


def _commonest_step(coords: Indices, side: float) -> float:
    """Return the usual distance to the next tile in a row or column, or `side` if the tiles do not overlap."""
    steps = []
    for along, across in (0, 1), (1, 0):
        moves = np.diff(coords[np.lexsort((coords[:, along], coords[:, across]))], axis=0)
        steps.append(moves[(moves[:, across] == 0) & (moves[:, along] > 0), along])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return min(side, float(values[counts.argmax()])) if len(values) else side


def _or_error(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except SlideError as error:
        return error


def _require_tiles(run: FeatureSource, slide_id: str) -> int:
    if not (count := run.count_tiles(slide_id)):
        raise SlideError(f"{slide_id} has no tiles to pool; leave it out")
    return count


def mean_vector(run: FeatureSource, slide_id: str) -> Vectors:
    """Read the features in blocks, so that the memory does not depend on the size of the slide."""
    from .half_sums import column_sums  # This imports Numba, which is slow.

    width, stored, count = run.encoder["width"], run.usable_record(slide_id)["tiles"], _require_tiles(run, slide_id)
    selected = run.selection(slide_id)[0] if count < stored else None
    block_rows = max(1, _BLOCK_BYTES // (2 * width))
    block, total = np.empty((block_rows, width), "<f2"), np.zeros(width)
    with chunk_path(run.store_path(slide_id), "features").open("rb") as file:
        for start in range(0, stored, block_rows):
            rows = block[: stored - start]
            if file.readinto(rows.data) != rows.nbytes:
                raise SlideError(f"{slide_id} changed while it was being read; try again when `embed` has ended")
            if selected is not None:
                first, last = np.searchsorted(selected, (start, start + block_rows))
                rows = rows[selected[first:last] - start]
            total += column_sums(rows)
    if np.isnan(total).any():
        raise SlideError(f"{slide_id} {_NOT_FINITE}")
    return (total / count).astype(np.float32)


def _read_bag(run: FeatureSource, slide_id: str) -> tuple[NDArray[np.float32], Indices, float]:
    import torch

    _require_tiles(run, slide_id)
    features = run.features(slide_id)
    if not all_finite(features):
        raise SlideError(f"{slide_id} {_NOT_FINITE}")
    return torch.from_numpy(features).float().numpy(), run.coords(slide_id), tile_spacing(run, slide_id)


def _apply(function: PoolFunction, slide_id: str, bag: tuple[NDArray[np.float32], Indices, float]) -> Vectors:
    import torch

    try:
        output = function(*bag)
    except Exception as error:
        cause = str(error) if isinstance(error, SlideError) else f"{type(error).__name__}: {one_line(error)}"
        traceback.clear_frames(error.__traceback__)  # They would keep this slide's tensors on the GPU.
        raise SlideError(f"{slide_id} cannot be pooled ({cause})") from error
    vector = output.detach().float().cpu().numpy() if torch.is_tensor(output) else output
    vector = np.asarray(vector if isinstance(vector, np.ndarray | list | tuple) else None)
    if vector.dtype.kind not in "biuf" or not vector.size or vector.shape[:-1] not in ((), (1,)) or not vector.ndim:
        found = f"the shape {list(vector.shape)}" if vector.ndim else type(output).__name__
        raise SlideError(f"the pooling method returned {found} for {slide_id}; make it return one vector of numbers")
    with np.errstate(over="ignore"):
        vector = vector.astype(np.float32).ravel()
    if not np.isfinite(vector).all():
        raise SlideError(f"the pooling method returned values that are not finite for {slide_id}")
    return vector
