"""A tile, and those most like it."""

from ...core.terminal import format_table
from ...runs.results.reader import Result
from ..common.blocks import Caution, Collapsed, Picture, Section, TableBlock, Text
from ..common.result import AnalysisResult

_MOST_ROWS = 100


def section(result: Result) -> Section:
    nearest = result.table("nearest.csv").head(_MOST_ROWS)
    query = "{slide_id} at x={x}, y={y}".format(**result.facts["query"])
    pictures = [
        Picture(result.path / name, caption, width)
        for name, caption, width in (("query.jpg", query, 140), ("nearest.jpg", "The most alike first, by rows.", 700))
        if name in result.facts["files"]
    ]
    table = TableBlock(["Slide", "x", "y", "Similarity (1 is identical)"], list(nearest.itertuples(index=False)))
    text = Text(f"Of {result.facts['tiles']:,} tiles, the encoder finds these most like that of {query}.")
    return Section(
        "Similar tiles", [text, *map(Caution, result.facts["notes"]), *pictures, Collapsed("Where they are", [table])]
    )


class SearchResult(AnalysisResult):
    def summary(self) -> str:
        notes = [*self.facts["cohort_notes"], *(f"note: {note}" for note in self.facts["notes"])]
        nearest = self.table("nearest.csv")
        table = format_table(nearest.head(50).round(4).to_dict("records"))
        return "\n".join(
            [table, *notes, f"the nearest {len(nearest):,} of {self.facts['tiles']:,} tiles; see {self.path}"]
        )

    def section(self) -> Section:
        return section(self)

    @property
    def failure(self) -> str:
        failed = self.facts["failed_slides"]
        return f"{failed} slides failed; see {self.path}" if failed else ""
