"""Checks that it is clear which outlines mark tumour."""

import re
from collections import Counter
from collections.abc import Iterable

from ...core.errors import InputError, SlideError
from ...tiling.regions.annotations import read_annotations
from ...tiling.regions.regions import EXCLUDED_BY_DEFAULT
from ...tiling.regions.slide_files import SlideFiles
from ..common.label_values import polarity, with_counts, words_of
from .settings import FilterRegions

_TUMOUR = re.compile(r"tumou?r|cancer|\w*carcinoma|malignant|metastas[ie]s")
_OTHER_TISSUE = re.compile(
    r"\b(strom\w+|necro\w+|immune|lymphocytes?|inflamm\w+|fat|adipose|muscle|mucosa|blood|background|art[ei]facts?"
    r"|folds?|ink|pen|blur\w*|exclu\w+|ignored?|other)\b"
)
_UNCLASSIFIED = "no class"


def tumour_outlines(files: SlideFiles, slide_ids: Iterable[str], regions: FilterRegions) -> str:
    """A sentence on which outlines count as tumour. Asks for --classes where that is not certain."""
    excluded = {*regions.class_names(regions.exclude_classes), *EXCLUDED_BY_DEFAULT}
    wanted = regions.class_names(regions.classes)
    found = Counter[tuple[str, ...]]()
    for slide_id in slide_ids:
        try:
            found.update(area.classes for area in read_annotations(files.find(slide_id)).areas)
        except SlideError:  # reported with its own slide
            continue
    holes = excluded - set(wanted)
    kinds = {names: count for names, count in found.items() if holes.isdisjoint(map(str.casefold, names))}
    if wanted:
        kinds = {names: count for names, count in kinds.items() if wanted.keys() & map(str.casefold, names)}
    counts = Counter[str]()
    for names, count in kinds.items():
        counts[names[0] if names else _UNCLASSIFIED] += count
    listed = with_counts(dict(counts.most_common()), "outline")
    if not wanted and not _all_mean_tumour(list(kinds)):
        raise InputError(f"the annotations have {listed}; say which classes are tumour with --classes")
    return f"Tiles are labelled tumour inside outlines of {listed}." if counts else ""


def _all_mean_tumour(kinds: list[tuple[str, ...]]) -> bool:
    """Each kind is the names that an outline answers to, such as "Tumor: Positive" and "Tumor"."""
    spellings = {tuple(map(words_of, names)) for names in kinds}
    if any(_OTHER_TISSUE.search(name) for names in spellings for name in names):
        return False
    if all(any(map(_TUMOUR.fullmatch, names)) and "normal" not in names for names in spellings):
        return True
    return len(spellings) == 1 and all(polarity(name) >= 0 for name in spellings.pop())
