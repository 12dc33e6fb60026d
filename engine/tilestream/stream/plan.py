"""All that is worked out once for a slide before its tiles flow: selection and stain."""

from dataclasses import dataclass, replace

import numpy as np

from tilestream_kernels.resample import Filter

from ..cohorts.slide_list import SlideSource
from ..devices import Device
from ..errors import SlideError, one_line
from ..slides.reader import WHITE, Indices
from ..slides.slide import Slide
from ..stain.fit import Floats, StainFits, fit_stains
from ..stain.transform import StainTarget, Transforms, transforms
from ..stain.vahadane import FIT_PIXELS, spread
from ..tiling.glass import Colour
from ..tiling.grid import choose_geometry
from ..tiling.overview import read_overview
from ..tiling.picture import MaskPicture
from ..tiling.selection import Selection, select_tiles
from ..tiling.settings import TileSettings
from ..tiling.tissue import Tissue, find_tissue
from .report import SlideReport
from .windows import Windows, render

_FIT_TILES, _FIT_SOURCE_PIXELS = 48, 1 << 24


@dataclass(frozen=True)
class Recipe:
    """What a stream makes of every slide."""

    settings: TileSettings
    target: StainTarget
    size: int
    """Pixels a side of the images, which an encoder may want to differ from the tiles'."""
    filter: Filter
    device: Device


@dataclass(frozen=True)
class SlidePlan:
    slide: Slide
    selection: Selection
    glass: Floats
    """[1, 3]"""
    background_cutoff: Colour
    transform: Transforms | None = None

    def windows(self, rows: slice | Indices) -> Windows:
        geometry, positions = self.selection.geometry, self.selection.positions[rows]
        return Windows(self.slide, geometry.level, geometry.span, positions, self.background_cutoff, self.transform)


@dataclass
class SlideJob:
    """A slide on its way through a stream."""

    index: int
    report: SlideReport
    plan: SlidePlan | None = None
    """None once the slide has ended, or if it failed before it had one."""
    picture: MaskPicture | None = None

    @property
    def planned_tiles(self) -> int:
        return len(self.plan.selection.positions) if self.plan else 0


def start_job(index: int, source: SlideSource, recipe: Recipe) -> SlideJob:
    report, settings = SlideReport(source.id), recipe.settings
    try:
        slide = source.open(settings.slide_mpp, settings.reader, settings.icc)
        geometry = choose_geometry(slide, settings)
        tissue = find_tissue(read_overview(slide))
        glass = np.array([tissue.glass or (WHITE,) * 3], np.float64)
        plan = SlidePlan(slide, select_tiles(slide, geometry, tissue, settings), glass, tissue.background_cutoff)
        _describe(plan, tissue, recipe, report)
        if settings.stain == "vahadane" and len(plan.selection.positions):
            fits = _fit_stain(plan, recipe)
            report.stains, report.stain_peaks = fits.stains[0].tolist(), fits.peaks[0].tolist()
            report.stain_flag = str(fits.flags[0])
            plan = replace(plan, transform=transforms(fits, recipe.target))
    except (SlideError, MemoryError) as error:
        report.fail(one_line(error))
        return SlideJob(index, report)
    return SlideJob(index, report, plan, MaskPicture.of(tissue))


def _fit_stain(plan: SlidePlan, recipe: Recipe) -> StainFits:
    """Fit on tiles from all over the better-covered half of the tissue."""
    stained = plan.selection.stained
    rows = np.flatnonzero(stained >= np.median(stained[stained > 0] if stained.any() else stained))
    count = min(len(rows), _FIT_TILES, max(4, _FIT_SOURCE_PIXELS // plan.selection.geometry.span**2))
    rows = rows[((np.arange(count) + 0.5) * len(rows) / count).astype(np.int64)]
    with recipe.device.side_stream(lane=-1):
        # Damaged tiles are white, and white has no say in the fit.
        images = render([plan.windows(rows)], int(recipe.settings.size), "bilinear", recipe.device).images
        return fit_stains(spread(images.reshape(1, -1, 3), FIT_PIXELS), plan.glass)


def _describe(plan: SlidePlan, tissue: Tissue, recipe: Recipe, report: SlideReport) -> None:
    slide, geometry = plan.slide, plan.selection.geometry
    report.decoder, report.notes = slide.decoder(geometry.level, recipe.device.kernels), "; ".join(slide.notes)
    report.width, report.height = slide.width, slide.height
    report.slide_mpp, report.mpp_source = slide.mpp, slide.mpp_source
    report.level, report.mpp, report.tile_side = geometry.level, geometry.mpp, geometry.span * geometry.downsample
    report.tissue_mm2, report.ink_mm2 = tissue.area_mm2(tissue.mask), tissue.area_mm2(tissue.ink)
    report.glass = list(tissue.glass) if tissue.glass else None
