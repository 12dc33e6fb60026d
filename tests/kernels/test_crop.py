"""Both forms of the crop against Pillow and NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st
from PIL import Image

from tilestream.stream import cpu_crop
from tilestream_kernels import crop as kernels

FILTERS = {name: Image.Resampling[name.upper()] for name in ("bilinear", "bicubic", "lanczos")}
CUTOFF = (90, 60, 120)


def crop_one(device, tile_shape, corner, span, size, filter, focus_step=0):
    """A window on noise whose source tiles are stored in shuffled order."""
    rng = np.random.default_rng(span)
    (x, y), (width, height) = (corner[0] % tile_shape[0], corner[1] % tile_shape[1]), tile_shape
    columns, rows = -(-(x + span) // width), -(-(y + span) // height)
    image = rng.integers(0, 256, (rows * height, columns * width, 3), np.uint8)
    tiles = image.reshape(rows, height, columns, width, 3).swapaxes(1, 2).reshape(rows * columns, -1)
    order = rng.permutation(len(tiles))
    windows = np.array([(x, y, span, width, height, 0, columns, 0, 0, CUTOFF, focus_step)] * 2, kernels.WINDOW)
    table = kernels.CropTable.of(windows, np.argsort(order) * tiles.shape[1], size, filter)
    pixels = torch.tensor(tiles[order].ravel(), device=device.memory)
    cropped = (kernels.crop if device.kernels else cpu_crop.crop)(pixels, table)
    return (
        image[y : y + span, x : x + span],
        cropped.images.cpu().numpy(),
        cropped.background.tolist(),
        cropped.focus_sums.cpu().numpy(),
    )


pairs = st.tuples(st.integers(3, 70), st.integers(3, 70))


@given(
    pairs,
    pairs,
    st.integers(1, 70),
    st.sampled_from([1, 2, 2, 0.4, 0.9, 1.14, 3.43, 9]),
    st.sampled_from(list(FILTERS)),
)
@example((240, 240), (16, 224), 64, 2, "lanczos")
@example((16, 16), (0, 0), 7, 2, "lanczos")
@example((240, 240), (239, 101), 299, 1024 / 299, "bilinear")
@example((240, 240), (200, 237), 256, 1, "bilinear")
@example((1, 1), (0, 0), 33, 1, "bilinear")
@example((1, 1), (0, 0), 33, 2, "bicubic")
@example((4096, 8), (4000, 5), 40, 9, "bicubic")
@example((50, 50), (3, 4), 5, 60, "lanczos")
def test_windows_equal_pillows_crop_and_resize(device, tile_shape, corner, size, scale, filter):
    window, images, background, _ = crop_one(device, tile_shape, corner, max(1, round(size * scale)), size, filter)
    expected = np.asarray(Image.fromarray(window).resize((size, size), FILTERS[filter]))
    np.testing.assert_array_equal(images, [expected] * 2)
    assert background == [(expected >= CUTOFF).all(axis=2).sum()] * 2


def reference_focus_sums(window, step):
    """The sums and their number of terms, from whole arrays of second differences."""
    span, sums = len(window), np.zeros((4, 4, 2), np.int64)
    length = (span // step - 6) // 4
    if length <= 0:
        return sums.reshape(16, 2), 0
    grey = window.astype(np.int64) @ [1, 2, 1]
    for image, cells in ((grey, sums), (grey.T, sums.swapaxes(0, 1))):
        lines = image[((np.arange(16) + 0.5) * span / 16).astype(int), ::step]
        for kind, weights in enumerate(([0, 0, 1, -2, 1, 0, 0], [1, 0, 0, -2, 0, 0, 1])):
            differences = np.array([np.convolve(line, weights, "valid")[: 4 * length] for line in lines])
            cells[..., kind] += (differences**4).reshape(4, 4, 4, length).sum(axis=(1, 3))
    return sums.reshape(16, 2), 8 * length


@given(pairs, pairs, st.integers(1, 150), st.integers(1, 9))
@example((240, 240), (200, 237), 256, 2)
@example((240, 240), (0, 0), 512, 4)
@example((1, 1), (0, 0), 40, 3)
@example((4096, 8), (4000, 5), 200, 11)
@example((10, 10), (0, 0), 10, 1)
def test_focus_sums_equal_numpys(device, tile_shape, corner, span, step):
    window, _, _, sums = crop_one(device, tile_shape, corner, span, 8, "bilinear", step)
    expected, terms = reference_focus_sums(window, step)
    np.testing.assert_array_equal(sums, [expected] * 2)
    windows = np.zeros(2, kernels.WINDOW)
    windows["span"], windows["focus_step"] = span, (step, 0)
    assert kernels.focus_samples(windows).tolist() == [terms, 0]


def test_windows_of_mixed_spans_get_their_own_stains_after_their_background_is_counted(kernel_device):
    rng, size, spans = np.random.default_rng(0), 37, [37, 74, 50, 37]
    pixels = torch.tensor(rng.integers(0, 256, 80 * 80 * 3, np.uint8))
    windows = np.array([(3, 5, span, 80, 80, 0, 1, 0, 0, CUTOFF, 0) for span in spans], kernels.WINDOW)
    source = np.array([(0.65, 0.7, 0.29), (0.07, 0.99, 0.11)])
    source /= np.linalg.norm(source, axis=1, keepdims=True)
    rows = [[*source.flat, *rng.random(6), 5.5, 5.4, 5.5, sparsity] for sparsity in (0.1, 0, 0.05, -1)]
    table = kernels.CropTable.of(windows, np.zeros(1, np.int64), size, "bilinear", np.array(rows, np.float32))
    images, background, _ = kernels.crop(pixels.to(kernel_device.memory), table)
    expected, expected_background, _ = cpu_crop.crop(pixels, table)
    np.testing.assert_allclose(images.cpu().int(), expected.int(), atol=1)
    assert background.tolist() == expected_background.tolist()


@pytest.mark.parametrize(
    ("field", "value"), [("x", 1), ("y", 1), ("x", -1), ("sources", 1), ("tile_height", 9), ("focus_step", -1)]
)
def test_a_window_outside_its_buffers_is_refused(field, value):
    windows = np.array([(0, 0, 8, 8, 8, 0, 1, 0, 0, CUTOFF, 0)], kernels.WINDOW)
    windows[field] = value
    with pytest.raises(ValueError, match="outside"):
        kernels.crop(
            torch.zeros(192, dtype=torch.uint8), kernels.CropTable.of(windows, np.zeros(1, np.int64), 8, "bilinear")
        )
