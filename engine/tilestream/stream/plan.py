"""Plans a slide before its tiles are read: it finds the tissue, selects the tiles and fits the stain."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from tilestream_kernels.crop import Filter

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Floats, Indices
from ..core.devices import Device
from ..core.errors import InputError, SlideError, one_line
from ..core.threads import core_count
from ..slides.reader import WHITE, to_level
from ..slides.slide import Slide
from ..stain.vahadane import (
    FIT_PIXELS,
    StainFits,
    StainTarget,
    Transforms,
    fit_stains,
    sample_pixels,
    stain_target,
    transforms,
)
from ..tiling.grid import choose_geometry, grid_positions
from ..tiling.regions.regions import RegionSelector
from ..tiling.selection import TileCoverage, TileSelection, select_tiles
from ..tiling.settings import MAX_BACKGROUND, TileSettings
from ..tiling.tissue.detection import TissueDetector
from ..tiling.tissue.features import Colour
from ..tiling.tissue.overview import read_overview
from ..tiling.tissue.result import MaskPicture, Tissue, TissueOutline
from .focus import Scores, blurred_fraction, focus_step
from .slide_report import SlideReport
from .windows import CropSpec, Windows, render

TilesOf = Callable[[Slide], tuple[ArrayLike, float]]
"""Gives a slide's tiles in place of a grid: their coordinates and their side, in level-0 pixels."""

_FIT_TILES, _FIT_SOURCE_PIXELS = 48, 1 << 24
_THIN_SIDE = 64


@runtime_checkable
class ListedTiles(Protocol):
    """A `TilesOf` that a sampler can draw from, since its plans can be stored."""

    def fingerprint(self, slide_id: str) -> str: ...


@runtime_checkable
class FittedTiles(Protocol):
    """A `TilesOf` whose tiles come from a run. Where the run stored a stain fit, it is used in place of a new one."""

    def stain_fit(self, slide_id: str) -> StainFits | None: ...


@dataclass(frozen=True)
class StreamConfig:
    """The settings that a stream applies to every slide."""

    settings: TileSettings
    target: StainTarget
    size: int
    """The side of the delivered images in pixels. An encoder may need another size than that of the tiles."""
    filter: Filter
    device: Device
    """Where the tiles are decoded and cropped."""
    destination: Device
    """Where the tiles are used. It differs from `device` only for a GPU on which our kernels cannot run."""
    regions: RegionSelector
    detector: TissueDetector
    tiles_of: TilesOf | None = None
    min_focus: float | None = None
    draws_masks: bool = False
    """Whether jobs come with their `picture` and `outline`."""
    streams_on_device: int = 1
    """The number of streams that share the device's memory."""

    @classmethod
    def of(
        cls,
        settings: TileSettings,
        device: Device,
        size: int | None = None,
        filter: Filter = "bilinear",
        tiles_of: TilesOf | None = None,
        min_focus: float | None = None,
    ) -> "StreamConfig":
        target = stain_target(settings.stain_target)
        regions, detector = RegionSelector(settings), TissueDetector(settings.segmenter)
        return cls(
            settings,
            target,
            int(size or settings.size),
            filter,
            device.for_decoding,
            device,
            regions,
            detector,
            tiles_of,
            min_focus,
        )


@dataclass(frozen=True)
class SlidePlan:
    slide: Slide
    selection: TileSelection
    background: Floats
    """[1, 3] the RGB colour of the background."""
    background_cutoff: Colour
    transform: Transforms | None = None

    @cached_property
    def crop_spec(self) -> CropSpec:
        geometry = self.selection.geometry
        step = focus_step(self.slide.require_mpp() * geometry.downsample)
        return CropSpec(self.slide.layer(geometry.level), geometry.span, self.background_cutoff, self.transform, step)

    def windows(self, rows: slice | Indices) -> tuple[CropSpec, Indices]:
        return self.crop_spec, to_level(self.selection.coords[rows], self.selection.geometry.downsample)


@dataclass
class SlideJob:
    """The state of one slide while a stream processes it."""

    index: int
    report: SlideReport
    plan: SlidePlan | None = None
    """None once the slide has ended, or if it failed before it had one."""
    picture: MaskPicture | None = None
    outline: TissueOutline | None = None
    emptied_by: str = ""
    """The reason, if the selection left no tile."""
    focus: list[Scores] = field(default_factory=list)
    """The scores so far, including those of the tiles that `min_focus` dropped."""

    @property
    def planned_tiles(self) -> int:
        return len(self.plan.selection.coords) if self.plan else 0

    def close(self) -> None:
        """Complete the report, whose tiles must have been counted, and release the slide."""
        report, plan, self.plan = self.report, self.plan, None
        if plan is None or report.status == "failed":
            return
        selection = plan.selection
        report.unselected_tiles = selection.unselected_tiles
        not_background = report.tiles + report.damaged_tiles + report.unselected_tiles + report.blurred_tiles
        report.background_tiles = selection.grid_tiles - not_background
        if self.focus:
            report.blurred_fraction, self.focus = blurred_fraction(np.concatenate(self.focus)), []
        step_um = selection.geometry.stride * selection.geometry.downsample * plan.slide.require_mpp()
        report.dropped_mm2 = round(report.background_tiles * step_um**2 / 1e6, 4)
        if not report.tiles:
            report.status = "empty"
            if self.emptied_by:
                report.reason = self.emptied_by
            elif report.blurred_tiles:
                report.reason = "every tile is too blurred; scan the slide again, or lower --min-focus"
            elif not selection.grid_tiles:
                side = f"{selection.geometry.side:,.0f} of its pixels"
                report.reason = f"the slide is smaller than one tile, which spans {side}; lower --size or --mpp"
            else:
                report.reason = "no tile holds enough tissue; check the mask, or raise --max-background"


def planner_threads() -> int:
    """How many slides to plan at a time. Each needs up to 300 MB."""
    return min(8, max(2, core_count() // 2))


_busy_lanes: set[int] = set()
_lanes_lock = threading.Lock()


@contextmanager
def _own_stream(device: Device) -> Iterator[None]:
    """Use a CUDA stream that no other planner is using, so that none waits for another's work.

    It is the first free one, because each stream that is ever used keeps its own cache of GPU memory.
    """
    with _lanes_lock:
        lane = next(lane for lane in count(-1, -1) if lane not in _busy_lanes)
        _busy_lanes.add(lane)
    try:
        with device.side_stream(lane):
            yield
    finally:
        _busy_lanes.remove(lane)


def start_job(index: int, source: SlideSource, config: StreamConfig) -> SlideJob:
    """Plan one slide. If that fails, the job has no plan and its report gives the reason."""
    job = SlideJob(index, SlideReport(source.id))
    try:
        job.plan = _plan(source, config, job)
    except (SlideError, MemoryError) as error:
        job.report.fail(one_line(error))
    return job


def _plan(source: SlideSource, config: StreamConfig, job: SlideJob) -> SlidePlan:
    settings, report = config.settings, job.report
    slide = source.open(settings.slide_mpp, settings.reader, settings.icc)
    given, side = _given_tiles(config.tiles_of, slide) if config.tiles_of else (None, None)
    geometry = choose_geometry(slide, settings, side)
    slide.layer(geometry.level)  # Index the level now, so that an error fails only this slide.
    grid = geometry.to_level0(grid_positions(slide.levels[geometry.level], geometry))
    with _own_stream(config.device):
        overview = read_overview(slide, config.device)
    tissue = config.detector(overview)
    fits = stored_stain_fit(config, slide.id)
    # The stain fit uses the whole grid, so that a tile looks the same whichever other tiles are selected.
    wanted = grid if given is None else given
    fit_needs_grid = given is not None and settings.stain == "vahadane" and fits is None
    coverage = TileCoverage.measure(np.concatenate([wanted, grid]) if fit_needs_grid else wanted, geometry, tissue)
    candidates, likely = coverage.subset(slice(len(wanted))).on_tissue(settings.background_limit)
    selection, tiles = select_tiles(slide, candidates, likely, config.regions, settings)
    background = np.array([tissue.background or (WHITE,) * 3], np.float64)
    plan = SlidePlan(slide, selection, background, tissue.background_cutoff)

    _fill_report(plan, tissue, config, report)
    report.notes, report.seen_by_filter = "; ".join(slide.notes + tiles.notes), config.regions.seen_by_filter(slide.id)
    if config.draws_masks:
        job.picture, job.outline = MaskPicture.of(tissue), TissueOutline.of(tissue, report.bounds)
    job.emptied_by = "the tile list has none" if given is not None and not len(given) else tiles.emptied_by
    if settings.stain != "vahadane" or not len(selection.coords):
        return plan
    if fits is None:
        candidates, likely = coverage.subset(slice(len(wanted) if fit_needs_grid else 0, None)).on_tissue(
            MAX_BACKGROUND
        )
        fits = _fit_stain(replace(plan, selection=candidates.subset(likely)) if likely.any() else plan, config)
    report.stains, report.stain_peaks = fits.stains[0].tolist(), fits.peaks[0].tolist()
    report.stain_flag = str(fits.flags[0])
    return replace(plan, transform=transforms(fits, config.target))


def stored_stain_fit(config: StreamConfig, slide_id: str) -> StainFits | None:
    return config.tiles_of.stain_fit(slide_id) if isinstance(config.tiles_of, FittedTiles) else None


def _given_tiles(tiles_of: TilesOf, slide: Slide) -> tuple[Indices, float]:
    """Call `tiles_of`, and validate the coordinates and the side that it returns."""
    given = tiles_of(slide)
    try:
        listed, side = given
        coords, side = np.asarray(listed, np.float64), float(side)
    except (TypeError, ValueError) as error:
        raise InputError(f"tiles_of must return ([(x, y), ...], side); for {slide.id}: {one_line(error)}") from error
    if not coords.size:
        coords = coords.reshape(0, 2)
    if coords.ndim != 2 or coords.shape[1] != 2 or not np.isfinite(coords).all() or not 0 < side < np.inf:
        raise InputError(
            f"tiles_of must return finite (x, y) pairs and a positive side, but for {slide.id} "
            f"it returned an array of shape {coords.shape} and the side {side:g}"
        )
    return np.rint(coords).astype(np.int64), side


def _fit_stain(plan: SlidePlan, config: StreamConfig) -> StainFits:
    """Fit on tiles spread over the slide, from the half of the tiles that hold the most stained tissue."""
    stained = plan.selection.stained
    rows = np.flatnonzero(stained >= np.median(stained[stained > 0] if stained.any() else stained))
    most = min(_FIT_TILES, max(4, _FIT_SOURCE_PIXELS // plan.selection.geometry.span**2))
    size = int(config.settings.size)
    if len(rows) <= most:
        windows = Windows.join([plan.windows(rows)])
    else:
        windows, size = _within_source_tiles(*plan.windows(rows), most, size)
    with _own_stream(config.device):
        # Damaged tiles are white, and the fit ignores white pixels.
        rendered = render(windows, size, "bilinear", config.device)
        if rendered.errors:
            raise SlideError(rendered.errors[0])
        pixels = sample_pixels(rendered.images.reshape(1, -1, 3), FIT_PIXELS).cpu()
    return fit_stains(pixels, plan.background)


def _within_source_tiles(spec: CropSpec, positions: Indices, wanted: int, size: int) -> tuple[Windows, int]:
    """Choose `wanted` evenly spread tiles, and shrink each to a square that lies in one source tile.

    A whole tile usually needs four source tiles. Also returns the size that gives the squares the tiles' pixel size.
    """
    level, scale = spec.layer.level, spec.span / size
    # Very thin source tiles, such as NDPI's, hold no useful square.
    sides = np.array([side if side >= _THIN_SIDE else 1 << 40 for side in (level.tile_width, level.tile_height)])
    in_first = np.minimum(sides - positions % sides, spec.span)
    in_second = np.minimum(spec.span - in_first, sides)
    squares = np.maximum(in_first, in_second).min(axis=1)
    # From each run of tiles, take the one with the largest square, and among equals the one nearest the middle.
    bounds = np.arange(2 * wanted + 1) * len(positions) // (2 * wanted)
    starts, middles, stops = bounds[:-1:2], bounds[1::2], bounds[2::2]
    distances = np.abs(np.arange(len(positions)) - middles.repeat(stops - starts))
    scores = squares * len(positions) - distances
    rows = [start + scores[start:stop].argmax() for start, stop in zip(starts, stops, strict=True)]

    square_size = min(size, max(squares[rows].min() * size // spec.span, math.isqrt(FIT_PIXELS // wanted) + 1))
    span = max(1, round(square_size * scale))
    offsets = np.where(in_second[rows] > in_first[rows], np.minimum(in_first[rows], spec.span - span), 0)
    return Windows.join([(replace(spec, span=span, focus_step=0), positions[rows] + offsets)]), int(square_size)


def _fill_report(plan: SlidePlan, tissue: Tissue, config: StreamConfig, report: SlideReport) -> None:
    slide, geometry = plan.slide, plan.selection.geometry
    report.decoder = slide.decoder(geometry.level, config.device.kernels)
    report.width, report.height, report.bounds = slide.width, slide.height, slide.reader.header.bounds
    report.slide_mpp, report.mpp_source = slide.mpp, slide.mpp_source
    report.level, report.mpp, report.tile_side = geometry.level, geometry.mpp, geometry.side
    report.tissue_mm2, report.ink_mm2 = tissue.area_mm2(tissue.mask), tissue.area_mm2(tissue.ink)
    report.glass = list(tissue.background) if tissue.background else None
    quality, report.tissue_detector = tissue.quality, config.detector.name
    report.folded_fraction, report.stain_strength = quality.folded_fraction, quality.stain_strength
    # It describes the detector's mask, which the user's masks replace.
    report.left_out_fraction = None if config.settings.masks else quality.left_out_fraction
