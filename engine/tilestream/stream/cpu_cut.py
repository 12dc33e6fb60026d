"""The CPU form of `tilestream_kernels.cut.cut`."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.cut import Cuts
from tilestream_kernels.resample import WEIGHT_BITS

from ..slides.reader import Indices, Pixels
from ..stain.transform import recolour_pixels
from ..threads import in_slices

_HALF = 1 << (WEIGHT_BITS - 1)


def cut(pixels: torch.Tensor, cuts: Cuts) -> tuple[torch.Tensor, torch.Tensor]:
    cuts.check_ranges(pixels.numel())
    count, size, buffer = len(cuts.windows), cuts.size, pixels.numpy()
    images, background = np.empty((count, size, 3 * size), np.uint8), np.empty(count, np.int32)

    def cut_slice(start: int, stop: int) -> None:
        rows = slice(start, stop)
        _cut(buffer, cuts.sources, cuts.windows[rows], cuts.taps, images[rows], background[rows])
        if cuts.stains is not None:
            for image in range(start, stop):
                recolour_pixels(images[image].reshape(-1), cuts.stains[image])

    in_slices(count, cut_slice)
    return torch.from_numpy(images).view(count, size, size, 3), torch.from_numpy(background)


@numba.njit(nogil=True, cache=True)
def _cut(
    pixels: Pixels,
    sources: Indices,
    windows: NDArray[np.void],
    taps: NDArray[np.int32],
    images: Pixels,
    background: NDArray[np.int32],
) -> None:
    size = images.shape[1]
    for i in range(len(windows)):
        window, image = windows[i], images[i]
        span = window["span"]
        if span == size:
            for y in range(size):
                _copy_row(pixels, sources, window, y, image[y])
        else:
            table = taps[window["taps"] : window["taps"] + size * window["tap_stride"]].reshape(size, -1)
            row, narrowed = np.empty(3 * span, np.uint8), np.empty((span, 3 * size), np.uint8)
            for y in range(span):
                _copy_row(pixels, sources, window, y, row)
                _resize_row(row, table, narrowed[y])
            _resize_columns(narrowed, table, image)
        background[i] = _count_background(image.reshape(-1), window["cutoff"])


@numba.njit(nogil=True, cache=True)
def _copy_row(pixels: Pixels, sources: Indices, window: np.void, y: int, out: Pixels) -> None:
    width = window["tile_width"]
    row, within = divmod(window["y"] + y, window["tile_height"])
    source, x, done = window["sources"] + row * window["columns"], window["x"], 0
    while done < len(out):
        length = min(3 * (width - x), len(out) - done)
        start = sources[source] + 3 * (within * width + x)
        piece, place = pixels[start : start + length], out[done : done + length]
        for at in range(length):  # a slice assignment would copy twice, in case the two overlap
            place[at] = piece[at]
        source, x, done = source + 1, 0, done + length


@numba.njit(nogil=True, cache=True)
def _resize_row(row: Pixels, table: NDArray[np.int32], out: Pixels) -> None:
    # Unsigned indices spare Numba's test for negative ones.
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for x in range(np.uint64(len(table))):
        red = green = blue = _HALF
        at = three * np.uint64(table[x, 0])
        for tap in range(np.uint64(table[x, 1])):
            weight = table[x, two + tap]
            red, green, blue = red + row[at] * weight, green + row[at + one] * weight, blue + row[at + two] * weight
            at += three
        out[three * x], out[three * x + one], out[three * x + two] = _to_byte(red), _to_byte(green), _to_byte(blue)


@numba.njit(nogil=True, cache=True)
def _resize_columns(rows: Pixels, table: NDArray[np.int32], image: Pixels) -> None:
    sums = np.empty(image.shape[1], np.int32)
    for y in range(len(table)):
        sums[:] = _HALF
        for tap in range(table[y, 1]):
            row, weight = rows[table[y, 0] + tap], table[y, 2 + tap]
            for at in range(len(sums)):
                sums[at] += row[at] * weight
        out = image[y]
        for at in range(len(sums)):
            out[at] = _to_byte(sums[at])


@numba.njit(nogil=True, cache=True)
def _to_byte(value: int) -> int:
    return min(max(value >> WEIGHT_BITS, 0), 255)


@numba.njit(nogil=True, cache=True)
def _count_background(rgb: Pixels, cutoff: NDArray[np.int32]) -> int:
    red, green, blue = np.uint8(cutoff[0]), np.uint8(cutoff[1]), np.uint8(cutoff[2])
    count = 0
    for pixel in range(len(rgb) // 3):
        count += (rgb[3 * pixel] >= red) & (rgb[3 * pixel + 1] >= green) & (rgb[3 * pixel + 2] >= blue)
    return count
