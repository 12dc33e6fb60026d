"""Olympus VSI, against the pixels that were written and against fastslide's decoder."""

import os
import shutil
import sys

import fastslide
import imagecodecs
import numpy as np
import pytest

import tilestream as ts
from tests.support.files import read_all
from tests.support.formats import assert_streams, assert_survives_threads_pickling_and_forking, errors
from tests.support.runs import as_version_0_3_0
from tests.support.vsi import Stack, write_vsi
from tilestream.slides.fingerprint import Fingerprint


@pytest.fixture(scope="module")
def pixels(tissue):
    return tissue[:421, :601]


@pytest.fixture(scope="module")
def scanned(tmp_path_factory, pixels):
    stacks = [Stack(1, "", pixels[:90, :80], 3), Stack(10000, "Overview", pixels[:300, :200], 3)]
    stacks += [Stack(10002, "20x_01", pixels[:100, :300]), Stack(10005, "20x_02", pixels, levels=2)]
    return write_vsi(tmp_path_factory.mktemp("vsi") / "a.vsi", stacks)


@pytest.fixture
def copy(scanned, tmp_path):
    return shutil.copytree(scanned.parent, tmp_path / "copy") / "a.vsi"


def test_each_scan_is_a_slide_but_never_the_label_or_the_overview(scanned, pixels):
    assert errors(scanned.parent) == {"a": None, "a.scene-2": None}
    slide = ts.open_slide(scanned)
    assert (slide.format, slide.mpp, slide.decoder(0, on_gpu=True)) == ("olympus", 0.5, "gpu-jpeg2000")
    assert "80 x 90 px" in slide.notes[1] and "200 x 300 px" in slide.notes[1]
    assert np.array_equal(read_all(scanned), pixels) and np.array_equal(read_all(scanned, level=1), pixels[::2, ::2])
    with fastslide.FastSlide.from_file_path(scanned) as other:
        assert np.array_equal(other.read_region((0, 0), 0, other.dimensions).numpy(), pixels)
    assert np.array_equal(read_all(scanned, scene=2), pixels[:100, :300])
    assert_survives_threads_pickling_and_forking(slide, pixels)


def test_it_streams(scanned, pixels, device):
    assert_streams(ts.open_slide(scanned), pixels, device)


def test_jpeg_equals_libjpegs_and_missing_tiles_are_white(tmp_path, pixels):
    path = write_vsi(tmp_path / "a.vsi", [Stack(10001, "20x", pixels, skip=(1,))], "jpeg")
    found = read_all(path)
    assert np.array_equal(found[:256, :256], imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(pixels[:256, :256], 90)))
    assert (found[:256, 256:512] == 255).all()
    # fastslide's JPEG decoder rounds and interpolates the colours differently.
    with fastslide.FastSlide.from_file_path(path) as other:
        assert np.abs(other.read_region((0, 0), 0, other.dimensions).numpy() - found.astype(int)).mean() < 2


def test_the_fingerprint_covers_the_folder(scanned, copy):
    assert Fingerprint.of(copy).content == Fingerprint.of(scanned).content
    with (copy.parent / "_a_/stack10005/frame_t.ets").open("r+b") as file:
        file.seek(1000)
        file.write(b"edit")
    assert Fingerprint.of(copy).content != Fingerprint.of(scanned).content


def test_the_preview_that_version_0_3_0_read_leaves_its_run(copy, tmp_path):
    options = {"encoder": "tilestream.demo.encoder:small", "size": 64, "workers": 0, "device": "cpu", "quiet": True}
    run = ts.embed(ts.open_slide(copy), tmp_path / "run", **options)
    as_version_0_3_0(run, a={"width": 501, "height": 512, "source": {"content": "of the preview", "modified_ns": 1}})
    record = ts.embed(ts.open_slide(copy), tmp_path / "run", **options).record("a")
    assert (record["status"], record["width"], record.get("last_failure", "")) == ("done", 601, "")


def test_a_real_16_bit_slide_is_refused_and_its_preview_is_not_read(real_data):
    with pytest.raises(ts.SlideError, match="2 channels with 16-bit samples is not supported"):
        ts.open_slide(real_data / "awkward" / "vsi-ets-test-jpg2k.vsi")


def test_a_damaged_or_incomplete_slide_never_opens_as_another_of_its_images(copy):
    stack = copy.parent / "_a_/stack10005/frame_t.ets"
    stack.write_bytes(stack.read_bytes().replace(b"\xff\x4f\xff\x51", bytes(4), 1))
    with pytest.raises(ts.SlideError, match=r"\(0, 0\) of level 0 is damaged"):
        read_all(copy)
    for length, cause in ((5000, "truncated"), (30, "check that it is complete")):
        os.truncate(stack, length)
        with pytest.raises(ts.SlideError, match=cause):
            ts.open_slide(copy)
    for number in (10002, 10005):
        shutil.rmtree(copy.parent / f"_a_/stack{number}")
    with pytest.raises(ts.SlideError, match="only a label, macro or overview"):
        ts.open_slide(copy)
    shutil.rmtree(copy.parent / "_a_/stack10000")
    with pytest.raises(ts.SlideError, match="only a label, macro or overview"):
        ts.open_slide(copy)
    shutil.rmtree(copy.parent / "_a_")
    with pytest.raises(ts.SlideError, match="needs its folder '_a_'"):
        ts.open_slide(copy)
    with pytest.raises(ts.SlideError, match="VSI file under another name"):
        ts.open_slide(copy.rename(copy.with_suffix(".tif")))


def test_without_the_extra_it_fails_and_names_it(scanned, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastslide", None)
    assert "the Olympus VSI format needs the package fastslide; run `pip install 'fastslide" in errors(scanned)["a"]


def test_the_planes_of_an_image_without_a_pyramid_are_not_levels(tmp_path, pixels):
    path = write_vsi(tmp_path / "a.vsi", [Stack(1, "20x", pixels[:200, :300], levels=2, has_pyramid=False)], "jpeg")
    slide = ts.open_slide(path)
    assert len(slide.levels) == 1 and "reading the first of 2 planes" in slide.notes
