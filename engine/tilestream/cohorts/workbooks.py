"""Reads the sheets of an Excel workbook as rows of text."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import openpyxl
from openpyxl.utils import coordinate_to_tuple, range_boundaries

from ..core import limits
from ..core.errors import InputError, one_line
from ..core.parsing import scan_xml

_RANGE_TAGS = ("mergeCell", "hyperlink", "comment")
_VALUE_TAGS = ("v", "is")
_LAST_COLUMN, _LAST_ROW = 1 << 14, 1 << 20


def read_workbook(path: Path, only_sheet: str | None) -> dict[str, list[tuple[int, Sequence[str]]]]:
    """By sheet name, the number and the cells of each row that is not empty."""
    with path.open("rb") as file:
        try:
            scan = _CellScan(file, path)
            book = openpyxl.load_workbook(file, data_only=True)
            sheets = [sheet for sheet in book.worksheets if only_sheet in (None, sheet.title)]
            rows = {sheet.title: _sheet_rows(sheet, scan.positions_in(sheet), path) for sheet in sheets}
        except InputError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl each have their own error types.
            raise InputError(f"{path} is not a readable workbook ({one_line(error)}); save it as .xlsx") from error
    if only_sheet and only_sheet not in book.sheetnames:
        raise InputError(f"{path} has no sheet {only_sheet!r}; use one of {', '.join(book.sheetnames)}")
    return rows


class _CellScan:
    """Checks a workbook's size before it is loaded, and notes the positions at which any sheet has a value.

    openpyxl makes an object of every cell that it visits, and formatting alone can stretch a sheet to a million rows.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._path = path
        self._columns_of_row = defaultdict[int, set[int]](set)
        self._stored_cells = self._visited_cells = 0
        with ZipFile(file) as archive:
            # zipfile yields no more of a part than its stated size.
            limits.WORKBOOK_BYTES.check(sum(part.file_size for part in archive.infolist()), path)
            for part in archive.infolist():
                self._row = self._column = 0
                with archive.open(part) as content:
                    scan_xml(content, self._on_element)

    def positions_in(self, sheet: Any) -> list[tuple[int, int]]:
        """The rows and columns at which this sheet may have a value."""
        last_row, last_column = sheet.max_row, sheet.max_column
        positions = [
            (row, column)
            for row, columns in self._columns_of_row.items()
            if row <= last_row
            for column in columns
            if column <= last_column
        ]
        self._visited_cells += len(positions)
        limits.WORKBOOK_CELLS.check(self._visited_cells, self._path)
        return positions

    def _on_element(self, name: str, attributes: dict[str, str]) -> None:
        # A row or a cell that states no position follows the previous one.
        tag, position = name.rpartition(":")[2], attributes.get("r")
        if tag == "row":
            self._row, self._column = int(float(position)) if position else self._row + 1, 0
        elif tag == "c":
            self._row, self._column = coordinate_to_tuple(position) if position else (self._row, self._column + 1)
            self._count(1)
        elif tag in _VALUE_TAGS and self._row and self._column:
            self._columns_of_row[self._row].add(self._column)
        elif tag in _RANGE_TAGS and "ref" in attributes:
            left, top, right, bottom = range_boundaries(attributes["ref"])
            width, height = (right or _LAST_COLUMN) - (left or 1), (bottom or _LAST_ROW) - (top or 1)
            self._count((abs(width) + 1) * (abs(height) + 1))

    def _count(self, cells: int) -> None:
        self._stored_cells += cells
        limits.WORKBOOK_CELLS.check(self._stored_cells, self._path)


def _sheet_rows(sheet: Any, positions: list[tuple[int, int]], path: Path) -> list[tuple[int, Sequence[str]]]:
    used = {position: text for position in positions if (text := _displayed_text(sheet.cell(*position)))}
    lines = sorted({line for line, _ in used})
    # The first column may have no name, so it stays the first even if it is empty.
    columns = sorted({1} | {column for _, column in used})
    index_of = {column: index for index, column in enumerate(columns)}
    limits.TABLE_CELLS.check(len(lines) * len(columns), path)
    rows = {line: [""] * len(columns) for line in lines}
    for (line, column), text in used.items():
        rows[line][index_of[column]] = text
    # A cell that is merged down several rows gives its value to each of them.
    for merged in sheet.merged_cells.ranges:
        if text := used.get((merged.min_row, merged.min_col), ""):
            for line in lines[bisect_left(lines, merged.min_row) : bisect_right(lines, merged.max_row)]:
                rows[line][index_of[merged.min_col]] = text
    return list(rows.items())


def _displayed_text(cell: Any) -> str:
    """A cell as Excel shows it: 7 and not 7.0, or 007 where its format says so."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if type(value) in (int, float) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else str(value).strip()
