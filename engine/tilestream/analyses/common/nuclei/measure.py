"""The size and shape of nuclei, in µm."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ....core.arrays import Floats, Pixels
from .segment import COARSEST_MPP, Labels, segment_nuclei

SHAPES = ("area", "perimeter", "circularity", "max_caliper", "min_caliper")
MEASURES = ("count", *SHAPES)
MEASURE_TITLES = {
    "count": "Nuclei in a tile",
    "area": "Nuclear area, µm²",
    "perimeter": "Nuclear perimeter, µm",
    "circularity": "Circularity",
    "max_caliper": "Largest caliper, µm",
    "min_caliper": "Smallest caliper, µm",
}

# Steps (down, right) between pixels, in order of their angle from 0 to 180 degrees.
_STEPS = np.array([(0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2)])
_CALIPER_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)


def measure_nuclei(labels: Labels, mpp: float) -> pd.DataFrame:
    """Measure each nucleus in a label image of `mpp` µm per pixel.

    Returns a row for each label, with its area, perimeter, circularity and calipers in µm. The column `cut` says
    whether the nucleus touches the edge of the image.
    """
    present, shapes, is_cut = _shapes(labels, mpp)
    return pd.DataFrame(shapes, pd.Index(present, name="label"), SHAPES).assign(cut=is_cut)


def summarise(labels: Labels, mpp: float) -> dict[str, float]:
    """Returns a tile's `MEASURES`. Nuclei that touch its edge are counted, but are left out of the means."""
    present, shapes, is_cut = _shapes(labels, mpp)
    means = np.full(len(SHAPES), np.nan) if is_cut.all() else shapes[~is_cut].mean(axis=0)
    return {"count": len(present)} | dict(zip(SHAPES, means.tolist(), strict=True))


def measure_tiles(images: Sequence[Pixels] | Pixels, mpp: ArrayLike) -> pd.DataFrame:
    """Returns `MEASURES` for each tile, or NaN if it is too coarse. `mpp` is one number, or one for each tile."""
    tiles = zip(images, np.broadcast_to(mpp, len(images)).tolist(), strict=True)
    rows = [{} if scale > COARSEST_MPP else summarise(segment_nuclei(image, scale), scale) for image, scale in tiles]
    return pd.DataFrame(rows, columns=MEASURES)


def _shapes(labels: Labels, mpp: float) -> tuple[Labels, Floats, NDArray[np.bool_]]:
    padded = np.pad(labels, 2)
    indices = np.flatnonzero(padded)
    indices = indices[np.argsort(padded.ravel()[indices], kind="stable")]
    present, nucleus_of, area = np.unique(padded.ravel()[indices], return_inverse=True, return_counts=True)
    perimeter = _perimeters(padded, indices, nucleus_of)
    widths = _calipers(padded, indices, nucleus_of)
    circularity = np.minimum(1, 4 * np.pi * area / perimeter**2)
    shapes = [area * mpp**2, perimeter * mpp, circularity, widths.max(axis=0) * mpp, widths.min(axis=0) * mpp]
    is_cut = np.isin(present, np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
    return present, np.column_stack(shapes), is_cut


def _exits(padded: Labels, indices: NDArray[np.intp], down: int, right: int) -> NDArray[np.bool_]:
    """Returns for each pixel whether this step leads out of its nucleus."""
    return padded.ravel()[indices] != padded.ravel()[indices + down * padded.shape[1] + right]


def _perimeters(padded: Labels, indices: NDArray[np.intp], nucleus_of: NDArray[np.intp]) -> Floats:
    """Crofton's formula counts the lines that cross an outline. The sum of the pixels' sides is 27% too long."""
    angles = np.arctan2(*_STEPS.T)
    weights = (np.roll(angles, -1) - np.roll(angles, 1)) % np.pi / 2 / np.hypot(*_STEPS.T)
    return np.bincount(nucleus_of, weights @ np.array([_exits(padded, indices, *step) for step in _STEPS])).astype(
        float
    )


def _calipers(padded: Labels, indices: NDArray[np.intp], nucleus_of: NDArray[np.intp]) -> Floats:
    """Returns the caliper widths [angles, nuclei], measured between the midpoints of the pixels' outer sides."""
    sides = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    pixel, side = np.nonzero(np.column_stack([_exits(padded, indices, *step) for step in sides]))
    y, x = (np.divmod(indices[pixel], padded.shape[1]) + sides[side].T / 2).astype(np.float32)
    starts = np.flatnonzero(np.diff(nucleus_of[pixel], prepend=-1))
    reaches = (x * np.float32(np.cos(angle)) + y * np.float32(np.sin(angle)) for angle in _CALIPER_ANGLES)
    return np.array([np.maximum.reduceat(each, starts) - np.minimum.reduceat(each, starts) for each in reaches], float)
