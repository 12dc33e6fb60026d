"""Labels tiles as tumour or normal, from outlines or from a label for each slide."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ...cohorts.cohort import Cohort
from ...cohorts.columns import canonical_value
from ...cohorts.tables import column_key
from ...core.arrays import BoolArray
from ...core.errors import InputError, SlideError
from ...runs.run import Run
from ...tiling.regions.annotations import ANNOTATION_EXTENSIONS, read_annotations
from ...tiling.regions.regions import is_cut_out
from ...tiling.regions.slide_files import SlideFiles
from ..common.label_values import is_doubtful, known_values, polarity, reasons_for_missing, with_counts, words_of
from .settings import SAMPLE_TYPE, FilterConfig, FilterRegionSettings

# These must match a whole name, because one more word can reverse it, as in "tumour bed" or "adjacent to tumour".
_TUMOUR_NAME = re.compile(
    r"((primary|recurrent|metastatic|invasive|malignant|viable|solid|squamous cell|ductal|lobular) )*"
    r"(tumou?rs?|cancer|\w*carcinoma|malignant|metasta(sis|ses|tic))( (tissue|cells?|regions?|areas?))?"
)
_NORMAL_NAME = re.compile(r"((solid tissue|adjacent) )?(normal|benign)( tissue)?")
_YES_OR_NO = {1.0, 0.0, "yes", "no", "true", "false", "positive", "negative"}
# A preparation is used only if its fraction of the tumour slides and of the normal slides are within this factor.
_MAX_PREPARATION_IMBALANCE = 4


@dataclass
class TileLabels:
    is_tumour: dict[str, BoolArray] = field(default_factory=dict)
    """The label of each tile of each labelled slide."""
    source: dict[str, str] = field(default_factory=dict)
    """Where a slide's labels come from: "annotations", or its own label of "tumour" or "normal"."""
    unlabelled: dict[str, str] = field(default_factory=dict)
    """The reason why a slide has no labels."""
    unused_annotations: list[str] = field(default_factory=list)
    """The unlabelled slides that do have an annotation file."""
    notes: list[str] = field(default_factory=list)
    """Sentences that say which outlines and values were taken as tumour."""

    def missing_class(self, slides: Iterable[str]) -> str:
        """The class that no tile of these slides has, or "" if both occur."""
        labels = [self.is_tumour[slide] for slide in slides]
        if not any(map(np.any, labels)):
            return "tumour"
        return "normal" if all(map(np.all, labels)) else ""


def read_labels(run: Run, cohort: Cohort, tile_counts: dict[str, int], config: FilterConfig) -> TileLabels:
    """With annotations, a slide's own label is used only if it says normal."""
    labels, column, named = TileLabels(), config.label or SAMPLE_TYPE, config.tumour_value or ()
    slide_ids = [member.slide_id for member in cohort.members]
    value_of = dict(zip(slide_ids, known_values(cohort, column, named), strict=True))
    why_missing = dict(zip(slide_ids, reasons_for_missing(cohort, column, named), strict=True))
    meanings = _value_meanings(column, Counter(filter(None, value_of.values())), config)
    slides = [slide for slide in slide_ids if tile_counts.get(slide)]

    regions = config.part(FilterRegionSettings)
    folder = regions.annotations
    files = SlideFiles(Path(folder), ANNOTATION_EXTENSIONS, "annotation") if folder else None
    outlined = run.select(**asdict(regions) | {"masks": None, "keep": None})
    if files:
        labels.notes += _require_tumour_outlines(files, slides, regions)
    for slide in slides:
        meaning = meanings.get(value_of[slide])
        inside = None
        if files:
            inside, reason = _tiles_inside_outlines(run, outlined, slide)
        else:
            reason = why_missing[slide] or f"its {column}, {value_of[slide]}, is neither tumour nor normal"
        if inside is not None:
            labels.is_tumour[slide], labels.source[slide] = inside, "annotations"
        elif meaning == "normal" or (meaning == "tumour" and not files):
            labels.is_tumour[slide], labels.source[slide] = np.full(tile_counts[slide], meaning == "tumour"), meaning
        else:
            labels.unlabelled[slide] = reason
            if files and files.has(slide):
                labels.unused_annotations.append(slide)
    if not files:
        _drop_one_sided_preparations(labels, cohort)
    for meaning in ("tumour", "normal"):
        if counts := Counter(value_of[slide] for slide, source in labels.source.items() if source == meaning):
            listed = with_counts(counts, "slide")
            labels.notes.append(f"Whole slides are labelled {meaning} where {column} is {listed}.")
    return labels


def _tiles_inside_outlines(run: Run, outlined: Run, slide_id: str) -> tuple[BoolArray | None, str]:
    """Returns which of a slide's tiles lie in a tumour outline, or else None and why its outlines cannot be used."""
    try:
        rows, tiles = outlined.selection(slide_id)
    except SlideError as error:
        return None, str(error)
    if tiles.emptied_by:
        return None, tiles.emptied_by
    return np.isin(run.selection(slide_id)[0], rows), ""


def _tissue_named(name: str) -> str:
    """Returns "tumour" or "normal" if the name certainly means that tissue, and otherwise ""."""
    if _TUMOUR_NAME.fullmatch(words_of(name)) and polarity(name) >= 0:
        return "tumour"
    return "normal" if _NORMAL_NAME.fullmatch(words_of(name)) else ""


def _value_meanings(column: str, counts: Counter[str], config: FilterConfig) -> dict[str, str]:
    """Maps each value to "tumour", "normal" or "". Asks for --tumour-value where the meaning is not certain."""
    listed = f"it has {with_counts(dict(counts.most_common()), 'slide')}"
    if config.tumour_value:
        wanted = {column_key(value): value for value in config.tumour_value}
        if absent := [value for key, value in wanted.items() if key not in map(column_key, counts)]:
            raise InputError(f"{column} is never {absent[0]!r} ({listed}); correct --tumour-value")
        if doubtful := [value for value in counts if column_key(value) not in wanted and is_doubtful(value)]:
            remedy = f"leave it out with --where '{column}!={doubtful[0]}', or add it as a --tumour-value"
            raise InputError(f"{column} says {doubtful[0]!r}, which may not be normal ({listed}); {remedy}")
        return {value: "tumour" if column_key(value) in wanted else "normal" for value in counts}

    meanings = {value: _tissue_named(value) for value in counts}
    answers = [value for value in counts if canonical_value(value) in _YES_OR_NO]
    if answers and polarity(column) < 0:
        raise InputError(f"in a column named {column}, a yes or 1 may mean normal ({listed}); give --tumour-value")
    meanings |= {value: "tumour" if polarity(value) > 0 else "normal" for value in answers}
    unclear = [value for value in counts if not meanings[value] and canonical_value(value) != "control"]
    if unclear and config.label:
        cause = f"{column} says {unclear[0]!r}, which is neither tumour nor normal ({listed})"
        raise InputError(f"{cause}; give --tumour-value")
    return meanings


def _require_tumour_outlines(files: SlideFiles, slide_ids: Iterable[str], regions: FilterRegionSettings) -> list[str]:
    """Returns a sentence on which outlines count as tumour. Asks for --classes where that is not certain."""
    wanted = set(regions.class_names(regions.classes))
    unwanted = set(regions.class_names(regions.exclude_classes))
    counts = Counter[str]()
    for slide_id in slide_ids:
        try:
            areas = [area for file in files.candidates(slide_id) for area in read_annotations(file).areas]
        except SlideError:  # It is reported when this slide is labelled.
            continue
        for area in areas:
            names = set(map(str.casefold, area.classes))
            if not is_cut_out(area.classes, wanted, unwanted) and (not wanted or names & wanted):
                counts[area.classes[0] if area.classes else ""] += 1
    listed = with_counts({name or "no class": count for name, count in counts.most_common()}, "outline")
    is_certain = wanted or set(counts) == {""} or all(map(_is_tumour_class, counts))
    if not is_certain:
        raise InputError(f"the annotations have {listed}; say which classes are tumour with --classes")
    return [f"Tiles are labelled tumour inside outlines of {listed}."] if counts else []


def _is_tumour_class(name: str) -> bool:
    """QuPath adds a staining result to a class, as in "Tumor: Positive" or "Tumor: 2+"."""
    return _tissue_named(re.sub(r"(?i): *(positive|negative|[1-3]\+)$", "", name)) == "tumour"


def _drop_one_sided_preparations(labels: TileLabels, cohort: Cohort) -> None:
    """TCGA's normal slides are nearly all frozen, so a filter would otherwise learn that FFPE means tumour."""
    preparations = zip(cohort.members, known_values(cohort, "preparation"), strict=True)
    known = {member.slide_id: name for member, name in preparations if name and member.slide_id in labels.source}
    totals = Counter(labels.source[slide] for slide in known)
    if len(totals) < 2:
        return
    for preparation in sorted(set(known.values())):
        slides = [slide for slide, name in known.items() if name == preparation]
        counts = Counter(labels.source[slide] for slide in slides)
        low, high = sorted(counts[meaning] / total for meaning, total in totals.items())
        if high > _MAX_PREPARATION_IMBALANCE * low:
            reason = f"{counts['tumour']} tumour and {counts['normal']} normal slides are {preparation}"
            labels.notes.append(f"The labels of {preparation} slides are not used, because {reason}.")
            for slide in slides:
                del labels.is_tumour[slide], labels.source[slide]
                labels.unlabelled[slide] = f"{reason}, so the filter would learn the preparation"
