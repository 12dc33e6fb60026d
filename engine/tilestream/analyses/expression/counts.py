"""From a matrix as it was read to whole counts: one column a patient, one row a gene, nothing missing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...cohorts.barcodes import NORMAL
from ...core import limits
from ...core.errors import InputError
from .matrix import Matrix, read_matrix
from .patients import SampleIndex, barcode_of

_FEWEST_PATIENTS = 3
_MOST_READS, _LARGEST_LOGARITHM = 1e12, 30


@dataclass(frozen=True)
class Counts:
    genes: pd.DataFrame
    samples: pd.DataFrame
    """`sample` and `patient_id`."""
    values: NDArray[np.float64]
    left_out: pd.DataFrame
    """`column` and `reason`."""
    duplicate_genes: int
    missing_values: int


def read_counts(path: Path, index: SampleIndex, estimated: bool, include_normal: bool) -> Counts:
    matrix = read_matrix(path, index.patient)
    _require_raw(matrix, path, estimated)
    samples = pd.DataFrame({"sample": matrix.samples, "patient_id": map(index.patient, matrix.samples)})
    reasons = _reasons(samples, matrix.values, include_normal)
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
    gappy, within = np.unique(rows, return_inverse=True)
    values[rows, columns] = np.nanmedian(values[gappy], axis=1)[within]
    values.round(out=values)
    # Of rows with one id, the one that varies most stays.
    repeated = genes[genes.gene.duplicated(keep=False)]
    repeated = repeated.iloc[np.argsort(-values[repeated.index].std(axis=1), kind="stable")]
    dropped = repeated.index[repeated.gene.duplicated()]
    return Counts(
        genes.drop(index=dropped, columns="line").reset_index(drop=True),
        samples.iloc[kept].reset_index(drop=True),
        np.delete(values, dropped, axis=0),
        pd.DataFrame(left_out, columns=["column", "reason"]),
        len(dropped),
        len(rows),
    )


def _require_raw(matrix: Matrix, path: Path, estimated: bool) -> None:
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
        refuse(fractions, "is not whole; give raw counts and not FPKM, or --estimated for RSEM's or Salmon's")


def _reasons(samples: pd.DataFrame, values: NDArray[np.float64], include_normal: bool) -> NDArray[np.object_]:
    """Why each sample is left out, or "". Of a patient's samples, the one with the most reads stays."""
    reasons, is_known = np.full(len(samples), "", object), ~np.isnan(values)
    reads, known = values.sum(axis=0, where=is_known), is_known.sum(axis=0)
    reasons[reads == 0] = "no reads"
    reasons[known < known.max() / 2] = "most values are missing"
    if not include_normal:
        is_normal = [barcode_of(name).sample_type in (NORMAL, "control") for name in samples["sample"]]
        reasons[is_normal] = "normal tissue (see --include-normal)"
    usable = samples.assign(reads=reads)[reasons == ""].sort_values("reads", ascending=False, kind="stable")
    reasons[usable.index[usable.patient_id.duplicated()]] = "the patient has a sample with more reads"
    return reasons
