"""`--where` conditions. They are parsed, never evaluated as code."""

import operator
import re
from dataclasses import dataclass

from ..core.errors import InputError
from ..core.parsing import parse_number
from .columns import canonical_value

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(==|!=|<=|>=|=|<|>)\s*((?:\"[^\"]*\"|'[^']*'|[^=!<>\"])*?)\s*")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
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
        # The cells' own gaps are empty by now, so a dash among them is a result.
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
