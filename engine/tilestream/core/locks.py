"""The one lock between processes, which may be on different machines.

It is a lease: a file that exists only while the lock is held, and that its holder keeps renewing. So it needs no
`flock`, which some network file systems refuse. The lock of a dead process is taken over at once on the same
machine, and after `LEASE_SECONDS` on another.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from .errors import InputError

LEASE_SECONDS = 60.0
_RENEWAL_SECONDS, _POLL_SECONDS, _EMPTY_SECONDS = 0.5, 0.01, 1.0


@contextmanager
def locked(path: Path, if_held: str = "") -> Iterator[None]:
    """Wait for the lock and hold it. It also excludes other threads, and it is not reentrant.

    With `if_held`, raise `InputError` with that message as soon as another holder is seen to be alive.
    """
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=_RENEWAL_SECONDS)
    started, renewals = time.monotonic(), set[int]()

    def should_give_up() -> bool:
        with suppress(OSError):
            status = path.stat()
            if status.st_size:
                renewals.add(status.st_mtime_ns)
            elif time.monotonic() - started > _EMPTY_SECONDS:
                # A power cut can leave an empty file. filelock takes over an invalid file, but never an empty one.
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
                    file.write("\n")
        return bool(if_held) and len(renewals) > 1

    try:
        held = lease.acquire(poll_interval=_POLL_SECONDS, cancel_check=should_give_up)
    except Timeout as error:
        raise InputError(if_held) from error
    with held:
        yield
