"""Batch factors say where and how slides were made. Analyses test how well they alone predict the outcome."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...cohorts.cohort import Cohort
from ...runs.run import Run
from .label_values import known_values

Strings = NDArray[np.str_]

SCANNER_COLUMNS = ("scanner", "scanner_id", "scanner_model")

_SIGNIFICANT = 0.05


def batch_factors(
    cohort: Cohort, run: Run, slides_by_patient: Sequence[Sequence[str]], scanner_column: str | None
) -> dict[str, Strings]:
    """Each patient's site, scanner, codec, pixel size and preparation, for the factors that vary. "" is unknown."""
    scanner_column = scanner_column or next(filter(cohort.has, SCANNER_COLUMNS), None)
    records = [run.usable_record(member.slide_id) for member in cohort.members]
    by_member = {
        "site": known_values(cohort, "site"),
        "scanner": known_values(cohort, scanner_column) if scanner_column else [""] * len(records),
        "codec": [re.sub(r"^[cg]pu-", "", record["decoder"] or "") for record in records],
        "pixel size": [f"{record['slide_mpp']:.3g} µm" if record["slide_mpp"] else "" for record in records],
        "preparation": known_values(cohort, "preparation"),
    }
    factors = {}
    for name, cells in by_member.items():
        by_slide = {member.slide_id: cell for member, cell in zip(cohort.members, cells, strict=True)}
        # A patient whose slides differ gets a group such as "A + B".
        groups = [" + ".join(sorted({by_slide[slide] for slide in slides} - {""})) for slides in slides_by_patient]
        if len(set(groups)) > 1:
            factors[name] = np.array(groups)
    return factors


def patient_factors(cohort: Cohort, run: Run, slides: pd.DataFrame, scanner_column: str | None) -> dict[str, Strings]:
    """The `batch_factors` of the patients in a table of slides, in the order of their ids."""
    return batch_factors(cohort, run, slides.groupby("patient_id").slide_id.agg(list).tolist(), scanner_column)


def batch_matrix(factors: Mapping[str, Strings], tile_counts: NDArray[np.number]) -> NDArray[np.float64]:
    """The baseline's inputs, with a row for each patient: the log of the tile count, and each factor's indicators."""
    return np.column_stack([np.log(tile_counts), *map(indicators, factors.values())])


def indicators(groups: Strings) -> NDArray[np.float64]:
    """One column for each group, since penalised models need no reference group. An unknown group gives NaN."""
    return np.where((groups == "")[:, None], np.nan, groups[:, None] == np.unique(groups[groups != ""]))


def confounding_note(outcome: str, inputs: Sequence[str], score: str, is_model_better: bool) -> str:
    """The warning for a baseline on the batch factors that is better than chance."""
    verdict = "does better, but may also use these factors" if is_model_better else "is not clearly better"
    return (
        f"The {outcome} may be confounded: without seeing any tissue, a baseline on {', '.join(inputs)} "
        f"reaches {score}. The model {verdict}."
    )


def association_note(outcome: str, p_values: Mapping[str, float]) -> list[str]:
    """A sentence that names the factors by which the outcome differs, after Bonferroni's correction."""
    linked = [name for name, p in p_values.items() if p < _SIGNIFICANT / len(p_values)]
    return [f"The {outcome} differs by {' and by '.join(linked)}, which a model can see in a slide."] if linked else []
