"""The entry point of a worker process. It ends when its supervisor closes the connection or dies."""

import ctypes
import gc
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

    config = supervisor.recv()
    limit_cores(core_count() // workers_on_this_machine(config))
    worker = Worker(config)
    try:
        while True:
            supervisor.send(worker.exchange(supervisor.recv()))
    finally:
        worker.stop()


if __name__ == "__main__":
    # These signals reach every process of a job, and only the supervisor acts on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # An orphan must free its GPU, even if it hangs while holding the GIL.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    gc.set_threshold(10_000)  # The collector would otherwise visit the libraries' objects many times as they load.
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    # Python would wait for threads that may be stuck in a read.
    os._exit(0)
