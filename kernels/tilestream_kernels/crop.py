"""Launches crop.cu, which crops and resizes tiles, measures their focus and background, and normalises stain."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .caches import jit
from .runtime import blocks_for, launch, scratch, upload

# `struct Window` in crop.cu.
_FIELDS = ("x", "y", "span", "tile_width", "tile_height", "sources", "columns", "taps", "tap_stride")
WINDOW = np.dtype([*((name, np.int32) for name in _FIELDS), ("cutoff", np.int32, 3), ("focus_step", np.int32)])

# `struct Stain` in crop.cu, as a row of floats.
STAIN_FLOATS = 16
SOURCE, TARGET, LOG_BACKGROUND, SPARSITY = 0, 6, 12, 15

# As in crop.cu.
_PATCH, _THREADS = 32, 128
WEIGHT_BITS = 22
FOCUS_CELLS, FOCUS_LINES, FOCUS_REACH = 4, 16, 3

Filter = Literal["bilinear", "bicubic", "lanczos"]
_SUPPORT = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


@dataclass(frozen=True)
class CropTable:
    """Square windows over a buffer of RGB source tiles, each to become `size` pixels a side."""

    windows: NDArray[np.void]
    """Rows of `WINDOW`."""
    sources: NDArray[np.int64]
    """Where each source tile starts in the buffer."""
    taps: NDArray[np.int32]
    size: int
    stains: NDArray[np.float32] | None
    """[N, STAIN_FLOATS]"""

    @classmethod
    def of(
        cls,
        windows: NDArray[np.void],
        sources: NDArray[np.int64],
        size: int,
        filter: Filter,
        stains: NDArray[np.float32] | None = None,
    ) -> "CropTable":
        """Add the resampling tables, and fill in the windows' `taps` and `tap_stride`."""
        spans = np.flatnonzero(np.bincount(windows["span"]))
        which = spans.searchsorted(windows["span"])
        tables = [resample_taps(int(span), size, filter) for span in spans]
        windows["taps"] = np.cumsum([0] + [table.size for table in tables])[which]
        windows["tap_stride"] = np.array([table.shape[1] for table in tables])[which]
        return cls(windows, sources, np.concatenate([table.ravel() for table in tables]), size, stains)

    def check_ranges(self, buffer_size: int) -> None:
        _check_windows(self.windows, self.sources, buffer_size)
        if self.stains is not None:
            _check_stains(self.stains, len(self.windows))


@jit()
def _check_windows(windows: NDArray[np.void], sources: NDArray[np.int64], buffer_size: int) -> None:
    """The kernel relies on the ranges in this table."""
    for window in windows:
        x, y, span, width, height = (
            window["x"],
            window["y"],
            window["span"],
            window["tile_width"],
            window["tile_height"],
        )
        columns, rows = -(-(x + span) // width), -(-(y + span) // height)
        first, end = window["sources"], window["sources"] + rows * window["columns"]
        if min(x, y, first, window["focus_step"]) < 0 or columns > window["columns"] or end > len(sources):
            raise ValueError("a window lies outside its source tiles")
        for at in range(first, end):
            if not 0 <= sources[at] <= buffer_size - 3 * width * height:
                raise ValueError("a source tile lies outside the buffer")


class Cropped(NamedTuple):
    images: torch.Tensor
    """uint8 [N, size, size, 3]"""
    background: torch.Tensor
    """int32 [N], the number of background pixels in each image before stain normalisation."""
    focus_sums: torch.Tensor
    """int64 [N, FOCUS_CELLS ** 2, 2], as `add_focus_sums` in crop.cu describes them."""


def crop(pixels: torch.Tensor, table: CropTable) -> Cropped:
    table.check_ranges(pixels.numel())
    count, size, device = len(table.windows), table.size, pixels.device
    images = scratch(count * size * size * 3, device).view(count, size, size, 3)
    background = torch.zeros(count, dtype=torch.int32, device=device)
    focus_sums = torch.zeros((count, FOCUS_CELLS**2, 2), dtype=torch.int64, device=device)
    arrays = [upload(each, device) for each in (table.sources, table.windows.view(np.int32), table.taps)]
    stains = 0 if table.stains is None else upload(table.stains, device)
    blocks = count * blocks_for(size, _PATCH) ** 2
    launch("crop", "crop", blocks, _THREADS, pixels, *arrays, stains, size, images, background, focus_sums)
    return Cropped(images, background, focus_sums)


def focus_samples(windows: NDArray[np.void]) -> NDArray[np.int64]:
    """For each window, the number of terms in each of its `focus_sums`."""
    steps = windows["focus_step"].astype(np.int64)
    lengths = (windows["span"] // np.maximum(steps, 1) - 2 * FOCUS_REACH) // FOCUS_CELLS
    return np.where(steps > 0, np.maximum(lengths, 0), 0) * (2 * FOCUS_LINES // FOCUS_CELLS)


def recolour(images: torch.Tensor, stains: NDArray[np.float32]) -> None:
    """Transform uint8 [N, H, W, 3] in place, each image by its own row of `stains`."""
    count, height, width, _ = images.shape
    _check_stains(stains, count)
    total = images.numel() // 3
    launch(
        "crop", "recolour", blocks_for(total, 256), 256, images, upload(stains, images.device), height * width, total
    )


def _check_stains(stains: NDArray[np.float32], count: int) -> None:
    if stains.shape != (count, STAIN_FLOATS) or stains.dtype != np.float32:
        raise ValueError(f"stains must be float32 [{count}, {STAIN_FLOATS}]")


@lru_cache(maxsize=256)
def resample_taps(span: int, size: int, filter: Filter) -> NDArray[np.int32]:
    """Pillow's antialiased resize from `span` pixels to `size`, as fixed-point weights.

    Each output pixel has one row: its first input pixel, its number of input pixels, and their weights.
    """
    scale = span / size
    stretch = max(scale, 1.0)
    support = _SUPPORT[filter] * stretch
    centres = (np.arange(size) + 0.5) * scale
    first = np.maximum(centres - support + 0.5, 0).astype(np.int64)
    count = np.minimum(centres + support + 0.5, span).astype(np.int64) - first
    steps = np.arange(count.max())
    weights = _filter_weight(filter, np.abs(first[:, None] + steps - centres[:, None] + 0.5) / stretch)
    weights *= steps < count[:, None]
    weights /= weights.sum(axis=1, keepdims=True)
    fixed = np.trunc(weights * (1 << WEIGHT_BITS) + np.copysign(0.5, weights))
    return np.column_stack([first, count, fixed]).astype(np.int32)


def _filter_weight(filter: Filter, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if filter == "bilinear":
        inside = 1 - x
    elif filter == "bicubic":
        inside = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    else:
        inside = np.sinc(x) * np.sinc(x / 3)
    return np.where(x < _SUPPORT[filter], inside, 0.0)
