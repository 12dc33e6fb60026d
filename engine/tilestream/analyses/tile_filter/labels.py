"""Which tiles are tumour, and whose they are."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...cohorts.barcodes import read_barcode
from ...cohorts.cohort import FROM_BARCODE, Cohort
from ...cohorts.ids import SlideIndex
from ...cohorts.split_files import load_splits
from ...cohorts.tables import column_key, to_csv
from ...cohorts.where import Condition
from ...core.arrays import BoolArray
from ...core.errors import InputError, SlideError
from ...runs.run import Run
from ...tiling.regions.annotations import ANNOTATION_EXTENSIONS
from ...tiling.regions.slide_files import SlideFiles
from ..common.cohort import cohort_of
from ..common.label_values import is_doubtful, known_values, polarity, reasons_for_missing, with_counts
from .outline_classes import tumour_outlines
from .settings import FilterCohort, FilterRegions, FilterSettings

SAMPLE_TYPE = "sample_type"

_TUMOUR = ("tumour", "tumor", "primary_tumor", "primary_tumour", "recurrent_tumor", "metastatic", "cancer", "malignant")
_NORMAL = ("normal", "solid_tissue_normal", "normal_tissue", "adjacent_normal", "benign")
_MEANINGS = dict.fromkeys([*_TUMOUR, "1", "1_0", "1,0", "true", "yes", "positive"], True) | dict.fromkeys(
    [*_NORMAL, "0", "0_0", "0,0", "false", "no", "negative"], False
)
# A preparation is learnt from only if its fractions of the two classes' slides are within this factor.
_MOST_IMBALANCE = 4


@dataclass
class Labels:
    is_tumour: dict[str, BoolArray] = field(default_factory=dict)
    """For each tile of each labelled slide."""
    source: dict[str, str] = field(default_factory=dict)
    """annotations, tumour or normal."""
    lacking: dict[str, str] = field(default_factory=dict)
    """Why a slide has none."""
    unusable: list[str] = field(default_factory=list)
    """The slides among those that do have an annotation file."""
    notes: list[str] = field(default_factory=list)
    """Which outlines and values were taken as tumour."""

    def absent_class(self, slides: list[str]) -> str:
        own = [self.is_tumour[slide] for slide in slides]
        return "tumour" if not any(map(np.any, own)) else "normal" if all(map(np.all, own)) else ""


def filter_cohort(
    run: Run, tables: list[Path], splits: Path | None, settings: FilterCohort
) -> tuple[Cohort, list[str]]:
    """And notes. Without tables, patients come from the splits and from barcodes."""
    if tables:
        return cohort_of(tables, [run.path], settings), []
    columns = {column_key(each.column) for text in settings.where or () for each in Condition.parse(text)}
    if columns - {*FROM_BARCODE}:
        raise InputError("--where tests the columns of a table; give --table too")
    listed = load_splits(splits)[0].patient_of if splits else {}
    index, rows = SlideIndex(listed), []
    for slide in (record["slide_id"] for record in run.records()):
        rows.append([slide, next((listed[name] for name in index.find(slide)), read_barcode(slide).patient_id)])
    with TemporaryDirectory() as folder:
        table = Path(folder, "slides.csv")
        # As file names, since a table's reader takes one extension off, and an id may itself end in one.
        table.write_bytes(
            to_csv([["slide_id", "patient_id"], *([f"{name}.svs", whose or name] for name, whose in rows)])
        )
        cohort = cohort_of([table], [run.path], settings)
    unknown = sum(not patient for _, patient in rows)
    note = f"The patient of {unknown} of the slides is unknown, so each counts as one; --table can name them."
    return cohort, [note] if unknown else []


def read_labels(
    run: Run, cohort: Cohort, tile_counts: dict[str, int], regions: FilterRegions, settings: FilterSettings
) -> Labels:
    """With annotations, a slide's own label counts only where it says normal."""
    labels, column = Labels(), settings.label or SAMPLE_TYPE
    cells = known_values(cohort, column, settings.tumour_value or ())
    meanings = _meanings(column, Counter(filter(None, cells)), settings)
    value_of = {member.slide_id: cell for member, cell in zip(cohort.members, cells, strict=True)}
    missing = dict(zip(value_of, reasons_for_missing(cohort, column, settings.tumour_value or ()), strict=True))
    stated = {slide: meanings.get(value) for slide, value in value_of.items()}
    outlined = run.select(**asdict(regions) | {"masks": None, "keep": None})
    files = SlideFiles(regions.annotations, ANNOTATION_EXTENSIONS, "annotation") if regions.annotations else None
    slides = [slide for slide in value_of if tile_counts.get(slide)]
    if files:
        labels.notes += filter(None, [tumour_outlines(files, slides, regions)])
    for slide in slides:
        why = missing[slide] or f"its {column}, {value_of[slide]}, is neither tumour nor normal"
        if files:
            try:
                rows, tiles = outlined.selection(slide)
                why = tiles.emptied_by
            except SlideError as error:
                why = str(error)
        if not why:
            labels.is_tumour[slide], labels.source[slide] = np.isin(run.selection(slide)[0], rows), "annotations"
        elif stated[slide] is False or (stated[slide] and not files):
            labels.is_tumour[slide] = np.full(tile_counts[slide], stated[slide])
            labels.source[slide] = "tumour" if stated[slide] else "normal"
        else:
            labels.lacking[slide] = why
            labels.unusable += [slide] if files and files.has(slide) else []
    if not files:
        _leave_out_one_sided_preparations(labels, cohort)
    for side in ("tumour", "normal"):
        if counts := Counter(value_of[slide] for slide, source in labels.source.items() if source == side):
            labels.notes.append(f"Whole slides are labelled {side} where {column} is {with_counts(counts, 'slide')}.")
    return labels


def _leave_out_one_sided_preparations(labels: Labels, cohort: Cohort) -> None:
    """TCGA's normal slides are nearly all frozen, so a filter would otherwise learn that FFPE means tumour."""
    preparations = zip(cohort.members, known_values(cohort, "preparation"), strict=True)
    known = {member.slide_id: name for member, name in preparations if name and member.slide_id in labels.source}
    totals = Counter(labels.source[slide] for slide in known)
    if len(totals) < 2:
        return
    for preparation in sorted(set(known.values())):
        slides = [slide for slide, name in known.items() if name == preparation]
        counts = Counter(labels.source[slide] for slide in slides)
        low, high = sorted(counts[side] / total for side, total in totals.items())
        if high > _MOST_IMBALANCE * low:
            why = f"{counts['tumour']} tumour and {counts['normal']} normal slides are {preparation}"
            labels.notes.append(f"The labels of {preparation} slides are not used, because {why}.")
            for slide in slides:
                del labels.is_tumour[slide], labels.source[slide]
                labels.lacking[slide] = f"{why}, so the filter would learn the preparation"


def _meanings(column: str, counts: Counter[str], settings: FilterSettings) -> dict[str, bool | None]:
    """Whether each value means tumour. Asks where that is not certain."""
    has = f"it has {with_counts(dict(counts.most_common()), 'slide')}"
    if settings.tumour_value:
        wanted = {column_key(value): value for value in settings.tumour_value}
        if absent := [value for key, value in wanted.items() if key not in map(column_key, counts)]:
            raise InputError(f"{column} is never {absent[0]!r} ({has}); correct --tumour-value")
        if doubtful := [cell for cell in counts if column_key(cell) not in wanted and is_doubtful(cell)]:
            remedy = f"leave it out with --where '{column}!={doubtful[0]}', or add it as a --tumour-value"
            raise InputError(f"{column} says {doubtful[0]!r}, which may not be normal ({has}); {remedy}")
        return {cell: column_key(cell) in wanted for cell in counts}
    if settings.label and (odd := [cell for cell in counts if column_key(cell) not in {*_MEANINGS, "control"}]):
        raise InputError(f"{column} says {odd[0]!r}, which is neither tumour nor normal ({has}); give --tumour-value")
    if polarity(column) < 0 and any(column_key(cell) not in (*_TUMOUR, *_NORMAL) for cell in counts):
        raise InputError(f"in a column named {column}, a yes or 1 may mean normal ({has}); give --tumour-value")
    return {cell: _MEANINGS.get(column_key(cell)) for cell in counts}
