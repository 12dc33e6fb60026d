"""Recognises an OME-Zarr store, and reads its files from a disk or by URL."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ....core.errors import SlideError, one_line
from ....core.threads import run_in_io_threads
from ....storage.indexed_file import unreadable
from ....storage.shared_reads import get_many
from ....storage.urls import Location, MissingObjectError, StoreError

Part = tuple[str, int | None, int | None]
"""The name of a file in the store, and the start and stop of a slice of it."""

GROUP_FILES = {3: "zarr.json", 2: ".zattrs"}
ARRAY_FILES = {3: "zarr.json", 2: ".zarray"}
"""The names of the metadata files, by the version of Zarr."""

_IMAGE_KEYS = {"multiscales", "bioformats2raw.layout", "plate", "well"}
_FILES_PER_THREAD, _MOST_THREADS = 16, 8


def is_store(path: Location) -> bool:
    """Whether the path is opened as OME-Zarr. A URL is recognised by its name alone."""
    if isinstance(path, Path):
        return path.is_dir() and (path.name.lower().endswith(".zarr") or is_ome_zarr(path))
    return path.name.lower().endswith(".zarr")


def is_ome_zarr(folder: Location) -> bool:
    """Whether a search lists the folder as a slide. Other Zarr stores, such as a run's features, are not slides."""
    if folder.name.lower().endswith(".ome.zarr"):
        return True
    with suppress(SlideError, ValueError, AttributeError):
        return not _IMAGE_KEYS.isdisjoint(read_root(folder)[1])
    return False


def read_root(store: Location) -> tuple[int, dict[str, Any]]:
    """Return the store's version of Zarr, and the OME attributes of its top group."""
    answers = _answers(store, [(name, None, None) for name in GROUP_FILES.values()])
    for version, answer in zip(GROUP_FILES, answers, strict=True):
        if isinstance(answer, bytes):
            return version, attributes(answer, version)
    _raise_errors(answers)
    raise SlideError("there is no OME-Zarr here, as zarr.json and .zattrs are both missing; check the path")


def attributes(document: bytes, version: int) -> dict[str, Any]:
    found = json.loads(document)
    found = found.get("attributes", {}) if version == 3 else found
    return found.get("ome", found)


def read_files(store: Location, names: Sequence[str]) -> list[bytes | None]:
    return read_parts(store, [(name, None, None) for name in names])


def read_parts(store: Location, parts: Sequence[Part]) -> list[bytes | None]:
    """Read many parts at a time. The result for a file that does not exist is None."""
    return _raise_errors(_answers(store, parts))


def _raise_errors(answers: list[bytes | OSError]) -> list[bytes | None]:
    for answer in answers:
        if isinstance(answer, bytes | MissingObjectError | FileNotFoundError):
            continue
        if isinstance(answer, StoreError):
            raise answer
        raise SlideError(unreadable(one_line(answer))) from answer
    return [answer if isinstance(answer, bytes) else None for answer in answers]


def _answers(store: Location, parts: Sequence[Part]) -> list[bytes | OSError]:
    if not isinstance(store, Path):
        # The metadata is always fetched, because it shows whether the store is still there and unchanged.
        metadata = {store / name for name, _, _ in parts if name.endswith(tuple(ARRAY_FILES.values()))}
        return [*get_many([(store / name, start, stop) for name, start, stop in parts], uncached=metadata)]

    def read(first: int, last: int) -> list[bytes | OSError]:
        return [_read_local(f"{store}/{name}", start, stop) for name, start, stop in parts[first:last]]

    threads = min(_MOST_THREADS, 1 + len(parts) // _FILES_PER_THREAD)
    return list(chain.from_iterable(run_in_io_threads(len(parts), read, threads)))


def _read_local(path: str, start: int | None, stop: int | None) -> bytes | OSError:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would block.
        try:
            start, stop, _ = slice(start, stop).indices(os.fstat(descriptor).st_size)
            return os.pread(descriptor, max(0, stop - start), start)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error
