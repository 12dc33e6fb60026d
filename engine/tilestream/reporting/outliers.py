"""Which slides differ from the rest of their run, and how."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runs.copies import comparable_fingerprints, find_copies
from ..runs.run import Record, Run

Flagged = Iterator[tuple[Record, str]]

_FEWEST_SLIDES = 5
# In robust standard deviations. A slide must differ by an amount that matters too.
_FAR = 4.0
_MAD_TO_DEVIATION = 1.4826
_STAIN_DEGREES, _FEATURE_DISTANCE = 8.0, 0.2
_INK_SHARE = 0.05
_SAMPLED_TILES = 256


def outliers(run: Run, records: list[Record]) -> dict[str, list[str]]:
    """What is unusual about each slide that stands out. `records` are of slides that are done."""
    checks = [_faults(run, records), _odd_stains(records)]
    checks += [
        _odd_amounts(records, lambda each: each["tissue_mm2"], 4, "less tissue", ""),
        _odd_amounts(records, lambda each: each["mpp"], 1.1, "finer pixels", "coarser pixels"),
        _odd_amounts(records, lambda each: each["glass"] and sum(each["glass"]), 1.1, "darker glass", "lighter glass"),
        _odd_amounts(records, lambda each: _peak(each, 0), 1.5, "paler haematoxylin", "darker haematoxylin"),
        _odd_amounts(records, lambda each: _peak(each, 1), 1.5, "paler eosin", "darker eosin"),
    ]
    if run.info["encoder"] and len(records) >= _FEWEST_SLIDES:
        checks.append(_odd_features(run, records))
    found = defaultdict[str, list[str]](list)
    for check in checks:
        for record, reason in check:
            found[record["slide_id"]].append(reason)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0])))


def _faults(run: Run, records: list[Record]) -> Flagged:
    originals = find_copies(comparable_fingerprints([(run, record) for record in records]))
    for record in records:
        if original := originals.get(record["slide_id"]):
            yield record, f"a copy of {original}"
        if record["stain_flag"]:
            yield record, f"stain left as it is ({record['stain_flag']})"
        if record["damaged_tiles"]:
            yield record, f"{record['damaged_tiles']} damaged tiles"
        if (record["ink_mm2"] or 0) > _INK_SHARE * (record["tissue_mm2"] or np.inf):
            yield record, f"{record['ink_mm2']:.2g} mm² of pen ink"


def _peak(record: Record, stain: int) -> float | None:
    return record["stain_peaks"][stain] if record["stain_peaks"] and not record["stain_flag"] else None


def _odd_amounts(records: list[Record], amount: Callable[[Record], Any], ratio: float, low: str, high: str) -> Flagged:
    known = [record for record in records if amount(record)]
    for record, excess in _far(known, np.log([amount(record) for record in known]), np.log(ratio)):
        if word := high if excess > 0 else low:
            yield record, f"{word} ({np.exp(excess):.2g} times the median)"


def _odd_stains(records: list[Record]) -> Flagged:
    if fitted := [record for record in records if _peak(record, 0)]:
        stains = np.array([record["stains"] for record in fitted])
        typical = np.median(stains, axis=0)
        cosines = (stains * typical / np.linalg.norm(typical, axis=1, keepdims=True)).sum(axis=2).min(axis=1)
        for record, excess in _far(fitted, np.degrees(np.arccos(cosines.clip(-1, 1))), _STAIN_DEGREES):
            if excess > 0:
                yield record, "an unusual stain colour"


def _odd_features(run: Run, records: list[Record]) -> Flagged:
    def mean_of(record: Record) -> NDArray[np.float32]:
        rows = slice(None, None, -(-record["tiles"] // _SAMPLED_TILES))
        return run.features(record["slide_id"], rows).mean(axis=0, dtype=np.float32)

    means = np.array([mean_of(record) for record in records])
    typical = np.median(means, axis=0)
    distances = np.linalg.norm(means - typical, axis=1) / (np.median(np.linalg.norm(means, axis=1)) or 1)
    for record, excess in _far(records, distances, max(_FEATURE_DISTANCE, 2 * np.median(distances))):
        if excess > 0:
            yield record, "unlike the others to the encoder"


def _far(records: list[Record], values: NDArray[Any], least: float) -> Iterator[tuple[Record, float]]:
    """Those that are far from the median, and by how much."""
    if len(records) >= _FEWEST_SLIDES:
        excess = values - np.median(values)
        limit = max(least, _FAR * _MAD_TO_DEVIATION * np.median(np.abs(excess)))
        yield from ((records[row], excess[row]) for row in np.flatnonzero(np.abs(excess) > limit))
