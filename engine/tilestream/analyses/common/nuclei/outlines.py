"""The closed outline around each of many points, along which the stain falls most steeply. Lengths are in µm."""

import cv2
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]

MPP = 0.5
"""Of the stain's image."""

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False, dtype=np.float32)
RAYS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])

# In equal ratios, so that a bend costs the same at every size.
_RADII = np.geomspace(1.3, 11, 22, dtype=np.float32)
_EDGE_HALF_WIDTH, _OFF_CENTRE = 0.5, 1.0
_BEND_COST, _SHARPEST_BEND = 0.003, 3
_CLIMB_COST = 0.25
# Contrast is a fall over the stain's level, plus this for the noise of pale places.
_PALE = 0.5


def trace_centred(stain: Field, spots: Field) -> tuple[Field, Field]:
    """Seeds [N, 2] and their outlines' radii [rays, N]. Spots and seeds are x and y in pixels."""
    seeds, radii = spots.copy(), _trace(stain, spots)
    # A large nucleus is darkest near its rim, from where the far side is seen badly.
    to_centroid = 2 / 3 * (radii[..., None] ** 3 * RAYS[:, None]).sum(axis=0) / (radii**2).sum(axis=0)[:, None]
    if (is_off := np.hypot(*to_centroid.T) > _OFF_CENTRE).any():
        seeds[is_off] += to_centroid[is_off] / MPP
        radii[:, is_off] = _trace(stain, seeds[is_off])
    return seeds, radii


def contrasts(stain: Field, seeds: Field, radii: Field) -> Field:
    """[rays, seeds] the fall across each outline, relative to the stain within it."""
    inner, outer = _either_side(stain, seeds, radii[:, None])
    within = _sample(stain, seeds, radii[:, None] * np.array([[0.25], [0.45], [0.65], [0.8]], np.float32))
    return (inner - outer)[:, 0] / (within.mean(axis=(0, 1)) + _PALE)


def _trace(stain: Field, seeds: Field) -> Field:
    inner, outer = _either_side(stain, seeds, _RADII[:, None])
    fall = (inner - outer) / (inner + outer + _PALE)
    # A ray that has climbed again is likely in the next nucleus.
    gain = fall - _CLIMB_COST * np.maximum(-fall, 0).cumsum(axis=1)
    best = (_best_approach(gain) + gain + _best_approach(gain[::-1])[::-1]).argmax(axis=1)[:, None]

    # Between two radii, at the top of a parabola.
    below, at, above = (np.take_along_axis(fall, np.clip(best + n, 0, len(_RADII) - 1), 1) for n in (-1, 0, 1))
    shift = np.clip((above - below) / np.maximum(2 * (2 * at - below - above), 1e-6), -0.5, 0.5)
    radii = (_RADII[best] * (_RADII[1] / _RADII[0]) ** shift)[:, 0]
    return (2 * radii + np.roll(radii, 1, axis=0) + np.roll(radii, -1, axis=0)) / 4


def _best_approach(gain: Field) -> Field:
    """[rays, radii, seeds] the most that an outline can have gained on its way round to each point."""
    totals, best = np.empty_like(gain), np.zeros_like(gain[0])
    # A run-up over the last rays closes the outline.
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
    """[rays, radii, seeds]"""
    x, y = ((seeds[:, n] + radii / MPP * RAYS[:, n, None, None]).reshape(-1, len(seeds)) for n in (0, 1))
    values = cv2.remap(stain, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(values, np.float32).reshape(len(RAYS), -1, len(seeds))
