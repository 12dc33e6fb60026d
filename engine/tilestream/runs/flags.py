"""The reasons to look at a slide: faults of its own, and differences from the other slides of its run.

Only records are read. A flag is a reason, which may be followed by a detail in brackets.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .probe import decode_projection

Record = dict[str, Any]
Flagged = Iterator[tuple[Record, str]]

MAX_BLURRED_FRACTION = 0.1

_MAX_INK_FRACTION = 0.05
_MIN_SLIDES = 5
# An outlier is this many robust standard deviations from the median, and also differs by an amount that matters.
_MIN_DEVIATIONS = 4.0
_MAD_TO_DEVIATION = 1.4826
_MIN_STAIN_DEGREES, _MIN_FEATURE_DISTANCE = 8.0, 0.2


def find_flags(records: list[Record], originals: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the flags of each slide that has any, starting with the slide that has most.

    `records` are those of the slides that are done, and `originals` maps each copy to its original.
    """
    checks = [
        ((record, flag) for record in records for flag in _faults(record, originals)),
        _stain_colour_outliers(records),
        _ratio_outliers(records, lambda each: each["tissue_mm2"], 4, "less tissue", ""),
        _ratio_outliers(records, lambda each: each["mpp"], 1.1, "finer pixels", "coarser pixels"),
        _ratio_outliers(records, lambda each: sum(each["glass"] or ()), 1.1, "darker background", "lighter background"),
        _ratio_outliers(records, lambda each: _stain_peak(each, 0), 1.5, "paler haematoxylin", "darker haematoxylin"),
        _ratio_outliers(records, lambda each: _stain_peak(each, 1), 1.5, "paler eosin", "darker eosin"),
        _feature_outliers(records),
    ]
    found = defaultdict[str, list[str]](list)
    for check in checks:
        for record, flag in check:
            found[record["slide_id"]].append(flag)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0])))


def summarise_flags(flags_of_slides: Iterable[list[str]]) -> str:
    """Say how many slides are flagged, and how many have each reason."""
    flagged = list(filter(None, flags_of_slides))
    if not flagged:
        return "no slide is flagged"
    reasons = Counter(flag.partition(" (")[0] for flags in flagged for flag in flags)
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
    return f"{len(flagged):,} {'slide is' if len(flagged) == 1 else 'slides are'} flagged ({counts})"


def _faults(record: Record, originals: Mapping[str, str]) -> Iterator[str]:
    """Yield the flags that a slide gets whatever the other slides look like. Older records lack some measures."""
    if original := originals.get(record["slide_id"]):
        yield f"duplicate (of {original})"
    if (blurred := record.get("blurred_fraction") or 0) > MAX_BLURRED_FRACTION:
        yield f"blurred ({blurred:.0%} of its tiles)"
    yield from record.get("tissue_flags", ())
    if record["stain_flag"]:
        yield f"stain not normalised ({record['stain_flag']})"
    if record["damaged_tiles"]:
        yield f"damaged tiles ({record['damaged_tiles']})"
    if (record["ink_mm2"] or 0) > _MAX_INK_FRACTION * (record["tissue_mm2"] or np.inf):
        yield f"pen ink ({_two_digits(record['ink_mm2'])} mm²)"


def _two_digits(value: float) -> str:
    """Round to two significant digits, without an exponent."""
    return np.format_float_positional(value, precision=2, unique=False, fractional=False, trim="-")


def _stain_peak(record: Record, stain: int) -> float | None:
    return record["stain_peaks"][stain] if record["stain_peaks"] and not record["stain_flag"] else None


def _ratio_outliers(
    records: list[Record], measure: Callable[[Record], Any], min_ratio: float, if_low: str, if_high: str
) -> Flagged:
    known = [record for record in records if measure(record)]
    for record, excess in _outliers(known, np.log([measure(record) for record in known]), np.log(min_ratio)):
        if reason := if_high if excess > 0 else if_low:
            yield record, f"{reason} ({_two_digits(np.exp(excess))} times the median)"


def _stain_colour_outliers(records: list[Record]) -> Flagged:
    if fitted := [record for record in records if _stain_peak(record, 0)]:
        stains = np.array([record["stains"] for record in fitted])
        median = np.median(stains, axis=0)
        cosines = (stains * median / np.linalg.norm(median, axis=1, keepdims=True)).sum(axis=2).min(axis=1)
        for record, excess in _outliers(fitted, np.degrees(np.arccos(cosines.clip(-1, 1))), _MIN_STAIN_DEGREES):
            if excess > 0:
                yield record, "unusual stain colour"


def _feature_outliers(records: list[Record]) -> Flagged:
    known = [record for record in records if record.get("feature_summary")]
    if len(known) < _MIN_SLIDES:
        return
    means = np.array([decode_projection(record["feature_summary"]) for record in known])
    distances = np.linalg.norm(means - np.median(means, axis=0), axis=1)
    distances /= np.median(np.linalg.norm(means, axis=1)) or 1
    for record, excess in _outliers(known, distances, max(_MIN_FEATURE_DISTANCE, 2 * np.median(distances))):
        if excess > 0:
            yield record, "unusual features"


def _outliers(records: list[Record], values: NDArray[Any], min_excess: float) -> Iterator[tuple[Record, float]]:
    """Yield the records whose value is far from the median, each with its signed difference."""
    if len(records) >= _MIN_SLIDES:
        excess = values - np.median(values)
        limit = max(min_excess, _MIN_DEVIATIONS * _MAD_TO_DEVIATION * np.median(np.abs(excess)))
        yield from ((records[row], excess[row]) for row in np.flatnonzero(np.abs(excess) > limit))
