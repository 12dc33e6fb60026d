"""Writes commands.md from the settings classes. Run it after changing an option: python docs/write_commands.py"""

import html
from collections import Counter
from pathlib import Path

import click

from tilestream.cli.commands import JobCommand
from tilestream.cli.main import app

PAGE = Path(__file__).with_name("commands.md")

Rows = tuple[tuple[str, str], ...]

INTRODUCTION = """\
<!-- docs/write_commands.py generates this page. -->
# Commands and options

This page lists what `tilestream COMMAND --help` prints. Each option has three spellings: `--slide-mpp 0.5` on the
command line, `slide_mpp=0.5` in [Python](python.md), and `slide_mpp = 0.5` in a [study file](studies.md#study-files).

The exit status is 0 on success, 1 if some slides failed while the others were processed, and 2 for bad input.
"""


def render() -> str:
    groups = {name: _option_groups(command) for name, command in app.commands.items()}
    # A group of options that several commands take in the same form is listed once, at the end.
    shared = {}
    for (heading, rows), uses in Counter(group for own in groups.values() for group in own).most_common():
        if uses > 1 and heading not in ("Arguments", "Options"):
            shared.setdefault(heading, rows)
    parts = [INTRODUCTION]
    for name, command in app.commands.items():
        usage = " ".join(["tilestream", name, *command.collect_usage_pieces(click.Context(command))])
        parts += [f"## {name}\n", f"{_escaped(command.help)}\n", f"```text\n{usage}\n```\n"]
        links = []
        for heading, rows in groups[name]:
            if shared.get(heading) == rows:
                links.append(f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})")
            else:
                parts.append(_table(heading, rows))
        if links:
            parts.append(f"It also takes these shared options: {', '.join(links)}.\n")
    parts.append("## Shared options\n")
    for heading, rows in sorted(shared.items()):
        parts += [f"### {heading}\n", _table("Option", rows)]
    return "\n".join(parts)


def _table(heading: str, rows: Rows) -> str:
    lines = [f"| <code>{_escaped(option)}</code> | {_escaped(meaning)} |\n" for option, meaning in rows]
    return f"| {heading} | Meaning |\n|---|---|\n{''.join(lines)}"


def _option_groups(command: click.Command) -> list[tuple[str, Rows]]:
    context = click.Context(command, help_option_names=[])
    if isinstance(command, JobCommand):
        sections = command.help_sections(context)
    else:
        sections = {"Options": [parameter.get_help_record(context) for parameter in command.params]}
    return [(heading, tuple(rows)) for heading, rows in sections.items() if rows]


def _escaped(text: str) -> str:
    return html.escape(text, quote=False).replace("|", "&#124;").replace("*", "&#42;")


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
