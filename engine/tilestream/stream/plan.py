"""All that is worked out once for a slide before its tiles flow: selection and stain."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from tilestream_kernels.resample import Filter

from ..cohorts.slide_list import SlideSource
from ..core.arrays import Floats, Indices
from ..core.devices import Device
from ..core.errors import InputError, SlideError, one_line
from ..core.threads import core_count
from ..slides.reader import WHITE, to_level
from ..slides.slide import Slide
from ..stain.fit import StainFits, fit_stains
from ..stain.transform import StainTarget, Transforms, transforms
from ..stain.vahadane import FIT_PIXELS, sample_pixels, stain_target
from ..tiling.grid import choose_geometry, grid_positions
from ..tiling.regions.regions import Regions
from ..tiling.selection import TileSelection, on_tissue, select_tiles
from ..tiling.settings import MAX_BACKGROUND, TileSettings
from ..tiling.tissue.detection import Tissue, find_tissue
from ..tiling.tissue.glass import Colour
from ..tiling.tissue.outline import TissueOutline
from ..tiling.tissue.overview import read_overview
from ..tiling.tissue.picture import MaskPicture
from .slide_report import SlideReport
from .windows import CropSpec, Windows, render

TilesOf = Callable[[Slide], tuple[ArrayLike, float]]
"""Gives a slide's tiles in place of a grid: their coordinates and their side, in level-0 pixels."""

_FIT_TILES, _FIT_SOURCE_PIXELS = 48, 1 << 24


@runtime_checkable
class ListedTiles(Protocol):
    """A `TilesOf` that a sampler can draw from, since its plans can be stored."""

    def fingerprint(self, slide_id: str) -> str: ...


@dataclass(frozen=True)
class StreamConfig:
    """What a stream makes of every slide."""

    settings: TileSettings
    target: StainTarget
    size: int
    """Pixels a side of the images, which an encoder may want to differ from the tiles'."""
    filter: Filter
    device: Device
    regions: Regions
    tiles_of: TilesOf | None = None
    draws_masks: bool = False
    """Whether jobs come with their `picture` and `outline`."""
    streams_on_device: int = 1
    """How many share its memory."""

    @classmethod
    def of(
        cls,
        settings: TileSettings,
        device: Device,
        size: int | None = None,
        filter: Filter = "bilinear",
        tiles_of: TilesOf | None = None,
    ) -> "StreamConfig":
        target = stain_target(settings.stain_target)
        return cls(settings, target, int(size or settings.size), filter, device, Regions(settings), tiles_of)


@dataclass(frozen=True)
class SlidePlan:
    slide: Slide
    selection: TileSelection
    glass: Floats
    """[1, 3]"""
    background_cutoff: Colour
    transform: Transforms | None = None

    @cached_property
    def cutting(self) -> CropSpec:
        geometry = self.selection.geometry
        return CropSpec(self.slide.layer(geometry.level), geometry.span, self.background_cutoff, self.transform)

    def windows(self, rows: slice | Indices) -> tuple[CropSpec, Indices]:
        return self.cutting, to_level(self.selection.coords[rows], self.selection.geometry.downsample)


@dataclass
class SlideJob:
    """A slide on its way through a stream."""

    index: int
    report: SlideReport
    plan: SlidePlan | None = None
    """None once the slide has ended, or if it failed before it had one."""
    picture: MaskPicture | None = None
    outline: TissueOutline | None = None
    emptied_by: str = ""

    @property
    def planned_tiles(self) -> int:
        return len(self.plan.selection.coords) if self.plan else 0

    def close(self) -> None:
        """Complete the report, once it has its count of tiles, and let go of the slide."""
        report, plan, self.plan = self.report, self.plan, None
        if plan is None or report.status == "failed":
            return
        selection = plan.selection
        report.unselected_tiles = selection.unselected_tiles
        report.background_tiles = selection.grid_tiles - report.tiles - report.damaged_tiles - report.unselected_tiles
        step_um = selection.geometry.stride * selection.geometry.downsample * plan.slide.require_mpp()
        report.dropped_mm2 = round(report.background_tiles * step_um**2 / 1e6, 4)
        if not report.tiles:
            report.status = "empty"
            if self.emptied_by:
                report.reason = self.emptied_by
            elif not selection.grid_tiles:
                report.reason = "the slide is smaller than one tile; lower --size or --mpp"
            else:
                report.reason = "no tile holds enough tissue; check the mask, or raise --max-background"


def planners() -> int:
    """How many slides to plan at a time. Each takes up to 300 MB while it lasts."""
    return min(8, max(2, core_count() // 2))


def start_job(index: int, source: SlideSource, config: StreamConfig) -> SlideJob:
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
    slide.layer(geometry.level)  # indexes the level here, where a failure is this slide's alone
    grid = geometry.to_level0(grid_positions(slide.levels[geometry.level], geometry))
    with config.device.side_stream(lane=-1):
        overview = read_overview(slide, config.device)
    tissue = find_tissue(overview)
    candidates, likely = on_tissue(grid if given is None else given, geometry, tissue, settings.background_limit)
    selection, tiles = select_tiles(slide, candidates, likely, config.regions, settings)
    glass = np.array([tissue.glass or (WHITE,) * 3], np.float64)
    plan = SlidePlan(slide, selection, glass, tissue.background_cutoff)

    _describe(plan, tissue, config, report)
    report.notes, report.seen_by_filter = "; ".join(slide.notes + tiles.notes), config.regions.seen_by_filter(slide.id)
    if config.draws_masks:
        job.picture, job.outline = MaskPicture.of(tissue), TissueOutline.of(tissue, report.bounds)
    job.emptied_by = "the tile list has none" if given is not None and not len(given) else tiles.emptied_by
    if settings.stain != "vahadane" or not len(selection.coords):
        return plan
    # On all the tissue, so that a tile looks the same whichever others are selected.
    everywhere, likely = on_tissue(grid, geometry, tissue, MAX_BACKGROUND)
    fits = _fit_stain(replace(plan, selection=everywhere.subset(likely)) if likely.any() else plan, config)
    report.stains, report.stain_peaks = fits.stains[0].tolist(), fits.peaks[0].tolist()
    report.stain_flag = str(fits.flags[0])
    return replace(plan, transform=transforms(fits, config.target))


def _given_tiles(tiles_of: TilesOf, slide: Slide) -> tuple[Indices, float]:
    """The caller's coordinates, from any array or list of pairs, and their side."""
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
    """Fit on tiles from all over the better-covered half of the tissue."""
    stained = plan.selection.stained
    rows = np.flatnonzero(stained >= np.median(stained[stained > 0] if stained.any() else stained))
    count = min(len(rows), _FIT_TILES, max(4, _FIT_SOURCE_PIXELS // plan.selection.geometry.span**2))
    rows = rows[((np.arange(count) + 0.5) * len(rows) / count).astype(np.int64)]
    with config.device.side_stream(lane=-1):
        # Damaged tiles are white, and white has no say in the fit.
        rendered = render(Windows.join([plan.windows(rows)]), int(config.settings.size), "bilinear", config.device)
        if rendered.errors:
            raise SlideError(rendered.errors[0])
        return fit_stains(sample_pixels(rendered.images.reshape(1, -1, 3), FIT_PIXELS), plan.glass)


def _describe(plan: SlidePlan, tissue: Tissue, config: StreamConfig, report: SlideReport) -> None:
    slide, geometry = plan.slide, plan.selection.geometry
    report.decoder = slide.decoder(geometry.level, config.device.kernels)
    report.width, report.height, report.bounds = slide.width, slide.height, slide.reader.header.bounds
    report.slide_mpp, report.mpp_source = slide.mpp, slide.mpp_source
    report.level, report.mpp, report.tile_side = geometry.level, geometry.mpp, geometry.side
    report.tissue_mm2, report.ink_mm2 = tissue.area_mm2(tissue.mask), tissue.area_mm2(tissue.ink)
    report.glass = list(tissue.glass) if tissue.glass else None
