"""Finds the tissue in an overview, with our rules or with the user's segmenter. docs/tissue.md gives the method."""

import threading
import uuid

import cv2
import numpy as np
import torch

from ...core.arrays import BoolArray, Pixels
from ...core.errors import InputError, SlideError, one_line
from ...core.user_code import code_identity, load_function
from ...slides.reader import WHITE
from ..settings import Segmenter
from .features import DENSE, Colour, Density, Features, local_sum, times
from .ink import find_ink
from .morphology import ConnectedComponents, Morphology, any_in_blocks, enlarge
from .overview import Overview
from .result import Quality, Tissue, background_cutoff, measure_quality

DETECTOR = "tilestream-2"
"""The name under which records store this detector. Change it whenever a change of the rules alters masks."""

_SMALLEST_PIECE_MM2, _LARGEST_HOLE_MM2 = 0.004, 0.03
_PINHOLE_UM, _GAP_UM, _FAT_CELL_UM, _TORN_FAT_UM = 24, 60, 120, 450
_DARK_FIELD, _SIGNAL = 40, 24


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
    """Find the tissue and the ink in an overview."""
    pixels, features = overview.pixels, Features(overview)
    shape, morphology = pixels.shape[:2], features.morphology
    if _is_dark_field(features):
        return _result(overview, features, Morphology(overview.mpp).close(pixels.max(axis=2) > _SIGNAL, _FAT_CELL_UM))

    coarse_ink = find_ink(features)
    ink = enlarge(coarse_ink, features.factor, shape)
    if features.background is None:
        return _result(overview, features, ~ink & ~_is_bright(pixels, None), ink=ink)

    sections = find_sections(features, coarse_ink)
    coarse = _tidy(sections, features) & ~coarse_ink
    # The coarse outline takes in some background, which the overview's own pixels tell apart.
    rim = enlarge(morphology.dilate(~coarse, 0), features.factor, shape)
    mask = enlarge(coarse, features.factor, shape) & ~(rim & _is_bright(pixels, features.background))
    mask = Morphology(overview.mpp).close(mask, _PINHOLE_UM) & ~ink
    cells = find_cells(overview, features, sections, coarse_ink)
    if cells.any():
        preparation = morphology.close(any_in_blocks(cells, features.factor), _FAT_CELL_UM)
        mask |= enlarge(preparation & ~coarse_ink, features.factor, shape)
    return _result(overview, features, mask, cells, ink)


def _result(
    overview: Overview,
    features: Features,
    mask: BoolArray,
    cells: BoolArray | None = None,
    ink: BoolArray | None = None,
) -> Tissue:
    nothing = np.zeros(mask.shape, bool)
    quality = Quality() if _is_dark_field(features) else measure_quality(features, any_in_blocks(mask, features.factor))
    pale = mask & _is_bright(overview.pixels, features.background)
    cells, ink = (nothing if found is None else found for found in (cells, ink))
    return Tissue(overview, features.background, mask, pale, cells, ink, quality)


def _is_dark_field(features: Features) -> bool:
    """Fluorescence is light on black."""
    return features.background is None and bool(np.median(features.pixels[::2, ::2]) < _DARK_FIELD)


def _tidy(sections: BoolArray, features: Features) -> BoolArray:
    """Fill holes as small as fat cells, join sheets of fat whose walls are broken, and remove specks."""
    morphology = features.morphology
    mask = morphology.close(sections, _GAP_UM)
    fat = morphology.open(mask & _is_bright(features.pixels, features.background), _FAT_CELL_UM)
    mask |= morphology.close(fat, _TORN_FAT_UM)
    holes = ConnectedComponents(~mask, connectivity=4)
    mask |= holes.select(~holes.touch_edge() & (holes.areas <= morphology.pixels_in(_LARGEST_HOLE_MM2)))
    pieces = ConnectedComponents(mask)
    return pieces.select(pieces.areas >= min(morphology.pixels_in(_SMALLEST_PIECE_MM2), mask.size / 4))


def _is_bright(pixels: Pixels, background: Colour | None) -> BoolArray:
    """The pixels that a tile would count as background."""
    return cv2.inRange(pixels, background_cutoff(background), (WHITE,) * 3) > 0


# Densities: the mean of a sheet of fat, the least tint of a stain, and the step at the edge of the palest tissue.
_TRACE, _TINT, _EDGE_STEP = 0.014, 0.008, 0.022
_EOSIN_TRACE = 0.003
_DARK_RIM, _DARK_LINE, _VIVID = 0.3, 0.2, 0.2
_LINE_ASPECT, _LINE_MM2, _DIRT_UM = 8, 0.1, 350
_GAP_UM, _WIDEST_LINE_UM, _RIM_UM = 60, 190, 130


def find_sections(features: Features, ink: BoolArray) -> BoolArray:
    density, morphology = features.pale, features.morphology
    # JPEG leaves faint ripples and false colours beside anything dark.
    darkest_nearby = morphology.filter(cv2.MORPH_DILATE, density.highest, 5 * morphology.mpp)
    usable = ~ink & ((density.highest >= times(darkest_nearby, 1 / 8)) | (darkest_nearby < density.steps(_DARK_RIM)))
    visible = features.visible & usable
    # The edge of a coverslip has faint fringes of colour.
    is_vivid = features.textured & (features.dense.chroma > features.dense.steps(_VIVID))
    stained = visible & features.stain_coloured & (features.pink | is_vivid | ~features.linear)

    # Weak stains look grey, and so do shadows and lines. But a shadow is smooth, and a line has a direction.
    green, blue = local_sum(density.green, 3), local_sum(density.blue, 3)
    # Even a trace of haematoxylin or eosin absorbs more green than blue, and then less texture is enough.
    tinted = visible & (green > blue + 9 * density.steps(_TINT)) & features.slightly_textured
    grainy = (features.textured | tinted) & (green > 9 * density.steps(_TRACE))
    # The walls of fat cells are far thinner than a pixel, and leave only a trace of eosin's pink.
    pinkness = cv2.subtract(2 * local_sum(density.green, 5), local_sum(density.red, 5) + local_sum(density.blue, 5))
    grainy |= features.slightly_textured & (pinkness > 50 * _EOSIN_TRACE * density.scale)
    grainy &= usable & ~features.linear
    weak = morphology.open(morphology.close(grainy, _GAP_UM) | stained, _WIDEST_LINE_UM)
    weak |= visible & morphology.dilate(weak, _RIM_UM)
    found = stained | weak
    found |= _islands(features, visible, found, darkest_nearby)
    dirt = _beside_long_lines(features)
    if dirt.any():
        found &= ~dirt | is_vivid | morphology.open(stained & features.textured & ~features.linear, _WIDEST_LINE_UM)
    return found & ~ink


def _beside_long_lines(features: Features) -> BoolArray:
    """Dirt and mounting medium collect along the dark grey edge of a coverslip, and are as rough as tissue."""
    density, morphology = features.dense, features.morphology
    dark_grey = (density.lowest > density.steps(_DARK_LINE)) & (density.lowest > times(density.highest, 0.75))
    lines = ConnectedComponents(dark_grey)
    is_line = (lines.elongation > 2 * _LINE_ASPECT) & (lines.count(features.linear) > 0.5 * lines.areas)
    return morphology.dilate(lines.select(is_line & (lines.areas > morphology.pixels_in(_LINE_MM2))), _DIRT_UM)


def _islands(features: Features, visible: BoolArray, found: BoolArray, darkest_nearby: Pixels) -> BoolArray:
    """Nearly unstained tissue can be smooth and grey. But a shadow has no sharp edge, and a bubble has a dark one."""
    density, morphology = features.pale, features.morphology
    remaining = morphology.open(visible & ~found, _WIDEST_LINE_UM)
    if not remaining.any():
        return remaining
    islands = ConnectedComponents(remaining)
    outline = remaining & morphology.dilate(~features.visible, 0)
    step = morphology.filter(cv2.MORPH_GRADIENT, density.green, 3 * morphology.mpp)
    sharp = islands.count(outline & (step > density.steps(_EDGE_STEP)) & (darkest_nearby < density.steps(_DARK_RIM)))
    perimeter = islands.count(remaining & morphology.dilate(~remaining & ~found, 0))
    # A scanner's fill has no texture at all, and the edge of a coverslip is a line.
    is_natural = (islands.count(features.texture > 0) > 0.5 * islands.areas) & (islands.elongation < _LINE_ASPECT)
    return islands.select((sharp >= 0.4 * perimeter) & is_natural & ~islands.touch_edge())


_CELL_UM, _LARGEST_CELL_UM = 13, 60
# Densities: how much a cell exceeds its surroundings, and how coloured it is.
_CONTRAST, _CHROMA = 0.05, 0.02
_SOLID_UM, _INK_SPRAY_UM = 130, 200
# Spots are counted in squares. A neighbourhood of 9 x 9 squares is about 1.3 mm².
_SQUARE_UM, _NEIGHBOURHOOD = 128, 9
_FEWEST_SQUARES, _FEWEST_SQUARES_BESIDE_SECTIONS = 6, 30


def find_cells(overview: Overview, features: Features, sections: BoolArray, ink: BoolArray) -> BoolArray:
    """Small stained spots that lie among many others, away from solid tissue. Dust is grey or brown, and rarer."""
    shape, coarse = overview.pixels.shape[:2], features.morphology
    factor = max(1, round(_SQUARE_UM / coarse.mpp))
    spots = _stained_spots(overview, features)
    occupied = any_in_blocks(any_in_blocks(spots, features.factor) & ~coarse.dilate(ink, _INK_SPRAY_UM), factor)
    solid = any_in_blocks(coarse.dilate(coarse.open(sections & features.visible, _SOLID_UM), _LARGEST_CELL_UM), factor)
    scattered = occupied & ~solid
    neighbours = local_sum(scattered.view(np.uint8), _NEIGHBOURHOOD)
    fewest = _FEWEST_SQUARES_BESIDE_SECTIONS
    if np.count_nonzero(scattered & (neighbours >= _FEWEST_SQUARES)) > np.count_nonzero(solid):
        # The spots are the specimen, however thinly it is spread.
        fewest = max(_FEWEST_SQUARES, int(np.median(neighbours[scattered])) // 3)
    return spots & enlarge(occupied & (neighbours >= fewest), factor * features.factor, shape)


def _stained_spots(overview: Overview, features: Features) -> BoolArray:
    density = Density.of(overview.pixels, features.white, DENSE * 2)
    contrast = Morphology(overview.mpp).filter(
        cv2.MORPH_TOPHAT, density.highest, max(_LARGEST_CELL_UM, 3 * overview.mpp)
    )
    is_coloured = density.chroma > times(density.lowest, 0.25, density.steps(_CHROMA))
    # A coarser pixel dilutes a cell with more background.
    least = _CONTRAST * max(1, _CELL_UM / overview.mpp)
    return (contrast > density.steps(least)) & is_coloured & (density.blue < density.highest)
