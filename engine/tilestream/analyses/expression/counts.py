"""Reads a table of RNA counts into whole numbers, with one row for each gene and one column for each patient.

A table often has thirty million cells, so the numbers never become Python objects.
"""

import csv
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...cohorts.ids import NORMAL, Barcode, read_barcode, short_name, slide_name
from ...cohorts.settings import TableLike
from ...cohorts.tables import column_key, is_missing, read_sheets, table_path, unescape_formula
from ...core import limits
from ...core.errors import InputError, one_line
from ...core.parsing import AMBIGUOUS, parse_number
from .settings import SampleIds

_ID_COLUMNS = ("gene_id", "geneid", "ensembl_gene_id", "ensembl_id", "ensembl", "id_ref", "gene")
_NAME_COLUMNS = ("gene_name", "gene_symbol", "symbol", "hgnc_symbol", "hugo_symbol", "external_gene_name")
# These rows are blank, comments, a spreadsheet's totals, or the reads that HTSeq and STAR assigned to no gene.
_NO_GENE = r"(?i)|[#!].*|total|sum|__\w+|N_(unmapped|multimapping|noFeature|ambiguous)"
_HEAD_LINES, _HEAD_BYTES, _CELLS_AT_ONCE = 200, 1 << 22, 1 << 22
_FEWEST_PATIENTS = 3
_MOST_READS, _LARGEST_LOGARITHM = 1e12, 30
# Aligners and counting tools add these parts to a sample's name.
_FILE_NAME = re.compile(
    r"^.*[/\\]|[._]?(Aligned\.(sortedByCoord\.)?out|ReadsPerGene\.out\.tab|sorted|markdup|dedup|htseq|counts?)\b"
    r"|\.(bam|sam|cram|txt|tsv)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PatientCounts:
    genes: pd.DataFrame
    samples: pd.DataFrame
    """The columns are `sample` and `patient_id`."""
    values: NDArray[np.float64]
    left_out: pd.DataFrame
    """The columns are `column` and `reason`."""
    duplicate_genes: int
    missing_values: int


@dataclass(frozen=True)
class _CountMatrix:
    genes: pd.DataFrame
    """The columns are `gene`, `name` and `line`."""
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
    """The columns that are not samples. Those that are blank in the first rows come last."""
    lines_above_body: int


class SampleIndex:
    """Finds a sample's patient by a patient id, a slide id or a barcode, even if R or a counting tool changed it."""

    def __init__(self, labelled: Collection[str], patient_of: Mapping[str, str], ids: SampleIds) -> None:
        self._known = set(labelled)
        named: list[tuple[str, str]] = []
        if ids != "slide":
            named += [(patient, patient) for patient in sorted({*self._known, *patient_of.values()})]
        if ids != "patient":
            slides = patient_of.items()
            named += [(name, patient) for slide, patient in slides for name in (slide, short_name(slide))]
        self._exact, self._loose = (
            _patients_by_name(named),
            _patients_by_name((column_key(name), patient) for name, patient in named),
        )

    def patient(self, sample: str) -> str:
        """The id of the sample's patient, or "" if it belongs to no patient with a label."""
        bare = _FILE_NAME.sub("", sample)
        # R puts an X before a name that starts with a digit.
        spellings = sample, slide_name(sample), bare, _barcode_of(sample).patient_id, re.sub(r"^X(?=\d)", "", bare)
        matches = [self._exact.get(sample), *(self._loose.get(column_key(name)) for name in spellings if name)]
        found = next(filter(None, matches), set())
        if len(found) > 1:
            raise InputError(
                f"the sample {sample!r} may be patient {' or '.join(sorted(found))}; give --sample-ids, or rename it"
            )
        return next(iter(found & self._known), "")


def _barcode_of(sample: str) -> Barcode:
    return read_barcode(re.sub(r"[._]", "-", _FILE_NAME.sub("", sample)))


def _patients_by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for name, patient in pairs:
        groups[name].add(patient)
    return groups


def read_counts(table: TableLike, index: SampleIndex, estimated: bool, include_normal: bool) -> PatientCounts:
    path, matrix = table_path(table), _read_matrix(table, index.patient)
    _require_raw(matrix, path, estimated)
    samples = pd.DataFrame({"sample": matrix.samples, "patient_id": map(index.patient, matrix.samples)})
    reasons = _exclusion_reasons(samples, matrix.values, include_normal)
    kept = np.flatnonzero(reasons == "")
    if len(kept) < _FEWEST_PATIENTS:
        raise InputError(
            f"{path} has usable counts of {len(kept)} patients with a label; give {_FEWEST_PATIENTS} or more"
        )
    limits.RNA_SAMPLES.check(len(kept), path)
    left_out = [(name, "names no patient with a label") for name in matrix.other_columns]
    left_out += [(name, reason) for name, reason in zip(matrix.samples, reasons, strict=True) if reason]

    has_values = ~np.isnan(matrix.values)[:, kept].all(axis=1)
    genes, values = matrix.genes[has_values].reset_index(drop=True), matrix.values[np.ix_(has_values, kept)]
    del matrix
    rows, columns = np.nonzero(np.isnan(values))
    incomplete, positions = np.unique(rows, return_inverse=True)
    values[rows, columns] = np.nanmedian(values[incomplete], axis=1)[positions]
    values.round(out=values)
    # If several rows have the same id, the one that varies most is kept.
    repeated = genes[genes.gene.duplicated(keep=False)]
    repeated = repeated.iloc[np.argsort(-values[repeated.index].std(axis=1), kind="stable")]
    dropped = repeated.index[repeated.gene.duplicated()]
    return PatientCounts(
        genes.drop(index=dropped, columns="line").reset_index(drop=True),
        samples.iloc[kept].reset_index(drop=True),
        np.delete(values, dropped, axis=0),
        pd.DataFrame(left_out, columns=["column", "reason"]),
        len(dropped),
        len(rows),
    )


def _require_raw(matrix: _CountMatrix, path: Path, estimated: bool) -> None:
    values = matrix.values

    def refuse(wrong: NDArray[np.bool_], fault: str) -> None:
        if wrong.any():
            row, column = np.unravel_index(wrong.argmax(), wrong.shape)
            place = f"{path}, column {matrix.samples[column]!r}, row {matrix.genes.line[row]}"
            raise InputError(f"{place}: {values[row, column]:.10g} {fault}")

    refuse(values < 0, "is negative, so these are logarithms or scores; give raw counts")
    refuse(values > _MOST_READS, "is too large for a count; correct it")
    fractions = values > np.floor(values)
    if fractions.any() and np.isclose(np.median(np.nansum(values, axis=0)), 1e6, rtol=0.01):
        refuse(fractions, "is not whole, and samples sum to a million, as TPM and CPM do; give raw counts")
    if fractions.any() and np.nanmax(values) < _LARGEST_LOGARITHM:
        refuse(fractions, "is not whole, and all values are as small as logarithms; give raw counts")
    if not estimated:
        refuse(fractions, "is not whole; give raw counts and not FPKM, or --estimated for counts from RSEM or Salmon")


def _exclusion_reasons(samples: pd.DataFrame, values: NDArray[np.float64], include_normal: bool) -> NDArray[np.object_]:
    """Why each sample is left out, or "". Of a patient's samples, the one with the most reads is kept."""
    reasons, is_known = np.full(len(samples), "", object), ~np.isnan(values)
    reads, known = values.sum(axis=0, where=is_known), is_known.sum(axis=0)
    reasons[reads == 0] = "no reads"
    reasons[known < known.max() / 2] = "most values are missing"
    if not include_normal:
        is_normal = [_barcode_of(name).sample_type in (NORMAL, "control") for name in samples["sample"]]
        reasons[is_normal] = "normal tissue (see --include-normal)"
    usable = samples.assign(reads=reads)[reasons == ""].sort_values("reads", ascending=False, kind="stable")
    reasons[usable.index[usable.patient_id.duplicated()]] = "the patient has a sample with more reads"
    return reasons


def _read_matrix(table: TableLike, is_sample: Callable[[str], object]) -> _CountMatrix:
    """The header is the first row that names two samples."""
    path = table_path(table)
    found = [(text, layout) for text in read_sheets(table) if (layout := _find_layout(text, is_sample))]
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
        rows = rows[is_gene]
        if len(rows):
            genes.append(pd.DataFrame({"gene": gene, "name": name.mask(name == "", gene), "line": gene.index})[is_gene])
            values.append(
                np.column_stack(
                    [_numbers(rows[column], f"{path}, column {header[column]!r}") for column in layout.samples]
                )
            )
    if not genes:
        raise InputError(f"{path} has no genes below its header; check the file")
    unused = [header[column] for column in others if column not in (ids, names) and header[column]]
    return _CountMatrix(
        pd.concat(genes, ignore_index=True), [header[column] for column in layout.samples], np.vstack(values), unused
    )


def _find_layout(text: bytes, is_sample: Callable[[str], object]) -> _Layout | None:
    lines = [line.decode(errors="replace") for line in text[:_HEAD_BYTES].splitlines()[:_HEAD_LINES]]
    for separator in "\t;,| ":
        rows, widest = [_cells(line, separator) for line in lines], 0
        for number, header in enumerate(rows):
            # featureCounts lists its files in a comment.
            if separator == " " and lines[number].startswith("#"):
                continue
            named = {cell for cell in dict.fromkeys(header) if cell and is_sample(cell)}
            # Below a header that named no patient, a row of counts could be mistaken for numeric patient ids.
            if len(named) >= 2 and (widest < len(header) - 1 or not all(map(str.isdecimal, named))):
                return _layout(separator, header, named, rows[number + 1 : number + 6], number + 1)
            widest = max(widest, sum(map(bool, header)))
    return None


def _layout(separator: str, header: list[str], named: set[str], first_rows: list[list[str]], line: int) -> _Layout:
    # R leaves out the cell above its row names.
    has_corner = column_key(header[0]) in ("", *_ID_COLUMNS, *_NAME_COLUMNS)
    if not has_corner and all(len(row) == len(header) + 1 for row in first_rows if row):
        header = ["", *header]
    samples = [column for column, cell in enumerate(header) if cell in named]
    filled = {column for row in first_rows for column, cell in enumerate(row) if cell}
    others = sorted(set(range(len(header))) - set(samples), key=lambda column: (column not in filled, column))
    return _Layout(separator, header, samples, others, line)


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = [
            unescape_formula(cell.strip())
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error:  # A cell as long as a whole header means that this is not the separator.
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _chunks(path: Path, text: bytes, layout: _Layout) -> Iterator[pd.DataFrame]:
    """Yields the rows, indexed by line number. An extra column reveals rows that are longer than the header."""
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
