"""Reads a study file: named values at the top, then a table for each step."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from string import Formatter
from typing import Any

from ..core.errors import InputError, one_line
from ..core.jobs import Job
from ..core.redaction import redact
from ..core.settings import Option

Scalar = str | int | float | bool

_EACH, _RANKS = "each", "ranks"
_MOST_REPEATS = 10_000


@dataclass(frozen=True)
class Step:
    name: str
    """The name of its table, followed by the values of `each` if the table is repeated."""
    table: str
    job: Job
    keywords: dict[str, Any]
    ranks: int = 1


def read_steps(path: Path, jobs: Mapping[str, Job], changes: Sequence[str] = ()) -> list[Step]:
    """Read the steps, with `changes` of the form NAME=VALUE or STEP.KEY=VALUE applied to the file."""
    try:
        document = _with_underscores(tomllib.loads(path.read_text("utf-8-sig")))
    except ValueError as error:
        raise InputError(f"{path} is not TOML ({one_line(error)}); correct it, and save it as UTF-8") from error
    for change in changes:
        _change(document, change)
    if listed := [name for name, own in document.items() if isinstance(own, list) and dict in map(type, own)]:
        raise InputError(f"[[{listed[0]}]] is not a step; give each its own heading, such as [{listed[0]}-1]")
    tables = {name: table for name, table in document.items() if isinstance(table, dict)}
    if not tables:
        raise InputError(f"{path} has no step; add a table such as [embed]")
    values = _Values({name: value for name, value in document.items() if name not in tables})
    steps = [step for name, table in tables.items() for step in _steps_of(name, table, jobs, values)]
    if unused := sorted(values.named.keys() - values.used):
        raise InputError(f"no step uses {unused[0]!r}; write it as {{{unused[0]}}} in one, or move it into its step")
    return steps


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    nearest = get_close_matches(name.lower(), list(known), 1, cutoff=0)
    return InputError(f"{what} {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "; name it at the top"))


class _Values:
    """The named values at the top of the file, which steps use as {NAME}."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.named, self.used = named, set[str]()

    def of(self, name: str, bound: Mapping[str, Scalar], within: tuple[str, ...] = ()) -> list[Scalar]:
        key = name.replace("-", "_")
        if key not in self.named:
            raise unknown_name("there is no value", name, self.named)
        if key in within:
            raise InputError(f"the value {name!r} is made from itself; give it directly")
        self.used.add(key)
        return [bound[key]] if key in bound else self.filled(self.named[key], bound, (*within, key))

    def filled(self, value: Any, bound: Mapping[str, Scalar], within: tuple[str, ...] = ()) -> list[Scalar]:
        """Replace each {NAME} in a value. A text that names a list gives one text for each item of the list."""
        if isinstance(value, list):
            return [each for item in value for each in self.filled(item, bound, within)]
        if isinstance(value, dict):
            raise InputError("a step cannot hold a table; give each step a [heading] of its own, such as [embed-20x]")
        if not isinstance(value, str):
            return [value if isinstance(value, int | float) else str(value)]
        try:
            pieces = [(text, name) for text, name, *_ in Formatter().parse(os.path.expanduser(value))]  # noqa: PTH111
        except ValueError as error:
            raise InputError(f"{value!r} has an unmatched brace; write a literal brace as {{{{ or }}}}") from error
        choices = {name: self.of(name, bound, within) for _, name in pieces if name is not None}
        if len(pieces) == 1 and choices and not pieces[0][0]:
            return next(iter(choices.values()))
        return [
            "".join(text + ("" if name is None else str(chosen[name])) for text, name in pieces)
            for chosen in _combinations(choices)
        ]


def _combinations(choices: dict[str, list[Scalar]]) -> Iterable[dict[str, Scalar]]:
    for count, chosen in enumerate(product(*choices.values())):
        if count == _MOST_REPEATS:
            raise InputError(f"{', '.join(choices)} have over {_MOST_REPEATS:,} combinations; shorten the lists")
        yield dict(zip(choices, chosen, strict=True))


def _steps_of(name: str, table: dict[str, Any], jobs: Mapping[str, Job], values: _Values) -> list[Step]:
    command = re.split(r"[-_. ]", name)[0]
    if command not in jobs:
        raise unknown_name(f"[{name}] must start with a command, and there is none called", command, jobs)
    known = [*jobs[command].options, _EACH]
    if command == "pretrain":
        known.append(_RANKS)
    if unknown := [key for key in table if key not in known]:
        raise unknown_name(f"[{name}] has the unknown key", unknown[0], known)
    try:
        repeated = [str(each).replace("-", "_") for each in values.filled(table.get(_EACH, []), {})]
        own = {key: value for key, value in table.items() if key != _EACH}
        values.filled(list(own.values()), {})  # A step that is repeated zero times is checked too.
        steps = []
        for bound in _combinations({each: values.of(each, {}) for each in repeated}):
            filled = {key: values.filled(value, bound) for key, value in own.items()}
            ranks, *more = filled.pop(_RANKS, [1]) or [0]
            if more or not isinstance(ranks, int) or ranks < 1:
                raise InputError(f"{_RANKS} must be a number of processes")
            label = " ".join([name, *(redact(f"{key}={value}") for key, value in bound.items())])
            steps.append(Step(label, name, jobs[command], _keywords(jobs[command], filled), ranks))
    except InputError as error:
        raise InputError(f"[{name}]: {error}") from error
    return steps


def _keywords(job: Job, values: dict[str, list[Scalar]]) -> dict[str, Any]:
    """A step's values as the keywords of its job. An empty list, and a switch that is off, are left out."""
    keywords = {}
    for key, option in job.options.items():
        items = [_converted(option, value) for value in values.get(key, ())]
        if option.is_required and not items:
            raise InputError(f"{key} is missing; add it")
        if len(items) > 1 and not option.is_list:
            raise InputError(f"{key} takes one value, not {len(items)}; repeat the step with each = [...]")
        if items and not (option.type is bool and items[0] is False):
            keywords[key] = items if option.is_list else items[0]
    return keywords


def _converted(option: Option, value: Scalar) -> Scalar:
    """A number may be written in quotes, and a text without them. The job refuses what does not convert."""
    if option.type is not bool and (isinstance(value, str) or option.type is str):
        with suppress(ValueError):
            return option.type(value)
    return value


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may have hyphens, as flags do. The names of steps keep their hyphens."""
    spelt: dict[str, Any] = {}
    for key, value in table.items():
        name = key if isinstance(value, dict) else key.replace("-", "_")
        if name in spelt:
            raise InputError(f"{name} is given twice, with - and with _; keep one")
        spelt[name] = _with_underscores(value) if isinstance(value, dict) else value
    return spelt


def _change(document: dict[str, Any], change: str) -> None:
    target, equals, text = (part.strip() for part in change.partition("="))
    if not equals:
        raise InputError(f"--set must be NAME=VALUE or STEP.KEY=VALUE, not {change!r}")
    step, _, key = target.rpartition(".")
    key = key.replace("-", "_")
    known = [name for name, value in document.items() if isinstance(value, dict) == bool(step)]
    if (step or key) not in known:
        raise unknown_name(f"--set finds no {'step' if step else 'value'}", step or key, known)
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:  # A text needs no quotes.
        value = text
    (document[step] if step else document)[key] = value
