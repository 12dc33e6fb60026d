"""Packs the tiles of consecutive slides into chunks of bounded size, and makes each chunk's pixels.

Entropy decoding takes a GPU about as long for thousands of source tiles as for one, so a chunk is
far larger than a batch and runs on across slides.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from ..devices import Device
from ..errors import SlideError, one_line
from ..slides.reader import Indices
from ..stain.fit import fit_stains
from ..stain.transform import recolour, transforms
from ..stain.vahadane import spread
from .plan import Recipe, SlideJob, SlidePlan
from .prefetch import prefetch
from .windows import render, source_tiles

T = TypeVar("T")

_AHEAD_ON_CPU, _AHEAD_ON_GPU = 2, 4
_CPU_PIXELS, _GPU_PIXELS = 42 << 20, 176 << 20
# A chunk's pixel takes 9 bytes while it is decoded, and four chunks may be: leave most of a small card to the model.
_GPU_BYTES_PER_PIXEL = 200
# A slide may hold a file or a cache until its chunk is used up.
_MOST_SLIDES = 32
_TILE_FIT_PIXELS, _TILE_FITS_AT_ONCE = 4096, 256


@dataclass
class Part:
    """Consecutive tiles of one slide. `make_chunk` fills in the fields after `is_last`."""

    job: SlideJob
    rows: slice
    is_last: bool
    images: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    damaged_coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    source_tiles: int = 0
    declined_tiles: int = 0
    error: str = ""


def work_ahead(
    work: Callable[[list[Part], Recipe], T], jobs: Iterable[SlideJob], recipe: Recipe
) -> Generator[T, None, None]:
    """`work` on each chunk, several at a time, each on a CUDA stream of its own."""
    ahead = _AHEAD_ON_GPU if recipe.device.is_cuda else _AHEAD_ON_CPU

    def on_own_stream(position: int, parts: list[Part]) -> T:
        with recipe.device.side_stream(lane=position % ahead):
            return work(parts, recipe)

    return prefetch(on_own_stream, pack(jobs, recipe), ahead)


def chunk_pixels(device: Device) -> int:
    if not device.is_cuda:
        return _CPU_PIXELS
    return min(_GPU_PIXELS, device.usable_bytes() // _GPU_BYTES_PER_PIXEL)


def pack(jobs: Iterable[SlideJob], recipe: Recipe) -> Iterator[list[Part]]:
    """Neither the source tiles nor the images of a chunk exceed the budget, unless one tile does."""
    budget = room = chunk_pixels(recipe.device)
    parts: list[Part] = []
    for job in jobs:
        start, count = 0, job.planned_tiles
        if not count:
            parts.append(Part(job, slice(0, 0), is_last=True))
        while job.plan and start < count:
            costs = _costs(job.plan, start, room, recipe.size)
            taken = max(int(np.searchsorted(costs, room, "right")), 0 if parts else 1)
            if taken:
                if job.report.status == "failed":
                    parts.append(Part(job, slice(0, 0), is_last=True))
                    break
                parts.append(Part(job, slice(start, start + taken), is_last=start + taken == count))
                start, room = start + taken, room - int(costs[taken - 1])
            if start < count:
                yield parts
                parts, room = [], budget
        if len(parts) >= _MOST_SLIDES:
            yield parts
            parts, room = [], budget
    if parts:
        yield parts


def _costs(plan: SlidePlan, start: int, room: int, size: int) -> Indices:
    """The pixels that the next 1, 2, 3... tiles take, as source tiles or as images."""
    geometry = plan.selection.geometry
    level = plan.slide.levels[geometry.level]
    most = max(room, 0) // max(size, geometry.stride) ** 2 + 1
    under = source_tiles(level, plan.windows(slice(start, start + most)).positions, geometry.span)
    first_needed_by = np.unique(under, return_index=True)[1] // under[0].size
    sources = np.bincount(first_needed_by, minlength=len(under)).cumsum() * level.tile_width * level.tile_height
    return np.maximum(sources, np.arange(1, len(under) + 1) * size**2)


def make_chunk(parts: list[Part], recipe: Recipe) -> list[Part]:
    planned = [(part, part.job.plan) for part in parts if part.job.plan and part.rows.stop]
    try:
        _fill(planned, recipe)
    except SlideError:
        # Find the slide at fault, and spare the others.
        for part, plan in planned:
            try:
                _fill([(part, plan)], recipe)
            except SlideError as error:
                part.error = one_line(error)
    return parts


def _fill(planned: list[tuple[Part, SlidePlan]], recipe: Recipe) -> None:
    if not planned:
        return
    rendered = render([plan.windows(part.rows) for part, plan in planned], recipe.size, recipe.filter, recipe.device)
    stop = 0
    for (part, plan), request in zip(planned, rendered.requests, strict=True):
        selection = plan.selection
        coords = selection.coords[part.rows]
        own = slice(stop, stop := stop + len(coords))
        damaged = rendered.damaged[own]
        kept = ~damaged & (rendered.background[own] <= selection.background_limit[part.rows])
        part.images = _rows(rendered.images[own], np.flatnonzero(kept))
        part.coords, part.damaged_coords = coords[kept], coords[damaged]
        part.source_tiles, part.declined_tiles = len(request.tiles), request.declined
        if recipe.settings.stain == "vahadane-per-tile" and kept.any():
            for images in part.images.split(_TILE_FITS_AT_ONCE):
                glass = plan.glass.repeat(len(images), axis=0)
                fits = fit_stains(spread(images.flatten(1, 2), _TILE_FIT_PIXELS), glass)
                recolour(images, transforms(fits, recipe.target), recipe.device)


def _rows(images: torch.Tensor, rows: Indices) -> torch.Tensor:
    """Close the gaps in place, so that a chunk is never held twice."""
    if len(rows) == len(images):
        return images
    if images.is_cuda:
        images[: len(rows)] = images.index_select(0, torch.from_numpy(rows).to(images.device))
    else:
        pixels = images.numpy()
        for place in np.flatnonzero(rows != np.arange(len(rows))):
            pixels[place] = pixels[rows[place]]
    return images[: len(rows)]
