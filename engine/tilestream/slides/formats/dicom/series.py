"""Which files make one DICOM slide: those of one folder that belong to one series."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import TYPE_CHECKING, BinaryIO, cast

from ....core.errors import SlideError
from ....storage.gdc import UUID
from ....storage.indexed_file import IndexedFile
from ....storage.urls import Url

if TYPE_CHECKING:
    from pydicom import FileDataset

_SERIES_UID = 0x0020_000E
# Colour profiles reach 14 MB.
_LONGEST_VALUE = 1 << 26
# Dates are coarse, and a copy may be under way: what is younger than this may change unnoticed.
_SETTLED_NS = 2 * 10**9


class _BoundedFile:
    """A damaged length must not decide how much is allocated."""

    def __init__(self, handle: BinaryIO) -> None:
        self._read, self.seek, self.tell = handle.read, handle.seek, handle.tell

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _LONGEST_VALUE:
            raise ValueError("an element is too long")
        return self._read(size)


def read_header(handle: BinaryIO, last_tag: int) -> tuple[FileDataset, int]:
    """The elements up to `last_tag`, and where the next begins. Damage surfaces as almost any exception."""
    from pydicom.filereader import read_partial

    handle.seek(0)
    file = cast(BinaryIO, _BoundedFile(handle))
    return read_partial(file, stop_when=lambda tag, *_: int(tag) > last_tag), handle.tell()


def series_in(handle: BinaryIO) -> str | None:
    """The UID of an open file's series. It is None if the file is not DICOM or is too damaged to read."""
    try:
        handle.seek(0)
        if handle.read(132)[128:] != b"DICM":
            return None
        return str(read_header(handle, _SERIES_UID)[0].SeriesInstanceUID)
    except Exception as error:
        if isinstance(error, OSError) and (error.errno or isinstance(error, SlideError)):  # The storage failed.
            raise
        return None


def has_no_extension(name: str) -> bool:
    """DICOM files are often named by a UID, whose last number is not an extension. DICOMDIR is only an index."""
    return name.upper() != "DICOMDIR" and ("." not in name or name.rpartition(".")[2].isdigit())


def may_be_dicom(name: str) -> bool:
    return not name.startswith(".") and (name.lower().endswith((".dcm", ".dicom")) or has_no_extension(name))


def is_idc_instance(url: Url) -> bool:
    """The Imaging Data Commons keeps each series in a folder of its own, as SERIES_UUID/INSTANCE_UUID.dcm."""
    path = PurePosixPath(url.key)
    return has_idc_name(path.name) and re.fullmatch(UUID, path.parent.name) is not None


def has_idc_name(name: str) -> bool:
    return re.fullmatch(rf"{UUID}\.dcm", name) is not None


def listed_instances(folder: Url) -> list[IndexedFile]:
    """The objects directly under a prefix that are named as DICOM files, by name."""
    found = (IndexedFile(url, *stat) for url, stat in folder.listing().items() if may_be_dicom(url.name))
    return sorted(found, key=lambda file: file.path.name)


def listed_urls(folder: Url) -> list[Url]:
    return [file.path for file in listed_instances(folder) if isinstance(file.path, Url)]


def named_instances(url: Url) -> list[Url]:
    """The objects that the URL itself names as its parts."""
    return cast(list[Url], [*url.parts])


def remote_instances(url: Url) -> list[Url]:
    """The objects of a series as `list_slides` names it. It is empty for any other URL."""
    if url.parts or not (url.can_list and is_idc_instance(url)):
        return named_instances(url)
    return listed_urls(url.folder)


def series_version(url: Url) -> str:
    """A hash of the sizes and dates of a series' objects. It is empty for any other URL."""
    is_listed = not url.parts and url.can_list and is_idc_instance(url)
    files = listed_instances(url.folder) if is_listed else map(IndexedFile.of, named_instances(url))
    versions = sorted((file.size, file.modified_ns) for file in files)
    return hashlib.sha256(str(versions).encode()).hexdigest()[:32] if versions else ""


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
        return series_in(file)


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
