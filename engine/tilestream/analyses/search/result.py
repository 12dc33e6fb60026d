"""The result of `search`."""

from typing import NotRequired, TypedDict, cast

import pandas as pd

from ...core.notation import counted
from ...core.terminal import format_table
from ..common.blocks import (
    Collapsed,
    Section,
    TableBlock,
    Tiles,
    cautions,
)
from ..common.figures import is_blank, read_sheet
from ..common.result import AnalysisResult

SHEET_COLUMNS = 5
"""The number of tiles in a row of nearest.jpg."""

_ROWS_IN_SUMMARY, _EXPANDED_TILES = 50, 7


class Query(TypedDict):
    """A slide, or with `x` and `y` a tile."""

    slide_id: str
    x: NotRequired[int]
    y: NotRequired[int]


class SearchFacts(TypedDict):
    """What `search` adds to the manifest."""

    query: Query
    tiles: int
    slides: NotRequired[int]
    method: NotRequired[str]
    failed_slides: int
    notes: list[str]
    cohort_notes: NotRequired[list[str]]


class SearchResult(AnalysisResult):
    """The tiles that are most similar to one tile, or the slides that are most similar to one slide."""

    @property
    def query(self) -> Query:
        """The `slide_id` that was searched for, and for a tile the `x` and `y` of its top left."""
        return self._facts["query"]

    @property
    def nearest(self) -> pd.DataFrame:
        """The `slide_id` and `cosine` of each match, with a tile's `x` and `y` or a slide's `patient_id`, in order."""
        return self.table("nearest.csv")

    @property
    def failure(self) -> str:
        failed = self._facts["failed_slides"]
        return f"{failed} of the slides could not be read, and were not searched" if failed else ""

    @property
    def _facts(self) -> SearchFacts:
        return cast(SearchFacts, self.facts)

    def summary(self) -> str:
        facts, nearest = self._facts, self.nearest
        searched = f"{facts['slides']:,} slides" if "slides" in facts else f"{facts['tiles']:,} tiles"
        lines = [
            format_table(nearest.head(_ROWS_IN_SUMMARY).round(4).to_dict("records")),
            *facts.get("cohort_notes", []),
            *(f"note: {note}" for note in facts["notes"]),
            f"the nearest {len(nearest):,} of {searched}; see {self.path}",
        ]
        return "\n".join(lines)

    def section(self) -> Section:
        return self._tile_section() if "x" in self.query else self._slide_section()

    def _slide_section(self) -> Section:
        facts, rows = self._facts, list(self.nearest.itertuples(index=False))
        finding = (
            f"Of {counted(facts['slides'], 'slide')}, {rows[0].slide_id} is the most similar to "
            f"{self.query['slide_id']}, with a cosine similarity of {rows[0].cosine:.3f}."
        )
        header, cells = (
            ["Slide", "Patient", "Similarity (1 is identical)"],
            [(*row[:2], f"{row[2]:.4f}") for row in rows],
        )
        table = TableBlock(header, cells, f"The slides' vectors were pooled by {facts['method']}.")
        return Section("Similar slides", finding, [*cautions(facts["notes"]), table])

    def _tile_section(self) -> Section:
        query, nearest, files = self.query, self.nearest, self.facts["files"]
        finding = (
            f"Of {counted(self._facts['tiles'], 'tile')}, the {len(nearest):,} most similar to that of "
            f"{query['slide_id']} at x={query['x']}, y={query['y']} "
            f"lie on {counted(nearest.slide_id.nunique(), 'slide')}."
        )
        searched, matches = [], []
        if "query.jpg" in files:
            searched = [self._tile(self.path / "query.jpg", query["slide_id"], query["x"], query["y"], "the query")]
        if "nearest.jpg" in files:
            sheet = read_sheet(self.path / "nearest.jpg", columns=min(SHEET_COLUMNS, len(nearest)))
            pairs = zip((image for row in sheet for image in row), nearest.itertuples(), strict=False)
            matches = [
                self._tile(image, row.slide_id, row.x, row.y, f"similarity {row.cosine:.3f}")
                for image, row in pairs
                if not is_blank(image)
            ]
        blocks = cautions(self._facts["notes"])
        if first := searched + matches[:_EXPANDED_TILES]:
            blocks.append(Tiles(first, "The tiles are in order of cosine similarity, where 1 is identical."))
        table = TableBlock(["Slide", "x", "y", "Similarity"], list(nearest.itertuples(index=False)))
        rest = [Tiles(matches[_EXPANDED_TILES:])] if matches[_EXPANDED_TILES:] else []
        return Section("Similar tiles", finding, [*blocks, Collapsed("More tiles, and all positions", [*rest, table])])
