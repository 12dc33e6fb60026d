"""The `tilestream` command. Exit status: 0 all well, 1 some slides failed, 2 bad usage or input."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from typing import Annotated

import typer

from ..errors import InputError, one_line
from . import checks, classify, clusters, expression, morphometry, runs, slides, study, survival, tile_filter, translate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for commands in (
    study,
    slides,
    runs,
    tile_filter,
    clusters,
    survival,
    classify,
    morphometry,
    translate,
    expression,
    checks,
):
    app.add_typer(commands.app)

_SECONDS_TO_END = 10


def _print_version(wanted: bool) -> None:
    if wanted:
        from .. import __version__

        print(__version__)
        raise typer.Exit


@app.callback()
def tilestream(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A GPU streaming engine for whole-slide pathology images."""


def run() -> None:
    """The process's entry. Python would wait for ever for a thread that is stuck in a read."""
    signal.signal(signal.SIGTERM, _end_in_good_order)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale may be unable to show a name or a unit such as µm.
        sys.stdout.reconfigure(errors="backslashreplace")
    _tune_process()
    try:
        main()
    except SystemExit as ending:
        sys.stdout.flush()
        last_resort = threading.Timer(_SECONDS_TO_END, os._exit, [ending.code or 0])
        last_resort.daemon = True
        last_resort.start()
        raise


def _tune_process() -> None:
    # PyTorch's threads spin while they wait, which on a busy machine makes small steps many times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # The collector would walk the libraries' million objects over and over as they load, and again at the end.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


def _end_in_good_order(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    # Our one-line messages name what tifffile would log about a damaged file.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        app(prog_name="tilestream")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # PyTorch's own class would need PyTorch imported
            raise
        print("error: the GPU is out of memory; lower the batch size, or free the card", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(
            f"error: {error.filename or 'a file'}: {one_line(error)}; check the path and its permissions",
            file=sys.stderr,
        )
        sys.exit(2)
