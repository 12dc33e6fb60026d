"""Finds nuclei: every dark spot gets an outline, and the clearest outlines claim their pixels first."""

from numbers import Real

import cv2
import numpy as np
from numpy.typing import NDArray

from ....core.arrays import Pixels
from ....core.errors import InputError
from ....stain.vahadane import ImageLike, as_tensor
from .outlines import MPP, RAYS, Field, contrasts, trace_centred

Labels = NDArray[np.int32]

COARSEST_MPP = 2.5

# Weights of red, green and blue optical density, which cancel eosin and saffron.
_HAEMATOXYLIN = np.array([[1, -0.13, -0.45]], np.float32)
_DENSITY_OF = -np.log(np.maximum(np.arange(256, dtype=np.float32), 8) / 245)
_BLACK = 40
# Chosen on six patients of the TNBC set; benchmarks/test_nuclei.py scores them on the other five.
_GRAIN_UM, _SPOTS_UM, _FAINTEST_SPOT = 0.4, (1.0, 2.0), 0.015
_FLOOR, _BODY, _PEAK = 30, 75, 99.9  # percentiles
_TISSUE_SHARE, _FAINTEST_TISSUE = 0.1, 0.03
_DAMPING_SHARE, _DAMPINGS = 0.7, (0.15, 0.3)
_USUAL_PEAK, _HIGHEST_FLOOR = 0.57, 0.15
_UNEVEN_COST, _SMALL_COST, _LARGE_COST, _LEAST_SCORE = 0.7, 0.46, 0.0005, -0.062
_MOST_OVERLAP = 0.15

_SPOTS_AT_ONCE = 512
_LONGEST_SIDE = 32_766  # that OpenCV samples from
_FRACTION_BITS = 4


def segment_nuclei(image: ImageLike, mpp: float) -> Labels:
    """Labels [H, W] for an H&E image of `mpp` µm a pixel: 0 outside nuclei, and 1 to their number inside.

    The image is a uint8 [H, W, 3] array or tensor, a PIL image or a file.
    """
    if not isinstance(mpp, Real) or not 0 < mpp <= COARSEST_MPP:
        raise InputError(
            f"nuclei need pixels of {COARSEST_MPP:g} µm or finer, not {mpp!r}; give the image's µm a pixel"
        )
    pixels = as_tensor(image).cpu().numpy()
    if pixels.ndim != 3:
        raise InputError(f"expected one image [H, W, 3], not {list(pixels.shape)}; segment each by itself")
    size = np.array(pixels.shape[1::-1])
    working_size = np.maximum(1, np.rint(size * mpp / MPP)).astype(int)
    if working_size.max() > _LONGEST_SIDE:
        raise InputError(f"the image is over {_LONGEST_SIDE * MPP / 1000:.0f} mm long; segment it in parts")
    resampling = cv2.INTER_AREA if mpp < MPP else cv2.INTER_CUBIC
    stain = _haematoxylin(np.asarray(cv2.resize(pixels, working_size.tolist(), interpolation=resampling)))

    labels, spots = np.zeros(pixels.shape[:2], np.int32), _dark_spots(stain)
    if len(spots):
        parts = [_scored(stain, spots[at : at + _SPOTS_AT_ONCE]) for at in range(0, len(spots), _SPOTS_AT_ONCE)]
        seeds, radii, scores = (np.concatenate(each) for each in zip(*parts, strict=True))
        clearest = np.argsort(-scores, kind="stable")[: (scores > _LEAST_SCORE).sum()]
        centres = (seeds[clearest] + 0.5) * size / working_size - 0.5
        # OpenCV fills the pixels that an outline touches too.
        _claim(labels, centres[:, None] + (radii[clearest, :, None] / mpp - 0.45) * RAYS)
    return labels


def _haematoxylin(pixels: Pixels) -> Field:
    density = cv2.LUT(pixels, _DENSITY_OF)
    stain = _blur(np.maximum(cv2.transform(density, _HAEMATOXYLIN), 0), _GRAIN_UM)
    # Black fill, dust and soot would pass for the strongest stain, beside which every nucleus is faint.
    is_black = cv2.dilate(cv2.inRange(pixels, np.zeros(3), np.full(3, _BLACK, float)), np.ones((7, 7), np.uint8)) > 0
    green = np.where(is_black, 0, density[..., 1])
    is_tissue = green > max(_TISSUE_SHARE * np.percentile(green, _PEAK), _FAINTEST_TISSUE)
    if not is_tissue.any():
        return stain
    # Weak haematoxylin is raised fully only where all the tissue is pale. Elsewhere there may just be no nuclei.
    damping = np.clip(_DAMPING_SHARE * np.percentile(green[is_tissue], _BODY), *_DAMPINGS)
    stain *= _USUAL_PEAK / np.hypot(np.percentile(stain[~is_black], _PEAK), damping)
    # Gaps are filled to the level of cytoplasm, which would otherwise have as sharp an edge as a nucleus.
    return np.maximum(stain, min(float(np.percentile(stain[is_tissue], _FLOOR)), _HIGHEST_FLOOR))


def _dark_spots(stain: Field) -> Field:
    """[N, 2] x and y."""
    is_spot = np.zeros(stain.shape, bool)
    for size in _SPOTS_UM:
        height = _blur(stain, size) - _blur(stain, 1.7 * size)
        is_spot |= (height > _FAINTEST_SPOT) & (height == cv2.dilate(height, np.ones((3, 3), np.uint8)))
    return np.argwhere(is_spot)[:, ::-1].astype(np.float32)


def _scored(stain: Field, spots: Field) -> tuple[Field, Field, Field]:
    """Outlines' seeds, radii [N, rays] and scores, which are high for an edge sharp all round, at a likely size."""
    seeds, radii = trace_centred(stain, spots)
    edge, area = contrasts(stain, seeds, radii), np.pi * (radii**2).mean(axis=0)
    sharpness = edge.mean(axis=0) - _UNEVEN_COST * edge.std(axis=0)
    return seeds, radii.T, sharpness - _SMALL_COST / np.sqrt(area) - _LARGE_COST * area


def _claim(labels: Labels, outlines: NDArray[np.floating]) -> None:
    """Fills each of `outlines` [N, corners, 2] in turn, unless earlier ones took too much of it."""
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
