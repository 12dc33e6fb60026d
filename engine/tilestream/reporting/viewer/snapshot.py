"""A run's records and results at one moment. Reading them takes seconds in a large run, so the pages share them."""

import secrets
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.pixels import RunPixels
from ...runs.results.reader import MANIFEST, result_folders
from ...runs.run import Record, Run
from .outlines import find_annotations
from .results import open_results
from .settings import ViewConfig
from .text import decimals_for, natural_order, printable

_PERCENTAGES = {"blurred_fraction": "Blurred, %", "folded_fraction": "Folded, %", "left_out_fraction": "Left out, %"}
_MEASURES = {
    "tiles": "Tiles",
    "tissue_mm2": "Tissue, mm²",
    **_PERCENTAGES,
    "stain_strength": "Stain strength",
    "slide_mpp": "Scan, µm/px",
}


@dataclass(frozen=True)
class Column:
    """A column of predictions or of quality measures."""

    key: str
    heading: str
    decimals: int | None
    """None for text."""

    @classmethod
    def of(cls, key: str, heading: str, values: list[Any]) -> "Column":
        if key in _PERCENTAGES:
            return cls(key, heading, 1)
        if any(isinstance(value, str) for value in values):
            return cls(key, heading, None)
        if all(isinstance(value, int) for value in values):
            return cls(key, heading, 0)
        return cls(key, heading, decimals_for(values))

    def format(self, value: Any) -> str:
        return value if self.decimals is None else f"{value:z,.{self.decimals}f}"


class Snapshot:
    """Pages and links know a slide by its printable id, which is the key of `records` and `rows`."""

    def __init__(self, config: ViewConfig) -> None:
        self._config, self.run = config, Run(Path(config.run).absolute())
        self.name = printable(self.run.path.resolve().name)
        self.version = secrets.token_hex(4)
        """It is part of the address of every picture, so that a browser never shows an earlier one from its cache."""
        self._slides_changed, self._manifests = self._slides_time(), self._manifest_times()
        self.pixels = RunPixels(self.run, config.slides)
        self.notes: list[str] = []
        self.results = open_results(self.run, self._manifests, self.notes)
        self.annotations = find_annotations(config, self.run, [each.result for each in self.results], self.notes)

        records = sorted(self.run.each_record(), key=lambda record: natural_order(record["slide_id"]))
        self.records: dict[str, Record] = {printable(record["slide_id"]): record for record in records}
        found = {row["slide_id"]: row for row in self.run.rows()}
        self.rows = {
            shown_id: self._row(number, record, found.get(record["slide_id"], record))
            for number, (shown_id, record) in enumerate(self.records.items())
        }
        self.columns = [
            Column.of(key, heading, values)
            for key, heading in (self._add_predictions() | _MEASURES).items()
            if (values := [row[key] for row in self.rows.values() if row.get(key) is not None])
        ]

    def record(self, shown_id: str) -> Record:
        if shown_id not in self.records:
            raise InputError(f"this run has no slide {shown_id!r}")
        return self.records[shown_id]

    def mask_file(self, shown_id: str, suffix: str) -> Path:
        return self.run.path / "masks" / f"{self.record(shown_id)['slide_id']}{suffix}"

    def is_current(self, shown_id: str | None = None) -> bool:
        """Whether the results and the records are unchanged. With an id, only that slide's record is compared."""
        if self._manifest_times() != self._manifests:
            return False
        if shown_id in self.records:
            return self.run.record(self.records[shown_id]["slide_id"]) == self.records[shown_id]
        return self._slides_time() == self._slides_changed

    def _slides_time(self) -> list[int]:
        return [folder.stat().st_mtime_ns for folder in self.run.path.glob("slides")]

    def _manifest_times(self) -> dict[Path, int]:
        # The models that a result is compared with are stored inside it, and may belong to other runs.
        own = list(result_folders(self.run.path))
        folders = [folder for folder in own if set(own).isdisjoint(folder.parents)]
        for other in as_list(self._config.include):
            if not (found := list(result_folders(Path(other)))):
                raise InputError(f"{other} holds no result; give --include an analysis's --out folder")
            folders += found
        return {folder.resolve(): (folder / MANIFEST).stat().st_mtime_ns for folder in folders}

    def _row(self, number: int, record: Record, row: Record) -> dict[str, Any]:
        status, reasons = record["status"], [record["reason"], *row.get("flags", ())]
        if status != "failed" and not self.run.is_whole(record):
            status, reasons = "failed", ["its files in the run are incomplete; embed it again"]
        measures = {key: value for key in _MEASURES if (value := row.get(key)) is not None}
        measures |= {key: round(100 * measures[key], 2) for key in measures.keys() & _PERCENTAGES}
        return measures | {
            "number": number,
            "id": printable(record["slide_id"]),
            "status": status,
            "flags": printable("; ".join(filter(None, reasons))),
            "notes": printable(row["notes"] or ""),
        }

    def _add_predictions(self) -> dict[str, str]:
        """Returns the key and the heading of each new column."""
        headings: dict[str, str] = {}
        for shown in self.results:
            is_repeated = not set(headings.values()).isdisjoint(map(printable, shown.columns))
            for heading, values in shown.columns.items():
                key = f"prediction{len(headings)}"
                headings[key] = printable(f"{heading} ({shown.name})" if is_repeated else heading)
                for slide_id, value in values.items():
                    if (row := self.rows.get(printable(slide_id))) and (isinstance(value, str) or isfinite(value)):
                        row[key] = printable(value) if isinstance(value, str) else value
        return headings
