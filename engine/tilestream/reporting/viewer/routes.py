"""The requests for pictures and for the table's rows. Each names a slide of the run by its id."""

import asyncio
import json
import math
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from PIL import Image

from ...analyses.common.figures import rasterise_tiles
from ...core.arrays import Pixels
from ...core.errors import InputError, one_line
from ...runs.run import Record, Run
from .geometry import MapTile, recorded_size
from .pyramid import encode_jpeg, read_square
from .review import UNDECIDED
from .text import printable
from .viewed_run import ViewedRun

_THUMBNAIL_SIDE, _MASK_SIDE, _TILE_SIDE = 160, 1600, 192
_LEFT_OUT_GREY, _TILE_BLUE = (235, 235, 235), (170, 190, 235)
_CACHED = {"Cache-Control": "private, max-age=3600"}

router = APIRouter()
# Pictures have their own threads, so that slow ones never delay a decision or a page.
_threads = ThreadPoolExecutor(8, thread_name_prefix="tilestream-view")


@router.get("/rows")
def rows(request: Request) -> Response:
    viewed = ViewedRun.of(request)
    snapshot, verdicts = viewed.snapshot, viewed.review.verdicts()
    cells = [
        snapshot.rows[shown_id] | verdicts.get(record["slide_id"], UNDECIDED).cells()
        for shown_id, record in snapshot.records.items()
    ]
    return Response(json.dumps(cells), headers={"Cache-Control": "no-store"}, media_type="application/json")


@router.get("/mask")
async def mask(request: Request, id: str, small: bool = False) -> Response:
    def draw(_: Event) -> bytes:
        snapshot, side = ViewedRun.of(request).snapshot, _THUMBNAIL_SIDE if small else _MASK_SIDE
        if not (path := snapshot.mask_file(id, ".jpg")).exists():
            return encode_jpeg(_tile_positions(snapshot.run, snapshot.record(id), side))
        with Image.open(path, formats=["JPEG"]) as image:
            image.thumbnail((side, side))
            return encode_jpeg(np.asarray(image.convert("RGB")))

    return await _picture(request, draw, "image/jpeg")


def _tile_positions(run: Run, record: Record, side: int) -> Pixels:
    """An imported slide has no picture of its mask, so this one shows where its tiles lie."""
    coords = run.coords(record["slide_id"])
    width, height = recorded_size(record, coords)
    downsample = max(width, height) / side
    shape = math.ceil(height / downsample), math.ceil(width / downsample)
    _, is_covered = rasterise_tiles(shape, downsample, coords, record["tile_side"] or 1, np.ones((len(coords), 1)))
    return np.array([_LEFT_OUT_GREY, _TILE_BLUE], np.uint8)[is_covered.astype(np.uint8)]


@router.get("/tile")
async def tile(request: Request, id: str, x: int, y: int) -> Response:
    def draw(_: Event) -> bytes:
        viewed = ViewedRun.of(request)
        record = viewed.snapshot.record(id)
        coords, side = viewed.snapshot.run.coords(record["slide_id"]), record["tile_side"]
        if not ((coords[:, 0] == x) & (coords[:, 1] == y)).any():
            raise InputError(f"{id} has no tile at x={x}, y={y}")
        with viewed.slide_file(id) as slide:
            return encode_jpeg(read_square(slide, (x, y, x + side, y + side), _TILE_SIDE))

    return await _picture(request, draw, "image/jpeg")


@router.get("/map/{zoom}/{column}/{row}")
async def map_tile(request: Request, zoom: int, column: int, row: int, id: str, overlay: str | None = None) -> Response:
    def draw(cancelled: Event) -> bytes:
        view, wanted = ViewedRun.of(request).slide(id), MapTile(zoom, column, row)
        if not wanted.is_within(view.size):
            raise InputError("this position is outside the slide")
        if overlay in view.overlays:
            return view.overlays[overlay].png(wanted)
        if overlay is not None:
            raise InputError(f"this slide has no overlay {overlay!r}")
        if not view.pyramid:
            raise InputError(view.fault)
        return view.pyramid.jpeg(wanted, cancelled)

    return await _picture(request, draw, "image/jpeg" if overlay is None else "image/png")


async def _picture(request: Request, draw: Callable[[Event], bytes], media_type: str) -> Response:
    """`draw` runs in a thread. Its event is set if the browser no longer wants the picture, as after a zoom."""
    cancelled = Event()

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            continue
        cancelled.set()

    def respond() -> Response:
        try:
            return Response(draw(cancelled), headers=_CACHED, media_type=media_type)
        except (InputError, OSError, CancelledError) as error:
            return PlainTextResponse(printable(one_line(error)), 404)

    watcher = asyncio.create_task(wait_for_disconnect())
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, respond)
    finally:
        watcher.cancel()
        cancelled.set()
