"""A bounded cache of slides' compressed bytes on the node's own disk, which all ranks of the node share."""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ..core.errors import InputError, one_line
from ..core.locks import locked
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
        """With a folder or a size, every slide is cached. Otherwise only slides on network storage are."""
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
            wanted_sets = max(1, int((gigabytes or _spare_gigabytes(folder)) * 1e9 // _SET_BYTES))
            self.descriptor = _open_shared(path, wanted_sets)
            weakref.finalize(self, _close_shared, path, self.descriptor, os.getpid())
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


def _open_shared(path: Path, sets: int) -> int:
    """Open the cache file, and give it its size if it is new.

    The shared `flock` excludes nobody. It counts the file's users, and the system drops it when one of them dies.
    """
    with locked(path.with_name(f"{path.name}.lock")):
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                break
            os.close(descriptor)  # Its last user has just removed it.
        if not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, sets * _SET_BYTES)
        return descriptor


def _close_shared(path: Path, descriptor: int, owner: int) -> None:
    """Remove the file if nobody else uses it. This runs in a finaliser, so it must not wait for a lock."""
    if os.getpid() == owner:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
        # A forked child would otherwise keep the lock through its copy of the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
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
