"""Filters, normalises and clusters the counts, with the steps that Adachi et al. 2024 took in iDEP 0.96."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import linkage
from scipy.linalg import eigh

from ...core.arrays import Floats
from ...core.errors import InputError
from .settings import ExpressionSettings

_PSEUDOCOUNT, _CLIP_DEVIATIONS = 4, 4


@dataclass(frozen=True)
class ExpressionAnalysis:
    expressed: int
    """How many genes passed the filter."""
    size_factors: Floats
    top: NDArray[np.intp]
    """The rows of the most variable genes, in order of decreasing variance."""
    normalised: Floats
    """The log-normalised counts of those genes, as [top genes, samples]."""
    shown: Floats
    """The same values, centred and clipped for the heatmap."""
    gene_tree: Floats
    sample_tree: Floats
    components: Floats
    """The first two principal components, as [samples, 2]."""
    explained: Floats


def analyse(counts: Floats, settings: ExpressionSettings) -> ExpressionAnalysis:
    is_expressed = counts * 1e6 >= settings.min_cpm * counts.sum(axis=0)
    rows = np.flatnonzero(is_expressed.sum(axis=1) >= settings.min_samples)
    if len(rows) < 2:
        raise InputError(
            f"{len(rows)} genes have {settings.min_cpm:g} counts per million in {settings.min_samples} of the "
            f"{counts.shape[1]} samples; lower --min-cpm or --min-samples"
        )
    logs = counts[rows]
    factors = size_factors(logs)
    logs /= factors
    logs += _PSEUDOCOUNT
    np.log2(logs, out=logs)
    means = logs.mean(axis=1, keepdims=True)
    logs -= means
    sums_of_squares = np.einsum("gs,gs->g", logs, logs)
    if sums_of_squares.max() < 1e-12:
        raise InputError("every sample has the same counts once they are normalised; check the file")
    top = np.argsort(-sums_of_squares, kind="stable")[: settings.genes]
    median, limit = np.median(logs[top]), _CLIP_DEVIATIONS * logs[top].std(ddof=1)
    shown = logs[top].clip(median - limit, median + limit)
    components, explained = _components(logs)
    return ExpressionAnalysis(
        expressed=len(rows),
        size_factors=factors,
        top=rows[top],
        normalised=logs[top] + means[top],
        shown=shown,
        gene_tree=linkage(shown, "average"),
        sample_tree=linkage(shown.T, "average"),
        components=components,
        explained=explained,
    )


def size_factors(counts: Floats) -> Floats:
    """DESeq2's size factors: each sample's median ratio to the geometric means of the genes that all samples have."""
    logs = np.log(counts[(counts > 0).all(axis=1)])
    if not len(logs):
        raise InputError(
            "no gene has reads in every sample, so depths cannot be compared; remove the samples with few reads"
        )
    logs -= logs.mean(axis=1, keepdims=True)
    return np.exp(np.median(logs, axis=0, overwrite_input=True))


def _components(centred: Floats) -> tuple[Floats, Floats]:
    """The samples' first two principal components, and the fraction of the variance that each explains."""
    gram = centred.T @ centred
    variances, vectors = (each[..., ::-1] for each in eigh(gram, subset_by_index=(len(gram) - 2, len(gram) - 1)))
    variances = variances.clip(0)
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), (0, 1)])
    return vectors * signs * np.sqrt(variances), variances / gram.trace()
