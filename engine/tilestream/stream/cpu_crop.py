"""The CPU form of `tilestream_kernels.crop.crop`."""

import numpy as np
import torch
from numpy.typing import NDArray

from tilestream_kernels.caches import jit
from tilestream_kernels.crop import FOCUS_CELLS, FOCUS_LINES, FOCUS_REACH, WEIGHT_BITS, Cropped, CropTable

from ..core.arrays import Indices, Pixels
from ..core.devices import CPU
from ..core.threads import run_in_threads
from ..stain.vahadane import recolour_pixels

Taps = NDArray[np.int32]

_HALF = 1 << (WEIGHT_BITS - 1)
# When halving, outputs further than this from the edge all have the same weights.
_EDGE = 3
_PIXELS_PER_COUNT = 192


def crop(pixels: torch.Tensor, table: CropTable) -> Cropped:
    table.check_ranges(pixels.numel())
    count, size, buffer = len(table.windows), table.size, pixels.numpy()
    result, background = CPU.empty(count, size, size, 3), np.empty(count, np.int32)
    images, focus_sums = result.numpy().reshape(count, size, 3 * size), np.zeros((count, FOCUS_CELLS**2, 2), np.int64)

    def crop_slice(start: int, stop: int) -> None:
        rows = slice(start, stop)
        _crop(buffer, table.sources, table.windows[rows], table.taps, images[rows], background[rows], focus_sums[rows])
        if table.stains is not None:
            for image in range(start, stop):
                recolour_pixels(images[image].reshape(-1), table.stains[image])

    run_in_threads(count, crop_slice)
    return Cropped(result, torch.from_numpy(background), torch.from_numpy(focus_sums))


@jit()
def _crop(
    pixels: Pixels,
    sources: Indices,
    windows: NDArray[np.void],
    taps: Taps,
    images: Pixels,
    background: NDArray[np.int32],
    focus_sums: Indices,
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
            if span == 2 * size and size > 2 * _EDGE:
                _halve(pixels, sources, window, table, image)
            else:
                _resize(pixels, sources, window, table, image)
        background[i] = _count_background(image.reshape(-1), window["cutoff"])
        if window["focus_step"]:
            _add_focus_sums(pixels, sources, window, focus_sums[i])


@jit()
def _add_focus_sums(pixels: Pixels, sources: Indices, window: np.void, sums: Indices) -> None:
    """The CPU form of `add_focus_sums` in crop.cu."""
    step, span = window["focus_step"], window["span"]
    length = (span // step - 2 * FOCUS_REACH) // FOCUS_CELLS
    if length <= 0:
        return
    grey = np.empty(FOCUS_CELLS * length + 2 * FOCUS_REACH, np.int32)
    for is_column in (False, True):
        for line in range(FOCUS_LINES):
            _sample_line(pixels, sources, window, (2 * line + 1) * span // (2 * FOCUS_LINES), is_column, grey)
            band = line // (FOCUS_LINES // FOCUS_CELLS)
            for part in range(FOCUS_CELLS):
                cell = part * FOCUS_CELLS + band if is_column else band * FOCUS_CELLS + part
                fine = coarse = np.uint64(0)
                for at in range(np.uint64(part * length), np.uint64((part + 1) * length)):
                    fine += _second_difference_to_the_fourth(grey, at + np.uint64(FOCUS_REACH), np.uint64(1))
                    coarse += _second_difference_to_the_fourth(
                        grey, at + np.uint64(FOCUS_REACH), np.uint64(FOCUS_REACH)
                    )
                sums[cell, 0] += np.int64(fine)
                sums[cell, 1] += np.int64(coarse)


@jit(inline="always")
def _second_difference_to_the_fourth(grey: NDArray[np.int32], at: int, reach: int) -> np.uint64:
    difference = np.int32(grey[at - reach] - 2 * grey[at] + grey[at + reach])
    square = np.uint64(np.uint32(difference * difference))
    return square * square


@jit(inline="always")
def _sample_line(
    pixels: Pixels, sources: Indices, window: np.void, offset: int, is_column: bool, grey: NDArray[np.int32]
) -> None:
    """Fill `grey` with R + 2G + B at every `focus_step` pixels of one row or column of the window."""
    step, width, height = window["focus_step"], window["tile_width"], window["tile_height"]
    stride = np.uint64(3 * step * (width if is_column else 1))
    done = 0
    while done < len(grey):
        column, x = divmod(window["x"] + (offset if is_column else done * step), width)
        row, y = divmod(window["y"] + (done * step if is_column else offset), height)
        at = np.uint64(sources[window["sources"] + row * window["columns"] + column] + 3 * (y * width + x))
        left_in_tile = height - y if is_column else width - x
        end = min(done + (left_in_tile + step - 1) // step, len(grey))
        for sample in range(np.uint64(done), np.uint64(end)):
            grey[sample] = pixels[at] + 2 * np.int32(pixels[at + np.uint64(1)]) + pixels[at + np.uint64(2)]
            at += stride
        done = end


# Without Numba's runtime, a slice costs no atomic reference count.
@jit(_nrt=False)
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
    row, resized_rows, sums = (
        np.empty(3 * span, np.uint8),
        np.empty((span, 3 * size), np.uint8),
        np.empty(3 * size, np.int32),
    )
    for y in range(span):
        _copy_row(pixels, sources, window, y, row)
        _resize_row(row, table, 0, size, resized_rows[y], 1)
    for y in range(size):
        _weighted_sum(resized_rows.reshape(-1)[3 * size * table[y, 0] :], 3 * size, table[y], sums, image[y])


@jit()
def _halve(pixels: Pixels, sources: Indices, window: np.void, table: Taps, image: Pixels) -> None:
    """`_resize` for 40x slides. Filtering at every pixel and keeping every other one vectorises, and is faster."""
    size, width = len(table), 6 * len(table)
    row, filtered, sums = np.empty(width, np.uint8), np.zeros((2 * size, width), np.uint8), np.empty(width, np.int32)
    for y in range(2 * size):
        _copy_row(pixels, sources, window, y, row)
        _weighted_sum(row[3 * table[_EDGE, 0] :], 3, table[_EDGE], sums, filtered[y, 6 * _EDGE : width - 6 * _EDGE - 3])
        _resize_row(row, table, 0, _EDGE, filtered[y], 2)
        _resize_row(row, table, size - _EDGE, size, filtered[y], 2)
    for y in range(size):
        _weighted_sum(filtered.reshape(-1)[width * table[y, 0] :], width, table[y], sums, row)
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
def _weighted_sum(values: Pixels, step: int, taps: Taps, sums: Taps, out: Pixels) -> None:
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


@jit(_nrt=False)
def _count_background(rgb: Pixels, cutoff: NDArray[np.int32]) -> int:
    red, green, blue = np.uint8(cutoff[0]), np.uint8(cutoff[1]), np.uint8(cutoff[2])
    total = 0
    # A count that fits a byte lets the compiler compare 32 pixels at a time.
    for start in range(0, len(rgb), 3 * _PIXELS_PER_COUNT):
        run, count = rgb[start : start + 3 * _PIXELS_PER_COUNT], np.uint8(0)
        for pixel in range(len(run) // 3):
            is_bright = (run[3 * pixel] >= red) & (run[3 * pixel + 1] >= green) & (run[3 * pixel + 2] >= blue)
            count = np.uint8(count + np.uint8(is_bright))
        total += int(count)
    return total
