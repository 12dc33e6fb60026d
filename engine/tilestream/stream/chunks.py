"""Packs the tiles of consecutive slides into chunks of bounded size, and makes each chunk's pixels.

Entropy decoding takes a GPU about as long for thousands of source tiles as for one, so a chunk is
far larger than a batch and runs on across slides.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from tilestream_kernels.jpeg import coded_pixels

from ..core.arrays import Indices
from ..core.devices import Device
from ..core.prefetch import prefetch
from ..stain.vahadane import normalise_each
from .plan import SlideJob, SlidePlan, StreamConfig
from .windows import Windows, render

A = TypeVar("A")
B = TypeVar("B")

_AHEAD_ON_CPU, _AHEAD_ON_GPU = 2, 3
_CPU_PIXELS, _GPU_PIXELS = 42 << 20, 192 << 20
# Random tiles cost time for each slide that a chunk touches, which a larger one spreads over more.
_GPU_PIXELS_AT_RANDOM = 384 << 20
# A chunk's pixel takes about 18 bytes, in each of three chunks. Most of a small card is left to the model.
_GPU_BYTES_PER_PIXEL = 200
# A slide may hold a file or a cache until its chunk is used up.
_MOST_SLIDES = 32


@dataclass
class Part:
    """Consecutive tiles of one slide. `render_chunks` fills in the fields after `is_last`."""

    job: SlideJob
    rows: slice
    is_last: bool
    images: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    damaged_coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    source_tiles: int = 0
    declined_tiles: int = 0
    error: str = ""


def prefetch_chunks(
    work: Callable[[A], B], chunks: Iterable[A], device: Device, ahead: int = 0, first_lane: int = 0
) -> Generator[B, None, None]:
    """`work` on each chunk, several at a time, each on a CUDA stream of its own."""
    ahead = ahead or (_AHEAD_ON_GPU if device.is_cuda else _AHEAD_ON_CPU)

    def on_own_stream(position: int, chunk: A) -> B:
        with device.side_stream(lane=first_lane + position % ahead):
            return work(chunk)

    return prefetch(on_own_stream, chunks, ahead)


def render_chunks(jobs: Iterable[SlideJob | None], config: StreamConfig) -> Generator[list[Part], None, None]:
    return prefetch_chunks(partial(_make_chunk, config=config), pack(jobs, config), config.device)


def chunk_pixels(device: Device, streams: int = 1, at_random: bool = False) -> int:
    if not device.is_cuda:
        return _CPU_PIXELS
    return min(
        _GPU_PIXELS_AT_RANDOM if at_random else _GPU_PIXELS, device.usable_bytes() // (streams * _GPU_BYTES_PER_PIXEL)
    )


def pack(jobs: Iterable[SlideJob | None], config: StreamConfig) -> Iterator[list[Part]]:
    """Neither the source tiles nor the images of a chunk exceed the budget, unless one tile does.

    A None ends the chunk, and is passed on as an empty one.
    """
    budget = room = chunk_pixels(config.device, config.streams_on_device)
    parts: list[Part] = []
    for job in jobs:
        if job is None:
            yield from [parts, []] if parts else [[]]
            parts, room = [], budget
            continue
        start, count = 0, job.planned_tiles
        if not count:
            parts.append(Part(job, slice(0, 0), is_last=True))
        while job.plan and start < count:
            costs = _costs(job.plan, start, room, config.size)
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
    tile_cost = coded_pixels(level.tile_width, level.tile_height)
    least_cost = max(size**2, geometry.stride**2 * int(tile_cost) // (level.tile_width * level.tile_height))
    most = max(room, 0) // least_cost + 1
    windows = Windows.join([plan.windows(slice(start, start + most))])
    _, uses = windows.source_tiles()
    sources = np.maximum.accumulate(uses)[windows.extents.prod(axis=1).cumsum() - 1] + 1
    return np.maximum(sources * tile_cost, np.arange(1, len(sources) + 1) * size**2)


def _make_chunk(parts: list[Part], config: StreamConfig) -> list[Part]:
    planned = [(part, part.job.plan) for part in parts if part.job.plan and part.rows.stop]
    if not planned:
        return parts
    windows = Windows.join([plan.windows(part.rows) for part, plan in planned])
    rendered, stop = render(windows, config.size, config.filter, config.device), 0
    for number, (part, plan) in enumerate(planned):
        selection = plan.selection
        coords = selection.coords[part.rows]
        own = slice(stop, stop := stop + len(coords))
        if number in rendered.errors:
            part.error = rendered.errors[number]
            continue
        damaged = rendered.damaged[own]
        kept = ~damaged & (rendered.background[own] <= selection.background_limit[part.rows])
        part.images = _rows(rendered.images[own], np.flatnonzero(kept))
        part.coords, part.damaged_coords = coords[kept], coords[damaged]
        part.source_tiles, part.declined_tiles = (
            int(rendered.source_tiles[number]),
            int(rendered.declined_tiles[number]),
        )
        if config.settings.stain == "vahadane-per-tile":
            normalise_each(part.images, plan.glass.repeat(len(part.images), axis=0), config.target, config.device)
    return parts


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
