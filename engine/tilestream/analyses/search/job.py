"""`search`: the tiles most like a given one, by the cosine of their features. Exact, in one pass."""

from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex, slide_name
from ...cohorts.settings import CohortSettings
from ...core.arrays import Indices
from ...core.devices import CPU
from ...core.errors import InputError
from ...runs.pixels import RunPixels
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...slides.reader import WHITE
from ...tiling.settings import RegionSettings
from ..clusters.atlas import readable_tiles
from ..clusters.slides import ClusterInputs
from ..clusters.tables import tile_table
from ..clusters.tiles import TileRows, finite_features
from ..common.figures import save_picture, tile_sheet
from .result import SearchResult
from .settings import SearchConfig, SearchSettings

_SHOWN, _ACROSS, _SIDE = 40, 5, 192


def _search(inputs: ClusterInputs, slide: str, x: int, y: int, out: Path | None, settings: SearchSettings) -> Result:
    pixels, choice = inputs.open()
    # The tile itself may lie outside the cohort and the regions that are searched.
    slide_id, corner, query = _tile_at(Run(inputs.run), slide, x, y)
    slide_ids, patient = choice.slide_ids, choice.patient_of(slide_id)
    if settings.other_patients:
        slide_ids = [
            each for each in slide_ids if each != slide_id and not (patient and choice.patient_of(each) == patient)
        ]
    tiles, out = TileRows(pixels.run, slide_ids, CPU), out or default_output(inputs.run, "search")
    question = {"tables": inputs.tables, "query": {"slide_id": slide_id, "x": corner[0], "y": corner[1]}}
    with write_result(
        out, "search", settings, inputs.cohort, inputs.regions, runs=[pixels.run], question=question
    ) as draft:
        draft.used_slides([slide_id, *slide_ids])
        cosines, numbers = _nearest(tiles, query, settings.count + 1)
        found_ids, coords = tiles.locate(numbers)
        table = tile_table(found_ids, coords, cosine=cosines.astype(np.float64).round(6))
        table = table[(table.slide_id != slide_id) | (coords != corner).any(axis=1)].head(settings.count)
        if table.empty:
            raise InputError(f"{inputs.run} has no other tile to search; check the flags that narrow it")
        draft.table("nearest.csv", table)
        notes = _draw(draft, pixels, [slide_id, *table.slide_id], np.vstack([corner, table[["x", "y"]]]))
        if settings.other_patients and not patient:
            notes.append(f"The patient of {slide_id} is unknown, so only that slide is left out; give --table.")
        draft.facts |= {"query": question["query"], "tiles": len(tiles.rows), "cohort_notes": choice.cohort_notes}
        draft.facts |= {"failed_slides": choice.failed, "notes": notes + choice.notes()}
    return Result(out)


def _draw(draft: Draft, pixels: RunPixels, slide_ids: list[str], coords: Indices) -> list[str]:
    """The first tile is the query. One that cannot be had leaves a gap, so that the others keep their rank."""
    count = min(len(coords), 1 + _SHOWN)
    images, notes = readable_tiles(pixels, slide_ids[:count], coords[:count], _SIDE)
    if 0 in images:
        save_picture(draft.file("query.jpg"), images.pop(0))
    if images:
        ranked = [images.get(rank, np.full((_SIDE, _SIDE, 3), WHITE, np.uint8)) for rank in range(1, count)]
        rows = [ranked[start : start + _ACROSS] for start in range(0, len(ranked), _ACROSS)]
        save_picture(draft.file("nearest.jpg"), tile_sheet(rows))
    return notes


def _tile_at(run: Run, slide: str, x: int, y: int) -> tuple[str, Indices, NDArray[np.float32]]:
    """The tile with this top left, or else the one around this point: its slide, top left and unit features."""
    index = SlideIndex(record["slide_id"] for record in run.each_record())
    named = index.find(slide) or index.find(slide_name(slide)) or [slide]
    if len(named) > 1:
        raise InputError(f"{slide} may be {' or '.join(sorted(named))}; give the whole id")
    coords, side = run.coords(slide_id := named[0]), run.usable_record(slide_id)["tile_side"] or 1
    offsets = np.array([x, y], np.float64) - coords
    if not len(around := np.flatnonzero(((offsets >= 0) & (offsets < side)).all(axis=1))):
        remedy = "give a point on its tissue, in level-0 pixels"
        if len(coords):
            remedy += ", such as x={}, y={}".format(*coords[np.abs(offsets).sum(axis=1).argmin()])
        raise InputError(f"{slide_id} has no tile at x={x}, y={y}; {remedy}")
    distances = np.abs(offsets[around] - side / 2).sum(axis=1)
    row = around[np.where(offsets[around].any(axis=1), distances, -1).argmin()]
    query = finite_features(run, slide_id)[row : row + 1].astype(np.float32)
    faiss.normalize_L2(query)
    return slide_id, coords[row], query


def _nearest(tiles: TileRows, query: NDArray[np.float32], count: int) -> tuple[NDArray[np.float32], Indices]:
    best, start = faiss.ResultHeap(1, count, keep_max=True), 0
    for chunk in tiles.rows.chunks(8 * tiles.rows.width):
        faiss.normalize_L2(rows := chunk.numpy())
        cosines, numbers = faiss.knn(query, rows, min(count, len(rows)), faiss.METRIC_INNER_PRODUCT)
        best.add_result(cosines, numbers + start)
        start += len(rows)
    best.finalize()
    return best.D[best.I >= 0], best.I[best.I >= 0]


def run(config: SearchConfig) -> SearchResult:
    inputs = ClusterInputs(
        config.run, config.table, config.part(CohortSettings), config.part(RegionSettings), config.slides
    )
    return SearchResult(_search(inputs, config.slide, config.x, config.y, config.out, config.part(SearchSettings)).path)
