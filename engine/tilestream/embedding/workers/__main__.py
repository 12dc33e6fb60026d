"""A worker's process. It ends when its supervisor hangs up, or dies."""

import ctypes
import logging
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

_SET_PARENT_DEATH_SIGNAL = 1


def serve(supervisor: Connection) -> None:
    from ...core.threads import core_count, limit_cores
    from .worker import Worker, workers_on_this_machine

    assignment = supervisor.recv()
    limit_cores(core_count() // workers_on_this_machine(assignment))
    worker = Worker(assignment)
    try:
        while True:
            supervisor.send(worker.exchange(supervisor.recv()))
    finally:
        worker.stop()


if __name__ == "__main__":
    # These reach every process of a job, and the supervisor decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # even if it is stuck with the GIL, it must not keep its GPU
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    # Python would wait for threads that may be stuck in a read.
    os._exit(0)
