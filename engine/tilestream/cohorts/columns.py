"""The values of a column across several merged tables, and `--where` conditions on them."""

import difflib
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..core.errors import InputError
from ..core.parsing import AMBIGUOUS, half_width, parse_number
from .ids import normalise_name
from .tables import Table, column_key, is_missing

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(==|!=|<=|>=|=|<|>)\s*((?:\"[^\"]*\"|'[^']*'|[^=!<>\"])*?)\s*")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Member:
    """A slide with its patient or, where no table names slides, a patient."""

    slide_id: str
    patient_id: str

    @property
    def name(self) -> str:
        return self.slide_id or self.patient_id


@dataclass
class JoinedTable:
    """A table, and which of its rows describe each member, by `Member.name`."""

    table: Table
    slide_column: str | None
    patient_column: str | None
    rows: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def rows_of(self, member: Member) -> list[int]:
        return self.rows.get(member.name, [])


class Columns:
    """Rows may repeat and tables may overlap. A disagreement is an error only in a column that is used."""

    def __init__(self, joined: list[JoinedTable]) -> None:
        self.joined = joined
        self.files = " or ".join(str(each.table.path) for each in joined)

    def require(self, name: str) -> None:
        """Raise `InputError` if no table has this column."""
        self._tables_with(name)

    def has(self, name: str) -> bool:
        return any(column_key(name) in each.table.columns for each in self.joined)

    def text(self, name: str, members: Iterable[Member]) -> list[str]:
        """Each member's value, or "". Values that differ only in letter case or a number's spelling are made equal."""
        key, tables = self._tables_with(name)
        meanings = {cell: canonical_value(cell) for each in tables for cell in set(each.table.columns[key])}
        if "+" in meanings:  # A dash is then a negative result and not a missing value.
            meanings["-"] = "-"
        spelling: dict[str | float, str] = {"": ""}
        for cell in sorted(meanings, key=lambda cell: (len(cell), cell)):
            spelling.setdefault(meanings[cell], cell)
        values = []
        for member in members:
            found = {meanings[each.table.columns[key][row]] for each in tables for row in each.rows_of(member)} - {""}
            if len(found) > 1:
                shown = " and ".join(sorted(repr(spelling[value]) for value in found))
                raise InputError(f"{self.place(name, [member])}: {member.name} has {shown}; keep one")
            values.append(spelling[found.pop() if found else ""])
        return values

    def numbers(self, name: str, members: Iterable[Member]) -> list[float | None]:
        key, tables = self._tables_with(name)
        for table in (each.table for each in tables):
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
        key, tables = self._tables_with(name)
        rows = [sorted({row for member in members for row in each.rows_of(member)}) for each in tables]
        return " and ".join(each.table.place(key, own) for each, own in zip(tables, rows, strict=True) if own)

    def _tables_with(self, name: str) -> tuple[str, list[JoinedTable]]:
        key = column_key(name)
        tables = [each for each in self.joined if key in each.table.columns]
        if not tables:
            titles = {key: title for each in self.joined for key, title in each.table.titles.items() if key}
            close = difflib.get_close_matches(key, titles, 5, 0.5) or list(titles)[:12]
            suggestions = ", ".join(dict.fromkeys(titles[each] for each in close))
            raise InputError(f"there is no column {name!r} in {self.files}; try {suggestions}")
        return key, tables


def canonical_value(cell: str) -> str | float:
    """Gives the same value for cells that mean the same. Codes such as 01 are not numbers."""
    if is_missing(cell := half_width(cell)):
        return ""
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+)?", cell) and not ("," in cell and AMBIGUOUS.fullmatch(cell))
    return float(cell.replace(",", ".")) if is_number else " ".join(normalise_name(cell).split())


@dataclass(frozen=True)
class Condition:
    """One `--where` condition. It is parsed, and never evaluated as code."""

    text: str
    column: str
    relation: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> list["Condition"]:
        """COLUMN, a relation and a value; `A|B` for either value, and `and` between conditions."""
        whole = _CONDITION.fullmatch(text)
        matches = (
            [whole] if whole else [_CONDITION.fullmatch(part) for part in re.split(r"\s+and\s+", text, flags=re.I)]
        )
        conditions = []
        for match in matches:
            if not match:
                raise InputError(f"cannot read --where {text!r}; write it as 'stage=I|II', 'sex!=male' or 'age>=50'")
            values = tuple(value.strip().strip("'\"") for value in match[3].split("|"))
            conditions.append(cls(match[0].strip(), match[1].strip("'\"`"), match[2], values))
            if conditions[-1].is_numeric and (len(values) > 1 or parse_number(values[0]) is None):
                raise InputError(f"--where {text!r} compares with {match[3]!r}; give one number")
        return conditions

    @property
    def is_numeric(self) -> bool:
        return self.relation in _ORDERS

    def holds_for_numbers(self, numbers: list[float | None]) -> list[bool]:
        bound = parse_number(self.values[0])
        return [number is not None and _ORDERS[self.relation](number, bound or 0) for number in numbers]

    def holds_for_text(self, cells: list[str]) -> list[bool]:
        """A missing value passes only a condition that asks for one: `COLUMN=`."""
        # Missing values are already empty, so a dash that remains is a negative result.
        meanings = {cell: cell if cell == "-" else canonical_value(cell) for cell in set(cells)}
        wanted = {meanings.get(value, canonical_value(value)) for value in self.values}
        # A misspelt value would quietly drop a group or, with !=, keep it.
        if unknown := [value for value in self.values if canonical_value(value) not in {"", *meanings.values()}]:
            present = ", ".join(map(repr, sorted(filter(None, meanings))[:12]))
            raise InputError(
                f"--where {self.text!r}: no row has {unknown[0]!r}; the column holds {present or 'nothing'}"
            )
        if self.relation == "!=":
            return [bool(cell) and meanings[cell] not in wanted for cell in cells]
        return [meanings[cell] in wanted for cell in cells]
