"""The file of slide vectors that `pool` writes, and finding the vectors that match a run's current features."""

import io
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..core.atomic_writes import write_synced
from ..core.errors import InputError, SlideError, one_line
from ..core.user_code import code_identity, is_reference, load_function
from .slide_vectors import MEAN, FeatureSource, PoolFunction, Vectors, pool_each

VECTORS = "vectors.npz"


class NotPooledError(SlideError):
    """The stored vectors do not include this slide."""


@dataclass(frozen=True)
class StoredVectors:
    method: str
    slide_ids: list[str]
    vectors: Vectors
    digests: list[str]
    """The `Run.tile_digests` of the slides when they were pooled."""
    patient_ids: list[str]
    """It is empty unless the vectors were also pooled by patient."""
    patient_vectors: Vectors
    model: str
    """It identifies a slide encoder's weights and revision."""
    pooled_at: int
    """The time in nanoseconds. The file's own time would change when the run is copied."""
    rejected: list[str]
    """The slides that were left out because they were rejected."""

    def write(self, file: Path) -> None:
        data = io.BytesIO()
        np.savez(data, **vars(self))
        write_synced(file, data.getvalue())

    @classmethod
    def read(cls, file: Path) -> "StoredVectors":
        try:
            with np.load(file, allow_pickle=False) as stored:
                arrays = {field.name: stored[field.name] for field in fields(cls)}
        except (BadZipFile, EOFError, KeyError, OSError, ValueError) as error:
            raise InputError(f"cannot read {file} ({one_line(error)}); run `tilestream pool` again") from error
        return cls(**{name: array if name.endswith("vectors") else array.tolist() for name, array in arrays.items()})


def find_stored(run: FeatureSource, method: str, by_patient: bool = False) -> StoredVectors:
    """Return the vectors in the folder `method`, or else the latest of that method in a folder of the run.

    An earlier result is preferred if the same model made it for more slides. That does not apply to patients, whose
    table may have been corrected since.
    """
    if (file := Path(method).expanduser() / VECTORS).is_file():
        found = [StoredVectors.read(file)]
        method = found[0].method
    else:
        identity = code_identity(method) if is_reference(method) else method.casefold()
        files = [each for each in run.path.glob(f"*/{VECTORS}") if not each.parent.name.startswith(".")]
        found = [each for each in map(StoredVectors.read, files) if each.method == identity]
    found = sorted((each for each in found if each.patient_ids or not by_patient), key=lambda each: -each.pooled_at)
    flags = ["--method", method]
    if by_patient:
        flags.append("--by-patient")
    command = f"`{shlex.join(['tilestream', 'pool', str(run.path), *flags])}`"
    if not found:
        raise InputError(
            f"{run.path} has no {'patient' if by_patient else 'slide'} vectors of the method {method!r}; "
            f"check the name, and run {command} first, or give the folder that it wrote"
        )
    current = [each for each in found if each.digests == run.tile_digests(each.slide_ids)]
    if not current:
        raise InputError(
            f"the stored {method} vectors were pooled from other tiles or features than these of {run.path}; "
            f"select the same tiles as then, or run {command} again"
        )
    if by_patient:
        rejected = run.rejected().keys()
        if not rejected.isdisjoint(current[0].slide_ids) or not rejected >= set(current[0].rejected):
            raise InputError(f"slides were rejected or accepted after the patients were pooled; run {command} again")
        return current[0]
    return max((each for each in current if each.model == current[0].model), key=lambda each: len(each.slide_ids))


def vectors_by_slide(
    run: FeatureSource, method: str | PoolFunction, slide_ids: Sequence[str]
) -> tuple[str, dict[str, Vectors | SlideError]]:
    """Return the method's name, and each slide's vector or the reason why it has none.

    The mean and a user's function are computed now. Any other method's vectors are read from what `pool` stored.
    """
    function: PoolFunction | None
    if callable(method):
        name, function = "function", method
    elif is_reference(method):
        name, function = method, load_function(method)
    elif method.casefold() == MEAN:
        name, function = MEAN, None
    else:
        stored = find_stored(run, method)
        vectors = dict(zip(stored.slide_ids, stored.vectors, strict=True))
        fault = f"has no stored {stored.method} vector; see slides.csv of `pool` for the reason, or run `pool` again"
        return stored.method, {each: vectors.get(each, NotPooledError(f"{each} {fault}")) for each in slide_ids}
    return name, dict(zip(slide_ids, pool_each(run, slide_ids, function), strict=True))
