"""Tables as people save them, with every cell kept as text."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, one_line

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")

_SEPARATORS = "\t;,|"


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_table(path: Path, required: str) -> list[Row]:
    """The rows below the header, which is the first row that names the `required` column.

    Column names come back in lower case, with `_` for spaces and hyphens.
    """
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path} ({one_line(error)}); check the path") from error
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(rows):
            if required in (names := [_column_name(cell) for cell in cells]):
                return _rows(path, names, rows[position + 1 :])
    raise InputError(f"{path} has no {required!r} column, or has an unclosed quote; add a header row that names it")


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _rows(path: Path, names: list[str], rows: list[tuple[int, list[str]]]) -> list[Row]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}; rename one")
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(f"{path}, line {line} has more cells than the header; put quotes around {cells[-2:]}")
    return [
        Row(line, dict(zip(names, cells + [""] * len(names), strict=False)))
        for line, cells in rows
        if any(cells) and [_column_name(cell) for cell in cells] != names
    ]
