"""The parts that both pages have."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nicegui import ui

from ...core.errors import InputError
from ...runs.decisions import Status
from .snapshot import Snapshot
from .text import printable

DECISION_KEYS: dict[str, Status | None] = {"a": "accepted", "r": "rejected", "x": None}


def box(classes: str) -> ui.element:
    return ui.element("div").classes(classes)


def picture(source: str, description: str) -> ui.element:
    image = ui.element("img")
    image.props.update(src=source, alt=description)
    return image


def call_script(function: str, *arguments: Any) -> Any:
    """Call a function of viewer.js. The arguments are passed as JSON, so text never becomes code."""
    return ui.run_javascript(f"viewer.{function}(...{json.dumps(arguments)})", timeout=30)


def button(text: str, action: Callable[[], Any], icon: str | None = None, colour: str = "primary") -> ui.button:
    return ui.button(text, on_click=action, icon=icon, color=colour).props("outline dense no-caps")


def decision_buttons(press: Callable[[str], Any]) -> None:
    with box("buttons"):
        button("Accept", lambda: press("a"), "check", "positive")
        button("Reject", lambda: press("r"), "close", "negative")
        button("Undo", lambda: press("u"), "undo", "grey-8")


def key_hints(hints: Mapping[str, str]) -> None:
    with box("key-hints"):
        for keys, meaning in hints.items():
            with ui.element("span"):
                for key in keys.split():
                    ui.label(key).classes("key")
                ui.label(meaning)


def facts(pairs: Iterable[tuple[str, str]]) -> None:
    with box("facts"):
        for name, value in pairs:
            ui.label(name).classes("muted")
            ui.label(value)


def slide_facts(snapshot: Snapshot, shown_id: str) -> None:
    row = snapshot.rows[shown_id]
    if row["flags"]:
        ui.label(row["flags"]).classes("warning")
    known = (column for column in snapshot.columns if row.get(column.key) is not None)
    facts([("Status", row["status"]), *((column.heading, column.format(row[column.key])) for column in known)])
    if row["notes"]:
        ui.label(row["notes"]).classes("muted")


def message_page(error: Exception, status: int) -> None:
    ui.context.client.status_code = status
    with box("message-page"):
        ui.label(printable(f"This page cannot be shown: {error}."))
        ui.link("All slides", "/")


def notify(text: str) -> None:
    ui.notify(text, position="top", timeout=2000)


@contextmanager
def errors_as_notification() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        ui.notify(
            printable(f"Nothing was saved: {error}."), position="top", type="negative", multi_line=True, timeout=10_000
        )
