"""A short lock between the jobs that write a run. Creating a file is atomic on NFS too, where flock may be refused."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.atomic_writes import ignore_missing_file, is_abandoned, owner_name

# It is held for a few renames. One that stands this long was left by a job on another machine.
_EXPIRY_SECONDS, _NAMELESS_SECONDS = 60, 3


@contextmanager
def locked(path: Path) -> Iterator[None]:
    ours, holder, since = owner_name(), None, 0.0
    while not _create(path, ours):
        with ignore_missing_file():
            # By our own clock, as machines' clocks differ.
            if (found := path.read_text()) != holder:
                holder, since = found, time.monotonic()
            has_expired = time.monotonic() - since > (_EXPIRY_SECONDS if holder else _NAMELESS_SECONDS)
            if (has_expired or is_abandoned(holder)) and path.read_text() == holder:
                path.unlink()
        time.sleep(random.uniform(0.001, 0.02))
    try:
        yield
    finally:
        with ignore_missing_file():
            if path.read_text() == ours:
                path.unlink()


def _create(path: Path, owner: str) -> bool:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return False
    try:
        with os.fdopen(descriptor, "w") as file:
            file.write(owner)
    except OSError:
        path.unlink()
        raise
    return True
