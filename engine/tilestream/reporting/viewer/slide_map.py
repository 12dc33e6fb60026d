"""The map of one slide, with its overlays and its scale bar. Leaflet's longitude is x, and its latitude is minus y."""

from collections.abc import Callable
from typing import Any

from nicegui import events, ui

from .geometry import MAX_ZOOM, SIDE, min_zoom, scale_bar
from .links import ViewState, address
from .navigator import Navigator
from .slide_view import SlideView
from .widgets import box, call_script

_TILE_ON_SCREEN = 400


class SlideMap:
    def __init__(
        self, view: SlideView, state: ViewState, on_change: Callable[[], Any], on_click: Callable[[float, float], Any]
    ) -> None:
        self._view, self._state, self._on_change = view, state, on_change
        self._layers: dict[str, Any] = {}
        self._frame: Any = None
        width, height = view.size
        self._bounds: list[list[float]] = [[-height, 0], [0, width]]
        self._zooms = {"minZoom": min_zoom(view.size), "maxZoom": MAX_ZOOM}
        with box("map") as self._container:
            self._map = ui.leaflet(zoom=0)
            with box("scale-bar"):
                self._bar, self._length = box("bar"), ui.label()
            self._navigator = Navigator(view, self._move_to)
            if view.fault:
                ui.label(view.fault).classes("warning over-map")
        self._map.clear_layers()  # NiceGUI starts with a street map from the internet.
        # Options are otherwise passed as JSON, which cannot hold Leaflet's flat coordinate system.
        del self._map.props["options"]
        self._map.props[":options"] = "viewer.mapOptions({minZoom}, {maxZoom})".format(**self._zooms)
        self._map.on("init", self._start)
        self._map.on("map-moveend", self._moved, ["center", "zoom"])
        self._map.on("map-click", lambda event: on_click(*_point(**event.args["latlng"])), ["latlng"])

    def show_whole(self) -> None:
        call_script("showOnMap", self._map.id, "fitBounds", self._bounds)

    def show_tile(self, corner: tuple[int, int]) -> None:
        side = self._view.side
        zoom = next((zoom for zoom in range(0, self._zooms["minZoom"], -1) if side * 2**zoom <= _TILE_ON_SCREEN), None)
        self._show(corner[0] + side / 2, corner[1] + side / 2, self._zooms["minZoom"] if zoom is None else zoom)

    def focus(self) -> None:
        """Give the keyboard back to the map."""
        call_script("focusMap", self._map.id)

    def redraw(self) -> None:
        """Make the overlays, the grey slide and the frame around the selected tile agree with the state."""
        if not self._map.is_initialized:
            return
        for order, key in enumerate(self._view.overlays):
            opacity = self._state.overlays.get(key)
            if opacity is None and key in self._layers:
                self._map.remove_layer(self._layers.pop(key))
            elif opacity is not None and key in self._layers:
                self._layers[key].run_method("setOpacity", opacity)
            elif opacity is not None:  # The outlines come first in the list, and are drawn on top.
                options = {"opacity": opacity, "zIndex": 2 + len(self._view.overlays) - order, "className": "overlay"}
                self._layers[key] = self._tile_layer(options, overlay=key)
        self._container.classes(replace="map grey" if self._state.grey else "map")
        if self._frame:
            self._map.remove_layer(self._frame)
        self._frame = self._state.tile and self._frame_around(*self._state.tile)
        self._on_change()

    def _start(self) -> None:
        """The layers are added last, so that no picture is requested for another position."""
        view, state = self._view, self._state
        if state.position:
            self._show(*state.position)
        elif state.tile:
            self.show_tile(state.tile)
        else:
            self.show_whole()
        if not view.has_quick_overview:
            options = {"pane": "tilePane", "zIndex": 0, "className": "scan", "alt": ""}
            bounds: list[list[float]] = [[-view.mask_size[1], 0], [0, view.mask_size[0]]]
            self._map.image_overlay(url=address("/mask", id=view.id, v=view.version), bounds=bounds, options=options)
        if view.pyramid:
            self._tile_layer({"maxNativeZoom": 0, "className": "scan"})
        self.redraw()
        self.focus()

    def _show(self, x: float, y: float, zoom: float) -> None:
        call_script("showOnMap", self._map.id, "setView", [-y, x], zoom)

    def _move_to(self, x: float, y: float) -> None:
        call_script("showOnMap", self._map.id, "panTo", [-y, x])
        self.focus()

    def _tile_layer(self, options: dict[str, Any], **query: str) -> Any:
        template = address("/map/{z}/{x}/{y}", id=self._view.id, v=self._view.version, **query)
        common = {"tileSize": SIDE, "bounds": self._bounds, "updateWhenZooming": False}
        return self._map.tile_layer(url_template=template, options=common | self._zooms | options)

    def _frame_around(self, x: int, y: int) -> Any:
        corners = [[-y - self._view.side, x], [-y, x + self._view.side]]
        style = {"color": "#000", "weight": 2, "fill": False, "interactive": False, "className": "selected-tile"}
        return self._map.generic_layer(name="rectangle", args=[corners, style])

    def _moved(self, event: events.GenericEventArguments) -> None:
        zoom = event.args["zoom"]
        self._state.position = *_point(*event.args["center"]), zoom
        self._navigator.show(*self._state.position)
        pixels, self._length.text = scale_bar(zoom, self._view.record["slide_mpp"])
        self._bar.style(f"width: {pixels:.1f}px")
        self._on_change()


def _point(lat: float, lng: float) -> tuple[float, float]:
    return lng, -lat
