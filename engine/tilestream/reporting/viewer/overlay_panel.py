"""The switch, the opacity and the legend of each overlay."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from nicegui import ui

from ...analyses.common.maps.legend import OPACITY
from ...analyses.common.maps.scales import ColourScale, scale_colours
from ...core.arrays import Pixels
from .links import ViewState
from .overlays import OutlineOverlay, Overlay
from .slide_view import SlideView
from .text import printable
from .widgets import box

_MOST_CLASSES, _GRADIENT_STOPS = 200, 17


class OverlayPanel:
    def __init__(self, view: SlideView, state: ViewState, redraw: Callable[[], Any]) -> None:
        self._state, self._redraw = state, redraw
        self._switches: dict[str, ui.switch] = {}
        self._coloured = [key for key, each in view.overlays.items() if not isinstance(each, OutlineOverlay)]
        ui.label("Overlays").classes("heading")
        for number, overlay in enumerate(view.overlays.values(), 1):
            self._add(overlay, str(number) if number < 10 else "")
        with box("switch-row"):
            self.grey = ui.switch("Slide in grey", value=state.grey, on_change=self._set_grey).props("dense")
            ui.label("G").classes("key")
        for note in view.notes:
            ui.label(note).classes("muted small")

    def toggle(self, number: int) -> None:
        for switch in list(self._switches.values())[number - 1 : number]:
            switch.value = not switch.value

    def _add(self, overlay: Overlay, key: str) -> None:
        shown = self._state.overlays
        opacity = shown.get(overlay.key, 1.0 if isinstance(overlay, OutlineOverlay) else OPACITY)
        with box("overlay-controls"):
            with box("switch-row"):
                switch = ui.switch(overlay.title, value=overlay.key in shown).props("dense")
                if key:
                    ui.label(key).classes("key")
            with box("legend").bind_visibility_from(switch, "value"):
                with box("switch-row"):
                    ui.label("Opacity").classes("muted")
                    slider = ui.slider(min=0, max=1, step=0.05, value=opacity).props("dense")
                _legend(overlay)
                if overlay.about:
                    ui.label(overlay.about).classes("muted small")
        for control in (switch, slider):
            control.on_value_change(partial(self._set_overlay, overlay.key, switch, slider))
        self._switches[overlay.key] = switch

    def _set_overlay(self, key: str, switch: ui.switch, slider: ui.slider) -> None:
        if switch.value:
            self._state.overlays[key] = slider.value or 0
            # Two overlays of tiles would mix into colours that neither legend has.
            for other in self._coloured if key in self._coloured else ():
                self._switches[other].value = other == key
        else:
            self._state.overlays.pop(key, None)
        self._redraw()

    def _set_grey(self) -> None:
        self._state.grey = bool(self.grey.value)
        self._redraw()


def _legend(overlay: Overlay) -> None:
    if isinstance(overlay, OutlineOverlay):
        _class_legend(overlay.names, overlay.colours)
    elif isinstance(overlay.scale, ColourScale):
        stops = ", ".join(map(_css, scale_colours(np.linspace(0, 1, _GRADIENT_STOPS))))
        box("gradient").style(f"background: linear-gradient(to right, {stops})")
        with box("switch-row small"):
            for label in overlay.scale.labels:
                ui.label(label)
    else:
        _class_legend(overlay.scale.names, overlay.scale.colours)


def _class_legend(names: Sequence[str], colours: Pixels) -> None:
    with box("classes"):
        for name, colour in zip(names[:_MOST_CLASSES], colours, strict=False):
            with ui.element("span"):
                box("swatch").style(f"background: {_css(colour)}")
                ui.label(printable(name))
        if len(names) > _MOST_CLASSES:
            ui.label(f"and {len(names) - _MOST_CLASSES:,} more")


def _css(colour: Pixels) -> str:
    return f"#{bytes(colour.tolist()).hex()}"
