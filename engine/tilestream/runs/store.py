"""Writes a slide's arrays as a zarr 3 group, row by row as they arrive.

Each array is one uncompressed chunk, which is a plain file that can be appended to. The zarr library
would need the row count first, and is 50 times slower beside a busy thread.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..core.atomic_writes import temporary_path, to_json, write_synced
from .checksums import ArrayChecksum, FeatureFingerprint


def chunk_path(store: Path, array: str) -> Path:
    return store / array / "c.0.0"


class StoreWriter:
    def __init__(self, parent: Path, examples: dict[str, NDArray[Any]]) -> None:
        """`examples` give each array's name, type and width by an example."""
        self.folder, self.rows, self._examples = temporary_path(parent), 0, examples
        self._checksum, self._features = ArrayChecksum(), FeatureFingerprint()
        for name in examples:
            chunk_path(self.folder, name).parent.mkdir(parents=True)

    def append(self, **arrays: NDArray[Any]) -> None:
        for name, example in self._examples.items():
            values = arrays[name].astype(example.dtype.newbyteorder("<"), copy=False)
            with chunk_path(self.folder, name).open("ab") as file:
                file.write(data := values.tobytes())
            self._checksum.update(name, data)
            if name == "features":
                self._features.update(values)
        self.rows += len(arrays[name])

    def hashes(self) -> dict[str, str]:
        """The fields of the slide's record that describe the rows appended so far."""
        return {"checksum": self._checksum.hexdigest(), "feature_fingerprint": self._features.hexdigest()}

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
