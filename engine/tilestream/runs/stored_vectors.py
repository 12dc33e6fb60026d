"""The file of slide vectors that `pool` writes, and finding one that is still true of a run."""

import io
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..core.atomic_writes import write_synced
from ..core.errors import InputError, one_line
from .slide_vectors import FeatureSource, Vectors

VECTORS = "vectors.npz"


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
    """Return the vectors in the folder `method`, or else those of that method in a folder of the run.

    If several results are true of the run, it returns the latest of those that have the most slides.
    """
    if (file := Path(method).expanduser() / VECTORS).is_file():
        found = [StoredVectors.read(file)]
        method = found[0].method
    else:
        files = [each for each in run.path.glob(f"*/{VECTORS}") if not each.parent.name.startswith(".")]
        files.sort(key=lambda each: -each.stat().st_mtime_ns)
        found = [each for each in map(StoredVectors.read, files) if each.method == method.casefold()]
    found = [each for each in found if each.patient_ids or not by_patient]
    command = f"`tilestream pool {run.path} --method {method}{' --by-patient' * by_patient}`"
    if not found:
        raise InputError(
            f"{run.path} has no {'patient' if by_patient else 'slide'} vectors of the method {method!r}; "
            f"check the name, and run {command} first, or give the folder that it wrote"
        )
    if current := [each for each in found if each.digests == run.tile_digests(each.slide_ids)]:
        return max(current, key=lambda each: len(each.slide_ids))
    raise InputError(
        f"the stored {method} vectors were pooled from other tiles or features than these of {run.path}; "
        f"select the same tiles as then, or run {command} again"
    )
