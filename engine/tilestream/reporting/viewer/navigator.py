"""The small picture of the whole slide, which shows where the map is and moves it on a click."""

import html
from collections.abc import Callable
from typing import Any

from nicegui import ui

from .geometry import SIDE, min_zoom
from .links import address
from .slide_view import SlideView
from .widgets import box, picture

_LONGEST_SIDE = 150


class Navigator:
    def __init__(self, view: SlideView, go_to: Callable[[float, float], Any]) -> None:
        self._scale = scale = _LONGEST_SIDE / max(view.size)
        width, height = (side * scale for side in view.size)
        with box("navigator").style(f"width: {width:.1f}px; height: {height:.1f}px") as navigator:
            if view.has_quick_overview:
                zoom = min_zoom(view.size)
                source = address(f"/map/{zoom}/0/0", id=view.id, v=view.version)
                # The browser requests it while it still loads its scripts, so the map finds the coarse zooms ready.
                ui.add_head_html(f'<link rel="preload" as="image" href="{html.escape(source)}" fetchpriority="high">')
                picture(source, "The whole slide").style(f"width: {SIDE * 2**-zoom * scale:.1f}px")
            else:
                source = address("/mask", id=view.id, v=view.version)
                picture(source, "The whole slide").style(f"width: {view.mask_size[0] * scale:.1f}px")
            self._frame = box("viewport")
        navigator.on(
            "click",
            lambda event: go_to(event.args["offsetX"] / scale, event.args["offsetY"] / scale),
            ["offsetX", "offsetY"],
        )

    def show(self, x: float, y: float, zoom: float) -> None:
        """Only the browser knows the size of the map, so the frame's size is given as a percentage of it."""
        percent = 100 * 2**-zoom * self._scale
        position = f"left: {x * self._scale:.2f}px; top: {y * self._scale:.2f}px"
        self._frame.style(f"{position}; width: {percent:.4f}cqw; height: {percent:.4f}cqh")
