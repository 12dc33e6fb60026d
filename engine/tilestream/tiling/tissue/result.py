"""The result of tissue detection for one slide: its masks and quality measures, its picture and its outline."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import shapely
import simplejpeg
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Indices, Pixels
from ...slides.reader import Bounds
from .features import Colour, Features, background_cutoff, local_sum, times
from .morphology import ConnectedComponents, enlarge
from .overview import Overview

MAX_FOLDED_FRACTION = 0.01
MAX_LEFT_OUT_FRACTION = 0.2
MIN_STAIN_STRENGTH = 0.55

# The optical density that the best-stained tenth of a typical section exceeds: H&E, and a counterstain alone.
_TYPICAL_WITH_EOSIN, _TYPICAL_WITHOUT_EOSIN = 0.6, 0.25
# With eosin, green is absorbed at least this many times as much as the other channels.
_EOSIN_GREEN_RATIO = 1.35

_MIN_WIDTH_UM, _MIN_FOLD_MM2, _MIN_FOLD_ELONGATION = 60, 0.07, 3
_MIN_SOLID_FRACTION = 0.6
# A fold is compared with the mean of the tissue in a window of about 1.6 mm.
_BASELINE_STEP_UM, _BASELINE_STEPS = 110, 15
# Two layers of tissue are twice as dense as one. Blood is denser in green, but not in red.
_FOLD_RATIO, _FOLD_RATIO_IN_RED = 1.35, 1.15


@dataclass(frozen=True)
class Quality:
    """Measures of a whole slide. One that has no meaning for the slide, as in fluorescence, is None."""

    folded_fraction: float | None = None
    """An estimate of the fraction of the tissue that is folded."""
    left_out_fraction: float | None = None
    """The fraction of the stained matter that is outside the mask, including tissue under ink."""
    stain_strength: float | None = None
    """The optical density of the best-stained tissue, relative to that of a typical slide with such a stain."""

    @property
    def flags(self) -> list[str]:
        """The reasons to look at this slide."""
        checks = {
            "folds": (self.folded_fraction or 0) > MAX_FOLDED_FRACTION,
            "tissue left out": (self.left_out_fraction or 0) > MAX_LEFT_OUT_FRACTION,
            "weak stain": self.stain_strength is not None and self.stain_strength < MIN_STAIN_STRENGTH,
        }
        return [reason for reason, applies in checks.items() if applies]


def measure_quality(features: Features, mask: BoolArray, is_sparse: bool) -> Quality:
    """Measure a slide whose tissue is `mask`, at the size of the reduced overview."""
    # Ink on the background is coloured too, but it is smooth or streaky.
    stained = features.stain_coloured & features.textured & ~features.smooth & ~features.linear
    visible = mask & features.visible
    stained = features.morphology.open(stained, _MIN_WIDTH_UM) | visible
    left_out = _fraction(stained & ~mask, stained) if stained.any() else None
    # Single cells are smaller than these pixels, so their density cannot be measured.
    if is_sparse or not mask.any():
        return Quality(left_out_fraction=left_out)

    density = features.dense
    counts = cv2.calcHist([density.highest], [0], visible.view(np.uint8), [256], [0, 256])
    totals = np.cumsum(counts.ravel().astype(np.int64))
    well_stained = int(np.searchsorted(totals, 0.9 * totals[-1]))
    sampled = visible[::4, ::4]
    red, green, blue = (int(each[::4, ::4][sampled].sum()) for each in (density.red, density.green, density.blue))
    typical = _TYPICAL_WITH_EOSIN if green >= _EOSIN_GREEN_RATIO * (red + blue) / 2 else _TYPICAL_WITHOUT_EOSIN
    folds = _find_folds(features, mask, solid=mask & (density.highest > well_stained // 3))
    return Quality(_fraction(folds, mask), left_out, round(well_stained / density.scale / typical, 2))


def _fraction(part: BoolArray, whole: BoolArray) -> float:
    return round(int(np.count_nonzero(part)) / int(np.count_nonzero(whole)), 4)


def _find_folds(features: Features, mask: BoolArray, solid: BoolArray) -> BoolArray:
    """Find long, narrow bands that are much denser than the solid tissue around them."""
    density, morphology = features.dense, features.morphology
    step = max(1, round(_BASELINE_STEP_UM / morphology.mpp))
    sampled = np.ascontiguousarray(solid[::step, ::step]).view(np.uint8)
    counts = np.maximum(local_sum(sampled, _BASELINE_STEPS), 1)
    # Among alveoli or fat cells, every vessel is a dense band.
    all_tissue = local_sum(np.ascontiguousarray(mask[::step, ::step]).view(np.uint8), _BASELINE_STEPS)
    folds = mask & enlarge(counts > _MIN_SOLID_FRACTION * all_tissue, step, mask.shape)
    for channel, ratio in ((density.highest, _FOLD_RATIO), (density.red, _FOLD_RATIO_IN_RED)):
        smoothed = np.asarray(cv2.medianBlur(channel, 3), np.uint8)
        around = (local_sum(smoothed[::step, ::step] * sampled, _BASELINE_STEPS) // counts).astype(np.uint8)
        folds &= smoothed > enlarge(times(around, ratio, density.steps(0.04)), step, mask.shape)
    bands = ConnectedComponents(morphology.open(morphology.close(folds, _MIN_WIDTH_UM), _MIN_WIDTH_UM))
    is_large = bands.areas > morphology.pixels_in(_MIN_FOLD_MM2)
    return bands.select(is_large & (bands.elongation > _MIN_FOLD_ELONGATION))


@dataclass(frozen=True)
class Tissue:
    """What a detector found on one slide. The masks have the size of the overview."""

    overview: Overview
    background: Colour | None
    """The colour of the background, or None if there is none in view."""
    mask: BoolArray
    pale: BoolArray
    """The part of `mask` that is as bright as the background: fat, small lumens and very weak stain."""
    cells: BoolArray
    """The scattered cells of a sparse preparation. A tile that holds any is kept."""
    ink: BoolArray
    quality: Quality

    @property
    def background_cutoff(self) -> Colour:
        return background_cutoff(self.background)

    def area_mm2(self, mask: BoolArray) -> float:
        return round(np.count_nonzero(mask) * self.overview.mpp**2 / 1e6, 4)

    def fractions(self, mask: BoolArray, coords: Indices, side: float) -> NDArray[np.float64]:
        """The fraction of each square, given in level-0 pixels, that `mask` covers."""
        if not mask.any():
            return np.zeros(len(coords))
        limits = np.array(mask.shape[::-1])
        first = np.clip(np.rint(coords / self.overview.downsample).astype(np.int64), 0, limits - 1)
        stop = np.clip(np.rint((coords + side) / self.overview.downsample).astype(np.int64), first + 1, limits)
        (left, top), (right, bottom) = first.T, stop.T
        sums = cv2.integral(mask.view(np.uint8))
        covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return covered / ((right - left) * (bottom - top))


# The limits of the longer side of a picture, in pixels.
_MIN_SIDE, _MAX_SIDE = 800, 1600
_TISSUE, _INK, _TILES = (0, 150, 0), (255, 120, 0), (0, 60, 220)


@dataclass(frozen=True)
class MaskPicture:
    """The overview with tissue outlined in green and ink in orange. It is compressed to save memory."""

    jpeg: bytes
    downsample: float

    @classmethod
    def of(cls, tissue: Tissue) -> "MaskPicture":
        height, width = tissue.mask.shape
        zoom = min(max(height, width, _MIN_SIDE), _MAX_SIDE) / max(height, width)
        size = max(1, round(width * zoom)), max(1, round(height * zoom))
        picture = np.asarray(cv2.resize(tissue.overview.pixels, size, interpolation=cv2.INTER_LINEAR), np.uint8)
        _outline(picture, tissue.mask, _TISSUE)
        _outline(picture, tissue.ink, _INK)
        return cls(simplejpeg.encode_jpeg(picture, 92), tissue.overview.downsample / zoom)

    def with_tiles(self, coords: Indices, side: float) -> bytes:
        """Return a JPEG in which these tiles are outlined in blue, and the rest is greyed."""
        picture = simplejpeg.decode_jpeg(self.jpeg)
        height, width = picture.shape[:2]
        (left, top), (right, bottom) = (
            np.clip(np.rint(corner / self.downsample).astype(np.int64), 0, (width, height)).T
            for corner in (coords, coords + side)
        )
        corners = np.zeros((height + 1, width + 1), np.float32)
        for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            np.add.at(corners, (rows, columns), sign)
        kept = cv2.integral(corners)[1:-1, 1:-1] > 0.5
        cv2.copyTo(cv2.convertScaleAbs(picture, alpha=0.65, beta=30), (~kept).view(np.uint8), picture)
        _outline(picture, kept, _TILES)
        return simplejpeg.encode_jpeg(picture, 88)


def _outline(picture: Pixels, mask: BoolArray, colour: tuple[int, int, int]) -> None:
    shown = cv2.resize(mask.view(np.uint8), picture.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    cv2.drawContours(picture, cv2.findContours(shown, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)


_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue", "color": [0, 150, 0]}}


@dataclass(frozen=True)
class TissueOutline:
    """A tissue mask that becomes GeoJSON. Its bits are packed, because many slides may be waiting."""

    bits: Pixels
    width: int
    downsample: float
    bounds: Bounds | None

    @classmethod
    def of(cls, tissue: Tissue, bounds: Bounds | None) -> "TissueOutline":
        return cls(np.packbits(tissue.mask, axis=1), tissue.mask.shape[1], tissue.overview.downsample, bounds)

    def geojson(self) -> bytes:
        """Return polygons with their holes, in level-0 pixels from the corner of the scanned area, as in QuPath."""
        # A contour runs through pixel centres. On the grid of pixel corners it runs along their edges.
        mask = np.pad(np.unpackbits(self.bits, axis=1, count=self.width), ((0, 1), (0, 1)))
        corners = cv2.dilate(mask, np.ones((2, 2), np.uint8))
        contours, hierarchy = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings: dict[int, list[shapely.LinearRing]] = {}
        for number, contour in enumerate(contours):
            parent = int(hierarchy[0, number, 3])
            points = np.rint(contour[:, 0] * self.downsample) - (self.bounds or (0, 0))[:2]
            rings.setdefault(number if parent < 0 else parent, []).append(shapely.linearrings(points))
        shapes = [shapely.polygons(outline, holes or None) for outline, *holes in rings.values()]
        features = [
            {"type": "Feature", "geometry": json.loads(shapely.to_geojson(shape)), "properties": _PROPERTIES}
            for shape in shapely.make_valid(np.array(shapes, object), method="structure", keep_collapsed=False)
        ]
        return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")).encode()
