"""The result of `search`."""

from typing import NotRequired, TypedDict, cast

import pandas as pd

from ...core.terminal import format_table
from ..common.blocks import Block, Caution, Collapsed, Picture, Section, TableBlock, Text
from ..common.result import AnalysisResult

SHEET_COLUMNS = 5
"""The number of tiles in a row of nearest.jpg."""

_ROWS_IN_SUMMARY, _ROWS_IN_REPORT = 50, 100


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
        facts, rows = self._facts, list(self.nearest.head(_ROWS_IN_REPORT).itertuples(index=False))
        text = (
            f"Of {facts['slides']:,} slides, these have the vectors most similar to that of {self.query['slide_id']}. "
            f"The vectors were pooled by {facts['method']}."
        )
        table = TableBlock(
            ["Slide", "Patient", "Similarity (1 is identical)"], [(*row[:2], f"{row[2]:.4f}") for row in rows]
        )
        return Section("Similar slides", [Text(text), *map(Caution, facts["notes"]), table])

    def _tile_section(self) -> Section:
        query = f"{self.query['slide_id']} at x={self.query['x']}, y={self.query['y']}"
        blocks: list[Block] = [
            Text(f"Of {self._facts['tiles']:,} tiles, these have the features most similar to the tile of {query}.")
        ]
        blocks += map(Caution, self._facts["notes"])
        if (path := self.path / "query.jpg").exists():
            blocks.append(Picture(path, query, 140))
        if (path := self.path / "nearest.jpg").exists():
            blocks.append(Picture(path, "The tiles are in order of similarity, row by row.", 700))
        rows = list(self.nearest.head(_ROWS_IN_REPORT).itertuples(index=False))
        table = TableBlock(["Slide", "x", "y", "Similarity (1 is identical)"], rows)
        blocks.append(Collapsed("Their positions", [table]))
        return Section("Similar tiles", blocks)
