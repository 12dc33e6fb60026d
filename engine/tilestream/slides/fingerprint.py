"""Identifies a slide by its content."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .dicom_series import series_files
from .fetch import read_spans
from .files import mirax_parts
from .urls import Location

_SAMPLES, _SAMPLE_BYTES = 8, 16384


@dataclass(frozen=True)
class Fingerprint:
    content: str
    """A hash of the size and of samples from all over the file. Copies share it."""
    modified_ns: int
    series: str = ""
    """A hash of the sizes and dates of all the files of a DICOM series."""

    @classmethod
    def of(cls, path: Location) -> "Fingerprint":
        digest, modified = hashlib.sha256(), 0
        parts: Sequence[Location] = [path]
        series = []
        if isinstance(path, Path):
            series = series_files(path)
            parts = (path.is_dir() and series) or [path, *mirax_parts(path)]
        for part in parts:
            stat = part.stat()
            modified, length = max(modified, stat.st_mtime_ns), min(stat.st_size, _SAMPLE_BYTES)
            starts = [(stat.st_size - length) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)]
            digest.update(str(stat.st_size).encode())
            digest.update(b"".join(read_spans(part, [(start, start + length) for start in starts], gap=0)))
        versions = sorted((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, series))
        series_hash = hashlib.sha256(str(versions).encode()).hexdigest()[:32] if series else ""
        return cls(digest.hexdigest()[:32], modified, series_hash)
