"""Finds the tiles or slides whose features have the highest cosine similarity to a given one's, in one exact pass."""

from dataclasses import asdict
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ...cohorts.ids import SlideIndex, slide_name
from ...cohorts.settings import CohortSettings
from ...core.arrays import Indices
from ...core.errors import InputError, SlideError
from ...core.prefetch import prefetch
from ...core.user_code import code_identity, is_reference
from ...runs.pixels import RunPixels
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run, open_run
from ...runs.stored_vectors import vectors_by_slide
from ...slides.reader import WHITE
from ...tiling.settings import RegionSettings
from ..common.figures import save_picture, shown_tile_size, tile_sheet
from ..common.neighbours import NeighbourSearch
from ..common.run_tiles import (
    SLIDES_AT_ONCE,
    TileNumbering,
    UsableSlides,
    finite_features,
    read_available_tiles,
    tile_table,
)
from .result import SHEET_COLUMNS, Query, SearchFacts, SearchResult
from .settings import SearchConfig, SearchSettings

_MAX_SHOWN = 40
_VALUES_PER_CHUNK = 1 << 22


def run(config: SearchConfig) -> SearchResult:
    cohort, regions, whole_run = config.part(CohortSettings), config.part(RegionSettings), open_run(config.run)
    selected = whole_run.select(**asdict(regions))
    slides = UsableSlides(selected, config.table, cohort)

    # The query may lie outside the cohort, and a tile may also lie outside the regions that are searched.
    slide_id = _find_slide(whole_run, config.slide)
    query, point = Query(slide_id=slide_id), None if config.x is None or config.y is None else (config.x, config.y)
    question: dict[str, object] = {"tables": config.table, "query": query}
    if point:
        row, corner = _find_tile(whole_run, slide_id, *point)
        query["x"], query["y"] = corner.tolist()
    else:
        question["method"] = code_identity(config.method) if is_reference(config.method) else config.method

    searched, patient = slides.slide_ids, slides.patient_of(slide_id)
    if config.other_patients or not point:
        searched = [each for each in searched if each != slide_id]
    if config.other_patients and patient:
        searched = [each for each in searched if slides.patient_of(each) != patient]
    tiles = TileNumbering(selected, searched)

    out = Path(config.out or default_output(selected.path, "search"))
    settings = config.part(SearchSettings), cohort, regions
    with write_result(out, "search", *settings, runs=[selected], question=question) as draft:
        draft.used_slides([slide_id, *searched])
        errors: list[SlideError] = []
        if point:
            features = finite_features(whole_run, slide_id, 1, slice(row, row + 1))
            table = nearest_tiles(tiles, features, query, config.count)
        else:
            table, errors = _nearest_slides(selected, config.method, slide_id, searched)
            table = table.head(config.count)
            table.insert(1, "patient_id", [slides.patient_of(each) for each in table.slide_id])
            draft.facts |= {"slides": len(searched) - len(errors), "method": question["method"]}
        if table.empty and errors:
            raise errors[0]
        if table.empty:
            kind = "tile" if point else "slide"
            raise InputError(f"{selected.path} has no other {kind} to search; check the options that narrow the search")
        draft.table("nearest.csv", table)
        notes = [f"Left out: {len(errors):,} of the slides. For example, {errors[0]}."] if errors else []
        if point:
            corners = np.vstack([corner, table[["x", "y"]]])
            notes = _draw(draft, RunPixels(selected, config.slides), [slide_id, *table.slide_id], corners)
        if slide_id in selected.to_leave_out():
            notes.append(
                f"The query slide, {slide_id}, is rejected, so it was not among the slides that were searched."
            )
        if config.other_patients and not patient:
            notes.append(f"The patient of {slide_id} is unknown, so only that slide is left out; give --table.")
        draft.facts |= SearchFacts(
            query=query,
            tiles=int(tiles.counts.sum()),
            cohort_notes=slides.cohort_notes,
            failed_slides=slides.failed + len(errors),
            notes=notes + slides.notes(),
        )
    return SearchResult(out)


def _find_slide(run: Run, name: str) -> str:
    index = SlideIndex(record["slide_id"] for record in run.each_record())
    matches = index.find(name) or index.find(slide_name(name)) or [name]
    if len(matches) > 1:
        raise InputError(f"{name} may be {' or '.join(sorted(matches))}; give the whole id")
    return matches[0]


def _find_tile(run: Run, slide_id: str, x: int, y: int) -> tuple[int, Indices]:
    """Returns the row and the corner of the tile with this top left, or else of the tile most centred on the point."""
    coords, side = run.coords(slide_id), run.usable_record(slide_id)["tile_side"] or 1
    offsets = np.array([x, y], np.float64) - coords
    covering = np.flatnonzero(((offsets >= 0) & (offsets < side)).all(axis=1))
    if not len(covering):
        remedy = "give a point on its tissue, in level-0 pixels"
        if len(coords):
            nearest_x, nearest_y = coords[np.abs(offsets).sum(axis=1).argmin()]
            remedy += f", such as x={nearest_x}, y={nearest_y}"
        raise InputError(f"{slide_id} has no tile at x={x}, y={y}; {remedy}")
    distances = np.abs(offsets[covering] - side / 2).sum(axis=1)
    distances[~offsets[covering].any(axis=1)] = -1
    row = int(covering[distances.argmin()])
    return row, coords[row]


def _nearest_slides(run: Run, method: str, slide_id: str, searched: list[str]) -> tuple[pd.DataFrame, list[SlideError]]:
    """Returns the slides in order of similarity, and the error of each slide that has no vector."""
    outcomes = vectors_by_slide(run, method, [slide_id, *searched])[1]
    if isinstance(query := outcomes.pop(slide_id), SlideError):
        raise query
    found = {name: each for name, each in outcomes.items() if not isinstance(each, SlideError)}
    vectors = np.array([query, *found.values()], np.float64)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=np.finfo(np.float64).tiny)
    table = pd.DataFrame({"slide_id": list(found), "cosine": units[1:] @ units[0]})
    errors = [each for each in outcomes.values() if isinstance(each, SlideError)]
    return table.sort_values("cosine", ascending=False, kind="stable").round(6), errors


def nearest_tiles(tiles: TileNumbering, features: NDArray[np.float16], query: Query, count: int) -> pd.DataFrame:
    cosines, indices = _nearest(tiles, features, count + 1)
    table = tile_table(*tiles.locate(indices), cosine=cosines.astype(np.float64).round(6))
    is_query = (table.slide_id == query["slide_id"]) & (table.x == query["x"]) & (table.y == query["y"])
    return table[~is_query].head(count)


def _nearest(tiles: TileNumbering, query: NDArray[np.float16], count: int) -> tuple[NDArray[np.float32], Indices]:
    """Returns the highest cosines in descending order, and the indices of their tiles."""

    def read(_: int, chunk: tuple[int, int]) -> NDArray[np.float16]:
        number, first = chunk
        size = min(chunk_rows, tiles.counts[number] - first)
        is_last = first + size == tiles.counts[number]  # Reading to the end shows whether the slide has grown.
        return finite_features(
            tiles.run, tiles.slide_ids[number], size, slice(first, None if is_last else first + size)
        )

    search, best = NeighbourSearch(count, faiss.METRIC_INNER_PRODUCT), faiss.ResultHeap(1, count, keep_max=True)
    unit_query, chunk_rows, start = _normalised(query), max(1, _VALUES_PER_CHUNK // query.shape[1]), 0
    chunks = ((number, first) for number, size in enumerate(tiles.counts) for first in range(0, size, chunk_rows))
    for features in prefetch(read, chunks, SLIDES_AT_ONCE):
        cosines, indices = search(unit_query, _normalised(features))
        best.add_result(cosines, start + indices)
        start += len(features)
    best.finalize()
    return best.D[best.I >= 0], best.I[best.I >= 0]


def _normalised(features: NDArray[np.float16]) -> NDArray[np.float32]:
    rows = torch.from_numpy(features).float().numpy()  # PyTorch converts float16 faster than NumPy does.
    faiss.normalize_L2(rows)
    return rows


def _draw(draft: Draft, pixels: RunPixels, slide_ids: list[str], coords: Indices) -> list[str]:
    """The first tile is the query. A tile that cannot be read leaves a gap, so that the others keep their positions."""
    count, size = min(len(coords), 1 + _MAX_SHOWN), shown_tile_size(pixels.run)
    images, notes = read_available_tiles(pixels, slide_ids[:count], coords[:count], size)
    if 0 in images:
        save_picture(draft.file("query.jpg"), images.pop(0))
    if images:
        blank = np.full((size, size, 3), WHITE, np.uint8)
        ranked = [images.get(rank, blank) for rank in range(1, count)]
        rows = [ranked[start : start + SHEET_COLUMNS] for start in range(0, len(ranked), SHEET_COLUMNS)]
        save_picture(draft.file("nearest.jpg"), tile_sheet(rows))
    return notes
