"""Tables as people save them (CSV, TSV, Excel) and DataFrames, with every cell kept as text."""

from __future__ import annotations

import csv
import gzip
import io
import os
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from ..core import limits
from ..core.errors import InputError, one_line
from ..core.parsing import count_characters
from .ids import as_unicode, normalise_name
from .settings import TableLike

if TYPE_CHECKING:
    import pandas as pd

_TEXT_EXTENSIONS = (".csv", ".tsv", ".txt")
_WORKBOOK = re.compile(r"(.*\.xls[xm]?)(?:#(.+))?", re.IGNORECASE)
_SEPARATORS = "\t;,|"
_HEADER_WITHIN = 100
_NO_ROW = ("# ", "```", "~~~")  # A comment, or a code fence that was pasted from Markdown.
# A long table repeats its ids and coordinates, which then share one string.
_REMEMBERED_CELLS = 1 << 14
_NO_ID = re.compile(r"|'?--|\[(not .*|unknown|discrepancy|pending)\]|#n/a|cde_id:.*", re.IGNORECASE)
_NO_VALUE = {"na", "n/a", "nan", "null", "-", "not reported", "#value!", "#div/0!", "#ref!"}

# Large tables keep their cells in tuples, because the garbage collector would keep visiting lists.
Rows = list[tuple[int, Sequence[str]]]


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[int]
    """Each row's number, as an editor or a spreadsheet shows it."""
    columns: dict[str, list[str]]
    """The cells of each column, by its `column_key`."""
    titles: dict[str, str]
    """Each column's name as the file spells it."""
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """The number of each row below the header that holds text but no data, and what it is instead."""
    header_line: int = 1
    encoding: str = "utf-8"

    def first_of(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self.columns), None)

    def place(self, key: str, rows: Sequence[int]) -> str:
        """The file, column and rows, for use in a message."""
        lines = ", ".join(str(self.lines[row]) for row in rows[:8]) + (", ..." if len(rows) > 8 else "")
        noun = "rows" if len(rows) > 1 else "row"
        return f"{self.path}, column {self.titles[key]!r}, {noun} {lines}"


@lru_cache(_REMEMBERED_CELLS)
def column_key(name: str) -> str:
    """Column names match whatever their letter case, and whether spaces, dots or hyphens join their words."""
    return re.sub(r"[\s._-]+", "_", normalise_name(name.strip().lstrip("#").strip()))


def is_no_id(cell: str) -> bool:
    """This is stricter than `is_missing`, because "NA" can be an id."""
    return _NO_ID.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return is_no_id(cell) or cell.casefold() in _NO_VALUE


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _TEXT_EXTENSIONS or _WORKBOOK.fullmatch(str(path)) is not None


def is_frame(value: object) -> TypeGuard[pd.DataFrame]:
    return hasattr(value, "columns") and hasattr(value, "to_csv")


def table_path(table: TableLike) -> Path:
    """The table's file, or the name that messages give to a DataFrame."""
    if is_frame(table):
        return Path("DataFrame")
    if not isinstance(table, str | os.PathLike):
        raise InputError(f"a table must be a path or a pandas DataFrame, not {type(table).__name__}")
    return Path(table)


def read_table(source: TableLike, any_of: Collection[str], remedy: str = "add a header row that names it") -> Table:
    """The header is the first row that has a column among `any_of`. "book.xlsx#Sheet" names a sheet."""
    path = table_path(source)
    try:
        candidates, encoding = _candidate_rows(source, path, any_of)
        for rows in candidates:
            if (header := _find_header(rows, any_of)) is not None:
                header_line, header_cells = rows[header]
                return _table(path, header_line, header_cells, rows[header + 1 :], encoding)
    except OSError as error:
        raise InputError(f"cannot read {path} ({one_line(error)}); check the path") from error
    raise InputError(f"{path} has no {' or '.join(map(repr, list(any_of)[:3]))} column; {remedy}")


def read_text(path: Path) -> str:
    """A list that is not a table, in whatever encoding it was saved."""
    try:
        return _read_text(path)[0]
    except OSError as error:
        raise InputError(f"cannot read {path} ({one_line(error)}); check the path") from error


def read_sheets(source: TableLike) -> list[bytes]:
    """A matrix that is too large to keep as cells, as UTF-8 text. A workbook gives one CSV text for each sheet."""
    if is_frame(source):
        return [_frame_as_csv(source).encode()]
    path = table_path(source)
    try:
        if workbook := _WORKBOOK.fullmatch(str(path)):
            sheets = _sheets(Path(workbook[1]), workbook[2]).values()
            return [to_csv(cells for _, cells in rows) for rows in sheets]
        limits.TABLE_BYTES.check(path.stat().st_size, path)
        data = bytearray()
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(1 << 24):
                data += block
                limits.TABLE_BYTES.check(len(data), path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path} ({one_line(error)}); check the path and the file") from error
    return [_decode(bytes(data), path)[0].encode()]


def to_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula, such as a file named "=1+1", gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows)
    return as_unicode(text.getvalue()).encode(errors="backslashreplace")


def unescape_formula(cell: str) -> str:
    """Undo what `to_csv` did to a cell. GDC's mark of a missing value keeps its apostrophe."""
    return cell[1:] if cell.startswith("'") and cell != "'--" and _is_formula(cell[1:]) else cell


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))


def _candidate_rows(source: TableLike, path: Path, any_of: Collection[str]) -> tuple[Iterable[Rows], str]:
    """The ways to read a table as rows, with the likeliest first, and the table's encoding."""
    if is_frame(source):
        lines = csv.reader(io.StringIO(_frame_as_csv(source), newline=""))
        rows: Rows = [(number, tuple(map(_text, cells))) for number, cells in enumerate(lines, 1)]
        has_header = _find_header(rows[:1], any_of) is not None
        return [rows] if has_header else [], "utf-8"
    if workbook := _WORKBOOK.fullmatch(str(path)):
        sheets = _sheets(Path(workbook[1]), workbook[2])
        usable = [name for name, rows in sheets.items() if _find_header(rows, any_of) is not None]
        if len(usable) > 1:
            raise InputError(f"{path} has ids in the sheets {', '.join(usable)}; name one as '{path}#{usable[0]}'")
        return [sheets[name] for name in usable], "utf-8"
    text, encoding = _read_text(path)
    return _rows_by_separator(text, path), encoding


def _frame_as_csv(frame: pd.DataFrame) -> str:
    """The index is written too, unless it only numbers the rows."""
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in frame.columns]
    frame = frame.set_axis(range(len(names)), axis="columns")
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        names = [*(name or "" for name in frame.index.names), *names]
        frame = frame.reset_index(allow_duplicates=True).set_axis(range(len(names)), axis="columns")
    for position, column in frame.items():
        frame[position] = _with_integers(column)
    return frame.to_csv(header=list(map(str, names)), index=False, lineterminator="\r\n")


def _with_integers(column: pd.Series) -> pd.Series:
    """A gap turns a column of integers into floats, and the id 7 must not become "7.0"."""
    import pandas as pd

    if column.dtype.kind == "f":
        known = column.dropna()
        return column.astype("Int64") if ((known % 1 == 0) & (known.abs() < 2**53)).all() else column
    if column.dtype.name in ("object", "category"):
        cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in column]
        return pd.Series(cells, column.index, dtype=object)
    return column


def _decode(data: bytes, path: Path) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    import chardet

    found = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1, prefer_superset=True
    )
    encoding = found["encoding"] or ""
    try:
        text = data.decode(encoding)
    except (LookupError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not text; save it as CSV UTF-8") from error
    return text.lstrip("\ufeff"), "utf-8" if text.isascii() else encoding


def _read_text(path: Path) -> tuple[str, str]:
    limits.TABLE_BYTES.check(path.stat().st_size, path)
    counts = count_characters(path, "\r\n" + _SEPARATORS)
    limits.TABLE_ROWS.check(max(counts["\r"], counts["\n"]), path)
    limits.TABLE_CELLS.check(max(counts.values(), default=0), path)
    return _decode(path.read_bytes(), path)


def _rows_by_separator(text: str, path: Path) -> Iterator[Rows]:
    lines = list(io.StringIO(text, newline=None))

    def most_cells(separator: str) -> int:
        """The separator is the one that most rows have equally many of."""
        counts = Counter(re.sub(r'"[^"]*"', "", line).count(separator) for line in lines[: 2 * _HEADER_WITHIN])
        return max((rows for count, rows in counts.items() if count), default=0)

    for separator in sorted(_SEPARATORS, key=most_cells, reverse=True):
        limits.TABLE_COLUMNS.check(max((line.count(separator) + 1 for line in lines), default=0), path)
        reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), Rows()
        try:
            for cells in reader:
                swallows_rows = reader.line_num > (rows[-1][0] if rows else 0) + 1 and any(
                    cell.count("\n") > 1 and cell.count(separator) >= 2 * len(cells) for cell in cells
                )
                if swallows_rows or (cells and cells[-1].endswith("\n") and reader.line_num == len(lines)):
                    raise csv.Error
                rows.append((reader.line_num, tuple(map(_text, cells))))
        except csv.Error as error:
            row = rows[-1][0] + 1 if rows else 1
            raise InputError(f"{path}, row {row} has a quote that is never closed; close or remove it") from error
        yield rows


@lru_cache(_REMEMBERED_CELLS)
def _text(cell: str) -> str:
    cell = cell.strip("\0").strip()  # Fixed-width exports pad their text with NUL characters.
    if len(cell) > 3 and cell.startswith('="') and cell.endswith('"'):  # Exports protect leading zeros in this way.
        return cell[2:-1]
    return unescape_formula(cell)


def _sheets(path: Path, only_sheet: str | None) -> dict[str, Rows]:
    from .workbooks import read_workbook  # Importing openpyxl is slow.

    return read_workbook(path, only_sheet)


def _find_header(rows: Rows, any_of: Collection[str]) -> int | None:
    found = [
        n for n, (_, cells) in enumerate(rows[:_HEADER_WITHIN]) if any(column_key(cell) in any_of for cell in cells)
    ]

    def is_title(row: int) -> bool:
        """A comment, or a lone word above a wider row that could be the header too."""
        cells = [cell for cell in rows[row][1] if cell]
        return cells[0].startswith("#") or (len(cells) == 1 and sum(map(bool, rows[found[-1]][1])) > 1)

    return next((row for row in found if not is_title(row)), found[0] if found else None)


def _table(path: Path, header_line: int, header: Sequence[str], body: Rows, encoding: str) -> Table:
    keys = [column_key(cell) for cell in header]
    rows, skipped = [], []
    for line, cells in body:
        is_comment = bool(cells) and cells[0].startswith(_NO_ROW) and not any(cells[1:])
        is_header = bool(cells) and column_key(cells[0]) == keys[0] and [column_key(cell) for cell in cells] == keys
        if is_comment or is_header:
            skipped.append((line, "a comment" if is_comment else "a repeated header"))
        if not any(cells) or is_comment or is_header:
            continue
        if any(cells[len(keys) :]):
            raise InputError(
                f"{path}, row {line} has more cells than the header; put quotes around text and decimal commas"
            )
        rows.append((line, cells))
    limits.TABLE_CELLS.check(len(rows) * len(keys), path)  # Short rows are padded, so they count in full.

    columns, titles = dict[str, list[str]](), dict[str, str]()
    for position, key in enumerate(keys):
        values = [cells[position] if position < len(cells) else "" for _, cells in rows]
        if (key or not position) and columns.setdefault(key, values) != values:
            raise InputError(f"{path} has two different columns named {titles[key]!r}; rename one")
        titles.setdefault(key, header[position])
    return Table(path, [line for line, _ in rows], columns, titles, skipped, header_line, encoding)
