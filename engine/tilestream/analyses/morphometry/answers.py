"""What people write in a cell, and who wrote it."""

from pathlib import Path

from ...cohorts.columns import canonical_value
from ...cohorts.tables import Table

PERSON_COLUMNS = ("rater", "reader", "pathologist", "observer")
CROSSES = {"x", "✗", "✘", "\N{MULTIPLICATION SIGN}"}

_YES = {1, "yes", "y", "true", "t", "present", "positive", "pos", "+", "(+)", "✓", "✔", "√"}
_NO = {0, "no", "n", "false", "f", "absent", "negative", "neg", "none", "-", "(-)", "\N{EN DASH}", "\N{MINUS SIGN}"}
_UNSURE = {"", "?", "unsure", "uncertain", "unknown", "equivocal", "indeterminate"}


def yes_or_no(cell: str) -> bool | None:
    """None for any other word."""
    word = cell if cell == "-" else canonical_value(cell)
    return True if word in _YES else False if word in _NO else None


def is_unsure(cell: str) -> bool:
    return yes_or_no(cell) is None and canonical_value(cell) in _UNSURE


def people(table: Table) -> list[str]:
    """Whose each row is: the last name at or above it in a column of names, or else the file's."""
    column, name, spellings = table.first_of(PERSON_COLUMNS), str(table.path), dict[str, str]()
    cells = table.columns[column] if column else [""] * len(table.lines)
    return [name := spellings.setdefault(cell.casefold(), cell) if cell else name for cell in cells]


def each_once(paths: list[Path] | None) -> list[Path]:
    return list({path.resolve(): path for path in paths or ()}.values())
