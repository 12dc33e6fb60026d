"""Hashes of a slide's stored arrays, updated as rows are appended."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
