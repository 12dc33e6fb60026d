"""A bounded cache of slides' compressed bytes on the node's own disk, which all ranks of the node share."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from ..core.errors import InputError, one_line
from .indexed_file import IndexedFile
from .native_read import BLOCK, WAYS, Slots
from .urls import Location, Url

_IN_MEMORY = {"tmpfs", "ramfs"}
_LOCAL = _IN_MEMORY | {"apfs", "bcachefs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs"}
_MOST_GB, _MOST_GB_IN_MEMORY = 100, 2
_SET_BYTES = WAYS * (BLOCK + 3 * 8)


class BlockCache:
    """One file: the blocks, then the table of what they hold. The last process to use it removes it."""

    def __init__(self, folder: Path | None, gigabytes: float | None) -> None:
        """Given a folder or a size it takes every slide, else those on network storage."""
        self._takes_all = folder is not None or gigabytes is not None
        self._is_remote: dict[int, bool] = {}
        folder = Path(folder or tempfile.gettempdir()).expanduser() / f"tilestream-{os.getuid()}"
        path = folder / ("bytes" if gigabytes is None else f"bytes-{gigabytes:g}-gb")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise PermissionError("it is another user's")
            if gigabytes and not path.exists() and gigabytes * 1e9 > (free := shutil.disk_usage(folder).free):
                raise OSError(f"only {free / 1e9:.0f} GB are free")
            self.descriptor = _join(path, max(1, int((gigabytes or _spare_gigabytes(folder)) * 1e9 // _SET_BYTES)))
            weakref.finalize(self, _leave, path, self.descriptor, os.getpid())
            sets = os.fstat(self.descriptor).st_size // _SET_BYTES
            # Reserved now, since writing to a mapped hole on a full disk would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, sets * WAYS * BLOCK, sets * WAYS * 3 * 8)
            self.slots: Slots = np.asarray(np.memmap(path, np.uint64, "r+", sets * WAYS * BLOCK, (sets, WAYS, 3)))
        except OSError as error:
            raise InputError(
                f"cannot keep a cache in {folder} ({one_line(error)}); change --local-cache or --local-cache-gb"
            ) from error

    def takes(self, file: IndexedFile) -> bool:
        if not self._takes_all and file.key not in self._is_remote:
            self._is_remote[file.key] = is_remote(file.path)
        return self._takes_all or self._is_remote[file.key]


def is_remote(path: Location) -> bool:
    if isinstance(path, Url):
        return True
    kind = _file_system(path)
    return kind is not None and kind not in _LOCAL


def _join(path: Path, sets: int) -> int:
    """A descriptor of the file, with a shared lock that says it is in use. The first comer sizes it."""
    with _turn(path.parent):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, sets * _SET_BYTES)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor


def _leave(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError), _turn(path.parent):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    os.close(descriptor)


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Ranks come and go together, so they do it one at a time."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _spare_gigabytes(folder: Path) -> float:
    return min(
        shutil.disk_usage(folder).free / 4e9, _MOST_GB_IN_MEMORY if _file_system(folder) in _IN_MEMORY else _MOST_GB
    )


def _file_system(path: Path) -> str | None:
    try:
        device = path.stat().st_dev
    except OSError:
        return None
    return _mounts().get(f"{os.major(device)}:{os.minor(device)}")


@cache
def _mounts() -> dict[str, str]:
    """The kind of each mounted device. Only Linux says."""
    table = Path("/proc/self/mountinfo")
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    return {line.split()[2]: line.partition(" - ")[2].split()[0] for line in lines}
