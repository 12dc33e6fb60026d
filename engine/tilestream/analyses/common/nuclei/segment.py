"""Segments nuclei without a network. Lengths are in µm.

Around each dark spot, rays find the closed outline along which haematoxylin falls most steeply. The outlines are
then scored, and filled in order of their scores.
"""

from numbers import Real

import cv2
import numpy as np
from numpy.typing import NDArray

from ....core.arrays import Pixels
from ....core.errors import InputError
from ....stain.vahadane import ImageLike, as_tensor

Labels = NDArray[np.int32]
Field = NDArray[np.float32]

MPP = 0.5
"""Images are resampled to this pixel size before they are segmented."""
COARSEST_MPP = 2.5

# Weights of red, green and blue optical density, which cancel eosin and saffron.
_HAEMATOXYLIN = np.array([[1, -0.13, -0.45]], np.float32)
_DENSITY_OF = -np.log(np.maximum(np.arange(256, dtype=np.float32), 8) / 245)
_BLACK = 40
# These were chosen on six patients of the TNBC set; benchmarks/test_nuclei.py scores them on the other five.
_DENOISE_UM, _SPOTS_UM, _FAINTEST_SPOT = 0.4, (1.0, 2.0), 0.015
_FLOOR, _BODY, _PEAK = 30, 75, 99.9  # percentiles
_TISSUE_FRACTION, _FAINTEST_TISSUE = 0.1, 0.03
_DAMPING_FRACTION, _DAMPINGS = 0.7, (0.15, 0.3)
_USUAL_PEAK, _HIGHEST_FLOOR = 0.57, 0.15
_UNEVEN_COST, _SMALL_COST, _LARGE_COST, _LEAST_SCORE = 0.7, 0.46, 0.0005, -0.062
_MOST_OVERLAP = 0.15

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False, dtype=np.float32)
_RAYS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])

# The radii have equal ratios, so that a bend costs the same at every size.
_RADII = np.geomspace(1.3, 11, 22, dtype=np.float32)
_EDGE_HALF_WIDTH, _OFF_CENTRE = 0.5, 1.0
_BEND_COST, _SHARPEST_BEND = 0.003, 3
_RISE_COST = 0.25
# Contrast is the fall in stain divided by its level. This is added to the level, to damp the noise in pale areas.
_PALE = 0.5

_SPOTS_AT_ONCE = 512
_LONGEST_SIDE = 32_766  # OpenCV cannot sample from a larger image.
_FRACTION_BITS = 4


def segment_nuclei(image: ImageLike, mpp: float) -> Labels:
    """Segment the nuclei in an H&E image of `mpp` µm per pixel.

    The image is a uint8 [H, W, 3] array or tensor, a PIL image or a file. Returns labels [H, W], which are 0 outside
    nuclei and number the nuclei from 1.
    """
    if not isinstance(mpp, Real) or not 0 < mpp <= COARSEST_MPP:
        raise InputError(
            f"nuclei need pixels of {COARSEST_MPP:g} µm or finer, not {mpp!r}; give the image's pixel size in µm"
        )
    pixels = as_tensor(image).cpu().numpy()
    if pixels.ndim != 3:
        raise InputError(f"expected one image [H, W, 3], not {list(pixels.shape)}; segment one image at a time")
    size = np.array(pixels.shape[1::-1])
    working_size = np.maximum(1, np.rint(size * mpp / MPP)).astype(int)
    if working_size.max() > _LONGEST_SIDE:
        raise InputError(f"the image is over {_LONGEST_SIDE * MPP / 1000:.0f} mm long; segment it in parts")
    resampling = cv2.INTER_AREA if mpp < MPP else cv2.INTER_CUBIC
    stain = _haematoxylin(np.asarray(cv2.resize(pixels, working_size.tolist(), interpolation=resampling)))

    labels, spots = np.zeros(pixels.shape[:2], np.int32), _dark_spots(stain)
    if len(spots):
        parts = [
            _scored_outlines(stain, spots[at : at + _SPOTS_AT_ONCE]) for at in range(0, len(spots), _SPOTS_AT_ONCE)
        ]
        seeds, radii, scores = (np.concatenate(each) for each in zip(*parts, strict=True))
        best = np.argsort(-scores, kind="stable")[: (scores > _LEAST_SCORE).sum()]
        centres = (seeds[best] + 0.5) * size / working_size - 0.5
        # OpenCV fills the pixels that an outline touches too.
        _fill(labels, centres[:, None] + (radii[best, :, None] / mpp - 0.45) * _RAYS)
    return labels


def _haematoxylin(pixels: Pixels) -> Field:
    density = cv2.LUT(pixels, _DENSITY_OF)
    stain = _blur(np.maximum(cv2.transform(density, _HAEMATOXYLIN), 0), _DENOISE_UM)
    # Black fill, dust and soot would count as the strongest stain, and would make every nucleus look faint.
    is_black = cv2.dilate(cv2.inRange(pixels, np.zeros(3), np.full(3, _BLACK, float)), np.ones((7, 7), np.uint8)) > 0
    green = np.where(is_black, 0, density[..., 1])
    is_tissue = green > max(_TISSUE_FRACTION * np.percentile(green, _PEAK), _FAINTEST_TISSUE)
    if not is_tissue.any():
        return stain
    # Weak haematoxylin is fully amplified only if all the tissue is pale. Otherwise there may be no nuclei.
    damping = np.clip(_DAMPING_FRACTION * np.percentile(green[is_tissue], _BODY), *_DAMPINGS)
    stain *= _USUAL_PEAK / np.hypot(np.percentile(stain[~is_black], _PEAK), damping)
    # Gaps are filled to the level of cytoplasm, which would otherwise have as sharp an edge as a nucleus.
    return np.maximum(stain, min(float(np.percentile(stain[is_tissue], _FLOOR)), _HIGHEST_FLOOR))


def _dark_spots(stain: Field) -> Field:
    """Returns the x and y [N, 2] of the local maxima of a difference of Gaussians."""
    is_spot = np.zeros(stain.shape, bool)
    for size in _SPOTS_UM:
        height = _blur(stain, size) - _blur(stain, 1.7 * size)
        is_spot |= (height > _FAINTEST_SPOT) & (height == cv2.dilate(height, np.ones((3, 3), np.uint8)))
    return np.argwhere(is_spot)[:, ::-1].astype(np.float32)


def _scored_outlines(stain: Field, spots: Field) -> tuple[Field, Field, Field]:
    """Returns the outlines' seeds, radii [N, rays] and scores. A sharp, even edge and a likely size score high."""
    seeds, radii = _trace_centred(stain, spots)
    edge, area = _contrasts(stain, seeds, radii), np.pi * (radii**2).mean(axis=0)
    sharpness = edge.mean(axis=0) - _UNEVEN_COST * edge.std(axis=0)
    return seeds, radii.T, sharpness - _SMALL_COST / np.sqrt(area) - _LARGE_COST * area


def _fill(labels: Labels, outlines: NDArray[np.floating]) -> None:
    """Fills each of the `outlines` [N, corners, 2] in turn, unless it overlaps earlier ones too much."""
    starts = np.maximum(outlines.min(axis=1), 0).astype(int)
    boxes = np.hstack([starts, outlines.max(axis=1).astype(int) + 2]).tolist()
    corners = np.rint((outlines - starts[:, None]) * (1 << _FRACTION_BITS)).astype(np.int32)
    count = 0
    for points, (left, top, right, bottom) in zip(corners, boxes, strict=True):
        window = labels[top:bottom, left:right]
        inside = cv2.fillPoly(np.zeros(window.shape, np.uint8), [points], (1,), shift=_FRACTION_BITS).view(bool)
        free = inside & (window == 0)
        if np.count_nonzero(free) > (1 - _MOST_OVERLAP) * np.count_nonzero(inside):
            count += 1
            window[free] = count


def _blur(field: NDArray[np.floating], sigma_um: float) -> Field:
    return np.asarray(cv2.GaussianBlur(field, (0, 0), sigma_um / MPP), np.float32)


def _trace_centred(stain: Field, spots: Field) -> tuple[Field, Field]:
    """Returns seeds [N, 2] and the radii [rays, N] of their outlines. Spots and seeds are x and y in pixels."""
    seeds, radii = spots.copy(), _trace(stain, spots)
    # A large nucleus is darkest near its rim, so an outline whose seed is off its centre is traced again.
    to_centroid = 2 / 3 * (radii[..., None] ** 3 * _RAYS[:, None]).sum(axis=0) / (radii**2).sum(axis=0)[:, None]
    if (is_off := np.hypot(*to_centroid.T) > _OFF_CENTRE).any():
        seeds[is_off] += to_centroid[is_off] / MPP
        radii[:, is_off] = _trace(stain, seeds[is_off])
    return seeds, radii


def _contrasts(stain: Field, seeds: Field, radii: Field) -> Field:
    """Returns [rays, seeds]: the fall in stain across each outline, relative to the stain inside it."""
    inner, outer = _either_side(stain, seeds, radii[:, None])
    within = _sample(stain, seeds, radii[:, None] * np.array([[0.25], [0.45], [0.65], [0.8]], np.float32))
    return (inner - outer)[:, 0] / (within.mean(axis=(0, 1)) + _PALE)


def _trace(stain: Field, seeds: Field) -> Field:
    inner, outer = _either_side(stain, seeds, _RADII[:, None])
    fall = (inner - outer) / (inner + outer + _PALE)
    # Where the stain rises again, the ray has probably entered the next nucleus.
    gain = fall - _RISE_COST * np.maximum(-fall, 0).cumsum(axis=1)
    best = (_best_path_gain(gain) + gain + _best_path_gain(gain[::-1])[::-1]).argmax(axis=1)[:, None]

    # A parabola through three radii gives a position between them.
    below, at, above = (np.take_along_axis(fall, np.clip(best + n, 0, len(_RADII) - 1), 1) for n in (-1, 0, 1))
    shift = np.clip((above - below) / np.maximum(2 * (2 * at - below - above), 1e-6), -0.5, 0.5)
    radii = (_RADII[best] * (_RADII[1] / _RADII[0]) ** shift)[:, 0]
    return (2 * radii + np.roll(radii, 1, axis=0) + np.roll(radii, -1, axis=0)) / 4


def _best_path_gain(gain: Field) -> Field:
    """Returns [rays, radii, seeds]: the best total gain of a path up to each point, by dynamic programming."""
    totals, best = np.empty_like(gain), np.zeros_like(gain[0])
    # The path starts in the last third of the rays, so that the outline closes.
    for ray in range(-len(gain) // 3, len(gain)):
        totals[ray], reached = best, best + gain[ray]
        best = reached.copy()
        for bend in range(1, _SHARPEST_BEND + 1):
            bent = reached - _BEND_COST * bend**2
            np.maximum(best[bend:], bent[:-bend], out=best[bend:])
            np.maximum(best[:-bend], bent[bend:], out=best[:-bend])
    return totals


def _either_side(stain: Field, seeds: Field, radii: Field) -> tuple[Field, Field]:
    return _sample(stain, seeds, radii - _EDGE_HALF_WIDTH), _sample(stain, seeds, radii + _EDGE_HALF_WIDTH)


def _sample(stain: Field, seeds: Field, radii: Field) -> Field:
    """Returns the stain at these radii along each ray, as [rays, radii, seeds]."""
    x, y = ((seeds[:, n] + radii / MPP * _RAYS[:, n, None, None]).reshape(-1, len(seeds)) for n in (0, 1))
    values = cv2.remap(stain, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(values, np.float32).reshape(len(_RAYS), -1, len(seeds))
