"""Batches of tissue tiles from any number of slides."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from tilestream_kernels.resample import Filter

from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..core.devices import DeviceLike, record_stream, resolve_device
from ..core.errors import InputError, SlideError
from ..core.prefetch import prefetch
from ..tiling.settings import MAX_SIZE, Stain, TileSettings
from .batches import Batch, batches
from .chunks import prefetch_chunks, render_chunks
from .plan import ListedTiles, SlideJob, StreamConfig, TilesOf, planners, start_job
from .random_access import RandomAccess
from .samplers import Sampler, UniformSampler
from .settings import CacheSettings
from .slide_report import SlideReport
from .views import Views

_VIEWS_AHEAD, _VIEW_LANES = 3, 100


class TileStream(IterableDataset[Batch]):
    """Iterate over it for `Batch`es of `size`-pixel tiles at `mpp` µm/px.

    `slides` is files, folders, tables with a `path` column, or open slides. `sampler=None` walks each
    slide's grid once. A `Sampler` draws full batches at random, at one `mpp` or several, and `cache` says
    where it keeps plans and bytes. `views` adds augmented views to each batch. `resize_to` delivers the
    same tiles at another size, in one resize with `filter`. `tiles_of(slide)` may give coordinates and a
    side, in level-0 pixels, in place of the grid. Those tiles are all delivered, in order, unless
    `max_background` is passed. `options` are the other fields of `TileSettings`, such as `overlap`,
    `max_background` and `annotations`.

    A slide that fails gives a warning and the rest go on; if all fail, `SlideError` is raised.
    `reports[i]` says what became of `slides[i]`, once it has ended or, with a sampler, been planned.
    """

    def __init__(
        self,
        slides: Slides,
        size: int = 256,
        mpp: float | Sequence[float] = 0.5,
        stain: Stain | None = None,
        sampler: Sampler | None = None,
        batch_size: int = 512,
        device: DeviceLike = "auto",
        *,
        views: Views | None = None,
        cache: CacheSettings | None = None,
        resize_to: int | None = None,
        filter: Filter = "bilinear",
        tiles_of: TilesOf | None = None,
        **options: Any,
    ) -> None:
        self._mpps: list[float] = list(dict.fromkeys(np.ravel(mpp).tolist()))
        if len(self._mpps) != 1 and not (sampler and self._mpps):
            raise InputError(f"mpp must be one number or, with a sampler, several, not {mpp}")
        if tiles_of and options.get("max_background") is None:
            options["max_background"] = 1.0
        settings, *_ = [TileSettings(size=size, mpp=each, stain=stain or "none", **options) for each in self._mpps]
        if sampler is not None and not isinstance(sampler, Sampler):
            raise InputError(f"{sampler!r} is not a sampler; use UniformSampler() or TwoLevelSampler(4)")
        if sampler and tiles_of and (sampler.jitter or not isinstance(tiles_of, ListedTiles)):
            raise InputError("a sampler draws from the grid; leave out tiles_of, or list the tiles with keep")
        if views is not None and not isinstance(views, Views):
            raise InputError("views must be a Views; wrap them, as in Views(moco_views())")
        if batch_size < 1:
            raise InputError(f"--batch-size must be at least 1, not {batch_size}")
        if filter not in ("bilinear", "bicubic", "lanczos"):
            raise InputError(f"unknown filter {filter!r}; use bilinear, bicubic or lanczos")
        if resize_to is not None and resize_to not in range(1, MAX_SIZE + 1):
            raise InputError(f"resize_to must be a whole number from 1 to {MAX_SIZE}, not {resize_to}")
        self.config = StreamConfig.of(settings, resolve_device(device), resize_to, filter, tiles_of)
        self.slides: list[SlideSource] = list_slides(slides)
        if sampler:
            sampler.check(len(self.slides), batch_size)
        self.sampler, self.batch_size, self.views = sampler, batch_size, views
        self.step = 0
        """The number of the next batch. A sampler's passes carry on from it, so setting it resumes them."""
        self.reports: dict[int, SlideReport] = {}
        self._cache = cache or CacheSettings()
        self._access: RandomAccess | None = None

    def __len__(self) -> int:
        if not self.sampler or self.sampler.steps is None:
            raise TypeError("only a stream whose sampler has `steps` knows its length")
        return self.sampler.steps

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_access": None}

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker and (worker.dataset is self or (self.sampler and not self.sampler.ranks and worker.num_workers > 1)):
            raise InputError("DataLoader workers would all make the same batches; use num_workers=0, as it has threads")
        with closing(self.sampled() if self.sampler else self._delivered(self._grid(), UniformSampler())) as source:
            for batch in source:
                for fault in self._access.new_faults() if self._access else ():
                    warnings.warn(fault, stacklevel=2)
                yield batch

    def sampled(self) -> Generator[Batch, None, None]:
        """A pass of the sampler. Failures are left to the caller."""
        access = self.plan()
        assert self.sampler
        return self._delivered(access.batches(self.sampler.placed(), self.step, self.batch_size), self.sampler)

    def plan(self, planned: Callable[[SlideReport], object] | None = None) -> RandomAccess:
        """Find every slide's tiles for the sampler, as the first pass would. `planned` hears of each slide."""
        if not self.sampler:
            raise InputError("only a stream with a sampler is planned ahead; iterate over this one")
        if not self._access:
            listener = planned or _warn_if_failed
            self._access = RandomAccess(self.slides, self._mpps, self.config, self.sampler, self._cache, listener)
            self.reports = dict(sorted(self._access.reports.items()))
        self._access.check(self.batch_size)
        return self._access

    def _grid(self) -> Generator[Batch, None, None]:
        with closing(self.events()) as events:
            for event in events:
                if isinstance(event, Batch):
                    yield event
                    continue
                is_last = len(self.reports) == len(self.slides)
                if is_last and all(report.status == "failed" for report in self.reports.values()):
                    raise SlideError(f"{event.report.slide_id}: {event.report.reason}")
                _warn_if_failed(event.report)
                if self.config.tiles_of and event.report.damaged_tiles:
                    missing = f"{event.report.damaged_tiles} of the given tiles are damaged and were left out"
                    warnings.warn(f"{event.report.slide_id}: {missing}; match tiles by `coords`", stacklevel=4)

    def _delivered(self, source: Generator[Batch, None, None], sampler: Sampler) -> Generator[Batch, None, None]:
        with closing(self._with_views(source, sampler)) as finished:
            for batch in finished:
                record_stream(batch.images, *batch.views)
                self.step += 1
                yield batch

    def _with_views(self, source: Generator[Batch, None, None], sampler: Sampler) -> Generator[Batch, None, None]:
        views, device = self.views, self.config.device
        if not views:
            return source
        sampler = sampler.placed()

        def numbered(first: int) -> Generator[tuple[int, Batch], None, None]:
            with closing(source):
                for step in count(first):
                    # A batch may be joined from pieces, which must not wait behind the caller's model.
                    with device.side_stream(_VIEW_LANES - 1) if not self.sampler else nullcontext():
                        batch = next(source, None)
                    if batch is None:
                        return
                    yield step, batch

        def add_views(item: tuple[int, Batch]) -> Batch:
            step, batch = item
            return replace(batch, views=views(batch.images, sampler.view_seed(step)))

        return prefetch_chunks(add_views, numbered(self.step), device, _VIEWS_AHEAD, _VIEW_LANES)

    def events(self) -> Generator[Batch | SlideJob, None, None]:
        """The batches and, after the last tile of each slide, its job. Failures are left to the caller."""
        self.reports = {}
        with closing(stream_events(self.slides, self.config, self.batch_size)) as events:
            for event in events:
                if isinstance(event, SlideJob):
                    self.reports[event.index] = event.report
                yield event


def stream_events(
    sources: Iterable[SlideSource | None],
    config: StreamConfig,
    batch_size: int,
    planned: Callable[[SlideJob], object] = lambda _: None,
) -> Generator[Batch | SlideJob, None, None]:
    """Slides are numbered by their place in `sources`. A None there says to finish those so far without waiting."""

    def plan(index: int, source: SlideSource | None) -> SlideJob | None:
        if not source:
            return None
        planned(job := start_job(index, source, config))
        return job

    with closing(render_chunks(prefetch(plan, sources, planners()), config)) as chunks:
        yield from batches(chunks, batch_size, config.device)


def _warn_if_failed(report: SlideReport) -> None:
    if report.status == "failed":
        warnings.warn(f"{report.slide_id}: {report.reason}", stacklevel=4)
