"""Reads genes by samples. Thirty million cells are usual, so the numbers never become Python objects."""

import csv
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...cohorts.tables import column_key, is_missing, read_sheets, unescape_formula
from ...core import limits
from ...core.errors import InputError, one_line
from ...core.parsing import AMBIGUOUS, parse_number

_ID_COLUMNS = ("gene_id", "geneid", "ensembl_gene_id", "ensembl_id", "ensembl", "id_ref", "gene")
_NAME_COLUMNS = ("gene_name", "gene_symbol", "symbol", "hgnc_symbol", "hugo_symbol", "external_gene_name")
# Blank rows and comments, a spreadsheet's totals, and the reads that HTSeq and STAR gave to no gene.
_NO_GENE = r"(?i)|[#!].*|total|sum|__\w+|N_(unmapped|multimapping|noFeature|ambiguous)"
_HEAD_LINES, _HEAD_BYTES, _CELLS_AT_ONCE = 200, 1 << 22, 1 << 22


@dataclass(frozen=True)
class Matrix:
    genes: pd.DataFrame
    """`gene`, `name` and `line`."""
    samples: list[str]
    values: NDArray[np.float64]
    """[genes, samples], NaN where missing."""
    other_columns: list[str]


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    samples: list[int]
    others: list[int]
    """Those that are blank at the top come last."""
    lines_above_body: int


def read_matrix(path: Path, is_sample: Callable[[str], object]) -> Matrix:
    """The header is the first row that names two samples."""
    found = [(text, layout) for text in read_sheets(path) if (layout := _find_layout(text, is_sample))]
    if not found:
        raise InputError(
            f"no row of {path} names two patients who have a label; "
            "give genes as rows, and name each column by its patient's or slide's id"
        )
    if len(found) > 1:
        raise InputError(f"{path} has samples in several sheets; name one as '{path}#SHEET'")
    text, layout = found[0]
    header, keys = layout.header, [column_key(name) for name in layout.header]
    if not (others := layout.others):
        raise InputError(f"{path} has no column of genes; put their ids in the first")
    ids = next((keys.index(key) for key in (*_ID_COLUMNS, *_NAME_COLUMNS) if key in keys), others[0])
    names = next((keys.index(key) for key in _NAME_COLUMNS if key in keys), ids)

    genes, values = [], []
    for rows in _chunks(path, text, layout):
        gene, name = (rows[column].fillna("").str.strip().map(unescape_formula).astype(str) for column in (ids, names))
        is_gene = ~gene.str.fullmatch(_NO_GENE) & (gene != (header[ids] or None))
        if len(rows := rows[is_gene]):
            genes.append(pd.DataFrame({"gene": gene, "name": name.mask(name == "", gene), "line": gene.index})[is_gene])
            values.append(
                np.column_stack([_numbers(rows[at], f"{path}, column {header[at]!r}") for at in layout.samples])
            )
    if not genes:
        raise InputError(f"{path} has no genes below its header; check the file")
    unused = [header[at] for at in others if at not in (ids, names) and header[at]]
    return Matrix(pd.concat(genes, ignore_index=True), [header[at] for at in layout.samples], np.vstack(values), unused)


def _find_layout(text: bytes, is_sample: Callable[[str], object]) -> _Layout | None:
    lines = [line.decode(errors="replace") for line in text[:_HEAD_BYTES].splitlines()[:_HEAD_LINES]]
    for separator in "\t;,| ":
        rows, widest = [_cells(line, separator) for line in lines], 0
        for number, header in enumerate(rows):
            # featureCounts lists its files in a comment.
            if separator == " " and lines[number].startswith("#"):
                continue
            named = {cell for cell in dict.fromkeys(header) if cell and is_sample(cell)}
            # Below a header that named nobody, counts could pass for numbered patients.
            if len(named) >= 2 and (widest < len(header) - 1 or not all(map(str.isdecimal, named))):
                return _layout(separator, header, named, rows[number + 1 : number + 6], number + 1)
            widest = max(widest, sum(map(bool, header)))
    return None


def _layout(separator: str, header: list[str], named: set[str], first_rows: list[list[str]], line: int) -> _Layout:
    # R leaves out the cell above its row names.
    has_corner = column_key(header[0]) in ("", *_ID_COLUMNS, *_NAME_COLUMNS)
    if not has_corner and all(len(row) == len(header) + 1 for row in first_rows if row):
        header = ["", *header]
    samples = [at for at, cell in enumerate(header) if cell in named]
    filled = {at for row in first_rows for at, cell in enumerate(row) if cell}
    others = sorted(set(range(len(header))) - set(samples), key=lambda at: (at not in filled, at))
    return _Layout(separator, header, samples, others, line)


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = [
            unescape_formula(cell.strip())
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:  # a cell as long as a whole header: not this separator
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _chunks(path: Path, text: bytes, layout: _Layout) -> Iterator[pd.DataFrame]:
    """Indexed by line. A spare column shows the rows that are longer than the header."""
    limits.TABLE_ROWS.check(max(text.count(b"\r"), text.count(b"\n")), path)
    width, lines = len(layout.header), text.splitlines()[layout.lines_above_body :]
    limits.TABLE_COLUMNS.check(width, path)
    limits.TABLE_CELLS.check(len(lines) * width, path)
    step, padding = max(1, _CELLS_AT_ONCE // width), layout.separator.encode()
    header = layout.separator.join(map(str, range(width + 1))).encode()
    for start in range(0, len(lines), step):
        part = [line.rstrip(padding) for line in lines[start : start + step]]
        try:
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                rows = pd.read_csv(
                    io.BytesIO(b"\n".join([header, *part, b""])),
                    sep=layout.separator,
                    index_col=False,
                    dtype=dict.fromkeys(map(str, layout.others), str),
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    keep_default_na=False,
                    na_values=["", "NA"],
                    low_memory=False,
                ).set_axis(range(width + 1), axis=1)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            cause = "a quote that is never closed" if "EOF" in one_line(error) else "a row longer than the header"
            raise InputError(f"{path} has {cause}; put quotes around text and decimal commas") from error
        rows.index += layout.lines_above_body + start + 1
        if len(rows) != len(part):
            raise InputError(f"{path} has a quote that is not closed on its line; close or remove it")
        if (too_long := rows[width].notna()).any():
            raise InputError(
                f"{path}, row {too_long.idxmax()} is longer than the header; put quotes around text and decimal commas"
            )
        yield rows


def _numbers(cells: pd.Series, place: str) -> NDArray[np.float64]:
    if cells.dtype.kind in "iuf":
        return np.asarray(cells, np.float64)
    codes, distinct = pd.factorize(cells)
    numbers = []
    for code, cell in enumerate(str(cell).strip() for cell in distinct):
        number = np.nan if is_missing(cell) else parse_number(cell)
        if number is None or ("," in cell and AMBIGUOUS.fullmatch(cell)):
            fault = (
                "is not a number; correct it" if number is None else "may be a decimal or thousands; save plain numbers"
            )
            raise InputError(f"{place}, row {cells.index[np.argmax(codes == code)]}: {cell!r} {fault}")
        numbers.append(number)
    return np.array([*numbers, np.nan])[codes]
