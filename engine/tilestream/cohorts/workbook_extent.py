"""Measures a workbook before openpyxl, which makes an object of every cell, even inside a merged range."""

from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile

from openpyxl.utils import range_boundaries

from ..core import limits
from ..core.parsing import scan_xml

_RANGES = ("mergeCell", "hyperlink", "comment")
_LAST_COLUMN, _LAST_ROW = 1 << 14, 1 << 20


def check_extent(file: BinaryIO, path: Path) -> None:
    cells = 0

    def count(name: str, attributes: dict[str, str]) -> None:
        nonlocal cells
        name = name.rpartition(":")[2]
        if name == "c" or (name in _RANGES and "ref" in attributes):
            cells += 1 if name == "c" else _area(attributes["ref"])
            limits.WORKBOOK_CELLS.check(cells, path)

    with ZipFile(file) as archive:
        # zipfile yields no more of a part than its stated size.
        limits.WORKBOOK_BYTES.check(sum(part.file_size for part in archive.infolist()), path)
        for part in archive.infolist():
            with archive.open(part) as content:
                scan_xml(content, count)


def _area(reference: str) -> int:
    left, top, right, bottom = range_boundaries(reference)
    return (abs((right or _LAST_COLUMN) - (left or 1)) + 1) * (abs((bottom or _LAST_ROW) - (top or 1)) + 1)
