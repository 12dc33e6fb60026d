"""Makes a sampler's batches. It decodes several steps at once, and replaces tiles that cannot be used."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.jpeg import coded_pixels

from ..cohorts.slide_list import SlideSource
from ..core.arrays import BoolArray, Indices
from ..core.devices import CPU
from ..core.errors import InputError, SlideError
from ..core.prefetch import prefetch
from ..slides.decoding.decode import decode
from ..stain.vahadane import normalise_each
from ..storage.block_cache import BlockCache, is_remote
from ..tiling.grid import apply_jitter
from .batches import MAX_DAMAGED_FRACTION, Batch
from .chunks import chunk_pixels, prefetch_chunks
from .focus import Scores, is_below
from .hung_slides import HUNG, HungSlides, Probes
from .plan import StreamConfig, planner_threads
from .plan_cache import PlanCache, SamplingPlan
from .samplers import Sampler
from .settings import CacheSettings
from .slide_report import SlideReport
from .windows import Rendered, Windows, render

_ATTEMPTS_ON_OWN_SLIDE, _MAX_ATTEMPTS = 8, 72
# Enough to fill a batch when only one tile in twenty reaches `min_focus`.
_MAX_ATTEMPTS_FOR_FOCUS = 400
_MOST_STEPS_A_CHUNK = 64
_MAX_DAMAGED_LISTED = 1000
_TILES_A_PROBE = 2

_Planned = list[tuple[SlideReport, SamplingPlan | None]]
"""One slide at each pixel size."""


@dataclass
class _Tiles:
    """The arrays have a row for each tile."""

    drawn: Indices
    images: torch.Tensor
    coords: Indices
    mpp: NDArray[np.float64]
    focus: Scores
    damaged: BoolArray
    unreadable: BoolArray
    blurred: BoolArray
    """Whether the tile's score is below `min_focus`."""

    @classmethod
    def unread(cls, drawn: Indices, config: StreamConfig) -> "_Tiles":
        rows = len(drawn)
        images, coords = config.device.empty(rows, config.size, config.size, 3), np.zeros((rows, 2), np.int64)
        damaged, blurred = np.zeros((2, rows), bool)
        focus = np.zeros(rows, np.float32)
        return cls(drawn, images, coords, np.zeros(rows), focus, damaged, np.ones(rows, bool), blurred)

    def __getitem__(self, rows: slice) -> "_Tiles":
        return _Tiles(*(array[rows] for array in vars(self).values()))

    def __setitem__(self, rows: Indices, others: "_Tiles") -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(others, name)


class RandomAccess:
    """The plans of all slides, from which any sampler can draw batches."""

    def __init__(
        self,
        slides: Sequence[SlideSource],
        mpps: Sequence[float],
        config: StreamConfig,
        sampler: Sampler,
        cache: CacheSettings,
        planned: Callable[[SlideReport], object],
    ) -> None:
        """Plan every slide, and call `planned` with each report."""
        self.sampler, self._config = sampler.with_rank(), config
        self.reports: dict[int, SlideReport] = {}
        self.counts = np.zeros((len(mpps), len(slides)), np.int64)
        """[pixel sizes, slides] the number of tiles."""
        self._faults: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.fetched_bytes = 0
        self._plans: dict[int, SamplingPlan] = {}
        self._unusable_mpps: dict[int, str] = {}
        self._found_blurred: dict[int, BoolArray] = {}
        self._lock = threading.Lock()
        self._slides, self._mpps = slides, mpps
        self._hung, self._reported_hung = HungSlides(slides, self._touch), set[int]()
        self.unplanned: set[int] = set()
        """The slides whose planning hangs. Their `counts` are filled in when they answer."""
        self._has_remote_slides = False
        self._plan_all(slides, PlanCache(cache, config), planned)
        is_wanted = cache.local_cache or cache.local_cache_gb or self._has_remote_slides or self.unplanned
        is_cached = is_wanted and cache.local_cache_gb != 0
        folder = Path(cache.local_cache) if cache.local_cache else None
        self._cache = BlockCache(folder, cache.local_cache_gb) if is_cached else None

    def check(self, batch_size: int) -> None:
        usable = int(self.counts.any(axis=0).sum())
        if not usable:
            first = self.reports[0]
            raise InputError(f"no slide has a tile to draw; {first.slide_id}: {first.reason}")
        if unmet := np.flatnonzero(~self.counts.any(axis=1)).tolist():
            raise InputError(f"no slide has a tile at {self._unusable_mpps[unmet[0]]}")
        self.sampler.check(usable, batch_size)
        if self.counts.sum() < batch_size:
            raise InputError(
                f"the slides hold {self.counts.sum()} tiles, too few for a batch of {batch_size}; lower the batch "
                "size or --mpp, or give more slides"
            )

    def new_faults(self) -> Iterator[str]:
        """Yield a message for each slide that has newly failed, come back, or shown its first damaged tile."""
        while not self._faults.empty():
            yield self._faults.get()

    def batches(self, sampler: Sampler, first: int, batch_size: int) -> Generator[Batch, None, None]:
        steps = iter(count(first) if sampler.steps is None else range(first, first + sampler.steps))
        budget = chunk_pixels(self._config.device, at_random=True)
        steps_per_chunk = int(np.clip(budget // (batch_size * self._pixels_per_tile()), 1, _MOST_STEPS_A_CHUNK))

        def make(steps: list[int]) -> list[Batch]:
            draws = [self._draw(sampler, batch_size, step) for step in steps]
            drawn, jitters = map(np.concatenate, zip(*draws, strict=True))
            tiles = self._render(drawn, jitters, budget)
            starts = range(0, len(tiles.drawn), batch_size)
            return [
                self._make_batch(tiles[start : start + batch_size], sampler, step, budget)
                for start, step in zip(starts, steps, strict=True)
            ]

        def make_or_wait(steps: list[int]) -> list[Batch]:
            while True:
                returned = self._hung.returned
                try:
                    return make(steps)
                except SlideError:
                    if not self._hung.wait_for_one(returned, self._update_hung):
                        raise

        chunk_steps = iter(lambda: list(islice(steps, steps_per_chunk)), [])
        with closing(prefetch_chunks(make_or_wait, chunk_steps, self._config.device)) as chunks:
            for chunk in chunks:
                yield from chunk

    def _plan_all(
        self, slides: Sequence[SlideSource], cache: PlanCache, planned: Callable[[SlideReport], object]
    ) -> None:
        # Each rank starts at a different slide, and so finds that the others have made most of the plans.
        order = np.roll(np.arange(len(slides)), -(self.sampler.rank or 0) * len(slides) // (self.sampler.ranks or 1))

        settings = self._config.settings

        def plan(source: SlideSource) -> _Planned:
            if is_remote(source.path):
                self._has_remote_slides = True
            return [cache.plan(source, mpp) for mpp in self._mpps]

        def plan_unless_hung(_: int, slide: int) -> _Planned | None:
            open_slide = partial(slides[slide].open, settings.slide_mpp, settings.reader, settings.icc)
            return self._hung.plan(slide, partial(plan, slides[slide]), open_slide)

        with closing(prefetch(plan_unless_hung, order.tolist(), planner_threads())) as results:
            for slide, found in zip(order.tolist(), results, strict=True):
                if found is None:
                    self.unplanned.add(slide)
                    self._reported_hung.add(slide)
                    found = [(SlideReport(slides[slide].id, "failed", HUNG), None)] * len(self._mpps)
                self.reports[slide] = self._add_plans(slide, found)
                planned(self.reports[slide])

    def _add_plans(self, slide: int, found: _Planned) -> SlideReport:
        for scale, (report, own) in enumerate(found):
            if own:
                self._plans[scale * self.counts.shape[1] + slide], self.counts[scale, slide] = own, len(own.tiles)
            else:
                self._unusable_mpps[scale] = f"{self._mpps[scale]:g} µm/px; {report.slide_id}: {report.reason}"
        report = next((report for report, own in found if own), found[0][0])
        report.tiles = int(self.counts[:, slide].sum())
        return report

    def _update_hung(self) -> list[int]:
        """Return the slides that are set aside, and report each change."""
        with self._lock:
            hung, answered = self._hung.update()
            for slide in answered.keys() & self._reported_hung:
                report = self.reports[slide]
                self._reported_hung.remove(slide)
                if slide in self.unplanned:
                    self.unplanned.remove(slide)
                    vars(report).update(vars(self._add_plans(slide, answered[slide].result())))
                elif report.reason == HUNG:
                    report.status, report.reason = "done", ""
                self._faults.put(f"{report.slide_id}: {report.reason or 'it answers again, and its tiles are drawn'}")
            for slide in sorted({*hung} - self._reported_hung):
                self._reported_hung.add(slide)
                if self.reports[slide].status != "empty":
                    self._report_failure(self.reports[slide], HUNG)
        return hung

    def _pixels_per_tile(self) -> float:
        """The approximate number of pixels that are decoded for one tile."""
        levels = [(plan.crop_spec.span, plan.crop_spec.layer.level) for plan in list(self._plans.values())]
        spans, widths, heights = np.array([(span, level.tile_width, level.tile_height) for span, level in levels]).T
        sources = np.mean((spans / widths + 1) * (spans / heights + 1) * coded_pixels(widths, heights))
        return max(float(sources), self._config.size**2)

    def _draw(
        self, sampler: Sampler, batch_size: int, step: int, attempt: int = 0, without: Iterable[int] = ()
    ) -> tuple[Indices, NDArray[np.float64]]:
        """Draw tiles, and the fraction of a stride by which each may move."""
        drawn = sampler.draw(self.counts, batch_size, step, attempt, list(without))
        return drawn, sampler.jitters(batch_size, step, attempt)

    def _make_batch(self, tiles: _Tiles, sampler: Sampler, step: int, budget: int) -> Batch:
        """Make one step's batch. The replacements depend only on the slides, so a resumed stream picks the same."""
        if (tiles.damaged | tiles.unreadable | tiles.blurred).any():
            self._replace_unusable(tiles, sampler, step, budget)
        return Batch(
            images=tiles.images,
            slide=torch.from_numpy(tiles.drawn[:, 1].copy()),
            coords=torch.from_numpy(tiles.coords),
            focus=torch.from_numpy(tiles.focus),
            step=step,
            mpp=torch.from_numpy(tiles.mpp),
        )

    def _replace_unusable(self, tiles: _Tiles, sampler: Sampler, step: int, budget: int) -> None:
        tried, without = set(map(tuple, tiles.drawn.tolist())), set[int]()
        met_blurred = False
        for attempt in count(1):
            without.update(tiles.drawn[tiles.unreadable, 1].tolist())
            # Replacements come from the same slide at first, so that the batch keeps its slides. If blurred tiles
            # were replaced like that in uniform sampling, the few sharp tiles of a blurred slide would be favoured.
            prefers_own = tiles.damaged | tiles.blurred if sampler.groups_by_slide else tiles.damaged
            from_own_slide = attempt <= _ATTEMPTS_ON_OWN_SLIDE and prefers_own.any()
            unusable = np.flatnonzero(
                prefers_own if from_own_slide else tiles.damaged | tiles.unreadable | tiles.blurred
            )
            if not len(unusable):
                return
            met_blurred = met_blurred or bool(tiles.blurred.any())
            if met_blurred:
                if attempt > _MAX_ATTEMPTS_FOR_FOCUS + len(without):
                    raise InputError("too few tiles are sharp enough to fill a batch; lower --min-focus")
            elif attempt > _MAX_ATTEMPTS + len(without):
                raise SlideError("too many tiles are damaged to fill a batch; download or copy the slides again")
            drawn, jitters = self._draw(sampler, len(tiles.drawn), step, attempt, without)
            if from_own_slide:
                drawn = sampler.draw_again(self.counts, tiles.drawn[unusable], step, attempt)
            untried = {tile: row for row, tile in enumerate(map(tuple, drawn.tolist())) if tile not in tried}
            if rows := list(untried.values())[: len(unusable)]:
                tried.update(map(tuple, drawn[rows].tolist()))
                places = unusable[rows] if from_own_slide else unusable[: len(rows)]
                tiles[places] = self._render(drawn[rows], jitters[rows], budget)

    def _render(self, drawn: Indices, jitters: NDArray[np.float64], budget: int) -> _Tiles:
        """The tiles of slides that hang are not read, and count as unreadable."""
        while True:
            hung = self._update_hung()
            if not hung or not (is_hung := np.isin(drawn[:, 1], hung)).any():
                if tiles := self._render_unless_hung(drawn, jitters, budget):
                    return tiles
                continue
            tiles, rows = _Tiles.unread(drawn, self._config), np.flatnonzero(~is_hung)
            if len(rows):
                tiles[rows] = self._render(drawn[rows], jitters[rows], budget)
            return tiles

    def _render_unless_hung(self, drawn: Indices, jitters: NDArray[np.float64], budget: int) -> _Tiles | None:
        config, slides = self._config, self.counts.shape[1]
        keys, plan_of = np.unique(drawn[:, 0] * slides + drawn[:, 1], return_inverse=True)
        plans, order = [self._plans[key] for key in keys.tolist()], np.argsort(plan_of, kind="stable")
        numbers, bounds = drawn[order, 2], [0, *np.cumsum(np.bincount(plan_of)).tolist()]
        found = np.empty((len(drawn), 3), np.int64)
        found[order] = np.concatenate(
            [
                plan.tiles.take(numbers[start:stop], 0)
                for plan, (start, stop) in zip(plans, pairwise(bounds), strict=True)
            ]
        )
        geometries = np.array([(plan.geometry.stride, plan.geometry.downsample, plan.geometry.mpp) for plan in plans])
        strides, downsamples, mpps = geometries[plan_of].T
        windows = Windows(
            [plan.crop_spec for plan in plans], plan_of, apply_jitter(found[:, :2], found[:, 2], strides, jitters)
        )
        coords = np.rint(windows.positions * downsamples[:, None]).astype(np.int64)

        def render_pieces() -> list[Rendered]:
            return [
                render(windows.subset(rows), config.size, config.filter, config.device, self._cache)
                for rows in _split_to_budget(windows, budget)
            ]

        pieces = self._hung.read(config.device.on_current_stream(render_pieces), partial(self._probes, windows, drawn))
        if pieces is None:
            return None
        images = pieces[0].images if len(pieces) == 1 else torch.cat([piece.images for piece in pieces])
        errors = {number: error for piece in pieces for number, error in piece.errors.items()}
        unreadable = np.isin(plan_of, list(errors))
        damaged = np.concatenate([piece.damaged for piece in pieces]) & ~unreadable
        focus = np.concatenate([piece.focus for piece in pieces])
        blurred = is_below(focus, config.min_focus) & ~damaged & ~unreadable
        if config.settings.stain == "vahadane-per-tile":
            normalise_each(images, np.array([plan.background for plan in plans])[plan_of], config.target, config.device)
        with self._lock:
            self.fetched_bytes += sum(piece.fetched_bytes for piece in pieces)
            for number, error in errors.items():
                self._report_failure(self.reports[keys[number] % slides], error)
            for slide, at in zip(drawn[damaged, 1].tolist(), coords[damaged].tolist(), strict=True):
                self._report_damage(self.reports[slide], at)
            for key, number in zip(keys[plan_of[blurred]].tolist(), drawn[blurred, 2].tolist(), strict=True):
                self._report_blur(key, number)
        return _Tiles(drawn, images, coords, mpps.copy(), focus, damaged, unreadable, blurred)

    def _probes(self, windows: Windows, drawn: Indices) -> Probes:
        """Read the same tiles again, a few at a time. Some formats are read only as they are decoded."""

        def probes(slide: int) -> Iterator[Callable[[], None]]:
            own = np.flatnonzero(drawn[:, 1] == slide)
            for rows in np.split(own, range(_TILES_A_PROBE, len(own), _TILES_A_PROBE)):
                specs = [windows.specs[number] for number in windows.spec_of[rows]]
                yield partial(_read, Windows(specs, np.arange(len(rows)), windows.positions[rows]), self._cache)

        return {slide: probes(slide) for slide in np.unique(drawn[:, 1]).tolist()}

    def _touch(self, slide: int) -> None:
        """Read one tile, unless the slide would have to be opened for that."""
        plan = self._plans.get(slide)
        if plan and plan.crop_spec.layer.index:
            _read(Windows.join([(plan.crop_spec, plan.tiles[:1, :2].astype(np.int64))]), None)
        else:
            self._slides[slide].path.exists()

    def _report_blur(self, key: int, number: int) -> None:
        """Count a tile once, however often it is drawn."""
        if key not in self._found_blurred:
            self._found_blurred[key] = np.zeros(len(self._plans[key].tiles), bool)
        if not self._found_blurred[key][number]:
            self._found_blurred[key][number] = True
            self.reports[key % self.counts.shape[1]].blurred_tiles += 1

    def _report_failure(self, report: SlideReport, error: str) -> None:
        if report.status != "failed":
            report.fail(error)
            self._faults.put(f"{report.slide_id}: {error}")

    def _report_damage(self, report: SlideReport, at: list[int]) -> None:
        if not report.damaged_tiles:
            self._faults.put(f"{report.slide_id}: the tile at {tuple(at)} is damaged; such tiles are replaced")
        if len(report.damaged_coords) < _MAX_DAMAGED_LISTED and at not in report.damaged_coords:
            report.damaged_coords.append(at)
            report.damaged_tiles += 1
            if report.damaged_tiles > MAX_DAMAGED_FRACTION * report.tiles:
                self._report_failure(
                    report, "over 1% of its tiles are damaged, and only the rest are drawn; copy it again"
                )


def _read(windows: Windows, cache: BlockCache | None) -> None:
    decode(windows.request()[0], CPU, cache)


def _split_to_budget(windows: Windows, budget: int) -> Iterator[slice]:
    """Split windows that need much more than the budget, as on slides that lack a suitable level."""
    piece_of = (np.cumsum(windows.source_pixels()) - 1) // (3 * budget // 2)
    starts = np.flatnonzero(np.diff(piece_of, prepend=-1)).tolist()
    return (slice(start, stop) for start, stop in pairwise([*starts, len(piece_of)]))
