"""Makes a command from a job: one flag or argument for each of its options."""

import json
import re
from typing import Any

import click

from ..core.jobs import Job
from ..core.settings import Option, flag

_METAVARS = {int: "N", float: "X", str: "TEXT"}


class JobCommand(click.Command):
    """With `has_json`, the command also takes --json, which prints the `data` of the job's result."""

    def __init__(self, job: Job, has_json: bool = False) -> None:
        self.job = job
        parameters = [_parameter(option) for option in job.options.values()]
        if has_json:
            parameters.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))
        description = job.description.partition("\n\n")[0]  # The rest is about calling it from Python.
        super().__init__(job.name, callback=self._run, params=parameters, help=description)

    def _run(self, as_json: bool = False, **values: Any) -> None:
        given = _given(values)
        if as_json:
            result: Any = self.job.function(self.job.configure(**given))
            print(json.dumps(result.data, indent=2))
            has_failed = bool(result.failure)
        else:
            has_failed = self.job.run_and_print(given)
        click.get_current_context().exit(int(has_failed))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in self.help_sections(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def help_sections(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        """The job's own options come first, and then each group of settings under its heading."""
        groups = [_heading(base.__name__) for base in self.job.config_class.__bases__]
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *groups)}
        for parameter in self.get_params(ctx):
            option = self.job.options.get(parameter.name or "")
            if option and option.is_positional:
                sections["Arguments"].append((option.name.upper(), option.help))
            elif row := parameter.get_help_record(ctx):
                sections[_heading(option.group) if option else "Options"].append(row)
        return {heading: rows for heading, rows in sections.items() if rows}


class ServerCommand(JobCommand):
    """The job returns a server that is already running, and the command waits until the user stops it."""

    def _run(self, as_json: bool = False, **values: Any) -> None:
        server: Any = self.job.function(self.job.configure(**_given(values)))
        print(server.summary(), flush=True)
        server.wait()


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not False and value not in (None, ())}


def _parameter(option: Option) -> click.Parameter:
    kind = click.Choice(option.choices) if option.choices else option.type
    if option.is_positional:
        return click.Argument([option.name], type=kind, required=option.is_required, nargs=-1 if option.is_list else 1)
    if option.type is bool:
        return click.Option([flag(option.name)], is_flag=True, help=option.help)
    help = option.help
    if not option.is_required and option.default is not None:
        help += f" Default: {option.default}."
    if option.is_list:
        help += " May be repeated."
    metavar = None if option.choices else "PATH" if option.is_path else _METAVARS[option.type]
    return click.Option(
        [flag(option.name)], type=kind, required=option.is_required, multiple=option.is_list, help=help, metavar=metavar
    )


def _heading(group: str) -> str:
    """The heading for RegionSettings is "Region options"."""
    if group.endswith("Config"):
        return "Options"
    words = re.findall(r"[A-Z][a-z]*", group.removesuffix("Settings").removesuffix("Options"))
    return " ".join(words).capitalize() + " options"
