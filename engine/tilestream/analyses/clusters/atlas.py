"""A strip of its best tiles for each cluster."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Indices, Pixels
from ...core.errors import SlideError, one_line
from ...core.prefetch import prefetch
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ..common.figures import save_picture, tile_sheet
from .assignment import BestTiles

SLIDES_AT_ONCE = 4

_SIDE = 128


def draw_atlas(draft: Draft, pixels: RunPixels, best: BestTiles, folder: str = "atlas") -> list[str]:
    """Writes `folder/N.jpg` for each cluster N of which a tile can be had. Returns notes on what cannot."""
    images, notes = readable_tiles(pixels, best.slide_ids, best.coords, _SIDE)
    for cluster in np.unique(best.clusters):
        members = np.flatnonzero(best.clusters == cluster).tolist()
        if strip := [images[number] for number in members if number in images]:
            save_picture(draft.file(f"{folder}/{cluster}.jpg"), tile_sheet([strip]))
    return notes


def readable_tiles(
    pixels: RunPixels, slide_ids: Sequence[str], coords: Indices, side: int
) -> tuple[dict[int, Pixels], list[str]]:
    """Those that can be read, by their number, and a note if any cannot."""
    images, faults, ids = dict[int, Pixels](), [], np.array(slide_ids, object)

    def read(_: int, slide_id: str) -> dict[int, Pixels] | str:
        own = np.flatnonzero(ids == slide_id)
        try:
            return dict(zip(own.tolist(), pixels.tiles([slide_id] * len(own), coords[own], side), strict=True))
        except SlideError as error:
            return one_line(error)

    for found in prefetch(read, dict.fromkeys(slide_ids), SLIDES_AT_ONCE):
        if isinstance(found, str):
            faults.append(found)
        else:
            images |= found
    return images, [f"Tiles of {len(faults)} of the slides are not shown: {faults[0]}."] if faults else []
