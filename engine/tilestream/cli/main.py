"""The `tilestream` command. Its exit status is 0 on success, 1 if some slides failed, and 2 for bad input."""

import json
import signal

import click

from ..core.jobs import jobs_among
from ..core.process import errors_as_exit_status, run_as_process
from ..core.redaction import redact
from ..core.terminal import format_table
from ..demo.api import demo
from ..diagnostics.api import bench, doctor, inspect
from ..encoders.catalogue import listing
from ..reporting.api import view
from ..studies.api import study
from ..studies.settings import STEP_JOBS
from .commands import JobCommand, ServerCommand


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
        except click.UsageError as error:  # It quotes the arguments, which may be signed URLs.
            if (message := error.format_message()) == redact(message):
                raise
            raise click.UsageError(redact(message), error.ctx) from None


@click.group(cls=_Commands, context_settings={"max_content_width": 120})
@click.version_option(package_name="tilestream", message="%(version)s", help="Print the version.")
def app() -> None:
    """A GPU streaming engine for whole-slide pathology images."""


for job in (jobs_among(demo) | STEP_JOBS | jobs_among(study)).values():
    app.add_command(JobCommand(job))
app.add_command(ServerCommand(jobs_among(view)["view"]))
for job in jobs_among(inspect, doctor, bench).values():
    app.add_command(JobCommand(job, has_json=True))


@app.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def encoders(as_json: bool) -> None:
    """List the encoders that are known by name."""
    print(json.dumps(listing(), indent=2) if as_json else format_table(listing()))


def run() -> None:
    """The entry point of the process."""
    run_as_process(main)


def main() -> None:
    with errors_as_exit_status():
        app(prog_name="tilestream")
