"""Zeiss CZI, against the pixels that were written, and against OpenSlide and fastslide as independent readers."""

import os
import sys

import cv2
import fastslide
import numpy as np
import pytest
from pylibCZIrw import czi

import tilestream as ts
from tests.support.czi import Subblock, mosaic, write_czi
from tests.support.files import openslide_region, read_all
from tests.support.formats import assert_streams, assert_survives_threads_pickling_and_forking, errors
from tilestream.slides.formats import czi as czi_format


@pytest.fixture(scope="module")
def pixels(tissue):
    return tissue[:594, :810]


@pytest.fixture(scope="module")
def scanned(tmp_path_factory, pixels):
    """Two scenes in JPEG XR, with overlapping subblocks. The smaller one comes first and lies within the larger."""
    blocks = mosaic(pixels[:256, :300, ::-1], -4900, 200, S=0)
    blocks += mosaic(pixels, -5000, 77, side=300, overlap=30, downsamples=(1, 3, 9), S=1)
    return write_czi(tmp_path_factory.mktemp("czi") / "a.czi", blocks, "jpegxr", 0.5, names=("small", "large"))


@pytest.fixture
def no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pylibCZIrw.czi", None)


def test_each_scene_of_jpeg_xr_is_a_slide_with_its_own_origin(scanned, pixels):
    assert errors(scanned.parent) == {"a": None, "a.scene-2": None}
    facts = ts.open_slide(scanned).properties
    assert [facts[name] for name in ("format", "codec", "mpp", "objective")] == ["zeiss", "jpegxr", 0.5, 20]
    assert facts["level_downsamples"] == [1, 3, 9] and facts["notes"] == ["scene 1 of 2"]
    assert np.array_equal(read_all(scanned, scene=2), pixels[:256, :300, ::-1])
    with fastslide.FastSlide.from_file_path(scanned) as other:
        for level, size in enumerate(facts["level_dimensions"]):
            found = read_all(scanned, level=level)
            assert np.array_equal(found, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
            assert np.array_equal(found, other.images[1].read_region((0, 0), level, size).numpy())
    assert "pylibczirw with a GPU" in ts.inspect(scanned).summary()


def test_it_streams_and_survives_threads_pickling_and_forking(scanned, pixels, device):
    assert_streams(slide := ts.open_slide(scanned), pixels, device)
    assert_survives_threads_pickling_and_forking(slide, pixels)


def test_requests_larger_than_the_cache_are_read_in_groups(scanned, pixels, monkeypatch):
    monkeypatch.setattr(czi_format, "_MOST_GROUP_BYTES", 1)
    assert np.array_equal(read_all(scanned), pixels)


@pytest.mark.parametrize(("compression", "channels"), [("uncompressed:", 3), ("zstd1:", 3), ("zstd0:", 1)])
def test_files_that_zeiss_library_wrote(tmp_path, pixels, compression, channels):
    stored = pixels[:200, :300, :channels]
    with czi.create_czi(str(path := tmp_path / "a.czi"), compression_options=compression) as file:
        for plane, image in enumerate([stored, stored // 2]):
            file.write(np.ascontiguousarray(image[..., ::-1]), location=(-40, 9), plane={"Z": plane})
        file.write_metadata(scale_x=0.25e-6, scale_y=0.25e-6)
    slide = ts.open_slide(path)
    assert slide.mpp == pytest.approx(0.25) and slide.notes == ["reading the first of 2 planes"]
    assert np.array_equal(read_all(path), np.broadcast_to(stored, (200, 300, 3)))


@pytest.mark.parametrize("codec", ["jpegxr", "zstd1"])
def test_gaps_are_white_at_every_level_and_the_higher_mosaic_index_is_on_top(tmp_path, pixels, codec):
    blocks = mosaic(pixels[:512, :768], downsamples=(1, 2), skip=(1,))
    blocks[-2].pixels[:128, 128:] = 0  # A scanner leaves the gap black in the pyramid.
    patch = Subblock(np.full((50, 50, 3), 77, np.uint8), 10, 300, 1, {"C": 0, "M": 99})
    path, expected = write_czi(tmp_path / "a.czi", [patch, *blocks], codec, mpp=None), pixels[:512, :768].copy()
    expected[:256, 256:512] = 255
    assert np.array_equal(read_all(path, level=1), cv2.resize(expected, (384, 256), interpolation=cv2.INTER_AREA))
    expected[300:350, 10:60] = 77
    assert np.array_equal(read_all(path), expected) and ts.open_slide(path).mpp is None


def test_a_file_that_openslide_reads_stays_one_slide_with_or_without_the_extra(tmp_path, pixels, request):
    blocks = mosaic(pixels[:256], -300, 40, S=0) + mosaic(pixels[256:512, :256], 100, 400, S=1)
    path = write_czi(tmp_path / "a.czi", blocks, "zstd1")
    for library in ("pylibczirw", "openslide"):
        assert errors(tmp_path) == {"a": None} and ts.open_slide(path).reader.name == library
        assert np.array_equal(found := read_all(path), openslide_region(path, 0, 0, 810, 616))
        assert np.array_equal(found[360:, 400:656], pixels[256:512, :256])
        request.getfixturevalue("no_extra")


def test_openslide_keeps_the_files_in_which_zeiss_library_finds_other_samples_or_levels(tmp_path, pixels):
    part = pixels[:256, :256]
    uneven = mosaic(pixels[:512, :512], downsamples=(1, 2), S=0) + mosaic(part, 512, S=1)
    for name, blocks in (("a.czi", uneven), ("b.czi", mosaic(part.astype(np.uint16) * 257))):
        slide = ts.open_slide(write_czi(tmp_path / name, blocks, "zstd1"))
        assert slide.reader.name == "openslide" and np.array_equal(slide.read(0, 0, 256, 256), part)


def test_without_the_extra_jpeg_xr_fails_and_names_it(scanned, no_extra):
    assert list(found := errors(scanned)) == ["a"]
    assert "JPEG XR" in found["a"] and "'pylibczirw>=" in found["a"]


def test_what_is_not_8_bit_brightfield_is_refused_by_name(tmp_path, pixels):
    part = pixels[:64, :64]
    channels = [block for channel in range(3) for block in mosaic(part[..., channel], C=channel)]
    for blocks, codec, cause in (
        (channels, "zstd1", "3 separate channels"),
        (mosaic(part.astype(np.uint16)), "jpegxr", "pixel type Bgr48"),
        (mosaic(part), "jpeg", "compression JPEG"),
    ):
        with pytest.raises(ts.SlideError, match=f"{cause} is not supported"):
            ts.open_slide(write_czi(tmp_path / "a.czi", blocks, codec))


def test_damage_is_an_error_and_never_white(tmp_path, pixels):
    path = write_czi(tmp_path / "a.czi", mosaic(pixels[:256]), "jpegxr")
    slide, data = ts.open_slide(path), path.read_bytes()
    path.write_bytes(data.replace(b"WMPHOTO", bytes(7), 1))
    os.utime(path, (1e9, 1e9))
    with pytest.raises(ts.SlideError, match="changed while"):
        slide.read(0, 0, 8, 8)
    assert np.array_equal(ts.open_slide(path).read(512, 0, 298, 256), pixels[:256, 512:])
    with pytest.raises(ts.SlideError, match=r"\(0, 0\) of level 0 is damaged"):
        read_all(path)
    for length in (20, 600, len(data) // 2, len(data) - 400):
        path.write_bytes(data[:length])
        with pytest.raises(ts.SlideError, match="check that it is complete"):
            ts.open_slide(path)
