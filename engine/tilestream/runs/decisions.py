"""The file in which a run keeps the slides that a user accepted or rejected.

All decisions are in one file, so that reading them is one request on a network file system.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from textwrap import shorten
from typing import Any, Literal, TypeVar, get_args

from ..core.atomic_writes import ignore_missing_file, replace_file
from ..core.errors import InputError, one_line
from ..core.locks import locked

FORMAT = 1
DECISIONS = "decisions.json"
REJECTED = "rejected"
"""The reason that tables of left-out slides give."""

_SHARING_RUNS, _LOCK = ".runs.json", ".deciding"
_MOST_NAMED, _LONGEST_COMMENT = 5, 60

Status = Literal["accepted", "rejected"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Decision:
    """A user's judgement of one slide."""

    status: Status
    """Either "accepted" or "rejected"."""
    comment: str
    """The user's own words, which may be empty."""
    time: str
    """When it was made, in ISO 8601 format."""
    inherited: bool = False
    """Whether it was copied from the run that this run was made from."""

    def __post_init__(self) -> None:
        if self.status not in get_args(Status):
            raise InputError(f"a decision is 'accepted' or 'rejected', not {self.status!r}")
        if not isinstance(self.comment, str):
            raise InputError(f"a comment must be text, not {self.comment!r}")

    @classmethod
    def made_now(cls, status: Status, comment: str) -> "Decision":
        return cls(status, comment, datetime.now(UTC).isoformat(timespec="seconds"))


Decisions = dict[str, Decision]


def read_decisions(run: Path) -> Decisions:
    def parse(stored: Any) -> Decisions:
        return {slide_id: Decision(**fields) for slide_id, fields in stored["slides"].items()}

    return _read(run / DECISIONS, parse) or {}


def comments_on_rejected(decisions: Decisions) -> dict[str, str]:
    return {slide_id: each.comment for slide_id, each in sorted(decisions.items()) if each.status == "rejected"}


def change_decisions(run: Path, changes: Mapping[str, Decision | None]) -> None:
    """Store these slides' decisions, or remove those that are None. Other processes may do the same at once."""
    _update(run, lambda stored: {name: each for name, each in {**stored, **changes}.items() if each})


def inherit_decisions(run: Path, decisions: Mapping[str, Decision]) -> None:
    """Replace the decisions that a run has from other runs. Those that a user made in the run itself stay."""
    inherited = {name: replace(each, inherited=True) for name, each in decisions.items()}
    _update(run, lambda stored: inherited | {name: each for name, each in stored.items() if not each.inherited})


def share_decisions(runs: Sequence[Path]) -> None:
    """Make every decision in one of these runs, which lie in one folder, apply to all of them."""
    parent = runs[0].parent
    with locked(parent / _LOCK):
        _write(parent / _SHARING_RUNS, runs=sorted({*_sharing_names(parent), *(run.name for run in runs)}))
    _update(runs[0], dict)


def describe_rejected(rejected: Mapping[str, str]) -> str:
    """A sentence for the terminal. `repr` keeps a comment's control characters from reaching it."""
    named = [
        f"{slide_id} ({shorten(comment, _LONGEST_COMMENT, placeholder='...')!r})" if comment else slide_id
        for slide_id, comment in list(rejected.items())[:_MOST_NAMED]
    ]
    more = f" and {len(rejected) - len(named):,} more" if len(rejected) > len(named) else ""
    subject = "1 rejected slide was" if len(rejected) == 1 else f"{len(rejected):,} rejected slides were"
    return f"{subject} left out: {', '.join(named)}{more}."


def _update(run: Path, change: Callable[[Decisions], Decisions]) -> None:
    """Every run that shares the decisions gets its own copy, so that it keeps them if it is moved alone."""
    run = run.resolve()
    names = _sharing_names(run.parent)
    is_shared = run.name in names
    runs = [run.parent / name for name in names if (run.parent / name / "run.json").is_file()] if is_shared else [run]
    try:
        with locked((run.parent if is_shared else run) / _LOCK):
            stored = {each: read_decisions(each) for each in runs}
            oldest_first = sorted((item for own in stored.values() for item in own.items()), key=lambda x: x[1].time)
            decisions = change(dict(oldest_first))
            for each in (each for each in runs if stored[each] != decisions):
                _write(each / DECISIONS, slides={name: vars(decision) for name, decision in decisions.items()})
    except OSError as error:
        raise InputError(f"cannot save the decision in {run} ({one_line(error)}); check that it is writable") from error


def _sharing_names(parent: Path) -> list[str]:
    return _read(parent / _SHARING_RUNS, lambda stored: [Path(name).name for name in stored["runs"]]) or []


def _read(file: Path, parse: Callable[[Any], Value]) -> Value | None:
    with ignore_missing_file():
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] == FORMAT:
                return parse(stored)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged ({one_line(error)}); correct or restore it") from error
        raise InputError(f"{file} has format {stored['format']}, not {FORMAT}; upgrade tilestream")
    return None


def _write(file: Path, **content: object) -> None:
    replace_file(file, json.dumps({"format": FORMAT, **content}).encode() + b"\n")
