"""The file in which a run keeps the slides that a user accepted or rejected.

All decisions are in one file, so that reading them is one request on a network file system. No job writes it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from ..core.atomic_writes import ignore_missing_file, replace_file
from ..core.errors import InputError, one_line
from ..core.locks import locked

FORMAT = 1
DECISIONS = "decisions.json"

Status = Literal["accepted", "rejected"]


@dataclass(frozen=True)
class Decision:
    """A user's judgement of one slide."""

    status: Status
    """Either "accepted" or "rejected"."""
    comment: str
    """The user's own words, which may be empty."""
    time: str
    """When it was made, in ISO 8601 format."""

    def __post_init__(self) -> None:
        if self.status not in get_args(Status):
            raise InputError(f"a decision is 'accepted' or 'rejected', not {self.status!r}")
        if not isinstance(self.comment, str):
            raise InputError(f"a comment must be text, not {self.comment!r}")

    @classmethod
    def made_now(cls, status: Status, comment: str) -> "Decision":
        return cls(status, comment, datetime.now(UTC).isoformat(timespec="seconds"))


def read_decisions(folder: Path) -> dict[str, Decision]:
    file = folder / DECISIONS
    with ignore_missing_file():
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] == FORMAT:
                return {slide_id: Decision(**fields) for slide_id, fields in stored["slides"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged ({one_line(error)}); correct or restore it") from error
        raise InputError(f"{file} has format {stored['format']}, not {FORMAT}; upgrade tilestream")
    return {}


def change_decisions(folder: Path, changes: Mapping[str, Decision | None]) -> None:
    """Store these slides' decisions, or remove those that are None. Other processes may do the same at once."""
    try:
        with locked(folder / ".deciding"):
            decisions = {**read_decisions(folder), **changes}
            slides = {slide_id: vars(decision) for slide_id, decision in decisions.items() if decision}
            replace_file(folder / DECISIONS, json.dumps({"format": FORMAT, "slides": slides}).encode() + b"\n")
    except OSError as error:
        raise InputError(f"cannot save the decision in {folder} ({one_line(error)})") from error
