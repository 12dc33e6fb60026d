"""The file in which a run keeps the slides that a user accepted, rejected or commented on.

All decisions are in one file, so that reading them is one request on a network file system.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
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
        _require_text(self.comment)


Decisions = dict[str, Decision]


def read_review(run: Path) -> tuple[Decisions, dict[str, str]]:
    """The decisions, and the comments that were made without one."""

    def parse(stored: Any) -> tuple[Decisions, dict[str, str]]:
        comments = {slide_id: _require_text(text) for slide_id, text in stored.get("comments", {}).items()}
        return {slide_id: Decision(**fields) for slide_id, fields in stored["slides"].items()}, comments

    return _read(run / DECISIONS, parse) or ({}, {})


def read_decisions(run: Path) -> Decisions:
    return read_review(run)[0]


def latest_decisions(of_runs: Iterable[Decisions]) -> Decisions:
    """If two runs have decided on a slide, the later decision counts."""
    return dict(sorted((item for each in of_runs for item in each.items()), key=lambda item: item[1].time))


def comments_on_rejected(decisions: Decisions) -> dict[str, str]:
    return {slide_id: each.comment for slide_id, each in sorted(decisions.items()) if each.status == "rejected"}


def change_decisions(run: Path, slide_ids: Sequence[str], status: Status | None, comment: str) -> None:
    """Replace these slides' decisions and comments. Other processes may do the same at once."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    changes = dict.fromkeys(slide_ids, None if status is None else Decision(status, comment, now))
    comments = dict.fromkeys(slide_ids, "" if status else _require_text(comment))
    _update(run, lambda stored: {name: each for name, each in {**stored, **changes}.items() if each}, comments)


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


def _require_text(comment: object) -> str:
    if not isinstance(comment, str):
        raise InputError(f"a comment must be text, not {comment!r}")
    return comment


def _update(run: Path, change: Callable[[Decisions], Decisions], new_comments: dict[str, str] | None = None) -> None:
    """Every run that shares the decisions gets its own copy, so that it keeps them if it is moved alone."""
    run = run.resolve()
    names = _sharing_names(run.parent)
    is_shared = run.name in names
    runs = [run.parent / name for name in names if (run.parent / name / "run.json").is_file()] if is_shared else [run]
    try:
        with locked((run.parent if is_shared else run) / _LOCK):
            stored = {each: read_review(each) for each in runs}
            decisions = change(latest_decisions(own for own, _ in stored.values()))
            comments = {name: text for _, own in stored.values() for name, text in own.items()} | (new_comments or {})
            comments = {name: text for name, text in comments.items() if text}
            slides = {name: vars(decision) for name, decision in decisions.items()}
            for each in (each for each in runs if stored[each] != (decisions, comments)):
                _write(each / DECISIONS, slides=slides, comments=comments)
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
