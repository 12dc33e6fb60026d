"""The table of all slides, beside the mask and the measures of the slide in the current row."""

import asyncio
import json
from collections import Counter
from typing import Any

from fastapi import Request
from nicegui import events, ui

from ...core.errors import InputError
from ...core.notation import counted
from .links import ViewState, address
from .review import UNDECIDED, Verdict
from .snapshot import Column, Snapshot
from .viewed_run import ViewedRun
from .widgets import (
    DECISION_KEYS,
    box,
    call_script,
    decision_buttons,
    errors_as_notification,
    key_hints,
    message_page,
    notify,
    picture,
    slide_facts,
)

_HINTS = {"↑ ↓": "move", "Enter": "open", "A": "accept", "R": "reject", "X": "clear", "C": "comment", "U": "undo"}
_SUBSETS: dict[str, dict[str, Any]] = {
    "all": {},
    "empty": {"status": {"type": "equals", "filter": "empty"}},
    "failed": {"status": {"type": "equals", "filter": "failed"}},
    "flagged": {"status": {"type": "equals", "filter": "done"}, "flags": {"type": "notBlank"}},
    **{name: {"decision": {"type": "equals", "filter": name}} for name in ("undecided", "accepted", "rejected")},
}
"""The counts above the table, each with the filter that a click on it sets."""
# Registering only the parts of AG Grid that are used makes the page open sooner.
_GRID_MODULES = [
    f"{name}Module"
    for name in (
        *("CellStyle", "ClientSideRowModel", "ClientSideRowModelApi", "ColumnApi", "EventApi", "GridState"),
        *("NumberFilter", "RowApi", "RowSelection", "ScrollApi", "TextEditor", "TextFilter", "Tooltip"),
    )
]


async def cohort_page(request: Request) -> None:
    viewed = ViewedRun.of(request)
    try:
        snapshot = await asyncio.to_thread(viewed.refresh)
        verdicts = await viewed.review.all_verdicts()
    except (InputError, OSError) as error:
        return message_page(error, 500)
    CohortPage(viewed, snapshot, verdicts)


class CohortPage:
    def __init__(self, viewed: ViewedRun, snapshot: Snapshot, verdicts: dict[str, Verdict]) -> None:
        self._review, self._snapshot, self._verdicts = viewed.review, snapshot, verdicts
        ui.page_title(f"{snapshot.name} · tilestream")
        # The rows are fetched while the page loads. As elements of the page, 10,000 of them would take seconds.
        ui.add_head_html("<script>viewer.fetchRows()</script>")
        with box("page"):
            with box("top-bar"):
                ui.label(snapshot.name).classes("title")
                with box("counts"):
                    self._counts = {name: self._count_button(name) for name in _SUBSETS}
                ui.space()
                self._notes()
            with box("main"):
                ui.aggrid(_grid_options(snapshot), auto_size_columns=False, modules=_GRID_MODULES)
                self._preview = box("panel preview")
            key_hints(_HINTS)
        self._count()
        ui.on("row", lambda event: self._show(event.args))
        ui.on("key", self._press)
        ui.on("comment", self._comment)
        ui.on("return", self._read_again)

    def _count_button(self, name: str) -> ui.button:
        button = ui.button(color=None, on_click=lambda: call_script("filterTable", _SUBSETS[name]))
        return button.props('flat dense no-caps title="Show these slides"')

    def _notes(self) -> None:
        if notes := self._snapshot.notes:
            label = f"{counted(len(notes), 'note')} on the results"
            opener = ui.button(label, icon="warning_amber", color="orange-10").props("flat dense no-caps")
            with opener, ui.menu(), box("notes"):
                for note in notes:
                    ui.label(note)

    def _count(self) -> None:
        rows, records = self._snapshot.rows.values(), self._snapshot.records.values()
        counts: Counter[str] = Counter(row["status"] for row in rows)
        counts["flagged"] = sum(row["status"] == "done" and bool(row["flags"]) for row in rows)
        counts.update(self._verdicts.get(record["slide_id"], UNDECIDED).status or "undecided" for record in records)
        for name, button in self._counts.items():
            button.text = counted(len(rows), "slide") if name == "all" else f"{counts[name]:,} {name}"
            button.visible = bool(counts[name]) or name not in ("empty", "failed", "flagged")

    def _show(self, shown_id: str) -> None:
        with self._preview.clear():
            link = ViewState(shown_id).link()
            ui.link(shown_id, link).classes("title")
            with ui.link(target=link).classes("mask"):
                picture(address("/mask", id=shown_id, v=self._snapshot.version), "The slide's mask")
                ui.label("This slide has no picture of its mask.").classes("muted")
            ui.label("Green: tissue. Orange: pen ink. Blue: tiles. Grey: left out.").classes("muted small")
            decision_buttons(lambda key: call_script("pressInTable", key))
            slide_facts(self._snapshot, shown_id)

    async def _press(self, event: events.GenericEventArguments) -> None:
        key, shown_id = event.args
        tab = event.client.tab_id
        with errors_as_notification():
            if key in DECISION_KEYS:
                slide_id = self._snapshot.record(shown_id)["slide_id"]
                self._update(await self._review.decide(tab, slide_id, DECISION_KEYS[key]))
            elif verdict := await self._review.undo(tab):
                self._update(verdict, focus=True)
            else:
                notify("There is nothing to undo.")

    async def _comment(self, event: events.GenericEventArguments) -> None:
        shown_id, comment = event.args
        with errors_as_notification():
            slide_id = self._snapshot.record(shown_id)["slide_id"]
            self._update(await self._review.comment(event.client.tab_id, slide_id, comment))

    async def _read_again(self) -> None:
        """Shows what was decided in other tabs meanwhile."""
        with errors_as_notification():
            stored = await self._review.all_verdicts()
            now = {slide_id: Verdict(slide_id) for slide_id in self._verdicts} | stored
            self._update(*(each for slide_id, each in now.items() if each != self._verdicts.get(slide_id)))

    def _update(self, *verdicts: Verdict, focus: bool = False) -> None:
        """A row changes only after its decision has been saved."""
        self._verdicts |= {each.slide_id: each for each in verdicts}
        call_script("updateRows", [[each.shown_id, each.cells()] for each in verdicts], focus)
        self._count()


def _grid_options(snapshot: Snapshot) -> dict[str, Any]:
    mask = {"colId": "mask", "headerName": "Mask", "width": 84, "sortable": False, "filter": False, "pinned": "left"}
    slide = {"field": "id", "headerName": "Slide", "width": _width_for(max(map(len, snapshot.rows), default=0))}
    slide |= {"pinned": "left", ":comparator": "(a, b, first, second) => first.data.number - second.data.number"}
    marked = {":cellClassRules": "viewer.statusClasses"}
    columns = [
        mask | {":cellRenderer": f"cell => viewer.thumbnail(cell.data.id, {json.dumps(snapshot.version)})"},
        slide | {":cellRenderer": "cell => viewer.slideLink(cell.value)", "tooltipField": "id"},
        {"field": "decision", "width": 108} | marked,
        {"field": "comment", "width": 150, "editable": True, "tooltipField": "comment"},
        {"field": "status", "width": 96} | marked,
        {
            "field": "flags",
            "width": 190,
            "tooltipField": "flags",
            "cellClass": "flags",
            "sortingOrder": ["desc", "asc", None],
        },
        *map(_column, snapshot.columns),
        {"field": "notes", "width": 260, "tooltipField": "notes"},
    ]
    return {
        "columnDefs": columns,
        "defaultColDef": {
            "filter": "agTextColumnFilter",
            "filterParams": {"debounceMs": 150},
            "floatingFilter": True,
            "cellDataType": False,
            "wrapHeaderText": True,
        },
        "rowHeight": 60,
        "headerHeight": 48,
        "floatingFiltersHeight": 40,
        "rowBuffer": 4,
        "animateRows": False,
        "readOnlyEdit": True,
        "stopEditingWhenCellsLoseFocus": True,
        "enableBrowserTooltips": True,
        "rowSelection": {"mode": "singleRow", "checkboxes": False},
        ":initialState": "viewer.stored('table')",
        ":getRowId": "row => viewer.rowId(row.data.id)",
        ":onGridReady": "grid => viewer.startTable(grid.api)",
    }


def _column(column: Column) -> dict[str, Any]:
    definition: dict[str, Any] = {"field": column.key, "headerName": column.heading, "width": 112}
    if column.decimals is not None:
        definition |= {"filter": "agNumberColumnFilter", "filterParams": {"defaultOption": "greaterThan"}}
        definition |= {"floatingFilterComponentParams": {"filterPlaceholder": "above"}}
        definition |= {"cellClass": "number", ":valueFormatter": f"cell => cell.value?.toFixed({column.decimals})"}
    return definition


def _width_for(characters: int) -> int:
    return min(max(110, 28 + 8 * characters), 340)
