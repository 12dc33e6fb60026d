"""Batches of tissue tiles from any number of slides."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from tilestream_kernels.crop import Filter

from ..cohorts.settings import TableLike
from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..core.devices import DeviceLike, record_stream, resolve_device
from ..core.errors import InputError, SlideError
from ..core.prefetch import prefetch
from ..core.settings import StrPath, flags_as_keywords
from ..slides.settings import ReaderName
from ..tiling.settings import MAX_SIZE, Scale, Segmenter, Stain, TileSettings
from .batches import Batch, batches
from .chunks import prefetch_chunks, render_chunks
from .plan import ListedTiles, SlideJob, StreamConfig, TilesOf, planner_threads, start_job
from .plan_cache import PlanCache
from .progress import Position, Progress, StreamIdentity
from .random_access import RandomAccess
from .samplers import Sampler, UniformSampler
from .settings import CacheSettings, FocusSettings, errors_name_keywords_outside_jobs
from .slide_report import SlideReport
from .views import Views

_VIEWS_AHEAD, _VIEW_LANES = 3, 100


class TileStream(IterableDataset[Batch]):
    """An iterable of `Batch`es of tissue tiles.

    A slide that fails gives a warning, and the other slides continue. If all fail, `SlideError` is raised.
    `reports[i]` describes `slides[i]` once that slide has ended or, with a sampler, has been planned.

    Args:
        slides: Files, folders, tables with a `path` column, or open slides.
        size: The side of each tile, in pixels.
        mpp: The pixel size of each tile, in micrometres. With a sampler, it may be a list.
        stain: Stain normalisation, fitted once for each slide or for each tile.
        sampler: Draws full batches at random. Without one, the stream goes through each slide's grid once.
        batch_size: The number of tiles in a batch.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        overlap: The fraction of a tile's side that overlaps its neighbour.
        max_background: Drop tiles with a larger fraction of background. The default is 0.85, or 1 with `masks`.
        min_focus: Drop tiles with a lower focus score; 0.3 drops the blurred ones. By default all are kept.
        segmenter: Your own function that finds the tissue, or its name as FILE.py:FUNCTION.
        masks: A folder of masks (images or GeoJSON) to use in place of the tissue mask.
        annotations: A folder of QuPath, ASAP, ImageScope or HALO files. Only tiles centred in an annotation are kept.
        classes: Use only annotations of these classes, given as A,B.
        exclude_classes: Remove annotations of these classes from the others.
        frame: The origin of annotation coordinates: the corner of the scanned area, or of the slide.
        keep: The result of `filter`, or a table of tiles (a file or a DataFrame) with the columns slide_id, x and y.
        tiles_of: A function that returns a slide's tiles in place of the grid: their coordinates and their side, in
            level-0 pixels. They are all delivered in order, unless you pass `max_background` or `min_focus`.
        stain_target: An H&E image whose stains the tiles should match.
        resize_to: Deliver the same tiles with this side in pixels. They are still resized only once.
        filter: The filter for resizing.
        views: Adds augmented views to each batch.
        slide_mpp: The pixel size, in micrometres, of slides that have no plausible one.
        upsample: Enlarge slides that are coarser than `mpp`.
        icc: Convert each slide from its ICC profile to sRGB, on the CPU.
        reader: Read with this library instead of the fastest one.
        scale: How `size` and `mpp` are rounded to level-0 pixels, to reproduce the tiles of another tool.
        cache: Where plans are cached and, with a sampler, slide data.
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
        overlap: float = 0.0,
        max_background: float | None = None,
        min_focus: float | None = None,
        segmenter: Segmenter | None = None,
        masks: StrPath | None = None,
        annotations: StrPath | None = None,
        classes: str | None = None,
        exclude_classes: str | None = None,
        frame: Literal["auto", "bounds", "slide"] = "auto",
        keep: TableLike | None = None,
        tiles_of: TilesOf | None = None,
        stain_target: StrPath | None = None,
        resize_to: int | None = None,
        filter: Filter = "bilinear",
        views: Views | None = None,
        slide_mpp: float | None = None,
        upsample: bool = False,
        icc: bool = False,
        reader: ReaderName = "auto",
        scale: Scale = "nearest",
        cache: CacheSettings | None = None,
    ) -> None:
        self._mpps: list[float] = list(dict.fromkeys(np.ravel(mpp).tolist()))
        if len(self._mpps) != 1 and not (sampler and self._mpps):
            raise InputError(f"mpp must be one number or, with a sampler, several, not {mpp}")
        if sampler is not None and not isinstance(sampler, Sampler):
            raise InputError(f"{sampler!r} is not a sampler; use UniformSampler() or TwoLevelSampler(4)")
        if sampler and tiles_of and (sampler.jitter or not isinstance(tiles_of, ListedTiles)):
            raise InputError("a sampler draws from the grid; leave out tiles_of, or list the tiles with keep")
        if views is not None and not isinstance(views, Views):
            raise InputError("views must be a Views; wrap them, as in Views(moco_views())")
        if filter not in ("bilinear", "bicubic", "lanczos"):
            raise InputError(f"unknown filter {filter!r}; use bilinear, bicubic or lanczos")
        if resize_to is not None and resize_to not in range(1, MAX_SIZE + 1):
            raise InputError(f"resize_to must be a whole number from 1 to {MAX_SIZE}, not {resize_to}")
        with errors_name_keywords_outside_jobs():
            if batch_size < 1:
                raise InputError(f"--batch-size must be at least 1, not {batch_size}")
            settings = TileSettings(
                size=size,
                mpp=self._mpps[0],
                stain=stain or "none",
                overlap=overlap,
                max_background=1.0 if tiles_of and max_background is None else max_background,
                segmenter=segmenter,
                masks=masks,
                annotations=annotations,
                classes=classes,
                exclude_classes=exclude_classes,
                frame=frame,
                keep=keep,
                stain_target=stain_target,
                slide_mpp=slide_mpp,
                upsample=upsample,
                icc=icc,
                reader=reader,
                scale=scale,
            )
            for other_mpp in self._mpps[1:]:
                replace(settings, mpp=other_mpp)  # This validates it.
            focus = FocusSettings(min_focus=min_focus)
            self.config = StreamConfig.of(
                settings, resolve_device(device), resize_to, filter, tiles_of, focus.min_focus
            )
            self.slides: list[SlideSource] = list_slides(slides)
            if sampler:
                sampler.check(len(self.slides), batch_size)
        self.sampler, self.batch_size, self.views = sampler, batch_size, views
        self._progress = Progress(sampler)
        # At the start of each epoch, Lightning calls `batch_sampler.sampler.set_epoch` on its data loader.
        self.batch_sampler = SimpleNamespace(sampler=self._progress)
        self.reports: dict[int, SlideReport] = {}
        self._cache = cache or CacheSettings()
        self._access: RandomAccess | None = None

    @property
    def step(self) -> int:
        """The number of the next batch. If you set it, a sampler's next pass starts there."""
        return self._progress.position.step

    @step.setter
    def step(self, step: int) -> None:
        self._progress.move_to(Position(int(step)))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest delivered batch. With a sampler, it is the same on every rank."""
        return self._identity.state(self._progress.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`. The state of other slides or settings raises `InputError`."""
        self._progress.move_to(self._identity.position_in(state, self.slides))

    @cached_property
    def _identity(self) -> StreamIdentity:
        return StreamIdentity.of(self.slides, self.config, self._mpps, self.sampler, self.batch_size)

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
            raise InputError("DataLoader workers would all make the same batches; use num_workers=0")
        if self.sampler:
            source = self.sampled()
        else:
            start = self._progress.start_pass()
            source = self._delivered(self._grid(start), UniformSampler(), start)
        with errors_name_keywords_outside_jobs(), closing(source):
            for batch in source:
                for fault in self._access.new_faults() if self._access else ():
                    warnings.warn(flags_as_keywords(fault), stacklevel=2)
                yield batch

    def sampled(self) -> Generator[Batch, None, None]:
        """One pass of the sampler, without warnings. The caller must report the slides that fail."""
        access = self.plan()
        assert self.sampler
        sampler, start = self.sampler.with_rank(), self._progress.start_pass()
        if sampler.steps:
            sampler = replace(sampler, steps=sampler.steps - start.batches_in_pass)
        return self._delivered(access.batches(sampler, start.step, self.batch_size), sampler, start)

    def plan(self, planned: Callable[[SlideReport], object] | None = None) -> RandomAccess:
        """Find every slide's tiles for the sampler, as the first pass would. `planned` is called with each report."""
        if not self.sampler:
            raise InputError("only a stream with a sampler is planned ahead; iterate over this one")
        with errors_name_keywords_outside_jobs():
            if not self._access:
                listener = planned or _warn_if_failed
                self._access = RandomAccess(self.slides, self._mpps, self.config, self.sampler, self._cache, listener)
                self.reports = dict(sorted(self._access.reports.items()))
            self._access.check(self.batch_size)
        return self._access

    def _grid(self, start: Position) -> Generator[Batch, None, None]:
        with closing(self._events(start)) as events:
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

    def _delivered(
        self, source: Generator[Batch, None, None], sampler: Sampler, position: Position
    ) -> Generator[Batch, None, None]:
        with closing(self._with_views(source, sampler, position.step)) as finished:
            for batch in finished:
                record_stream(batch.images, *batch.views)
                batch = replace(self._uploaded(batch), _on_use=partial(self._progress.use, position.step))
                position = position.after(None if self.sampler else batch.slide.numpy())
                self._progress.deliver(position)
                yield batch
        self._progress.end_pass(position.step)

    def _uploaded(self, batch: Batch) -> Batch:
        """A GPU on which our kernels cannot run gets the batches that the CPU has made."""
        if self.config.destination == self.config.device:
            return batch
        upload = self.config.destination.upload
        return replace(batch, images=upload(batch.images), views=[upload(view) for view in batch.views])

    def _with_views(
        self, source: Generator[Batch, None, None], sampler: Sampler, first: int
    ) -> Generator[Batch, None, None]:
        views, device = self.views, self.config.device
        if not views:
            return source
        sampler = sampler.with_rank()

        def numbered() -> Generator[tuple[int, Batch], None, None]:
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

        return prefetch_chunks(add_views, numbered(), device, _VIEWS_AHEAD, _VIEW_LANES)

    def events(self) -> Generator[Batch | SlideJob, None, None]:
        """Yield the batches and, after each slide's last tile, its job. The caller must report slides that fail."""
        with closing(self._events(Position())) as events:
            for event in events:
                yield self._uploaded(event) if isinstance(event, Batch) else event

    def _events(self, start: Position) -> Generator[Batch | SlideJob, None, None]:
        self.reports = {}
        with closing(
            stream_events(self.slides, self.config, self.batch_size, cache=self._cache, start=start)
        ) as events:
            for event in events:
                if isinstance(event, SlideJob):
                    self.reports[event.index] = event.report
                yield event


def stream_events(
    sources: Iterable[SlideSource | None],
    config: StreamConfig,
    batch_size: int,
    planned: Callable[[SlideJob], object] = lambda _: None,
    cache: CacheSettings | None = None,
    start: Position | None = None,
) -> Generator[Batch | SlideJob, None, None]:
    """Yield batches and finished jobs. A None in `sources` flushes the slides before it, without a full batch."""
    plans = cache and PlanCache(cache, config)
    first, skipped = (start.slide, start.tiles_of_slide) if start else (0, 0)

    def plan(index: int, source: SlideSource | None) -> SlideJob | None:
        if not source or index < first:
            return None
        job = plans.grid_job(index, source) if plans else start_job(index, source, config)
        planned(job)
        return job

    with closing(render_chunks(prefetch(plan, sources, planner_threads()), config)) as chunks:
        yield from batches(chunks, batch_size, config.device, skipped)


def _warn_if_failed(report: SlideReport) -> None:
    if report.status == "failed":
        warnings.warn(f"{report.slide_id}: {flags_as_keywords(report.reason)}", stacklevel=4)
