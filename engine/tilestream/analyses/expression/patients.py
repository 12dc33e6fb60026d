"""Each patient's label and prediction, and whose sample a column of counts is."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from ...cohorts.barcodes import Barcode, read_barcode
from ...cohorts.ids import short_name, slide_name
from ...cohorts.settings import CohortSettings
from ...cohorts.tables import column_key
from ...core.errors import InputError
from ...runs.results.reader import MANIFEST, Result, default_output
from ..common.cohort import cohort_of
from ..common.label_values import known_values
from .settings import SampleIds

# What aligners and counters add to a sample's name.
_FILE_NAME = re.compile(
    r"^.*[/\\]|[._]?(Aligned\.(sortedByCoord\.)?out|ReadsPerGene\.out\.tab|sorted|markdup|dedup|htseq|counts?)\b"
    r"|\.(bam|sam|cram|txt|tsv)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Labels:
    column: str
    classes: list[str]
    patients: pd.DataFrame
    """`label` and `predicted`, which may be "", by patient."""
    patient_of: dict[str, str]
    """By slide."""
    table_notes: list[str] = field(default_factory=list)
    """How the tables were read."""
    classifier: Result | None = None


def labels_of(
    run: Path, classification: Path | None, tables: list[Path] | None, column: str | None, settings: CohortSettings
) -> Labels:
    """From the `classify` result if there is one of this column, less the patients that the tables leave out."""
    if settings.where and not tables:
        raise InputError("--where picks rows of a table; give --table too")
    cohort = cohort_of(tables, [run], settings) if tables else None
    folder = classification or default_output(run, "classify")
    if classification or (folder / MANIFEST).exists():
        # A classifier of another label is not used, so it does not matter whether it is out of date.
        result = Result(folder, "classify", as_model=True)
        if not column or column_key(column) == column_key(result.facts["label"] or ""):
            result = Result(folder, "classify")
            patients = result.table("patients.csv", ("label", "predicted")).set_index("patient_id")
            if cohort:
                patients = patients[patients.index.isin([member.patient_id for member in cohort.members])]
            slides = result.table("predictions.csv")
            patient_of = dict(zip(slides.slide_id, slides.patient_id, strict=True))
            calls = patients[["label", "predicted"]].fillna("")
            notes = list(dict.fromkeys([*result.facts.get("table_notes", ()), *(cohort.notes if cohort else ())]))
            return Labels(result.facts["label"], result.facts["classes"], calls, patient_of, notes, result)
        if classification:
            raise InputError(f"{folder} predicts {result.facts['label']!r}, not {column!r}; leave out --label")
    if not cohort or not column:
        raise InputError(f"{folder} has no such labels; run `tilestream classify` first, or give --table and --label")
    label_of: dict[str, str] = {}
    for member, label in zip(cohort.members, known_values(cohort, column), strict=True):
        if label and (other := label_of.setdefault(member.patient_id, label)) != label:
            raise InputError(f"patient {member.patient_id} has the labels {other!r} and {label!r}; keep one")
    patients = pd.DataFrame({"label": pd.Series(label_of, dtype=object), "predicted": ""})
    return Labels(column, sorted(set(label_of.values())), patients, cohort.patient_of, cohort.notes)


class SampleIndex:
    """Finds a sample's patient by their id, a slide's id or a barcode, as such or as R or a counter respells it."""

    def __init__(self, labels: Labels, ids: SampleIds) -> None:
        self._known = set(labels.patients.index)
        named: list[tuple[str, str]] = []
        if ids != "slide":
            named += [(patient, patient) for patient in sorted({*self._known, *labels.patient_of.values()})]
        if ids != "patient":
            slides = labels.patient_of.items()
            named += [(name, patient) for slide, patient in slides for name in (slide, short_name(slide))]
        self._exact, self._loose = _grouped(named), _grouped((column_key(name), patient) for name, patient in named)

    def patient(self, sample: str) -> str:
        """ "" if there is none with a label."""
        bare = _FILE_NAME.sub("", sample)
        # R puts an X before a name that starts with a digit.
        spellings = sample, slide_name(sample), bare, barcode_of(sample).patient_id, re.sub(r"^X(?=\d)", "", bare)
        matches = [self._exact.get(sample), *(self._loose.get(column_key(name)) for name in spellings if name)]
        found = next(filter(None, matches), set())
        if len(found) > 1:
            raise InputError(
                f"the sample {sample!r} may be patient {' or '.join(sorted(found))}; give --sample-ids, or rename it"
            )
        return next(iter(found & self._known), "")


def barcode_of(sample: str) -> Barcode:
    return read_barcode(re.sub(r"[._]", "-", _FILE_NAME.sub("", sample)))


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for name, patient in pairs:
        groups[name].add(patient)
    return groups
