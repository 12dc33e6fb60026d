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
from ...errors import InputError, SlideError
from ...runs.run import Run
from ...slides.reader import Flags
from ...tiling.annotations import ANNOTATION_EXTENSIONS
from ...tiling.slide_files import SlideFiles
from ..cohort import cohort_of
from .settings import FilterCohort, FilterRegions, FilterSettings

SAMPLE_TYPE = "sample_type"

_TUMOUR = ("tumour", "tumor", "primary_tumor", "primary_tumour", "recurrent_tumor", "metastatic", "cancer", "malignant")
_NORMAL = ("normal", "solid_tissue_normal", "normal_tissue", "adjacent_normal", "benign")
_MEANINGS = dict.fromkeys([*_TUMOUR, "1", "1_0", "1,0", "true", "yes", "positive"], True) | dict.fromkeys(
    [*_NORMAL, "0", "0_0", "0,0", "false", "no", "negative"], False
)


@dataclass
class Labels:
    is_tumour: dict[str, Flags] = field(default_factory=dict)
    """For each tile of each labelled slide."""
    source: dict[str, str] = field(default_factory=dict)
    """annotations, tumour or normal."""
    lacking: dict[str, str] = field(default_factory=dict)
    """Why a slide has none."""
    unusable: list[str] = field(default_factory=list)
    """The slides among those that do have an annotation file."""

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
    labels, stated = Labels(), _slide_labels(cohort, settings)
    outlined = run.select(**asdict(regions) | {"masks": None, "keep": None})
    files = SlideFiles(regions.annotations, ANNOTATION_EXTENSIONS, "annotation") if regions.annotations else None
    for slide in (member.slide_id for member in cohort.members if tile_counts.get(member.slide_id)):
        why = f"no {settings.label or SAMPLE_TYPE}"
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
    return labels


def _slide_labels(cohort: Cohort, settings: FilterSettings) -> dict[str, bool | None]:
    column = settings.label or SAMPLE_TYPE
    cells = cohort.text(column)
    keys, counts = [column_key(cell) for cell in cells], Counter(filter(None, cells))
    has = f"it has {', '.join(repr(cell) for cell, _ in counts.most_common(8)) or 'no values'}"
    meanings = _MEANINGS
    if settings.tumour_value:
        wanted = {column_key(value): value for value in settings.tumour_value}
        if absent := [value for key, value in wanted.items() if key not in keys]:
            raise InputError(f"{column} is never {absent[0]!r} ({has}); correct --tumour-value")
        meanings = {key: key in wanted for key in keys if key}
    elif settings.label and (odd := [cell for cell in counts if column_key(cell) not in {*meanings, "control"}]):
        raise InputError(f"{column} says {odd[0]!r}, which is neither tumour nor normal ({has}); give --tumour-value")
    return {member.slide_id: meanings.get(key) for member, key in zip(cohort.members, keys, strict=True)}
