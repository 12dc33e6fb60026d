"""What a process of ours does around its job: signals, tuning, error messages and the exit status."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from .errors import InputError, StoppedError, one_line
from .redaction import redact

_SECONDS_TO_EXIT = 10


def run_as_process(main: Callable[[], object]) -> None:
    """Run the main function of a process, which ends by raising `SystemExit`."""
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale may be unable to show a name or a unit such as µm.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The garbage collector would visit the libraries' million objects many times as they load, and again at the end.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    try:
        main()
    except SystemExit as ending:
        sys.stdout.flush()
        # Python would wait for ever for a thread that is stuck in a read.
        last_resort = threading.Timer(_SECONDS_TO_EXIT, os._exit, [ending.code or 0])
        last_resort.daemon = True
        last_resort.start()
        raise


@contextmanager
def errors_as_exit_status() -> Iterator[None]:
    """Print an expected error as one line, and exit."""
    # Our own messages say what tifffile would log about a damaged file.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield
    except StoppedError as stop:
        print(stop)
        sys.exit(128 + stop.signal)
    except InputError as error:
        _fail(str(error))
    except RuntimeError as error:
        if "out of memory" not in str(error):  # Catching PyTorch's own class would need PyTorch imported.
            raise
        _fail("the GPU is out of memory; lower the batch size, or stop other programs that use the GPU")
    except OSError as error:
        _fail(f"{error.filename or 'a file'}: {one_line(error)}; check the path and its permissions")


def _fail(message: str) -> NoReturn:
    print(f"error: {redact(message)}", file=sys.stderr)
    sys.exit(2)


def _exit_on_signal(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)
