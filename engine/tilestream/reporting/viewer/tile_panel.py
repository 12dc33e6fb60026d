"""A slide's top tiles, and the selected tile with its values and its most similar tiles."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from nicegui import background_tasks, ui

from ...core.errors import InputError
from .links import ViewState, address
from .overlays import TileOverlay
from .similar import similar_tiles
from .slide_view import SlideView
from .text import printable
from .widgets import box, facts, picture

_TOP_TILES, _SIMILAR_TILES = 8, 9
_SECONDS_BETWEEN_UPDATES = 2


class TilePanel:
    def __init__(
        self, view: SlideView, state: ViewState, go_to: Callable[[int], Any], focus_map: Callable[[], Any]
    ) -> None:
        """`go_to` selects the tile of a row, and moves the map there."""
        self._view, self._state, self._go_to = view, state, go_to
        self._row: int | None = None
        self._search: asyncio.Task[None] | None = None
        self._links: dict[ui.link, tuple[str, tuple[int, int]]] = {}
        self._top_rows: list[int] = []
        ranked = {key: each for key, each in view.overlays.items() if isinstance(each, TileOverlay) and each.ranking}
        self._choice: ui.select | None = None
        self._shown_ranking: str | None = None
        if ranked:
            ui.label("Top tiles").classes("heading")
            first = next((key for key in ranked if key != "focus"), "focus")
            choice = self._choice = ui.select({key: each.ranking for key, each in ranked.items()}, value=first)
            choice.props("dense outlined options-dense").on("popup-hide", focus_map)
            choice.on_value_change(lambda: self._show_top(ranked[choice.value]))
            self._top = box("tiles top-tiles")
            self._show_top(ranked[choice.value])
            self.follow_overlays()
        ui.label("Selected tile").classes("heading")
        with box("tile-values") as self._values:
            ui.label("Click a tile to see its values and its most similar tiles.").classes("muted")
        with box("similar") as self._similar:
            ui.label("Most similar tiles").classes("heading")
            self._other_slides = ui.checkbox("Only on other slides", on_change=self._start_search).props("dense")
            self._progress = ui.label().classes("muted small")
            self._found = box("tiles similar-tiles")
        self._similar.visible = False
        ui.context.client.on_delete(self._stop_search)

    def step_through_top(self, step: int) -> None:
        if rows := self._top_rows:
            rank = rows.index(self._row) + step if self._row in rows else min(step, 0)
            self._go_to(rows[rank % len(rows)])

    def select(self, row: int | None) -> None:
        view, self._row = self._view, row
        with self._values.clear():
            if row is None:
                ui.label("There is no tile at this point.").classes("muted")
            else:
                x, y = view.coords[row].tolist()
                centre = x + view.side / 2, y + view.side / 2
                values = [
                    (each.title, each.value_at(row) if isinstance(each, TileOverlay) else each.names_at(*centre))
                    for key, each in view.overlays.items()
                    if key not in ("tissue", "tiles")
                ]
                if view.pyramid:
                    self._picture(view.id, x, y)
                facts([("x", str(x)), ("y", str(y)), *values])
        self._similar.visible = row is not None and bool(view.snapshot.run.info["encoder"])
        self._start_search()

    def follow_overlays(self) -> None:
        """The top tiles are those of the overlay that was last switched on, and a similar tile opens with it."""
        if choice := self._choice:
            shown = next((key for key in self._state.overlays if key in choice.options), None)
            if shown and shown != self._shown_ranking:
                choice.value = shown
            self._shown_ranking = shown
        for link, (shown_id, corner) in self._links.items():
            link.props["href"] = self._state.link_to(shown_id, corner)

    def _show_top(self, overlay: TileOverlay) -> None:
        self._top_rows = overlay.top_rows(_TOP_TILES).tolist()
        with self._top.clear():
            for row in self._top_rows:
                with ui.element("button").classes("tile").on("click", partial(self._go_to, row), []):
                    if self._view.pyramid:
                        self._picture(self._view.id, *self._view.coords[row].tolist())
                    ui.label(overlay.value_at(row))

    def _picture(self, shown_id: str, x: int, y: int) -> None:
        picture(address("/tile", id=shown_id, x=x, y=y, v=self._view.snapshot.version), f"The tile of {shown_id}")

    def _stop_search(self) -> None:
        if self._search:
            self._search.cancel()

    def _start_search(self) -> None:
        self._stop_search()
        self._found.clear()
        self._links.clear()
        if self._row is not None and self._similar.visible:
            self._search = background_tasks.create(self._find_similar(self._row), name="similar tiles")

    async def _find_similar(self, row: int) -> None:
        steps = similar_tiles(self._view, row, _SIMILAR_TILES, bool(self._other_slides.value))
        self._progress.text, shown_at = "Searching…", time.monotonic()
        try:
            while step := await asyncio.to_thread(next, steps, None):
                searched, best = step
                self._progress.text = f"Searched {searched:.0%} of the slides…"
                if searched == 1 or time.monotonic() > shown_at + _SECONDS_BETWEEN_UPDATES:
                    self._show_similar(best)
                    shown_at = time.monotonic()
            self._progress.text = "Cosine similarity, without rejected slides." if self._links else "There is none."
        except (InputError, OSError) as error:
            self._progress.text = printable(f"The search stopped: {error}.")

    def _show_similar(self, best: pd.DataFrame) -> None:
        self._links.clear()
        with self._found.clear():
            for tile in best.itertuples():
                shown_id, corner = printable(tile.slide_id), (int(tile.x), int(tile.y))
                with ui.link(target=self._state.link_to(shown_id, corner)).classes("tile") as link:
                    self._picture(shown_id, *corner)
                    ui.label(shown_id)
                    ui.label(f"{tile.cosine:.3f}").classes("muted")
                link.props["title"] = shown_id
                self._links[link] = shown_id, corner
