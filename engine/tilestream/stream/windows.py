"""From square windows on slides to pixels: which source tiles they need, decoded once, then cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels import cut as kernels
from tilestream_kernels.resample import Filter

from ..devices import Device
from ..slides.decode import OUTSIDE, TileRequest, decode
from ..slides.reader import Flags, Indices, Level
from ..slides.slide import Slide
from ..stain.transform import Transforms, unchanged
from ..tiling.glass import Colour
from . import cpu_cut


@dataclass(frozen=True)
class Windows:
    """Squares on one level of one slide. What lies beyond the level is white."""

    slide: Slide
    level: int
    span: int
    positions: Indices
    background_cutoff: Colour
    transform: Transforms | None = None


@dataclass(frozen=True)
class Rendered:
    """One row for each window, in the order given."""

    images: torch.Tensor
    background: NDArray[np.float64]
    """The share of glass-like pixels."""
    damaged: Flags
    requests: list[TileRequest]


def source_tiles(level: Level, positions: Indices, span: int) -> Indices:
    """[N, rows, columns] the source tiles under each window. One that needs fewer repeats its last."""
    sides = np.array([level.tile_width, level.tile_height])
    first, last = positions // sides, (positions + span - 1) // sides
    across, down = (last - first).max(axis=0) + 1
    columns = np.minimum(first[:, :1] + np.arange(across), last[:, :1])
    rows = np.minimum(first[:, 1:] + np.arange(down), last[:, 1:])
    rows, columns = rows[:, :, None], columns[:, None, :]
    is_inside = (rows >= 0) & (rows < level.rows) & (columns >= 0) & (columns < level.columns)
    return np.where(is_inside, rows * level.columns + columns, OUTSIDE)


def requests_for(groups: Sequence[Windows]) -> tuple[list[TileRequest], list[Indices]]:
    """Each group's source tiles, once each, and [N, rows, columns] which of them lie under its windows."""
    requests, slots = [], []
    for group in groups:
        level = group.slide.levels[group.level]
        under = source_tiles(level, group.positions, group.span)
        overhangs = group.positions.min() < 0 or (group.positions + group.span > (level.width, level.height)).any()
        tiles, slot = np.unique(under, return_inverse=True)
        requests.append(TileRequest(group.slide, group.level, tiles, bool(overhangs)))
        slots.append(slot.reshape(under.shape))
    return requests, slots


def render(groups: Sequence[Windows], size: int, filter: Filter, device: Device) -> Rendered:
    """Decode and cut the windows of all groups together."""
    requests, slots = requests_for(groups)
    pixels = decode(requests, device)

    tables, listed = [], 0
    for group, slot in zip(groups, slots, strict=True):
        level, table = group.slide.levels[group.level], np.zeros(len(slot), kernels.WINDOW)
        table["x"], table["y"] = (group.positions % (level.tile_width, level.tile_height)).T
        table["span"], table["tile_width"], table["tile_height"] = group.span, level.tile_width, level.tile_height
        table["sources"], table["columns"] = listed + slot[0].size * np.arange(len(slot)), slot.shape[2]
        table["cutoff"] = group.background_cutoff
        tables.append(table)
        listed += slot.size
    sources = np.concatenate([request.starts[slot].ravel() for request, slot in zip(requests, slots, strict=True)])
    cuts = kernels.Cuts.of(np.concatenate(tables), sources, size, filter, _transforms(groups))

    images, background = (kernels.cut if device.kernels else cpu_cut.cut)(pixels, cuts)
    damaged = [request.damaged[slot].any(axis=(1, 2)) for request, slot in zip(requests, slots, strict=True)]
    return Rendered(images, background.cpu().numpy() / size**2, np.concatenate(damaged), requests)


def _transforms(groups: Sequence[Windows]) -> Transforms | None:
    if all(group.transform is None for group in groups):
        return None
    rows = np.concatenate([unchanged(1) if group.transform is None else group.transform for group in groups])
    return rows.repeat([len(group.positions) for group in groups], axis=0)
