"""The JPEG kernels against libjpeg-turbo, through Pillow."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from PIL import Image

from tests.support.files import jpeg, unjpeg
from tests.support.fuzz import mutants
from tests.support.ndpi import intervals_of
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.slides.decoding.jpeg import JpegStream, decode_tile
from tilestream.slides.reader import DamagedTileError
from tilestream_kernels.jpeg import TILE, Status, decode_jpeg

TISSUE = generate_tissue(96, 96)
UNTOUCHED = 77
SAMPLINGS = ["rgb", "444", "422", "420"]
EOI = b"\xff\xd9"


def decode(device, streams, shapes, tables=b""):
    """Buffers are of exactly the size needed, so that a sanitizer sees any step outside them."""
    ends = len(tables) + np.cumsum([len(stream) for stream in streams])
    sizes = np.array([3 * height * width for height, width in shapes])
    tiles = np.zeros(len(streams), TILE)
    tiles["start"], tiles["end"], tiles["tables_end"] = [len(tables), *ends[:-1]], ends, len(tables)
    tiles["height"], tiles["width"] = np.transpose(shapes)
    tiles["ycbcr"], tiles["pixels"] = 1, np.cumsum(sizes) - sizes
    data = torch.tensor(np.frombuffer(tables + b"".join(streams), np.uint8), device=device.memory)
    pixels = torch.full((sizes.sum(),), UNTOUCHED, dtype=torch.uint8, device=device.memory)
    statuses = decode_jpeg(data, tiles, pixels).tolist()
    images = np.split(pixels.cpu().numpy(), np.cumsum(sizes)[:-1])
    return statuses, [image.reshape(*shape, 3) for image, shape in zip(images, shapes, strict=True)]


def assert_bit_exact(device, streams, shapes):
    statuses, images = decode(device, streams, shapes)
    assert statuses == [Status.DECODED] * len(streams)
    for image, stream in zip(images, streams, strict=True):
        np.testing.assert_array_equal(image, unjpeg(stream))


def scan_start(stream):
    return stream.index(b"\xff\xda\x00\x0c") + 14


@st.composite
def encoded(draw, largest=70):
    height, width = draw(st.integers(1, largest)), draw(st.integers(5, largest))
    noise = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 256, (height, width, 3), np.uint8)
    pixels = noise if draw(st.booleans()) else TISSUE[:height, :width]
    options = {
        "quality": draw(st.sampled_from([5, 30, 70, 92, 100])),
        "optimize": draw(st.booleans()),
        "restart_marker_blocks": draw(st.sampled_from([0, 0, 1, 3, 500])),
    }
    return jpeg(pixels, draw(st.sampled_from(SAMPLINGS)), **options), (height, width)


@given(st.lists(encoded(), min_size=1, max_size=8))
def test_any_mix_of_tiles_is_bit_exact(kernel_device, tiles):
    assert_bit_exact(kernel_device, *zip(*tiles, strict=True))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("shape", [(240, 240), (8, 4096)])
def test_long_scans_are_bit_exact_however_they_divide_among_threads(kernel_device, sampling, shape):
    tissue, background = np.resize(TISSUE, (*shape, 3)), np.full((*shape, 3), 243, np.uint8)
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    half_background = np.where(np.arange(shape[1])[:, None] < shape[1] // 2, background, tissue)
    streams = [
        jpeg(pixels, sampling, quality=quality, optimize=optimize, restart_marker_blocks=interval)
        for pixels, quality, optimize in [(tissue, 70, False), (background, 70, False), (half_background, 90, True)]
        for interval in (0, 1, 7, 30, 224)
    ]
    streams += [jpeg(noise, sampling, quality=100), jpeg(background, sampling, optimize=True)]
    assert_bit_exact(kernel_device, streams, [shape] * len(streams))


def test_bytes_after_the_end_marker_are_ignored(kernel_device):
    stream = jpeg(TISSUE[:16, :16], restart_marker_blocks=1)
    tails = [bytes(1), b"\xff", EOI * 500, np.random.default_rng(0).bytes(50_000)]
    assert_bit_exact(kernel_device, [stream + tail for tail in tails], [(16, 16)] * len(tails))


@pytest.mark.parametrize("sampling", ["422", "420"])
def test_thin_lines_get_interpolated_chroma(kernel_device, sampling):
    pixels = np.full((48, 48, 3), (240, 170, 200), np.uint8)
    pixels[::5] = pixels[:, ::7] = (70, 30, 140)
    stream = jpeg(pixels, sampling)
    np.testing.assert_array_equal(decode(kernel_device, [stream], [(48, 48)])[1][0], unjpeg(stream))


def test_shared_tables_serve_bare_tiles_and_yield_to_a_tiles_own(kernel_device):
    pixels = TISSUE[:32, :32]
    tables, bare = (jpeg(pixels, "420", quality=30, streamtype=kind) for kind in (1, 2))
    own = jpeg(pixels, "420", quality=92, optimize=True)
    _, images = decode(kernel_device, [bare, own], [(32, 32)] * 2, tables)
    np.testing.assert_array_equal(images, [unjpeg(jpeg(pixels, "420", quality=30)), unjpeg(own)])
    assert decode(kernel_device, [bare], [(32, 32)])[0] == [Status.BAD_HEADER]


def test_odd_tiles_are_rejected_one_by_one(kernel_device):
    pixels = TISSUE[:32, :32]
    good = jpeg(pixels)
    odd = {
        0: (b"", Status.BAD_HEADER),
        5: (jpeg(pixels, progressive=True), Status.UNSUPPORTED),
        9: (jpeg(np.asarray(Image.fromarray(pixels).convert("L"))), Status.UNSUPPORTED),
        77: (jpeg(TISSUE[:64, :64]), Status.UNSUPPORTED),
        128: (good[:-200], Status.BAD_SCAN),
        129: (good[:-200] + EOI, Status.BAD_SCAN),
        255: (bytes(4) + good[4:], Status.BAD_HEADER),
    }
    streams, expected = zip(*(odd.get(n, (good, Status.DECODED)) for n in range(260)), strict=True)
    statuses, images = decode(kernel_device, streams, [(32, 32)] * 260)
    assert statuses == list(expected)
    for n, image in enumerate(images):
        np.testing.assert_array_equal(image, UNTOUCHED if n in odd else unjpeg(good))


@settings(max_examples=150)
@given(encoded(largest=33), st.integers(0, 2**32))
def test_what_the_kernels_accept_of_damaged_streams_the_cpu_accepts_too(kernel_device, tile, seed):
    (stream, shape), rng = tile, np.random.default_rng(seed)
    streams = []
    for _ in range(40):
        damaged = bytearray(stream)
        for at in rng.integers(0, len(stream), rng.integers(1, 4)):
            damaged[at] = rng.choice([0, 255, rng.integers(256), damaged[at] ^ 1 << rng.integers(8)])
        streams.append(bytes(damaged[: rng.integers(len(stream))] if rng.random() < 0.2 else damaged))
    statuses, images = decode(kernel_device, [*streams, stream], [shape] * 41)
    np.testing.assert_array_equal(images[-1], unjpeg(stream))
    for damaged, status, image in zip(streams, statuses, images, strict=False):
        if status == Status.DECODED:
            assert decode_tile(damaged, b"", True, shape).shape == image.shape
            assert JpegStream.parse(damaged, b"").shape == shape
        else:
            assert (image == UNTOUCHED).all()


@pytest.mark.parametrize("sampling", ["rgb", "420"])
@pytest.mark.parametrize("interval", [0, 1, 20])
def test_every_interval_must_end_with_its_last_block_and_its_own_marker(kernel_device, sampling, interval):
    stream = jpeg(TISSUE, sampling, quality=95, restart_marker_blocks=interval)
    markers = [found.start() for found in re.compile(rb"\xff[^\0]").finditer(stream, scan_start(stream))]
    streams = [
        stream[: at - dropped] + replacement + stream[at + 2 :]
        for at in (markers[0], markers[len(markers) // 2], markers[-1])
        for marker in [stream[at : at + 2]]
        for dropped, replacement in [
            (0, b""),
            (0, bytes([255, marker[1] ^ 1])),
            (0, bytes(1) + marker),
            (0, bytes(3000) + marker),
            (0, b"\xff\xd7" + marker),
            (2, marker),
        ]
    ]
    assert set(decode(kernel_device, streams, [(96, 96)] * len(streams))[0]) == {Status.BAD_SCAN}


@pytest.mark.parametrize("sampling", ["rgb", "420"])
@pytest.mark.parametrize("interval", [0, 20])
def test_a_flipped_bit_in_a_long_scan_is_rejected_or_read_as_the_cpu_reads_it(kernel_device, sampling, interval):
    stream, rng = jpeg(TISSUE // 2 + 64, sampling, quality=98, restart_marker_blocks=interval), np.random.default_rng(0)
    streams = [
        stream[:at] + bytes([stream[at] ^ 1 << rng.integers(8)]) + stream[at + 1 :]
        for at in rng.integers(scan_start(stream), len(stream), 60)
    ]
    statuses, images = decode(kernel_device, streams, [(96, 96)] * len(streams))
    assert set(statuses) == {Status.DECODED, Status.BAD_SCAN}
    for damaged, status, image in zip(streams, statuses, images, strict=True):
        expected = decode_tile(damaged, b"", True, (96, 96)) if status == Status.DECODED else UNTOUCHED
        np.testing.assert_array_equal(image, expected)


BARE = [("444", (8, 96)), ("444", (4, 48)), ("422", (8, 96)), ("420", (16, 96))]


def assert_the_cpu_agrees(device, streams, shape, tables):
    """The CPU may accept more than the kernels, and fails only with `DamagedTileError`."""
    statuses, images = decode(device, streams, [shape] * len(streams), tables)
    for stream, status, image in zip(streams, statuses, images, strict=True):
        try:
            assert decode_tile(stream, tables, True, shape).size <= image.size
        except DamagedTileError:
            assert status != Status.DECODED
        assert status == Status.DECODED or (image == UNTOUCHED).all()


@pytest.mark.parametrize(("sampling", "shape"), BARE)
def test_bare_restart_intervals_are_bit_exact_whole_and_halved(kernel_device, sampling, shape):
    noise = np.random.default_rng(0).integers(0, 256, TISSUE.shape, np.uint8)
    header, scans = intervals_of(np.vstack([TISSUE, noise]), 96, sampling)
    streams = [scan + bytes([255, 0xD0 + n % 8 if n else 0xD9]) for n, scan in enumerate(scans)]
    statuses, images = decode(kernel_device, streams, [shape] * len(streams), header)
    assert set(statuses) == {Status.DECODED}
    np.testing.assert_array_equal(images, [decode_tile(stream, header, True, shape) for stream in streams])
    faulty = [b"", b"\xff", scans[0], streams[1] + streams[2], streams[1][:-9] + EOI, scans[0] + b"\xff\xda"]
    assert set(decode(kernel_device, faulty, [shape] * len(faulty), header)[0]) == {Status.BAD_SCAN}


@pytest.mark.parametrize(("sampling", "shape"), BARE)
def test_damaged_intervals_and_shared_headers_are_safe(kernel_device, sampling, shape):
    header, (scan, *_) = intervals_of(TISSUE, 96, sampling)
    assert_the_cpu_agrees(kernel_device, list(mutants(scan + b"\xff\xd3", 100)), shape, header)
    frame_at = header.index(b"\xff\xc0")
    for mutant in mutants(header, 100, np.r_[0:6, frame_at : frame_at + 50, len(header) - 22 : len(header)]):
        assert_the_cpu_agrees(kernel_device, [scan + EOI], shape, mutant)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_damaged_headers_and_shared_tables_are_safe(kernel_device, sampling):
    stream = jpeg(TISSUE[:16, :24], sampling, restart_marker_blocks=2)
    assert_the_cpu_agrees(kernel_device, list(mutants(stream, 300, scan_start(stream))), (16, 24), b"")
    tables, tile = (jpeg(TISSUE[:16, :24], sampling, streamtype=part) for part in (1, 2))
    for mutant in mutants(tables, 60):
        assert_the_cpu_agrees(kernel_device, [tile], (16, 24), mutant)


@pytest.mark.parametrize("pattern", ["00", "ff00", "ff", "ffd0", "7ffb", "fedcba9876543210"])
def test_a_scan_of_any_length_stays_within_its_workspace(kernel_device, pattern):
    stream = jpeg(TISSUE[:16, :16])
    # One tile a launch, so that a sanitizer sees where its workspace ends.
    for length in (0, 1, 2, 5, 127, 1000, 6142, 6144, 100_000):
        damaged = stream[: scan_start(stream)] + bytes.fromhex(pattern * length)[:length] + EOI
        assert decode(kernel_device, [damaged], [(16, 16)])[0] == [Status.BAD_SCAN]


def test_tiles_may_share_bytes_and_claim_far_too_many(kernel_device):
    stream, count = jpeg(TISSUE[:16, :16]), 300
    data = torch.zeros(1 << 27, dtype=torch.uint8, device=kernel_device.memory)
    data[: len(stream)] = torch.tensor(list(stream))
    tiles = np.array([(0, len(data), 0, 0, 16, 16, 1, 768 * n) for n in range(count)], TILE)
    pixels = torch.empty((count, 16, 16, 3), dtype=torch.uint8, device=kernel_device.memory)
    assert not decode_jpeg(data, tiles, pixels).any()
    np.testing.assert_array_equal(pixels.cpu(), [unjpeg(stream)] * count)


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=20), st.binary(max_size=100))
def test_arbitrary_bytes_are_rejected(kernel_device, bodies, tables):
    streams = [b"\xff\xd8\xff" + body for body in bodies]
    assert Status.DECODED not in decode(kernel_device, streams, [(16, 16)] * len(streams), tables)[0]


@pytest.mark.parametrize(
    ("field", "value"), [("end", 11), ("start", -1), ("pixels", 1), ("width", 0), ("tables_end", 99)]
)
def test_a_table_that_points_outside_the_buffers_is_refused(field, value):
    tiles = np.array([(0, 10, 0, 0, 8, 8, 0, 0)], TILE)
    tiles[field] = value
    with pytest.raises(ValueError, match="outside"):
        decode_jpeg(torch.zeros(10, dtype=torch.uint8), tiles, torch.zeros(192, dtype=torch.uint8))
