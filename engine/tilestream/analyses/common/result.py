"""What the result of every analysis offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ...core.arrays import Pixels
from ...runs.results.provenance import find_run
from ...runs.results.reader import Result, kind_of
from ...runs.run import Record, Run, digest_of
from .blocks import Section, Tile
from .rendering import STYLE


class AnalysisResult(Result, ABC):
    """A result folder, read as the analysis that wrote it."""

    @abstractmethod
    def summary(self) -> str:
        """The text that the command prints."""

    @abstractmethod
    def section(self) -> Section:
        """Its part of the report."""

    def section_among(self, results: Sequence[Result]) -> Section:
        """Its part of a report that shows all these results, in this order."""
        return self.section()

    @property
    def failure(self) -> str:
        """A sentence if some slides could not be used, and otherwise ""."""
        return ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    def _repr_html_(self) -> str:
        """Notebooks show the result's section of the report."""
        return f'<style>{STYLE}</style><div class="tilestream">{self.section().to_html()}</div>'

    def _tile(self, image: Path | Pixels, slide_id: str, x: int, y: int, note: str = "") -> Tile:
        """A tile of the result's run, with its physical size if that is still known."""
        record = self._record(slide_id)
        has_scale = record and record["tile_side"] and record["slide_mpp"]
        side_um = record["tile_side"] * record["slide_mpp"] if record and has_scale else None
        return Tile(image, (slide_id, x, y), side_um, note)

    def _record(self, slide_id: str) -> Record | None:
        """The slide's record, unless the run is gone or the slide has other tiles now."""
        if not (record := self._run and self._run.record(slide_id)):
            return None
        digests = [each["slides"].get(slide_id) for each in self.facts.get("runs", ())[:1]]
        return record if digests in ([], [digest_of(record)]) else None

    @cached_property
    def _run(self) -> Run | None:
        if recorded := self.facts.get("runs"):
            return find_run(recorded[0], self.path)
        if self.outdated():
            return None
        # In version 0.3.0, a result that was made from another one has the run of that one.
        sources = [Result(path) for kind in self.facts.get("sources", ()) if kind_of(path := self.source(kind))]
        return next(filter(None, (each._old_run for each in (self, *sources))), None)
