"""The `tilestream` command. Exit status: 0 all well, 1 some slides failed, 2 bad usage or input."""

import atexit
import gc
import io
import json
import logging
import os
import signal
import sys
import threading

import click

from ..core.errors import InputError, StoppedError, one_line
from ..core.jobs import jobs_among
from ..core.terminal import format_table
from ..diagnostics.api import bench, doctor, inspect
from ..encoders.catalogue import listing
from ..studies.step_jobs import STEP_JOBS
from .commands import JobCommand

_SECONDS_TO_END = 10


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of a typical project, and not of the alphabet."""
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Click would cut each description off at the end of its line."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.help or "") for name, command in self.commands.items()])

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:  # Click would end with 1, which means that some slides failed.
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"max_content_width": 120})
@click.version_option(package_name="tilestream", message="%(version)s", help="Print the version.")
def app() -> None:
    """A GPU streaming engine for whole-slide pathology images."""


for job in STEP_JOBS.values():
    app.add_command(JobCommand(job))
for job in jobs_among([inspect, doctor, bench]).values():
    app.add_command(JobCommand(job, has_json=True))


@app.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def encoders(as_json: bool) -> None:
    """List the encoders that are known by name."""
    print(json.dumps(listing(), indent=2) if as_json else format_table(listing()))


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
    except StoppedError as stop:
        print(stop)
        sys.exit(128 + stop.signal)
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
