"""Writes under a temporary name and then renames, so that a file or folder is either complete or absent."""

import errno
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_UNFINISHED = ".unfinished"
_DAY = 24 * 3600
_HOSTS_OWN_PROCESSES = 0xEFFFFFFC


def owner_name() -> str:
    """A new name that says which process made it."""
    return f"{_machine()}@{os.getpid()}@{uuid.uuid4().hex[:12]}"


def is_abandoned(name: str) -> bool:
    """Whether a name ends in the `owner_name` of a dead process of this machine."""
    machine, process, _ = ["", "", *name.split("@")][-3:]
    if machine != _machine():
        return False
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # alive, and another user's
        pass
    return False


def temporary_path(folder: Path) -> Path:
    return folder / f"{_UNFINISHED}@{owner_name()}"


@contextmanager
def ignore_missing_file() -> Iterator[None]:
    """For a file that another job may remove. NFS reports a file that was removed while open as stale."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes) -> None:
    unfinished = temporary_path(path.parent)
    try:
        write_synced(unfinished, data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def create_file(path: Path, data: bytes) -> None:
    """Write a file unless it exists. Another process may have made it meanwhile, and may be using it."""
    unfinished = temporary_path(path.parent)
    try:
        write_synced(unfinished, data)
        path.hardlink_to(unfinished)
    except OSError:
        if not path.exists():  # no hard links here, or the write failed
            replace_file(path, data)
    finally:
        unfinished.unlink(missing_ok=True)


def replace_folder(path: Path, finished: Path) -> Path:
    """Put `finished` at `path`, and return the new path of the old folder, for the caller to remove."""
    old = temporary_path(path.parent)
    if path.exists():
        path.rename(old)
    finished.rename(path)
    return old


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def remove_abandoned(folder: Path, days: float = 30) -> None:
    """Remove the temporary files of this machine's dead processes, and all that are more than `days` old."""
    for path in folder.glob(f"{_UNFINISHED}@*"):
        with ignore_missing_file():
            if is_abandoned(path.name) or time.time() - path.stat().st_mtime > days * _DAY:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)


@cache
def _machine() -> str:
    """Containers may share a host name and not see each other's processes."""
    processes = Path("/proc/self/ns/pid")
    is_contained = processes.exists() and processes.stat().st_ino != _HOSTS_OWN_PROCESSES
    return socket.gethostname() + (f".{processes.stat().st_ino}" if is_contained else "")
