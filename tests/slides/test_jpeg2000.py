"""JPEG 2000 on the CPU: the tile decoder, and the parser that it shares with the kernels."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest

from tests.support import jpeg2000 as j2k
from tests.support.jpeg2000 import SIZ, Spliced, encode
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.slides.decoding.jpeg2000 import decode_tile
from tilestream.slides.reader import DamagedTileError

SHAPE = (38, 44)
TISSUE = generate_tissue(*SHAPE[::-1])
YCBCR = j2k.to_ycbcr(TISSUE)


def difference(image, expected):
    assert image.shape == expected.shape
    return np.abs(image.astype(int) - expected).max()


@pytest.mark.parametrize("components", [1, 3, 4])
@pytest.mark.parametrize("options", [{}, {"boxed": True}, {"tile_size": (16, 16)}, {"codeblock_size": (128, 32)}])
def test_lossless_tiles_are_exact_whether_or_not_the_kernels_take_them(components, options):
    pixels = np.dstack([TISSUE, TISSUE])[..., :components]
    stream = encode(pixels.squeeze(), lossless=True, **options)
    assert difference(decode_tile(stream, False, (64, 64)), pixels) == 0


@pytest.mark.parametrize("is_ycbcr", [False, True])
def test_ycbcr_is_converted_once(is_ycbcr):
    converted = j2k.from_ycbcr(YCBCR)
    cases = [
        (encode(TISSUE, lossless=True), TISSUE),
        (encode(YCBCR, lossless=True, mct=False), converted if is_ycbcr else YCBCR),
        (encode(YCBCR, lossless=True, mct=False, boxed=True), converted if is_ycbcr else YCBCR),
        (encode(YCBCR, lossless=True, mct=False, tile_size=(16, 16)), converted if is_ycbcr else YCBCR),
        (j2k.with_sycc_box(encode(YCBCR, lossless=True, mct=False, boxed=True)), converted),
        (j2k.with_sycc_box(encode(YCBCR, lossless=True, mct=False, boxed=True, tile_size=(16, 16))), converted),
        *((s.stream(), j2k.from_ycbcr(s.pixels)) for s in (Spliced.of(YCBCR, "422"), Spliced.of(YCBCR, "420"))),
    ]
    for stream, expected in cases:
        assert difference(decode_tile(stream, is_ycbcr, SHAPE), expected) <= 1


@pytest.mark.parametrize("sampling", ["422", "420"])
@pytest.mark.parametrize("shape", [(37, 43), (38, 43), (37, 44)])
def test_subsampled_tiles_with_odd_sides(sampling, shape):
    spliced = Spliced.of(YCBCR[: shape[0], : shape[1]], sampling, lossless=True)
    assert difference(decode_tile(spliced.stream(), True, shape), j2k.from_ycbcr(spliced.pixels)) <= 1


@pytest.mark.parametrize("name", ["tcga-cr-7395-01a-01-ts1.svs", "luna-1065626.svs"])
def test_real_slides_match_openslide(real_data, name):
    tiles, slide = j2k.AperioTiles.of(real_data / "slides" / name), openslide.OpenSlide(real_data / "slides" / name)
    for stream, corner in zip(tiles.streams[::20], tiles.corners[::20], strict=True):
        expected = np.asarray(slide.read_region(corner, 0, tiles.shape))[..., :3]
        assert difference(decode_tile(stream, tiles.is_ycbcr, tiles.shape), expected) <= 1


def test_damage_that_openjpeg_lets_through_is_refused():
    good, spliced = encode(TISSUE), Spliced.of(TISSUE)
    streams = [good[:200] + bytes(400) + good[600:], replace(spliced, packets=spliced.packets[:-1]).stream()]
    for stream in streams:
        with pytest.raises(DamagedTileError, match="damaged"):
            decode_tile(stream, False, SHAPE)


@pytest.mark.parametrize("options", [{}, {"boxed": True}, {"tile_size": (16, 16)}])
def test_every_truncation_is_refused(options):
    stream = encode(TISSUE, **options)
    for length in range(len(stream)):
        with pytest.raises(DamagedTileError):
            decode_tile(stream[:length], False, SHAPE)


def test_a_stream_larger_than_its_tile_is_refused_unread(monkeypatch):
    monkeypatch.delattr(imagecodecs, "jpeg2k_decode")
    good = encode(TISSUE)
    for stream, largest in [(good, (37, 44)), (good, (38, 43)), (j2k.with_byte(good, SIZ, 2, 255), SHAPE)]:
        with pytest.raises(DamagedTileError, match="larger than its tile"):
            decode_tile(stream, False, largest)


def test_deeper_samples_are_refused():
    with pytest.raises(DamagedTileError, match="bytes"):
        decode_tile(imagecodecs.jpeg2k_encode(TISSUE.astype(np.uint16)), False, SHAPE)


def test_damaged_streams_give_pixels_or_one_error():
    (shape, seeds), rng = j2k.fuzzing_seeds(TISSUE), np.random.default_rng(1)
    outcomes = set()
    for stream in (j2k.damaged(seed, rng) for seed in seeds for _ in range(200)):
        try:
            outcomes.add(decode_tile(stream, False, shape).ndim)
        except DamagedTileError:
            outcomes.add(None)
    assert outcomes == {3, None}


def test_the_parser_stays_within_its_arrays(tmp_path):
    """Numba's cache does not tell checked code from unchecked, so this compiles afresh."""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.fuzz_jpeg2000", "10000"]
    result = subprocess.run(command, env=os.environ | checked, cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
