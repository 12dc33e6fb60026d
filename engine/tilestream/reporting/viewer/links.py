"""The addresses of pages and pictures. An id is always a value in the query, and never part of a path."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

_LARGEST_NUMBER = 1e9


def address(path: str, **query: object) -> str:
    return f"{path}?{urlencode(query, doseq=True, safe=',:')}"


@dataclass
class ViewState:
    """What the link to a slide's page restores."""

    slide: str
    overlays: dict[str, float] = field(default_factory=dict)
    """The opacity of each overlay that is shown."""
    grey: bool = False
    position: tuple[float, float, float] | None = None
    """The x and y of the map's centre in level-0 pixels, and the zoom."""
    tile: tuple[int, int] | None = None
    """The top left corner of the selected tile."""

    @classmethod
    def parse(cls, query: QueryParams) -> "ViewState":
        """A part that is not understood is ignored, so a link that was cut short still opens its slide."""
        state = cls(query.get("id", ""), grey="grey" in query)
        for key, _, opacity in (each.rpartition(":") for each in query.getlist("show")):
            for number in _numbers(opacity):
                state.overlays[key] = min(max(number, 0), 1)
        match list(_numbers(query.get("at", ""))):
            case [x, y, zoom]:
                state.position = x, y, zoom
        match list(_numbers(query.get("tile", ""))):
            case [x, y]:
                state.tile = round(x), round(y)
        return state

    def link(self) -> str:
        query: dict[str, object] = {"id": self.slide}
        if self.position:
            query["at"] = "{:.0f},{:.0f},{:.3g}".format(*self.position)
        if self.tile:
            query["tile"] = "{},{}".format(*self.tile)
        query["show"] = [f"{key}:{opacity:g}" for key, opacity in self.overlays.items()]
        return address("/slide", **query, grey=[1] if self.grey else [])

    def link_to(self, slide: str, tile: tuple[int, int] | None = None) -> str:
        """The link to another slide with the same overlays."""
        return ViewState(slide, self.overlays, self.grey, tile=tile).link()


def _numbers(text: str) -> Iterator[float]:
    for part in text.split(","):
        try:
            number = float(part)
        except ValueError:
            return
        if math.fabs(number) < _LARGEST_NUMBER:
            yield number
