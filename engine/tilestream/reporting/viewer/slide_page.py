"""The page of one slide: its map between the overlays and the tiles, under the controls for its decision."""

import asyncio
from functools import partial

from fastapi import Request
from nicegui import ui

from ...core.errors import InputError
from .links import ViewState
from .overlay_panel import OverlayPanel
from .overlays import tile_at
from .review import Review, Verdict
from .slide_map import SlideMap
from .slide_view import SlideView
from .tile_panel import TilePanel
from .viewed_run import ViewedRun
from .widgets import (
    DECISION_KEYS,
    box,
    button,
    call_script,
    decision_buttons,
    errors_as_notification,
    key_hints,
    message_page,
    notify,
    slide_facts,
)

_HINTS = {
    "A": "accept",
    "R": "reject",
    "X": "clear",
    "C": "comment",
    "U": "undo",
    "N P": "next, previous slide",
    "T": "next top tile",
    "+ -": "zoom",
    "F": "whole slide",
    "Esc": "all slides",
}


async def slide_page(request: Request) -> None:
    viewed, state = ViewedRun.of(request), ViewState.parse(request.query_params)
    try:
        view = await asyncio.to_thread(viewed.open_slide, state.slide)
        verdict = await viewed.review.verdict(view.record["slide_id"])
    except (InputError, OSError) as error:
        return message_page(error, 500 if state.slide in viewed.snapshot.records else 404)
    ui.context.client.on_delete(lambda: viewed.page_closed(view))
    SlidePage(viewed.review, view, state, verdict)


class SlidePage:
    def __init__(self, review: Review, view: SlideView, state: ViewState, verdict: Verdict) -> None:
        self._review, self._view, self._state, self._client = review, view, state, ui.context.client
        ui.page_title(f"{view.id} · {view.snapshot.name}")
        with box("page"):
            self._top_bar()
            with box("main"):
                with box("panel"):
                    self._overlays = OverlayPanel(view, state, lambda: self._map.redraw())
                    ui.label("Slide").classes("heading")
                    slide_facts(view.snapshot, view.id)
                    for note in view.snapshot.notes:
                        ui.label(note).classes("muted small")
                self._map = SlideMap(view, state, self._state_changed, self._clicked)
                with box("panel"):
                    self._tiles = TilePanel(view, state, self._go_to_tile, self._map.focus)
            key_hints(_HINTS)
        self._show_verdict(verdict)
        if state.tile:
            self._select(view.row_of(state.tile))
        ui.on("key", lambda event: self._press(event.args))
        ui.on("comment", lambda event: self._save_comment(event.args))
        ui.on("return", self._read_again)
        call_script("startSlide", view.id)

    def _top_bar(self) -> None:
        with box("top-bar"):
            button("All slides", lambda: self._press("escape"), "table_rows")
            for key, icon, name in (("p", "chevron_left", "Previous slide"), ("n", "chevron_right", "Next slide")):
                button("", partial(self._press, key), icon).props(f'aria-label="{name}" title="{name}"')
            ui.label(self._view.id).classes("title")
            self._status = ui.label()
            ui.space()
            self._comment = ui.input(placeholder="Comment").props("dense outlined").classes("comment")
            decision_buttons(self._press)

    async def _press(self, key: str) -> None:
        tab = self._client.tab_id
        with errors_as_notification():
            if key in DECISION_KEYS:
                verdict = await self._review.decide(tab, self._view.record["slide_id"], DECISION_KEYS[key])
                self._show_verdict(verdict)
                if verdict.status:
                    await self._go_to_neighbour(1)
            elif key == "u":
                self._undone(await self._review.undo(tab))
        if key in ("n", "p"):
            await self._go_to_neighbour(1 if key == "n" else -1)
        elif key in ("t", "T"):
            self._tiles.step_through_top(1 if key == "t" else -1)
        elif key == "f":
            self._map.show_whole()
        elif key == "g":
            self._overlays.grey.value = not self._overlays.grey.value
        elif key == "escape":
            ui.navigate.to("/")
        elif key.isdecimal():
            self._overlays.toggle(int(key))

    async def _save_comment(self, comment: str) -> None:
        with errors_as_notification():
            verdict = await self._review.comment(self._client.tab_id, self._view.record["slide_id"], comment)
            self._show_verdict(verdict)

    async def _read_again(self) -> None:
        """Shows what was decided in other tabs meanwhile. Otherwise a comment that is being typed stays."""
        with errors_as_notification():
            if (verdict := await self._review.verdict(self._view.record["slide_id"])) != self._verdict:
                self._show_verdict(verdict)

    def _undone(self, verdict: Verdict | None) -> None:
        if not verdict:
            notify("There is nothing to undo.")
        elif verdict.shown_id == self._view.id:
            self._show_verdict(verdict)
        else:
            ui.navigate.to(self._state.link_to(verdict.shown_id))

    def _show_verdict(self, verdict: Verdict) -> None:
        self._verdict, cells = verdict, verdict.cells()
        self._status.text, self._comment.value = cells["decision"], cells["comment"]
        self._status.classes(replace=f"badge {cells['decision']}")

    async def _go_to_neighbour(self, step: int) -> None:
        """The browser knows the table's order. A slide that was opened from a link may not be in it."""
        order = await call_script("neighbours", self._view.id)
        if order is None:
            ids = [None, *self._view.snapshot.rows, None]
            order = ids[ids.index(self._view.id) - 1 :][:3]
        if (shown_id := order[1 + step]) is None:
            notify(f"This is the {'last' if step > 0 else 'first'} slide in the table.")
        else:
            ui.navigate.to(self._state.link_to(shown_id))

    def _clicked(self, x: float, y: float) -> None:
        self._select(tile_at(self._view.grid, x, y))

    def _go_to_tile(self, row: int) -> None:
        self._select(row)
        if self._state.tile:
            self._map.show_tile(self._state.tile)

    def _select(self, row: int | None) -> None:
        self._state.tile = None if row is None else tuple(self._view.coords[row].tolist())
        self._tiles.select(row)
        self._map.redraw()

    def _state_changed(self) -> None:
        self._tiles.follow_overlays()
        ui.navigate.history.replace(self._state.link())
