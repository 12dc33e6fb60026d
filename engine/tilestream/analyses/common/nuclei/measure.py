"""The size and shape of nuclei, in µm."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ....core.arrays import Floats, Pixels
from .segment import COARSEST_MPP, Labels, segment_nuclei

SHAPES = ("area", "perimeter", "circularity", "max_caliper", "min_caliper")
MEASURES = ("count", *SHAPES)

# Steps (down, right) between pixels, by angle through half a turn.
_STEPS = np.array([(0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2)])
_CALIPER_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)


def measure_nuclei(labels: Labels, mpp: float) -> pd.DataFrame:
    """A row for each label: `SHAPES`, and whether the image's edge cuts it."""
    present, shapes, is_cut = _shapes(labels, mpp)
    return pd.DataFrame(shapes, pd.Index(present, name="label"), SHAPES).assign(cut=is_cut)


def summarise(labels: Labels, mpp: float) -> dict[str, float]:
    """A tile's `MEASURES`. Nuclei cut by its edge are counted, but stay out of the means."""
    present, shapes, is_cut = _shapes(labels, mpp)
    means = np.full(len(SHAPES), np.nan) if is_cut.all() else shapes[~is_cut].mean(axis=0)
    return {"count": len(present)} | dict(zip(SHAPES, means.tolist(), strict=True))


def measure_tiles(images: Sequence[Pixels] | Pixels, mpp: ArrayLike) -> pd.DataFrame:
    """A row of `MEASURES` for each tile, of NaN if it is too coarse to show nuclei. `mpp` is of all, or of each."""
    tiles = zip(images, np.broadcast_to(mpp, len(images)).tolist(), strict=True)
    rows = [{} if own > COARSEST_MPP else summarise(segment_nuclei(image, own), own) for image, own in tiles]
    return pd.DataFrame(rows, columns=MEASURES)


def _shapes(labels: Labels, mpp: float) -> tuple[Labels, Floats, NDArray[np.bool_]]:
    places = np.flatnonzero(padded := np.pad(labels, 2))
    places = places[np.argsort(padded.ravel()[places], kind="stable")]
    present, owners, area = np.unique(padded.ravel()[places], return_inverse=True, return_counts=True)
    perimeter = _perimeters(padded, places, owners)
    widths = _widths(padded, places, owners)
    circularity = np.minimum(1, 4 * np.pi * area / perimeter**2)
    shapes = [area * mpp**2, perimeter * mpp, circularity, widths.max(axis=0) * mpp, widths.min(axis=0) * mpp]
    is_cut = np.isin(present, np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
    return present, np.column_stack(shapes), is_cut


def _leaves(padded: Labels, places: NDArray[np.intp], down: int, right: int) -> NDArray[np.bool_]:
    """Whether this step leads out of each pixel's nucleus."""
    return padded.ravel()[places] != padded.ravel()[places + down * padded.shape[1] + right]


def _perimeters(padded: Labels, places: NDArray[np.intp], owners: NDArray[np.intp]) -> Floats:
    """Crofton's formula counts the lines that cross an outline. Adding up pixels' sides would be 27% too long."""
    angles = np.arctan2(*_STEPS.T)
    weights = (np.roll(angles, -1) - np.roll(angles, 1)) % np.pi / 2 / np.hypot(*_STEPS.T)
    return np.bincount(owners, weights @ np.array([_leaves(padded, places, *step) for step in _STEPS])).astype(float)


def _widths(padded: Labels, places: NDArray[np.intp], owners: NDArray[np.intp]) -> Floats:
    """[angles, nuclei] between parallel lines, around the middles of the pixels' outer sides."""
    sides = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    pixel, side = np.nonzero(np.column_stack([_leaves(padded, places, *step) for step in sides]))
    y, x = (np.divmod(places[pixel], padded.shape[1]) + sides[side].T / 2).astype(np.float32)
    starts = np.flatnonzero(np.diff(owners[pixel], prepend=-1))
    reaches = (x * np.float32(np.cos(angle)) + y * np.float32(np.sin(angle)) for angle in _CALIPER_ANGLES)
    return np.array([np.maximum.reduceat(each, starts) - np.minimum.reduceat(each, starts) for each in reaches], float)
