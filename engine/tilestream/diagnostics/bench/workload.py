"""The tiles that a benchmark processes, and the timing of each stage on them."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import cycle

import numpy as np

from ...core.errors import InputError
from ...slides.decoding.decode import decode, read_stored
from ...stream.batches import Batch, batches
from ...stream.chunks import ChunkPart, pack, prefetch_chunks, render_chunks
from ...stream.plan import SlideJob, SlidePlan, StreamConfig, start_job
from ...stream.slide_report import SlideReport
from ...stream.tile_stream import TileStream
from ...stream.windows import Windows

Work = Callable[[int], int]
"""Takes a number of tiles to make, and returns how many it made."""

_LARGEST_GROWTH = 8


class Workload:
    """Slides that are planned once, and whose tiles can be repeated as often as a benchmark needs.

    Each stage's method takes a number of tiles, includes the stages before it, and returns how many tiles it made.
    """

    def __init__(self, stream: TileStream) -> None:
        self.given_config = stream.config
        self.config = replace(stream.config, settings=replace(stream.config.settings, stain="vahadane"))
        start_job(0, stream.slides[0], self.config)  # This compiles the planning code before it is timed.
        started = time.perf_counter()
        jobs = [start_job(index, source, self.config) for index, source in enumerate(stream.slides)]
        self.plans = [job.plan for job in jobs if job.plan and job.planned_tiles]
        self.failures = [f"{job.report.slide_id}: {job.report.reason}" for job in jobs if job.report.reason]
        if not self.plans:
            raise InputError(self.failures[0] if self.failures else "these slides have no tissue; give other slides")
        self.plan_seconds = (time.perf_counter() - started) / len(self.plans)
        self.tiles = sum(job.planned_tiles for job in jobs)
        self.decoders = sorted({job.report.decoder for job in jobs if job.planned_tiles})
        self.is_indexed = all(plan.crop_spec.layer.index for plan in self.plans)

    def portions(self, tiles: int) -> Iterator[SlidePlan]:
        """Yield plans with `tiles` tiles in total, taking the same fraction of each slide."""
        fraction = min(1, tiles / self.tiles)
        for plan in cycle(self.plans):
            total = len(plan.selection.coords)
            count = min(tiles, int(np.ceil(fraction * total)))
            first = (total - count) // 2
            yield replace(plan, selection=plan.selection.subset(slice(first, first + count)))
            tiles -= count
            if tiles == 0:
                return

    def read(self, tiles: int) -> int:
        return self._on_windows(lambda windows: read_stored(windows.request()[0], self.config.device), tiles)

    def decode(self, tiles: int) -> int:
        return self._on_windows(lambda windows: decode(windows.request()[0], self.config.device), tiles)

    def batches(self, tiles: int, stain: bool, batch_size: int, config: StreamConfig | None = None) -> Iterator[Batch]:
        chunks = render_chunks(self._jobs(tiles, stain), config or self.config)
        return (event for event in batches(chunks, batch_size, self.config.device) if isinstance(event, Batch))

    def stream(self, tiles: int, stain: bool) -> int:
        return sum(map(len, self.batches(tiles, stain, batch_size=512)))

    def _jobs(self, tiles: int, stain: bool) -> Iterator[SlideJob]:
        for index, plan in enumerate(self.portions(tiles)):
            yield SlideJob(index, SlideReport(plan.slide.id), plan if stain else replace(plan, transform=None))

    def _on_windows(self, work: Callable[[Windows], object], tiles: int) -> int:
        def on_chunk(parts: list[ChunkPart]) -> None:
            work(Windows.join([part.job.plan.windows(part.rows) for part in parts if part.job.plan]))

        for _ in prefetch_chunks(on_chunk, pack(self._jobs(tiles, stain=False), self.config), self.config.device):
            pass
        return tiles


def tiles_per_second(work: Work, seconds: float, first: int = 64) -> float:
    """Time `work` once, after a warm-up, with enough tiles for about `seconds`."""
    return calibrate(work, seconds, first)[1]


def calibrate(work: Work, seconds: float, first: int) -> tuple[int, float]:
    """Warm `work` up. Return the number of tiles that takes about `seconds`, and the tiles per second with it."""
    work(first)
    wanted = first
    while True:
        made, elapsed = _timed(work, wanted)
        if elapsed >= 0.6 * seconds or not made:
            return wanted, made / elapsed
        wanted = int(wanted * min(_LARGEST_GROWTH, seconds / elapsed))


def interleaved_rates(works: Mapping[str, tuple[Work, int]], repeats: int) -> dict[str, list[float]]:
    """Time each function on its number of tiles, taking turns, so that a change in load affects them all alike."""
    rates: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, (work, tiles) in works.items():
            made, elapsed = _timed(work, tiles)
            rates[name].append(made / elapsed)
    return rates


def _timed(work: Work, tiles: int) -> tuple[int, float]:
    """The call is timed from start to end, so prefetching is included."""
    started = time.perf_counter()
    return work(tiles), time.perf_counter() - started
