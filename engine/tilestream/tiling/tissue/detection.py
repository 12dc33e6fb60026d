"""Finds the tissue in an overview, with our rules or with the user's segmenter. docs/quality.md gives the method."""

import threading
import uuid

import cv2
import numba
import numpy as np
import torch

from ...core.arrays import BoolArray, Pixels
from ...core.errors import InputError, SlideError, one_line
from ...core.user_code import code_identity, load_function
from ..settings import Segmenter
from .features import DENSE, Features, density_tables, local_range, local_sum, times
from .ink import find_ink
from .morphology import ConnectedComponents, Morphology, any_in_blocks, enlarge
from .overview import Overview
from .result import Quality, Tissue, measure_quality

DETECTOR = "tilestream-2"
"""The name under which records store this detector. Change it whenever a change of the rules alters masks."""

_MIN_PIECE_MM2, _MAX_HOLE_MM2 = 0.004, 0.03
_PINHOLE_UM, _GAP_UM, _FAT_CELL_UM, _TORN_FAT_UM = 24, 60, 120, 450
# In grey levels: the median of a fluorescence image is below the first, and its signal is above the second.
_DARK_FIELD, _SIGNAL = 40, 24

# Optical densities: the least of a section, the least tints of a stain and of fat, and a strong colour.
_MIN_DENSITY, _MIN_TINT, _MIN_FAT_TINT, _VIVID = 0.014, 0.008, 0.003, 0.2
# Optical densities: the step at the edge of the palest tissue, the rim of a bubble, and the edge of a coverslip.
_EDGE_STEP, _DARK_RIM, _DARK_LINE = 0.022, 0.3, 0.2
_LINE_ELONGATION, _MIN_LINE_MM2 = 8, 0.1
_MAX_LINE_WIDTH_UM, _RIM_UM, _DIRT_UM = 190, 130, 350

_CELL_UM, _MAX_CELL_UM = 13, 60
# Optical densities: how much a single cell exceeds its surroundings, and how coloured it is.
_CELL_CONTRAST, _CELL_CHROMA = 0.05, 0.02
_SOLID_UM, _INK_SPRAY_UM = 130, 200
# Cells are counted by the squares that hold any. A neighbourhood of 9 by 9 squares is about 1.3 mm².
_SQUARE_UM, _NEIGHBOURHOOD = 128, 9
_MIN_SQUARES, _MIN_SQUARES_BESIDE_SECTIONS = 6, 30

# Slides are planned in several threads, and a user's model may not be safe in them.
_segmenter_lock = threading.Lock()


class TissueDetector:
    """The built-in rules, or the user's segmenter if one is given. It can be pickled if the segmenter can."""

    def __init__(self, segmenter: Segmenter | None = None) -> None:
        self._segmenter = segmenter
        self.name = DETECTOR if segmenter is None else code_identity(segmenter)
        """What records store as the detector that made their mask."""
        self._function = load_function(segmenter) if isinstance(segmenter, str) else segmenter
        # A callable may hold a model or a threshold that its code does not show, so its masks are never reused.
        self.cache_key = uuid.uuid4().hex if callable(segmenter) else self.name
        """Masks that were cached under another key must be made again."""

    def __reduce__(self) -> tuple[type["TissueDetector"], tuple[Segmenter | None], dict[str, str]]:
        return TissueDetector, (self._segmenter,), {"cache_key": self.cache_key}

    def __call__(self, overview: Overview) -> Tissue:
        if self._function is None:
            return find_tissue(overview)
        try:
            with _segmenter_lock, torch.no_grad():
                returned = self._function(overview.pixels.copy(), overview.mpp)
        except Exception as error:
            raise SlideError(f"the segmenter {self.name} raised {type(error).__name__}: {one_line(error)}") from error
        return _result(overview, Features(overview), self._checked(returned, overview.pixels.shape[:2]))

    def _checked(self, mask: object, shape: tuple[int, ...]) -> BoolArray:
        if isinstance(mask, torch.Tensor):
            mask = mask.detach().to("cpu", torch.float32).numpy()
        if not isinstance(mask, np.ndarray):
            fault = f"{type(mask).__name__}, not an array"
        elif mask.shape != shape:
            fault = f"an array of shape {mask.shape}"
        elif mask.dtype.kind not in "buif":
            fault = f"an array of {mask.dtype}"
        elif not any(np.isin(mask, (0, tissue)).all() for tissue in (1, 255)):
            fault = f"values from {mask.min():g} to {mask.max():g}, which may be probabilities or classes"
        else:
            return np.ascontiguousarray(mask != 0)
        raise InputError(
            f"the segmenter {self.name} returned {fault}; "
            f"it must return a boolean array of the overview's shape, {shape}, that is true on tissue"
        )


def find_tissue(overview: Overview) -> Tissue:
    """Find the tissue and the ink with the built-in rules. Masks named `coarse` have the size of the features."""
    pixels, features = overview.pixels, Features(overview)
    shape, morphology = pixels.shape[:2], features.morphology
    if _is_dark_field(features):
        return _result(overview, features, Morphology(overview.mpp).close(pixels.max(axis=2) > _SIGNAL, _FAT_CELL_UM))

    coarse_ink = find_ink(features)
    ink = enlarge(coarse_ink, features.factor, shape)
    if features.background is None:
        return _result(overview, features, ~ink & ~features.bright_in_overview, ink)

    coarse_sections = _find_sections(features, coarse_ink)
    coarse = _fill_and_clean(coarse_sections, features) & ~coarse_ink
    # The coarse outline includes some background, which the overview's finer pixels can tell apart.
    rim = enlarge(morphology.dilate(~coarse, 0), features.factor, shape)
    mask = enlarge(coarse, features.factor, shape) & ~(rim & features.bright_in_overview)
    mask = Morphology(overview.mpp).close(mask, _PINHOLE_UM) & ~ink
    cells = _find_cells(overview, features, coarse_sections, coarse_ink)
    if not cells.any():
        return _result(overview, features, mask, ink)

    coarse_cells = morphology.close(any_in_blocks(cells, features.factor), _FAT_CELL_UM) & ~coarse_ink
    mask |= enlarge(coarse_cells, features.factor, shape)
    is_sparse = bool(np.count_nonzero(coarse_cells) > np.count_nonzero(coarse & ~coarse_cells))
    return _result(overview, features, mask, ink, cells, is_sparse)


def _result(
    overview: Overview,
    features: Features,
    mask: BoolArray,
    ink: BoolArray | None = None,
    cells: BoolArray | None = None,
    is_sparse: bool = False,
) -> Tissue:
    if _is_dark_field(features):
        quality = Quality()
    else:
        quality = measure_quality(features, any_in_blocks(mask, features.factor), is_sparse)
    pale = mask & features.bright_in_overview
    cells, ink = (np.zeros(mask.shape, bool) if found is None else found for found in (cells, ink))
    return Tissue(overview, features.background, mask, pale, cells, ink, quality)


def _is_dark_field(features: Features) -> bool:
    """Whether the image is light on black, as in fluorescence."""
    return features.background is None and bool(np.median(features.pixels[::2, ::2]) < _DARK_FIELD)


def _find_sections(features: Features, ink: BoolArray) -> BoolArray:
    """Find sections of tissue, however pale, and leave out shadows, bubbles and the edges of the coverslip."""
    density, morphology = features.pale, features.morphology
    # JPEG leaves faint ripples and false colours beside anything dark.
    darkest_nearby = morphology.filter(cv2.MORPH_DILATE, density.highest, 5 * morphology.mpp)
    beside_dark = darkest_nearby >= density.steps(_DARK_RIM)
    usable = ~ink & ~(beside_dark & (density.highest < times(darkest_nearby, 1 / 8)))
    visible = features.visible & usable
    # The edge of a coverslip has faint fringes of colour.
    vivid = features.textured & (features.dense.chroma > features.dense.steps(_VIVID))
    stained = visible & features.stain_coloured & (features.pink | vivid | ~features.linear)

    faint = _faint_texture(features) & usable
    wide = morphology.open(morphology.close(faint, _GAP_UM) | stained, _MAX_LINE_WIDTH_UM)
    found = stained | wide | (visible & morphology.dilate(wide, _RIM_UM))
    found |= _smooth_cores(features, visible, found, beside_dark)
    dirt = _beside_long_lines(features)
    if dirt.any():
        found &= ~dirt | vivid | morphology.open(stained & features.textured & ~features.linear, _MAX_LINE_WIDTH_UM)
    return found & ~ink


def _faint_texture(features: Features) -> BoolArray:
    """Weak stains look grey, and so do shadows and lines. But a shadow is smooth, and a line has a direction."""
    density = features.pale
    green, blue = local_sum(density.green, 3), local_sum(density.blue, 3)
    # Even a trace of haematoxylin or eosin absorbs more green than blue, and with that tint less texture is enough.
    tinted = features.visible & (green > blue + 3**2 * density.steps(_MIN_TINT)) & features.slightly_textured
    section = (features.textured | tinted) & (green > 3**2 * density.steps(_MIN_DENSITY))
    # The walls of fat cells are far thinner than a pixel, and leave only a trace of eosin's pink.
    red, green, blue = (local_sum(channel, 5) for channel in (density.red, density.green, density.blue))
    fat = features.slightly_textured & (2 * green > red + blue + round(2 * 5**2 * _MIN_FAT_TINT * density.scale))
    return (section | fat) & ~features.linear


def _smooth_cores(features: Features, visible: BoolArray, found: BoolArray, beside_dark: BoolArray) -> BoolArray:
    """Nearly unstained tissue can be smooth and grey. But a shadow has no sharp edge, and a bubble has a dark one."""
    density, morphology = features.pale, features.morphology
    remaining = morphology.open(visible & ~found, _MAX_LINE_WIDTH_UM)
    if not remaining.any():
        return remaining
    cores = ConnectedComponents(remaining)
    outline = remaining & morphology.dilate(~features.visible, 0)
    sharp = cores.count(outline & (local_range(density.green) > density.steps(_EDGE_STEP)) & ~beside_dark)
    perimeter = cores.count(remaining & morphology.dilate(~remaining & ~found, 0))
    # A scanner's fill has no texture at all, and the edge of a coverslip is a line.
    is_natural = (cores.fraction(features.texture > 0) > 0.5) & (cores.elongation < _LINE_ELONGATION)
    return cores.select((sharp >= 0.4 * perimeter) & is_natural & ~cores.touch_edge())


def _beside_long_lines(features: Features) -> BoolArray:
    """Dirt and mounting medium collect along the dark grey edge of a coverslip, and are as rough as tissue."""
    density, morphology = features.dense, features.morphology
    dark_grey = (density.lowest > density.steps(_DARK_LINE)) & (density.lowest > times(density.highest, 0.75))
    lines = ConnectedComponents(dark_grey)
    is_line = (lines.elongation > 2 * _LINE_ELONGATION) & (lines.fraction(features.linear) > 0.5)
    return morphology.dilate(lines.select(is_line & (lines.areas > morphology.pixels_in(_MIN_LINE_MM2))), _DIRT_UM)


def _fill_and_clean(sections: BoolArray, features: Features) -> BoolArray:
    """Fill holes as small as fat cells, join sheets of fat whose walls are broken, and remove specks."""
    morphology = features.morphology
    mask = morphology.close(sections, _GAP_UM)
    fat = morphology.open(mask & features.bright, _FAT_CELL_UM)
    mask |= morphology.close(fat, _TORN_FAT_UM)
    holes = ConnectedComponents(~mask, connectivity=4)
    mask |= holes.select(~holes.touch_edge() & (holes.areas <= morphology.pixels_in(_MAX_HOLE_MM2)))
    pieces = ConnectedComponents(mask)
    return pieces.select(pieces.areas >= min(morphology.pixels_in(_MIN_PIECE_MM2), mask.size / 4))


def _find_cells(overview: Overview, features: Features, sections: BoolArray, ink: BoolArray) -> BoolArray:
    """Find the cells of a sparse preparation: stained spots that lie among many others, away from solid tissue."""
    shape, morphology = overview.pixels.shape[:2], features.morphology
    factor = max(1, round(_SQUARE_UM / morphology.mpp))
    spots = _stained_spots(overview, features)
    occupied = any_in_blocks(any_in_blocks(spots, features.factor) & ~morphology.dilate(ink, _INK_SPRAY_UM), factor)
    solid = morphology.open(sections & features.visible, _SOLID_UM)
    solid = any_in_blocks(morphology.dilate(solid, _MAX_CELL_UM), factor)
    scattered = occupied & ~solid
    neighbours = local_sum(scattered.view(np.uint8), _NEIGHBOURHOOD)
    needed = _MIN_SQUARES_BESIDE_SECTIONS
    if np.count_nonzero(scattered & (neighbours >= _MIN_SQUARES)) > np.count_nonzero(solid):
        # The spots are the specimen, however thinly it is spread.
        needed = max(_MIN_SQUARES, int(np.median(neighbours[scattered])) // 3)
    return spots & enlarge(occupied & (neighbours >= needed), factor * features.factor, shape)


def _stained_spots(overview: Overview, features: Features) -> BoolArray:
    """Mark small spots in the colour of a stain, at the overview's own size. Dust is grey or brown."""
    shape, scale = overview.pixels.shape[:2], 2 * DENSE
    tables = density_tables(features.white, scale)
    highest, coloured = _density_and_colour(overview.pixels.reshape(-1), tables, round(_CELL_CHROMA * scale))
    width = max(_MAX_CELL_UM, 3 * overview.mpp)
    contrast = Morphology(overview.mpp).filter(cv2.MORPH_TOPHAT, highest.reshape(shape), width)
    # A fine pixel lies wholly within a cell, so it must show more contrast.
    needed = _CELL_CONTRAST * max(1, _CELL_UM / overview.mpp)
    return (contrast > round(needed * scale)) & coloured.reshape(shape)


# This is the only colour rule on the whole overview, and one pass is faster than several array operations.
@numba.njit(nogil=True, cache=True)
def _density_and_colour(rgb: Pixels, tables: Pixels, min_chroma: int) -> tuple[Pixels, BoolArray]:
    count = len(rgb) // 3
    densities, coloured = np.empty(count, np.uint8), np.empty(count, np.bool_)
    for at in range(count):
        red, green, blue = tables[0, rgb[3 * at]], tables[1, rgb[3 * at + 1]], tables[2, rgb[3 * at + 2]]
        highest, lowest = np.int32(max(red, green, blue)), np.int32(min(red, green, blue))
        densities[at] = highest
        coloured[at] = (highest - lowest > (lowest + 2) // 4 + min_chroma) & (blue < highest)
    return densities, coloured
