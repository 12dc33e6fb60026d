"""Packs the tiles of consecutive slides into chunks of bounded size, and renders each chunk.

A GPU decodes thousands of source tiles in about the same time as one, so a chunk is much larger than a batch, and
may hold tiles of several slides.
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
from ..storage.remote_ranges import RecentReads
from .focus import Scores, is_below
from .plan import SlideJob, SlidePlan, StreamConfig
from .windows import CompressedWindows, SourceTiles, Windows, render

A = TypeVar("A")
B = TypeVar("B")

_AHEAD_ON_CPU, _AHEAD_ON_GPU = 2, 3
_CPU_PIXELS, _GPU_PIXELS = 42 << 20, 192 << 20
# Random tiles have a fixed cost for each slide in a chunk. A larger chunk spreads it over more tiles.
_GPU_PIXELS_AT_RANDOM = 384 << 20
# A pixel takes about 18 bytes in each of three chunks. The margin leaves most of a small GPU to the model.
_GPU_BYTES_PER_PIXEL = 200
# A slide may keep a file or a cache open until its chunk has been consumed.
_MAX_SLIDES = 16
# The reading threads queue no work. Their streams only select the GPU for which they pin memory.
_FIRST_READING_LANE = 50


@dataclass
class ChunkPart:
    """Consecutive tiles of one slide. `render_chunks` fills in the fields from `images` on."""

    job: SlideJob
    rows: slice
    is_last: bool
    sources: SourceTiles | None = None
    """None if the part has no tiles."""
    images: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    """They include the dropped tiles, which are left out when the batches are assembled."""
    kept: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The rows of `images` that `coords` and `focus` describe."""
    coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    focus: Scores = field(default_factory=lambda: np.empty(0, np.float32))
    dropped_focus: Scores = field(default_factory=lambda: np.empty(0, np.float32))
    """The scores of the tiles that only `min_focus` dropped."""
    damaged_coords: Indices = field(default_factory=lambda: np.empty((0, 2), np.int64))
    source_tiles: int = 0
    fallback_tiles: int = 0
    error: str = ""


def prefetch_chunks(
    work: Callable[[A], B], chunks: Iterable[A], device: Device, ahead: int = 0, first_lane: int = 0
) -> Generator[B, None, None]:
    """Call `work` on several chunks at a time, each on its own CUDA stream, and yield the results in order."""
    ahead = ahead or device.choose(gpu=_AHEAD_ON_GPU, cpu=_AHEAD_ON_CPU)

    def on_own_stream(position: int, chunk: A) -> B:
        with device.side_stream(lane=first_lane + position % ahead):
            return work(chunk)

    return prefetch(on_own_stream, chunks, ahead)


def render_chunks(jobs: Iterable[SlideJob | None], config: StreamConfig) -> Generator[list[ChunkPart], None, None]:
    """Read chunks in one set of threads and render them in another, so that no CUDA stream waits for storage."""
    device = config.device
    # Threads may start in any order, so a chunk's neighbour can be any of those that are read at the same time.
    read_chunk = partial(_read_chunk, device=device, recent=RecentReads(_AHEAD_ON_GPU))
    read = prefetch_chunks(read_chunk, pack(jobs, config), device, 0, _FIRST_READING_LANE)
    return prefetch_chunks(lambda chunk: _render_chunk(*chunk, config), read, device)


def chunk_pixels(device: Device, streams: int = 1, at_random: bool = False) -> int:
    """The most pixels that one chunk may hold."""
    fitting = device.usable_bytes() // (streams * _GPU_BYTES_PER_PIXEL)
    return device.choose(gpu=min(_GPU_PIXELS_AT_RANDOM if at_random else _GPU_PIXELS, fitting), cpu=_CPU_PIXELS)


def pack(jobs: Iterable[SlideJob | None], config: StreamConfig) -> Iterator[list[ChunkPart]]:
    """Group the tiles into chunks whose source tiles and images each fit the budget, unless a single tile does not.

    A None among the jobs ends the current chunk, and is passed on as an empty chunk.
    """
    budget = remaining = chunk_pixels(config.device, config.streams_on_device)
    parts: list[ChunkPart] = []
    for job in jobs:
        if job is None:
            if parts:
                yield parts
            yield []
            parts, remaining = [], budget
            continue
        start, count = 0, job.planned_tiles
        if not count:
            parts.append(ChunkPart(job, slice(0, 0), is_last=True))
        while job.plan and start < count:
            sources, costs = _costs(job.plan, start, remaining, config.size)
            taken = max(int(np.searchsorted(costs, remaining, "right")), 0 if parts else 1)
            if taken:
                if job.report.status == "failed":
                    parts.append(ChunkPart(job, slice(0, 0), is_last=True))
                    break
                parts.append(ChunkPart(job, slice(start, start + taken), start + taken == count, sources.first(taken)))
                start, remaining = start + taken, remaining - int(costs[taken - 1])
            if start < count:
                yield parts
                parts, remaining = [], budget
        if len(parts) >= _MAX_SLIDES:
            yield parts
            parts, remaining = [], budget
    if parts:
        yield parts


def _costs(plan: SlidePlan, start: int, remaining: int, size: int) -> tuple[SourceTiles, Indices]:
    """List the next tiles' source tiles, and the pixels that 1, 2, 3... tiles take as source tiles or as images."""
    geometry = plan.selection.geometry
    level = plan.slide.levels[geometry.level]
    tile_cost = coded_pixels(level.tile_width, level.tile_height)
    least_cost = max(size**2, geometry.stride**2 * int(tile_cost) // (level.tile_width * level.tile_height))
    most = max(remaining, 0) // least_cost + 1
    sources = Windows.join([plan.windows(slice(start, start + most))]).source_tiles()
    return sources, np.maximum(sources.totals * tile_cost, np.arange(1, len(sources.totals) + 1) * size**2)


def _with_tiles(parts: list[ChunkPart]) -> list[tuple[ChunkPart, SlidePlan]]:
    return [(part, part.job.plan) for part in parts if part.job.plan and part.sources]


def _read_chunk(
    parts: list[ChunkPart], device: Device, recent: RecentReads
) -> tuple[list[ChunkPart], CompressedWindows | None]:
    planned = _with_tiles(parts)
    if not planned:
        return parts, None
    sources = SourceTiles.join([part.sources for part, _ in planned if part.sources])
    windows = Windows.join([plan.windows(part.rows) for part, plan in planned], sources)
    return parts, CompressedWindows.read(windows, device, recent)


def _render_chunk(parts: list[ChunkPart], windows: CompressedWindows | None, config: StreamConfig) -> list[ChunkPart]:
    if windows is None:
        return parts
    rendered = render(windows, config.size, config.filter, config.device)
    start = 0
    for number, (part, plan) in enumerate(_with_tiles(parts)):
        selection = plan.selection
        coords = selection.coords[part.rows]
        own = slice(start, start + len(coords))
        start = own.stop
        if number in rendered.errors:
            part.error = rendered.errors[number]
            continue
        damaged, focus = rendered.damaged[own], rendered.focus[own]
        is_tissue = ~damaged & (rendered.background[own] <= selection.background_limit[part.rows])
        is_blurred = is_below(focus, config.min_focus)
        part.images, part.kept = rendered.images[own], np.flatnonzero(is_tissue & ~is_blurred)
        part.coords, part.damaged_coords = coords.take(part.kept, axis=0), coords.compress(damaged, axis=0)
        part.focus, part.dropped_focus = focus[part.kept], focus[is_tissue & is_blurred]
        part.source_tiles = int(rendered.source_tiles[number])
        part.fallback_tiles = int(rendered.fallback_tiles[number])
        if config.settings.stain == "vahadane-per-tile":
            backgrounds = plan.background.repeat(len(part.images), axis=0)
            normalise_each(part.images, backgrounds, config.target, config.device, part.kept)
    return parts
