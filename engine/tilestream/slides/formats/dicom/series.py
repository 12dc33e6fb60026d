"""Which files make one DICOM slide: those of one folder that belong to one series."""

from __future__ import annotations

import io
import os
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from ....core.errors import SlideError

if TYPE_CHECKING:
    from pydicom import FileDataset

_SERIES_UID = 0x0020_000E
# Colour profiles reach 14 MB.
_LONGEST_VALUE = 1 << 26
# Dates are coarse, and a copy may be under way: what is younger than this may change unnoticed.
_SETTLED_NS = 2 * 10**9


class _BoundedFile(io.BufferedReader):
    """A damaged length must not decide how much is allocated."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_VALUE:
            raise ValueError("an element is too long")
        return super().read(size)


def read_header(path: Path, last_tag: int) -> tuple[FileDataset, int]:
    """The elements up to `last_tag`, and where the next begins. Damage surfaces as almost any exception."""
    from pydicom.filereader import read_partial

    with _BoundedFile(io.FileIO(os.fspath(path))) as file:
        return read_partial(file, stop_when=lambda tag, *_: int(tag) > last_tag), file.tell()


def series_of(path: Path) -> str | None:
    """The UID of the file's series. It is None if the file is not DICOM or is too damaged to read."""
    try:
        stat = path.stat()
        return _series_of(path.absolute(), stat.st_size, stat.st_mtime_ns) if path.is_file() else None
    except Exception:  # opening the slide will name the cause
        return None


def series_files(path: Path) -> list[Path]:
    """The files of a series, by name, given one of them or their folder. It is empty for any other path."""
    if path.is_dir():
        found = list(_folder(path.absolute()).series().values())
        return [path / name for name in found[0]] if len(found) == 1 else []
    if (series := series_of(path)) is None:
        return []
    folder = _folder(path.parent.absolute())
    names = folder.series().get(series, [])
    if path.name not in names:  # it was overwritten, which leaves its folder's date alone
        names = folder.series(refresh=True).get(series, [])
    return [path.with_name(name) for name in sorted({path.name, *names})]


def only_series(folder: Path) -> list[Path]:
    if files := series_files(folder):
        return files
    raise SlideError("it is a folder, and not that of one DICOM series; name a file in it")


@lru_cache(maxsize=1 << 17)
def _series_of(path: Path, *version: int) -> str | None:
    with path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
    return str(read_header(path, _SERIES_UID)[0].SeriesInstanceUID)


class _Folder:
    """Caches the series of a folder's files, so that opening one slide does not examine all the others."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._names: dict[str, list[str]] = {}
        self._listed_version: int | None = None

    def series(self, refresh: bool = False) -> dict[str, list[str]]:
        """The file names of each series, by its UID."""
        with self._lock, suppress(OSError):  # a folder may let its files be read, yet not be listed
            version = self._path.stat().st_mtime_ns
            if refresh or version != self._listed_version:
                self._list(version)
        return self._names

    def _list(self, version: int) -> None:
        names, dates, now = defaultdict(list), [version], time.time_ns()
        for file in sorted(self._path.iterdir()):
            if not file.name.startswith("."):
                with suppress(OSError):
                    dates.append(file.stat().st_mtime_ns)
                if (series := series_of(file)) is not None:
                    names[series].append(file.name)
        is_settled = all(abs(now - date) > _SETTLED_NS for date in dates)
        self._names, self._listed_version = dict(names), version if is_settled else None


_folder = lru_cache(maxsize=256)(_Folder)
# Another thread may hold a folder's lock at the moment of a fork.
os.register_at_fork(after_in_child=_folder.cache_clear)
