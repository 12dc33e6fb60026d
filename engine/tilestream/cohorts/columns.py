"""The columns of several merged tables, looked up by slide or patient."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..core.errors import InputError
from ..core.parsing import AMBIGUOUS, half_width, parse_number
from .names import normalise_name
from .tables import Table, column_key, is_missing


@dataclass(frozen=True)
class Member:
    """A slide with its patient or, where no table names slides, a patient."""

    slide_id: str
    patient_id: str

    @property
    def name(self) -> str:
        return self.slide_id or self.patient_id


@dataclass
class Joined:
    """A table, and which of its rows describe each member, by `Member.name`."""

    table: Table
    slide_column: str | None
    patient_column: str | None
    rows: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def rows_of(self, member: Member) -> list[int]:
        return self.rows.get(member.name, [])


class Columns:
    """Rows may repeat and tables may overlap. A disagreement is an error only in a column that is used."""

    def __init__(self, joined: list[Joined]) -> None:
        self.joined = joined

    def has(self, name: str) -> bool:
        return any(column_key(name) in each.table.columns for each in self.joined)

    def text(self, name: str, members: Iterable[Member]) -> list[str]:
        """Each member's value, or "". Values that differ only in letter case or a number's spelling come back alike."""
        key, holders = self._holders(name)
        meanings = {cell: canonical_value(cell) for each in holders for cell in set(each.table.columns[key])}
        if "+" in meanings:  # then a dash is a negative result, not a gap
            meanings["-"] = "-"
        spelling: dict[str | float, str] = {"": ""}
        for cell in sorted(meanings, key=lambda cell: (len(cell), cell)):
            spelling.setdefault(meanings[cell], cell)
        values = []
        for member in members:
            found = {meanings[each.table.columns[key][row]] for each in holders for row in each.rows_of(member)} - {""}
            if len(found) > 1:
                shown = " and ".join(sorted(repr(spelling[value]) for value in found))
                raise InputError(f"{self.place(name, [member])}: {member.name} has {shown}; keep one")
            values.append(spelling[found.pop() if found else ""])
        return values

    def numbers(self, name: str, members: Iterable[Member]) -> list[float | None]:
        key, holders = self._holders(name)
        for table in (each.table for each in holders):
            cells = [
                (row, cell) for row, cell in enumerate(map(half_width, table.columns[key])) if not is_missing(cell)
            ]
            if words := [(row, cell) for row, cell in cells if parse_number(cell) is None]:
                raise InputError(
                    f"{table.place(key, [row for row, _ in words])}: {words[0][1]!r} is not a number; correct it"
                )
            # The column's other cells show which mark is its decimal one.
            has_commas = any(
                re.search(r",\d+$", cell) and not AMBIGUOUS.fullmatch(cell) and cell.count(",") == 1
                for _, cell in cells
            )
            unclear = [(row, cell) for row, cell in cells if AMBIGUOUS.fullmatch(cell) and ("," in cell) != has_commas]
            if unclear:
                place = table.place(key, [row for row, _ in unclear])
                raise InputError(f"{place}: {unclear[0][1]!r} may be a decimal or thousands; save plain numbers")
        return [parse_number(value) for value in self.text(name, members)]

    def place(self, name: str, members: Sequence[Member]) -> str:
        key, holders = self._holders(name)
        rows = [sorted({row for member in members for row in each.rows_of(member)}) for each in holders]
        return " and ".join(each.table.place(key, own) for each, own in zip(holders, rows, strict=True) if own)

    def _holders(self, name: str) -> tuple[str, list[Joined]]:
        key = column_key(name)
        holders = [each for each in self.joined if key in each.table.columns]
        if not holders:
            titles = {key: title for each in self.joined for key, title in each.table.titles.items() if key}
            close = difflib.get_close_matches(key, titles, 5, 0.5) or list(titles)[:12]
            files = " or ".join(str(each.table.path) for each in self.joined)
            raise InputError(f"there is no column {name!r} in {files}; try {', '.join(titles[each] for each in close)}")
        return key, holders


def canonical_value(cell: str) -> str | float:
    """Equal for cells that say the same. Codes such as 01 are not numbers."""
    if is_missing(cell := half_width(cell)):
        return ""
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+)?", cell) and not ("," in cell and AMBIGUOUS.fullmatch(cell))
    return float(cell.replace(",", ".")) if is_number else " ".join(normalise_name(cell).split())
