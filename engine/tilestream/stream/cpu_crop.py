"""The CPU form of `tilestream_kernels.cut.cut`."""

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.caches import jit
from tilestream_kernels.cut import Cuts
from tilestream_kernels.resample import WEIGHT_BITS

from ..core.arrays import Indices, Pixels
from ..core.devices import CPU
from ..core.threads import run_in_threads
from ..stain.transform import recolour_pixels

Taps = NDArray[np.int32]

_HALF = 1 << (WEIGHT_BITS - 1)
# When halving, outputs further than this from the edge all have the same weights.
_RIM = 3


def cut(pixels: torch.Tensor, cuts: Cuts) -> tuple[torch.Tensor, torch.Tensor]:
    cuts.check_ranges(pixels.numel())
    count, size, buffer = len(cuts.windows), cuts.size, pixels.numpy()
    result, background = CPU.empty(count, size, size, 3), np.empty(count, np.int32)
    images = result.numpy().reshape(count, size, 3 * size)

    def cut_slice(start: int, stop: int) -> None:
        rows = slice(start, stop)
        _cut(buffer, cuts.sources, cuts.windows[rows], cuts.taps, images[rows], background[rows])
        if cuts.stains is not None:
            for image in range(start, stop):
                recolour_pixels(images[image].reshape(-1), cuts.stains[image])

    run_in_threads(count, cut_slice)
    return result, torch.from_numpy(background)


@jit()
def _cut(
    pixels: Pixels,
    sources: Indices,
    windows: NDArray[np.void],
    taps: Taps,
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
            if span == 2 * size and size > 2 * _RIM:
                _halve(pixels, sources, window, table, image)
            else:
                _resize(pixels, sources, window, table, image)
        background[i] = _count_background(image.reshape(-1), window["cutoff"])


@jit()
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


@jit()
def _resize(pixels: Pixels, sources: Indices, window: np.void, table: Taps, image: Pixels) -> None:
    span, size = window["span"], len(table)
    row, narrowed, sums = (
        np.empty(3 * span, np.uint8),
        np.empty((span, 3 * size), np.uint8),
        np.empty(3 * size, np.int32),
    )
    for y in range(span):
        _copy_row(pixels, sources, window, y, row)
        _resize_row(row, table, 0, size, narrowed[y], 1)
    for y in range(size):
        _weigh(narrowed.reshape(-1)[3 * size * table[y, 0] :], 3 * size, table[y], sums, image[y])


@jit()
def _halve(pixels: Pixels, sources: Indices, window: np.void, table: Taps, image: Pixels) -> None:
    """`_resize` for 40x slides. Filtering at every pixel and keeping every other one vectorises, and is faster."""
    size, width = len(table), 6 * len(table)
    row, filtered, sums = np.empty(width, np.uint8), np.zeros((2 * size, width), np.uint8), np.empty(width, np.int32)
    for y in range(2 * size):
        _copy_row(pixels, sources, window, y, row)
        _weigh(row[3 * table[_RIM, 0] :], 3, table[_RIM], sums, filtered[y, 6 * _RIM : width - 6 * _RIM - 3])
        _resize_row(row, table, 0, _RIM, filtered[y], 2)
        _resize_row(row, table, size - _RIM, size, filtered[y], 2)
    for y in range(size):
        _weigh(filtered.reshape(-1)[width * table[y, 0] :], width, table[y], sums, row)
        out = image[y]
        for x in range(size):
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = row[6 * x], row[6 * x + 1], row[6 * x + 2]


@jit(inline="always")
def _resize_row(row: Pixels, table: Taps, start: int, stop: int, out: Pixels, spacing: int) -> None:
    # Unsigned indices spare Numba's test for negative ones.
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for x in range(np.uint64(start), np.uint64(stop)):
        red = green = blue = _HALF
        at = three * np.uint64(table[x, 0])
        for tap in range(np.uint64(table[x, 1])):
            weight = table[x, two + tap]
            red, green, blue = red + row[at] * weight, green + row[at + one] * weight, blue + row[at + two] * weight
            at += three
        at = three * np.uint64(spacing) * np.uint64(x)
        out[at], out[at + one], out[at + two] = _to_byte(red), _to_byte(green), _to_byte(blue)


@jit(inline="always")
def _weigh(values: Pixels, step: int, taps: Taps, sums: Taps, out: Pixels) -> None:
    """Fill `out` with the weighted sum of runs of `values` that start `step` apart."""
    for at in range(len(out)):
        sums[at] = _HALF
    for tap in range(taps[1]):
        run, weight = values[tap * step :], taps[2 + tap]
        for at in range(len(out)):
            sums[at] += run[at] * weight
    for at in range(len(out)):
        out[at] = _to_byte(sums[at])


@jit()
def _to_byte(value: int) -> int:
    return min(max(value >> WEIGHT_BITS, 0), 255)


@jit()
def _count_background(rgb: Pixels, cutoff: NDArray[np.int32]) -> int:
    red, green, blue = np.uint8(cutoff[0]), np.uint8(cutoff[1]), np.uint8(cutoff[2])
    count = 0
    for pixel in range(len(rgb) // 3):
        count += (rgb[3 * pixel] >= red) & (rgb[3 * pixel + 1] >= green) & (rgb[3 * pixel + 2] >= blue)
    return count
