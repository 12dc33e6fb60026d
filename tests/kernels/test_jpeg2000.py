"""The JPEG 2000 kernels against OpenJPEG, through imagecodecs, and against OpenSlide."""

from dataclasses import replace

import imagecodecs
import numpy as np
import openslide
import pytest
import torch
from hypothesis import given, settings, strategies as st

from tests.support import jpeg2000 as j2k
from tests.support.jpeg2000 import COD, SIZ, Spliced, encode
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.slides.decoding.jpeg2000 import decode_tile
from tilestream_kernels.jpeg import TILE, Status
from tilestream_kernels.jpeg2000 import decode_jpeg2000, schedule
from tilestream_kernels.jpeg2000.decode import read_streams

TISSUE = generate_tissue(300, 300)
NOISE = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
SMALL = TISSUE[:37, :43]
UNTOUCHED = 77


def decode(device, streams, shapes, ycbcr=False):
    """Buffers are of exactly the size needed, so that a sanitizer sees any step outside them."""
    host, tiles = j2k.batch(streams, shapes, ycbcr)
    pixels = torch.full((3 * np.prod(shapes, axis=1).sum(),), UNTOUCHED, dtype=torch.uint8, device=device.memory)
    statuses = decode_jpeg2000(host, torch.tensor(host, device=device.memory), tiles, pixels).tolist()
    images = np.split(pixels.cpu().numpy(), tiles["pixels"][1:])
    return statuses, [image.reshape(*shape, 3) for image, shape in zip(images, shapes, strict=True)]


def assert_close(image, expected, levels):
    """Floats round differently on a GPU, but seldom."""
    difference = np.abs(image.astype(int) - expected)
    assert difference.max() <= levels
    assert np.count_nonzero(difference) <= 6 + difference.size // 200


def assert_decodes(device, streams, expected=None, levels=1, ycbcr=False):
    expected = expected or [imagecodecs.jpeg2k_decode(stream) for stream in streams]
    statuses, images = decode(device, streams, [pixels.shape[:2] for pixels in expected], ycbcr)
    assert statuses == [Status.DECODED] * len(streams)
    for image, pixels in zip(images, expected, strict=True):
        assert_close(image, pixels, levels)


@st.composite
def pictures(draw, smallest=1):
    height, width = (draw(st.integers(smallest, 9) | st.integers(smallest, 140)) for _ in range(2))
    return draw(st.sampled_from([TISSUE, NOISE]))[:height, :width]


@st.composite
def codings(draw, shortest_side):
    levels = draw(st.integers(0, min(shortest_side.bit_length() - 1, 5)))
    sides = st.sampled_from([4, 8, 32, 64])
    options = {"levels": levels, "codeblock_size": (draw(sides), draw(sides))}
    if draw(st.booleans()):
        options["precinct_size"] = tuple(2 ** (levels + draw(st.integers(3, 5))) // 2 for _ in range(2))
    return options


@st.composite
def encoded(draw, lossless):
    pixels = draw(pictures())
    options = {
        "layers": draw(st.sampled_from([1, 1, 2, 5])),
        "progression": draw(st.sampled_from(j2k.PROGRESSIONS)),
        "boxed": draw(st.booleans()),
        "mct": draw(st.booleans()),
        "ratio": draw(st.sampled_from([1.1, 4, 20])),
    }
    return pixels, encode(pixels, lossless, **options, **draw(codings(min(pixels.shape[:2]))))


@given(st.lists(encoded(lossless=True), min_size=1, max_size=5))
def test_any_mix_of_lossless_tiles_is_exact(kernel_device, tiles):
    originals, streams = zip(*tiles, strict=True)
    assert_decodes(kernel_device, streams, originals, levels=0)


@given(st.lists(encoded(lossless=False) | encoded(lossless=True), min_size=1, max_size=5))
def test_any_mix_of_tiles_matches_openjpeg(kernel_device, tiles):
    assert_decodes(kernel_device, [stream for _, stream in tiles])


@pytest.mark.parametrize("sampling", j2k.SAMPLINGS)
@pytest.mark.parametrize("progression", j2k.PROGRESSIONS)
@settings(max_examples=6)
@given(data=st.data())
def test_each_component_has_its_own_size_and_coding(kernel_device, sampling, progression, data):
    samples = j2k.to_ycbcr(data.draw(pictures(smallest=3)) if data.draw(st.booleans()) else TISSUE[:75, :131])
    each = [data.draw(codings(min(samples.shape[:2]) // 2)) | {"lossless": data.draw(st.booleans())} for _ in range(3)]
    spliced = Spliced.of(samples, sampling, progression, layers=2, each=each)
    assert_decodes(kernel_device, [spliced.stream()], [j2k.from_ycbcr(spliced.pixels)], levels=2, ycbcr=True)


@pytest.mark.parametrize("sampling", ["422", "420"])
@pytest.mark.parametrize("progression", j2k.PROGRESSIONS)
def test_subsampled_chroma_means_ycbcr_as_it_does_to_openjpeg(kernel_device, sampling, progression):
    samples = j2k.to_ycbcr(TISSUE[:70, :134])
    spliced = Spliced.of(samples, sampling, progression, layers=3, lossless=True, precinct_size=(32, 64))
    _, (image,) = decode(kernel_device, [spliced.stream()], [(70, 134)])
    assert_close(image, j2k.from_ycbcr(spliced.pixels), 1)
    assert np.abs(image.astype(int) - imagecodecs.jpeg2k_decode(spliced.stream())).max() <= 1


def test_markers_and_tile_parts_change_nothing(kernel_device):
    spliced = Spliced.of(SMALL, lossless=True, precinct_size=(32, 32))
    layered = Spliced.of(SMALL, progression="RPCL", layers=3, lossless=True)
    streams = [
        spliced.with_sop().stream(),
        spliced.with_eph().stream(),
        spliced.with_eph().with_sop().stream(parts=4),
        spliced.stream(open_ended=True),
        spliced.stream(overridden=Spliced.of(SMALL, levels=1).coding[: 14 + 13]),  # its COD and QCD
        layered.with_sop().stream(parts=len(layered.packets)),
    ]
    for stream in streams:
        np.testing.assert_array_equal(imagecodecs.jpeg2k_decode(stream), SMALL)
    streams += [layered.stream(parts=2, open_ended=True) + bytes(1), layered.stream() + bytes(3)]
    assert_decodes(kernel_device, streams, [SMALL] * len(streams), levels=0)


def test_rarer_quantisation(kernel_device):
    pixels = TISSUE[:130, :140]
    streams = [
        j2k.with_derived_quantisation(encode(pixels, levels=5)),
        encode(pixels, levels=7, ratio=1.1),
        *(j2k.with_more_planes(encode(pixels[:, :137]), count) for count in (4, 6, 8, 16)),  # 16 bits do not hold all
        imagecodecs.jpeg2k_encode(pixels, 30, reversible=True),  # 5/3, but not to the last bit-plane
        encode(np.full((40, 40, 3), 128, np.uint8)),
    ]
    assert_decodes(kernel_device, streams)
    assert_decodes(kernel_device, streams[-1:])  # no code-block at all


def test_countless_code_blocks_are_rejected(kernel_device):
    good = encode(np.full((96, 96, 3), 128, np.uint8), levels=0, codeblock_size=(4, 4))
    one_sample_each = j2k.with_segment(good, COD, b"\1" + j2k.segments(good)[0][COD][1:] + bytes(1))
    assert decode(kernel_device, [one_sample_each, good], [(96, 96)] * 2)[0] == [Status.UNSUPPORTED, Status.DECODED]


def test_the_hungriest_streams_are_decoded_in_rounds(kernel_device):
    assert_decodes(kernel_device, [j2k.deepest(16)])
    rounds = schedule.plan_rounds(*read_streams(*j2k.batch([j2k.deepest(256)] * 50, [(256, 256)] * 50))[:3])
    needed = rounds["coefficient_bytes"] + rounds["scratch_bytes"]
    assert needed.max() < 90e6 < 200e6 < needed.sum()


@pytest.mark.parametrize("shape", [(2, 8192), (8192, 3)])
def test_the_longest_sides(kernel_device, shape):
    pixels = np.resize(TISSUE, (*shape, 3))
    assert_decodes(kernel_device, [encode(pixels, lossless=True, levels=1)], [pixels], levels=0)


def test_more_levels_than_a_side_can_be_halved(kernel_device):
    """Empty resolutions are legal, though OpenJPEG writes none."""
    pixel = Spliced.of(SMALL[:1, :1], lossless=True, levels=0)
    stream = replace(pixel, coding=pixel.coding[: 14 + 6], packets=pixel.packets + [bytes(1)] * 3 * 32).stream()
    steps = j2k.segments(stream)[0][j2k.QCD]
    stream = j2k.with_segment(j2k.with_byte(stream, COD, 5, 32), j2k.QCD, steps + steps[1:] * 3 * 32)
    assert_decodes(kernel_device, [stream], [SMALL[:1, :1]], levels=0)


def test_the_containers_ycbcr_yields_to_the_streams_own_transform(kernel_device):
    samples = j2k.to_ycbcr(SMALL)
    plain, transformed = encode(samples, lossless=True, mct=False), encode(SMALL, lossless=True)
    assert_decodes(kernel_device, [plain, transformed], [j2k.from_ycbcr(samples), SMALL], ycbcr=True)
    boxed = j2k.with_sycc_box(encode(samples, lossless=True, mct=False, boxed=True))
    assert_decodes(kernel_device, [plain, boxed], [samples, j2k.from_ycbcr(samples)])


@pytest.mark.parametrize("name", ["tcga-cr-7395-01a-01-ts1.svs", "luna-1065626.svs"])
def test_real_slides_match_openslide(kernel_device, real_data, name):
    tiles, slide = j2k.AperioTiles.of(real_data / "slides" / name), openslide.OpenSlide(real_data / "slides" / name)
    assert not read_streams(*j2k.batch(tiles.streams, [tiles.shape] * len(tiles.streams))).frames["status"].any()
    picked = slice(None, None, 1 if kernel_device.is_cuda else len(tiles.streams) // 2 + 1)
    expected = [np.asarray(slide.read_region(corner, 0, tiles.shape))[..., :3] for corner in tiles.corners[picked]]
    assert_decodes(kernel_device, tiles.streams[picked], expected, levels=2, ycbcr=tiles.is_ycbcr)


def test_rounds_and_thin_warps_change_nothing(kernel_device, monkeypatch):
    pixels = [NOISE[n : n + 40, :50] for n in range(7)]
    streams = [encode(tile, lossless=True, layers=1 + n % 2) for n, tile in enumerate(pixels)]
    monkeypatch.setattr(schedule, "WARP_BYTES", 1000)
    monkeypatch.setattr(schedule, "_FREE_BYTES", 0)
    monkeypatch.setattr(schedule, "_BYTES_PER_PIXEL", 5)
    assert len(schedule.plan_rounds(*read_streams(*j2k.batch(streams, [(40, 50)] * 7))[:3])) > 2
    assert_decodes(kernel_device, streams, pixels, levels=0)


def test_odd_tiles_are_rejected_one_by_one(kernel_device):
    good, spliced = encode(SMALL), Spliced.of(SMALL)
    body = j2k.segments(good)[1]
    unsupported = [
        encode(SMALL[:, :40]),
        encode(SMALL[..., 0]),
        encode(np.dstack([SMALL, SMALL[..., 0]]), boxed=True),
        encode(SMALL, tile_size=(32, 32)),
        encode(SMALL, offset=(3, 2), tile_size=(64, 64)),
        encode(SMALL, codeblock_size=(128, 32)),
        encode(SMALL, signed=True),
        imagecodecs.jpeg2k_encode(SMALL.astype(np.uint16)),
        imagecodecs.htj2k_encode(SMALL),
        *(j2k.with_byte(good, COD, 8, 1 << style) for style in range(7)),
        *(j2k.with_segment(good, marker, bytes(7)) for marker in (j2k.POC, j2k.PPM, j2k.RGN)),
        j2k.with_byte(j2k.with_byte(good, SIZ, 40, 4), SIZ, 43, 4),
        j2k.with_byte(good, COD, 2, 255),  # layers beyond reason
    ]
    bad_headers = [
        b"",
        good[:60],
        bytes(4) + good[4:],
        encode(SMALL, boxed=True)[:70],
        j2k.with_byte(good, COD, 1, 5),
        j2k.with_byte(good, COD, 3, 0),
        j2k.with_byte(good, COD, 5, 3),  # more levels than quantiser steps
    ]
    bad_scans = [
        good[:-2],
        good[:-200],
        good[:-200] + j2k.EOC,
        good[:-200] + bytes(200),
        good[: body + 50] + bytes(400) + good[body + 450 :],
        good[:-20] + b"\xff\xa0" + good[-18:],
        j2k.with_byte(good, COD, 3, 2),
        j2k.with_byte(good, COD, 0, 4),  # promises EPH
        replace(spliced, packets=spliced.packets[:-1]).stream(),
        replace(spliced, packets=[*spliced.packets, bytes(1)]).stream(),
        spliced.stream(open_ended=True)[:-10] + j2k.EOC,
        spliced.stream(parts=3).rpartition(j2k.SOT)[0] + j2k.EOC,
    ]
    kinds = {Status.UNSUPPORTED: unsupported, Status.BAD_HEADER: bad_headers, Status.BAD_SCAN: bad_scans}
    for status, streams in kinds.items():
        statuses, images = decode(kernel_device, [good, *streams, good], [SMALL.shape[:2]] * (len(streams) + 2))
        assert statuses == [Status.DECODED, *[status] * len(streams), Status.DECODED]
        assert (np.array(images[1:-1]) == UNTOUCHED).all()
        assert_close(np.array(images[:: len(images) - 1]), imagecodecs.jpeg2k_decode(good), 1)


def test_every_truncation_is_noticed():
    for stream in (encode(SMALL, boxed=True), Spliced.of(SMALL, layers=2).stream(parts=3, open_ended=True)):
        cuts = [stream[:length] + tail for length in range(len(stream) - 2) for tail in (b"", j2k.EOC)]
        statuses = read_streams(*j2k.batch(cuts, [SMALL.shape[:2]] * len(cuts))).frames["status"]
        assert set(statuses) == {Status.BAD_HEADER, Status.BAD_SCAN}


def test_what_the_kernels_accept_of_damaged_streams_the_cpu_decodes_alike(kernel_device):
    (shape, seeds), rng = j2k.fuzzing_seeds(TISSUE), np.random.default_rng(0)
    streams = [j2k.damaged(seed, rng) for seed in seeds for _ in range(100)]
    statuses, images = decode(kernel_device, streams + seeds, [shape] * (len(streams) + len(seeds)))
    assert set(statuses) == set(Status)
    np.testing.assert_array_equal(images[len(streams) :], decode(kernel_device, seeds, [shape] * len(seeds))[1])
    for stream, status, image in zip(streams, statuses, images, strict=False):
        expected = UNTOUCHED if status else decode_tile(stream, False, shape)
        assert np.abs(image.astype(int) - expected).max() <= (0 if status else 3)


def test_an_empty_batch(kernel_device):
    data = torch.zeros(0, dtype=torch.uint8, device=kernel_device.memory)
    assert not len(decode_jpeg2000(np.zeros(0, np.uint8), data, np.zeros(0, TILE), data))


@pytest.mark.parametrize(("field", "value"), [("end", 11), ("start", -1), ("pixels", 1), ("width", 0), ("height", 9)])
def test_a_table_that_points_outside_the_buffers_is_refused(field, value):
    host, tiles = j2k.batch([bytes(10)], [(8, 8)])
    tiles[field] = value
    with pytest.raises(ValueError, match="outside"):
        decode_jpeg2000(host, torch.tensor(host), tiles, torch.zeros(192, dtype=torch.uint8))
