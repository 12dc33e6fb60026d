"""The background colour, optical densities and textures of an overview, which the detector's rules use.

Densities are natural logarithms relative to the slide's background, so they do not depend on the scanner's
brightness or white balance, and those of two layers add up. They are rounded to integers before any filtering,
so that every machine gives the same mask.
"""

import functools
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray, Indices, Pixels
from ...slides.reader import WHITE
from .morphology import ConnectedComponents, Morphology, any_in_blocks, downsample
from .overview import Overview

Colour = tuple[int, int, int]

PURE_WHITE = 253
"""Scanners fill the area that they skipped with this or brighter."""

# The background varies by at most this much among neighbouring pixels, and has these limits of colour.
_FLAT, _DARKEST, _MAX_CHROMA = 5, 130, 40
# Pinkness is how far green falls below red and blue. Pale eosin starts at about 10, and faded eosin at 6.
_FADED, _NEUTRAL, _MAX_PINK = 6, 9, 18
_TISSUE_CONTRAST = 20
# Colours that differ by this many grey levels belong to different areas.
_STEP = 4
_MIN_PIXELS = 12
_NEAR_UM = 300
# A pixel this close to the background in every channel, or brighter, is background.
_BACKGROUND_TOLERANCE = 0.05
_SHADING_BLOCK, _MIN_SHADING_UM = 8, 2500
# Differences from the background, in grey levels.
_SAME_COLOUR, _MAX_SHADE = 1, 60
# In the overview, neighbouring pixels of a real background differ by less than this many grey levels.
_TISSUE_DETAIL = 3
_DETAIL_SAMPLES, _MAX_FLAT_TISSUE = 1000, 0.7


def find_background(pixels: Pixels, morphology: Morphology) -> Colour | None:
    """Return the colour of the background in an image of about 25 µm/px, or None if there is none in view."""
    red, green, blue = (np.asarray(channel, np.uint8) for channel in cv2.split(pixels))
    darkest = np.minimum(np.minimum(red, green), blue)
    chroma = np.maximum(np.maximum(red, green), blue) - darkest
    pinkness = ((red.astype(np.int16) + blue) >> 1) - green
    contrast = local_range(green)
    plain = (contrast <= _FLAT) & (darkest >= _DARKEST) & (chroma <= _MAX_CHROMA) & (pinkness <= _MAX_PINK)
    white = darkest >= PURE_WHITE
    enough = max(min(_MIN_PIXELS, plain.size // 2), 0.002 * plain.size, 1)

    # A scanner's fill and the shadows of the coverslip lie further from the tissue than the background does.
    tissue = (pinkness > _MAX_PINK) | morphology.open(contrast > _TISSUE_CONTRAST, 5 * morphology.mpp)
    chosen = _likely_background(plain, plain & morphology.dilate(tissue, _NEAR_UM), white, pinkness <= _NEUTRAL, enough)
    if chosen is None:
        return None
    colour = _modal_colour(pixels, chosen)

    # Pale tissue around a dark spot looks like background too. The real one is clearer, and beyond a sharp edge.
    tint = (colour[0] + colour[2]) // 2 - colour[1]
    clearer = plain & ~white & (green >= colour[1] + _STEP) & (pinkness <= tint - _STEP)
    if np.count_nonzero(clearer) >= enough:
        areas = ConnectedComponents(plain)
        clearer &= areas.select(areas.count(chosen & (np.abs(green.astype(np.int16) - colour[1]) < _STEP)) == 0)
        if np.count_nonzero(clearer) >= enough:
            return _modal_colour(pixels, clearer)
    if tint >= _FADED and np.count_nonzero(plain & white) >= enough and not _is_blocky(white):
        return WHITE, WHITE, WHITE
    return colour


def _likely_background(
    plain: BoolArray, beside_tissue: BoolArray, white: BoolArray, neutral: BoolArray, enough: float
) -> BoolArray | None:
    """The pixels that are most likely to be background. Pure white counts only if there is little else."""
    for candidates in (beside_tissue, plain):
        whites, tinted = int(np.count_nonzero(candidates & white)), candidates & ~white
        if np.count_nonzero(tinted & neutral) >= max(enough, 0.1 * whites):
            return tinted & neutral
        # A pink tint is pale tissue beside a white background, unless it keeps the white away from the tissue.
        if candidates is beside_tissue and np.count_nonzero(tinted) >= max(enough, 4 * whites):
            return tinted
        if whites >= enough:
            return candidates & white
    return plain if np.count_nonzero(plain) >= enough else None


def _is_blocky(white: BoolArray) -> bool:
    """Whether the mask's edges are mostly horizontal or vertical lines, as those of a scanner's fill are."""
    edges = straight = 0
    for mask in (white, white.T):
        edge = np.ascontiguousarray(mask[1:] ^ mask[:-1]).view(np.uint8)
        edges += int(edge.sum())
        straight += int(cv2.morphologyEx(edge, cv2.MORPH_OPEN, np.ones((1, 7), np.uint8)).sum())
    return straight >= 0.6 * edges


def _modal_colour(pixels: Pixels, chosen: BoolArray) -> Colour:
    """The median colour of the chosen pixels that have about the commonest brightness."""
    places = np.flatnonzero(chosen)
    colours = pixels.reshape(-1, 3)[places[:: 1 + len(places) // 10_000]]
    green = colours[:, 1].astype(np.int16)
    mode = np.convolve(np.bincount(green, minlength=256), [1, 2, 3, 2, 1], "same").argmax()
    red, green, blue = np.median(colours[np.abs(green - mode) <= 3], axis=0).round().astype(int).tolist()
    return red, green, blue


def _is_faded_tissue(background: Colour, overview: Pixels, reduced_green: Pixels, factor: int) -> bool:
    """Whether a supposed background is faded tissue, parts of which look flat only in the reduced image."""
    places = np.flatnonzero(cv2.inRange(reduced_green, np.array(background[1] - 3), np.array(background[1] + 3)))
    rows, columns = np.divmod(places[:: 1 + len(places) // _DETAIL_SAMPLES], reduced_green.shape[1])
    coarse = _range_at(reduced_green, rows, columns)
    fine = _range_at(overview[..., 1], rows * factor + factor // 2, columns * factor + factor // 2)
    is_flat = coarse <= _FLAT
    # A noisy background is rough in the overview too, but the reduction makes nearly all of it flat.
    is_flat_by_chance = factor > 1 and 0 < np.count_nonzero(is_flat) < _MAX_FLAT_TISSUE * len(is_flat)
    return bool(is_flat_by_chance and np.percentile(fine[is_flat], 25) >= _TISSUE_DETAIL)


def _range_at(image: Pixels, rows: Indices, columns: Indices) -> Pixels:
    """The values of `local_range` at these pixels only."""
    down, across = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
    height, width = image.shape
    return np.ptp(image[np.clip(rows + down, 0, height - 1), np.clip(columns + across, 0, width - 1)], axis=0)


def background_cutoff(background: Colour | None) -> Colour:
    """A pixel of a tile counts as background if it is at least this bright in every channel."""
    if background is None:
        return PURE_WHITE, PURE_WHITE, PURE_WHITE
    red, green, blue = (round(value * (1 - _BACKGROUND_TOLERANCE)) for value in background)
    return red, green, blue


def correct_shading(pixels: Pixels, background: Colour, uneven: BoolArray, morphology: Morphology) -> Pixels:
    """Flat-field correction: scale the image so that the background has the same colour everywhere.

    A shaded area is wide and has no texture. Either no edge separates it from the background's own colour, or it
    is grey and reaches the border of the image.
    """
    blocks = downsample(pixels, _SHADING_BLOCK)
    shade = np.abs(np.stack(cv2.split(blocks)) - np.reshape(background, (3, 1, 1)))
    least, most = shade.min(axis=0), shade.max(axis=0)
    is_fill = (blocks >= PURE_WHITE).all(axis=2) & (most > _FLAT)
    is_even = ~any_in_blocks(uneven, _SHADING_BLOCK) & (most <= _MAX_SHADE) & ~is_fill
    even = ConnectedComponents(is_even, connectivity=4)
    is_grey = 3 * (most - least - _SAME_COLOUR) <= least
    known = even.select((even.count(most <= _SAME_COLOUR) > 0) | (even.touch_edge() & (even.count(is_grey) > 0)))
    if not known.any() or most[known].max() <= _SAME_COLOUR:
        return pixels

    # Closing removes darker areas of the size of a tissue core, and leaves gradients as they are.
    side = morphology.side(_MIN_SHADING_UM / _SHADING_BLOCK)
    padded = np.pad(blocks * known[..., None], ((side, side), (side, side), (0, 0)))
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8))[side:-side, side:-side]
    closed = np.minimum(closed, np.maximum(blocks, background))
    # Under the tissue, the shading is that of the nearest background.
    unknown = (~known).view(np.uint8)
    nearest = cv2.distanceTransformWithLabels(unknown, cv2.DIST_L1, 3, labelType=cv2.DIST_LABEL_PIXEL)[1]
    gains = (256 * np.array(background) // closed[known])[nearest - 1].astype(np.uint16)
    gains = cv2.resize(gains, None, fx=_SHADING_BLOCK, fy=_SHADING_BLOCK, interpolation=cv2.INTER_LINEAR_EXACT)
    height, width = pixels.shape[:2]
    return np.asarray(cv2.multiply(pixels, gains[:height, :width], scale=1 / 256, dtype=cv2.CV_8U))


DENSE, PALE = 64, 256
"""Two scales, in steps for each unit of density. The first reaches 4, and the second resolves one grey level."""


def density_tables(background: Colour, scale: int) -> Pixels:
    """Return [3, 256] look-up tables from each channel's grey level to its optical density."""
    densities = np.log(np.array(background)[:, None] / np.maximum(np.arange(256), 1))
    return np.rint(scale * densities).clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Density:
    """The optical density of each channel as an 8-bit image, with `scale` steps for each unit."""

    red: Pixels
    green: Pixels
    blue: Pixels
    scale: int

    @classmethod
    def of(cls, pixels: Pixels, background: Colour, scale: int) -> "Density":
        tables = density_tables(background, scale)
        red, green, blue = (
            np.asarray(cv2.LUT(*pair), np.uint8) for pair in zip(cv2.split(pixels), tables, strict=True)
        )
        return cls(red, green, blue, scale)

    @cached_property
    def highest(self) -> Pixels:
        return np.maximum(np.maximum(self.red, self.green), self.blue)

    @cached_property
    def lowest(self) -> Pixels:
        return np.minimum(np.minimum(self.red, self.green), self.blue)

    @cached_property
    def chroma(self) -> Pixels:
        return self.highest - self.lowest

    def steps(self, density: float) -> int:
        return round(density * self.scale)


def times(image: Pixels, factor: float, offset: int = 0) -> Pixels:
    """Multiply an 8-bit image by a factor and add an offset, saturating at 255."""
    # A multiple of 1/64 makes the arithmetic exact, however a processor orders it.
    return np.asarray(cv2.convertScaleAbs(image, alpha=round(factor * 64) / 64, beta=offset))


def local_sum(image: Pixels, side: int) -> NDArray[np.uint16]:
    """The sum of the square of `side` pixels around each pixel."""
    return np.asarray(cv2.boxFilter(image, cv2.CV_16U, (side, side), normalize=False), np.uint16)


def local_range(image: Pixels) -> Pixels:
    """The difference between the brightest and the darkest of each pixel's neighbours."""
    return np.asarray(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))


def roughness(image: Pixels) -> Pixels:
    """How far each pixel is from the median of its neighbours. This is zero along edges and on gradients."""
    return np.asarray(cv2.absdiff(image, cv2.medianBlur(image, 3)))


_MPP, _MIN_PIXELS_A_SIDE = 26.0, 16
_WINDOW, _LINE_WINDOW = 5, 11
_ANISOTROPY, _MAX_CHANGE = 3, 32
# A density of about eight grey levels.
_VISIBLE = 0.03
# About one grey level for each pixel of the window. Roughness is capped, so that a speck of dust adds little.
_TEXTURED, _MAX_ROUGHNESS = 27, 3
# Smooth is a roughness below this part of the density. Ink on the background has about 1%, and the most even tissue 3%.
_SMOOTH_DIVISOR = 60


class Features:
    """An overview reduced to about 26 µm/px and corrected for shading. Texture is comparable only at one scale."""

    def __init__(self, overview: Overview) -> None:
        self.factor = max(1, min(round(_MPP / overview.mpp), min(overview.pixels.shape[:2]) // _MIN_PIXELS_A_SIDE))
        pixels = downsample(overview.pixels, self.factor)
        self._green = np.asarray(cv2.extractChannel(pixels, 1), np.uint8)
        self.morphology = Morphology(overview.mpp * self.factor)
        self.background = find_background(pixels, self.morphology)
        if self.background and _is_faded_tissue(self.background, overview.pixels, self._green, self.factor):
            self.background = None
        self.white = self.background or (WHITE, WHITE, WHITE)
        if self.background:
            uneven = self.slightly_textured | (local_range(self._green) > _FLAT)
            pixels = correct_shading(pixels, self.background, uneven, self.morphology)
        self.pixels, self._overview = pixels, overview

    @cached_property
    def bright(self) -> BoolArray:
        """The pixels that a tile would count as background."""
        return cv2.inRange(self.pixels, background_cutoff(self.background), (WHITE,) * 3) > 0

    @cached_property
    def bright_in_overview(self) -> BoolArray:
        """The same as `bright`, but at the overview's own size."""
        return cv2.inRange(self._overview.pixels, background_cutoff(self.background), (WHITE,) * 3) > 0

    @cached_property
    def dense(self) -> Density:
        """Densities on the scale that suits ink and well-stained tissue."""
        return Density.of(self.pixels, self.white, DENSE)

    @cached_property
    def pale(self) -> Density:
        """Densities on the scale that suits the palest tissue."""
        return Density.of(self.pixels, self.white, PALE)

    @cached_property
    def visible(self) -> BoolArray:
        """Where anything is darker than the background."""
        return self.pale.highest > self.pale.steps(_VISIBLE)

    @cached_property
    def pink(self) -> BoolArray:
        """Where green is absorbed most, as it is by haematoxylin and eosin."""
        return self.dense.green == self.dense.highest

    @cached_property
    def stain_coloured(self) -> BoolArray:
        """Clearly coloured pixels. A weak colour must be pink, or textured and not yellow as mounting medium is."""
        pale, dense = self.pale, self.dense
        chroma = np.maximum(pale.chroma, times(dense.chroma, PALE / DENSE))
        coloured = chroma > np.maximum(times(pale.lowest, 0.18, pale.steps(0.012)), pale.steps(0.025))
        return coloured & (self.pink | (chroma > pale.steps(0.15)) | (self.textured & (dense.blue < dense.highest)))

    @cached_property
    def texture(self) -> Pixels:
        """The roughness of the brightness, summed over a window."""
        return local_sum(np.minimum(roughness(self._green), _MAX_ROUGHNESS), _WINDOW).astype(np.uint8)

    @cached_property
    def noise(self) -> int:
        """The texture of the background."""
        samples = self.texture[::4, ::4][np.abs(self._green[::4, ::4].astype(np.int16) - self.white[1]) <= _FLAT]
        return int(np.percentile(samples, 25)) if len(samples) and self.background else 0

    @cached_property
    def textured(self) -> BoolArray:
        """Where the brightness varies from pixel to pixel, as it does in tissue and not in a shadow."""
        return self.texture >= max(_TEXTURED, self.noise + _TEXTURED // 2)

    @cached_property
    def slightly_textured(self) -> BoolArray:
        return self.texture >= self.noise + _TEXTURED // 2

    @cached_property
    def linear(self) -> BoolArray:
        """Where the brightness changes across one direction and hardly along it: lines, edges and streaks."""
        green = np.pad(self._green, 1, "edge")
        pairs = (
            (green[1:-1, :-2], green[1:-1, 2:]),
            (green[:-2, 1:-1], green[2:, 1:-1]),
            (green[:-2, :-2], green[2:, 2:]),
            (green[:-2, 2:], green[2:, :-2]),
        )
        # The cap keeps the two edges of a needle biopsy from outweighing the texture between them.
        changes = [local_sum(np.minimum(cv2.absdiff(*pair), _MAX_CHANGE), _LINE_WINDOW) for pair in pairs]
        return functools.reduce(np.maximum, changes) // _ANISOTROPY > functools.reduce(np.minimum, changes)

    @cached_property
    def smooth(self) -> BoolArray:
        """Where the density is more even than that of any tissue."""
        density = self.dense.highest
        return local_sum(roughness(density), _WINDOW) < local_sum(density, _WINDOW) // _SMOOTH_DIVISOR
