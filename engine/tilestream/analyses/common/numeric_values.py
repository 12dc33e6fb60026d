"""Reads a column of measurements as people type them, with one value for each patient."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from ...cohorts.cohort import Cohort
from ...cohorts.columns import Member
from ...core.errors import InputError
from ...core.parsing import AMBIGUOUS, half_width, parse_number
from .label_values import known_values

T = TypeVar("T", bound=Hashable)

_MISSING_CODES = (999, 9999, 99999, -99, -999, -9999)


def typed_number(cell: str) -> float | None:
    """The value of a cell such as "1,5", "1 200" or "45%", or None if it is not a finite number."""
    number = parse_number(_digits(cell))
    return number if number is not None and math.isfinite(number) else None


def read_measurements(cohort: Cohort, column: str) -> dict[str, float]:
    """Each patient's value. Every member must have one, and a value that could be misread is an error."""
    cells = dict(zip(cohort.members, known_values(cohort, column), strict=True))
    parsed = {cell: typed_number(cell) for cell in cells.values()}

    def refuse(wrong: list[str], problem: str) -> None:
        if wrong:
            place = cohort.place(column, [member for member, cell in cells.items() if cell == wrong[0]])
            raise InputError(f"{place}: {wrong[0]!r} {problem}")

    numbers = {cell: number for cell, number in parsed.items() if number is not None}
    remedy = "correct it, or empty the cell to leave the patient out"
    if not numbers:
        remedy = f"predict classes with `tilestream classify RUN --table FILE --label {column}`"
    refuse([cell for cell in parsed if cell not in numbers], f"is not an exact number; {remedy}")

    # The column's other cells show whether a comma is its decimal mark.
    unclear = [cell for cell in numbers if AMBIGUOUS.fullmatch(_digits(cell))]
    has_commas = any(re.fullmatch(r"[^,]*,\d+", _digits(cell)) for cell in numbers.keys() - unclear)
    unclear = [cell for cell in unclear if ("," in cell) != has_commas]
    refuse(unclear, "may be a decimal or thousands; save plain numbers")
    if any("%" in half_width(cell) for cell in numbers):
        fractions = [cell for cell, number in numbers.items() if "%" not in half_width(cell) and 0 < number <= 1]
        refuse(fractions, "may be a fraction or a percentage; write all the values in one way")
    if others := [number for number in numbers.values() if number not in _MISSING_CODES]:
        low, high = 2 * min(others) - max(others), 2 * max(others) - min(others)
        codes = [cell for cell, number in numbers.items() if number in _MISSING_CODES and not low <= number <= high]
        refuse(codes, f"is far from all other values, and may be a code for a missing one; {remedy}")
    return value_by_patient(cohort, column, [numbers[cell] for cell in cells.values()])


def value_by_patient(cohort: Cohort, column: str, values: Sequence[T | None]) -> dict[str, T]:
    """Turns one value for each member into one for each patient. A patient with two different values is refused."""
    found = defaultdict[str, dict[T, Member]](dict)
    for member, value in zip(cohort.members, values, strict=True):
        if value is not None:
            found[member.patient_id].setdefault(value, member)
    for patient, members in found.items():
        if len(members) > 1:
            place = cohort.place(column, list(members.values()))
            raise InputError(f"{place}: {patient} has two different values; keep one")
    return {patient: next(iter(members)) for patient, members in found.items()}


def _digits(cell: str) -> str:
    return half_width(cell).replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
