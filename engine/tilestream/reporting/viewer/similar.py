"""Searches the cohort for the tiles most similar to one tile, a few slides at a time."""

from collections.abc import Iterator

import pandas as pd

from ...analyses.common.run_tiles import TileNumbering, finite_features
from ...analyses.search.job import nearest_tiles
from ...analyses.search.result import Query
from .slide_view import SlideView

_SLIDES_PER_STEP, _VALUES_PER_STEP = 64, 1 << 27


def similar_tiles(view: SlideView, row: int, count: int, other_slides: bool) -> Iterator[tuple[float, pd.DataFrame]]:
    """After each step, yields the fraction of the slides that were searched, and the best tiles so far."""
    snapshot, slide_id = view.snapshot, view.record["slide_id"]
    run, (x, y) = snapshot.run, view.coords[row].tolist()
    features = finite_features(run, slide_id, 1, slice(row, row + 1))
    left_out = run.rejected().keys() | ({slide_id} if other_slides else set())
    done = (record for shown_id, record in snapshot.records.items() if snapshot.rows[shown_id]["status"] == "done")
    records = [record for record in done if record["slide_id"] not in left_out]

    best: list[pd.DataFrame] = []
    slide_ids, values = [], 0
    for number, record in enumerate(records, 1):
        slide_ids.append(record["slide_id"])
        values += record["tiles"] * features.shape[1]
        if len(slide_ids) == _SLIDES_PER_STEP or values >= _VALUES_PER_STEP or number == len(records):
            found = nearest_tiles(TileNumbering(run, slide_ids), features, Query(slide_id=slide_id, x=x, y=y), count)
            best = [pd.concat([*best, found]).sort_values("cosine", ascending=False, kind="stable").head(count)]
            slide_ids, values = [], 0
            yield number / len(records), best[0]
