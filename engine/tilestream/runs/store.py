"""Writes a slide's arrays as a zarr 3 group, row by row as they arrive, and hashes them.

Each array is one uncompressed chunk, which is a plain file that can be appended to. The zarr library
would need the row count first, and is 50 times slower beside a busy thread.
"""

import hashlib
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.atomic_writes import temporary_path, to_json, write_synced
from .probe import summarise_output

_SUMMARISED_TILES = 256


def chunk_path(store: Path, array: str) -> Path:
    return store / array / "c.0.0"


def bytes_per_tile(width: int) -> int:
    """The size of one tile's coordinates, focus score and `width` features."""
    return 16 + 4 + 2 * width


def feature_summary(chunk: Path, width: int) -> str:
    """Return a random projection of the mean of some of a slide's features, or "" if that mean is not finite.

    It is small enough for the slide's record, so slides can be compared without reading their features.
    """
    features = np.memmap(chunk, np.dtype("<f2"), "r").reshape(-1, width)
    with np.errstate(invalid="ignore"):
        mean = features[:: -(-len(features) // _SUMMARISED_TILES)].mean(axis=0, dtype=np.float32)
    return summarise_output(mean) if np.isfinite(mean).all() else ""


class StoreWriter:
    def __init__(self, parent: Path, examples: dict[str, NDArray[Any]]) -> None:
        """`examples` holds a sample of each array, from which its type and width are taken."""
        self.folder, self.rows, self._examples = temporary_path(parent), 0, examples
        self._checksum, self._features = ArrayChecksum(), FeatureFingerprint()
        for name in examples:
            chunk_path(self.folder, name).parent.mkdir(parents=True)

    def append(self, **arrays: NDArray[Any]) -> None:
        for name, example in self._examples.items():
            values = arrays[name].astype(example.dtype.newbyteorder("<"), copy=False)
            with chunk_path(self.folder, name).open("ab") as file:
                file.write(data := values.tobytes())
            if name != "focus":  # No result depends on the scores, so they must not make one out of date.
                self._checksum.update(name, data)
            if name == "features":
                self._features.update(values)
        self.rows += len(arrays[name])

    def record_fields(self) -> dict[str, Any]:
        """The fields of the slide's record that describe the rows appended so far."""
        summary = ""
        if self.rows and "features" in self._examples:
            summary = feature_summary(chunk_path(self.folder, "features"), self._examples["features"].shape[1])
        return {
            "checksum": self._checksum.hexdigest(),
            "feature_fingerprint": self._features.hexdigest(),
            "feature_summary": summary,
            "has_focus": "focus" in self._examples,
        }

    def finish(self, attributes: dict[str, Any]) -> Path:
        for name, example in self._examples.items():
            if self.rows:
                with chunk_path(self.folder, name).open("ab") as file:
                    os.fsync(file.fileno())
            array = {
                "zarr_format": 3,
                "node_type": "array",
                "shape": [self.rows, example.shape[1]],
                "data_type": example.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [self.rows or 1, example.shape[1]]}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "fill_value": 0,
                "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            }
            write_synced(self.folder / name / "zarr.json", to_json(array))
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        write_synced(self.folder / "zarr.json", to_json(group))
        return self.folder

    def close(self) -> None:
        """Remove the store, unless it was moved into place."""
        shutil.rmtree(self.folder, ignore_errors=True)


class ArrayChecksum:
    """Changes with any value, and does not depend on how the rows were divided into batches."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, Any] = defaultdict(hashlib.sha256)

    def update(self, name: str, data: bytes) -> None:
        if data:
            self._hashes[name].update(data)

    def hexdigest(self) -> str:
        return hashlib.sha256(b"".join(self._hashes[name].digest() for name in sorted(self._hashes))).hexdigest()[:16]


class FeatureFingerprint:
    """Equal for two slides that have the same feature rows, in any order."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums: NDArray[np.uint64] = np.zeros(1, np.uint64)

    def update(self, features: NDArray[np.float16]) -> None:
        # Integer sums of the values' bits are exact, so the order of the rows cannot change them.
        self._sums = self._sums + features.view("<u2").sum(axis=0, dtype=np.uint64)
        self._rows += len(features)

    def hexdigest(self) -> str:
        """Empty if there are no rows."""
        if not self._rows:
            return ""
        return hashlib.sha256(f"{self._rows} ".encode() + self._sums.astype("<u8").tobytes()).hexdigest()[:32]
