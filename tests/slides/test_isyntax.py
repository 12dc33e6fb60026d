"""Philips iSyntax. No wavelet encoder is available, so fastslide is given a CZI file where pixels are needed."""

import io
import os
import sys

import fastslide
import numpy as np
import pytest

import tilestream as ts
from tests.support.czi import mosaic, write_czi
from tests.support.files import read_all
from tests.support.formats import errors
from tests.support.isyntax import cluster_table, write_isyntax
from tilestream.slides.formats import isyntax

HEADER = b'<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport"><Attribute Name="DICOM_'


@pytest.mark.parametrize("content", [HEADER, HEADER + b"\r\n\x04" + bytes(900), bytes(range(200))])
def test_a_damaged_file_fails_by_name(tmp_path, content):
    (tmp_path / "a.isyntax").write_bytes(content)
    assert "cannot read this Philips iSyntax file" in errors(tmp_path)["a"]


def test_without_the_extra_it_fails_and_names_it(tmp_path, monkeypatch):
    (tmp_path / "a.i2syntax").write_bytes(HEADER)
    monkeypatch.setitem(sys.modules, "fastslide", None)
    assert "pip install 'fastslide>=" in errors(tmp_path)["a"]


def test_levels_and_pixels_come_from_fastslide_and_a_forked_process_fails_instead_of_hanging(
    tmp_path, tissue, monkeypatch
):
    stand_in = write_czi(tmp_path / "other.czi", mosaic(tissue, downsamples=(1, 2)))
    monkeypatch.setattr(isyntax, "open_with_fastslide", lambda *_: fastslide.FastSlide.from_file_path(stand_in))
    (path := tmp_path / "a.isyntax").write_bytes(HEADER)
    slide = ts.open_slide(path)
    assert slide.mpp == pytest.approx(0.5) and [level.downsample for level in slide.levels] == [1, 2]
    assert np.array_equal(read_all(path), tissue)
    monkeypatch.setitem(isyntax._threads, "process", os.getpid() + 1)
    with pytest.raises(ts.SlideError, match="forked"):
        slide.read(0, 0, 8, 8)


@pytest.mark.parametrize("mpp", [0.25, None])
def test_the_pixel_size_is_the_stated_one_and_is_never_made_up(tmp_path, mpp):
    slide = ts.open_slide(write_isyntax(tmp_path / "a.isyntax", mpp))
    assert (slide.width, slide.height, slide.mpp) == (250, 250, mpp)
    assert slide.read(0, 0, 250, 250).min() < 255


@pytest.mark.parametrize("lost", [1, 50])
def test_a_truncated_file_fails_instead_of_being_white(tmp_path, lost):
    path = write_isyntax(tmp_path / "a.isyntax")
    os.truncate(path, path.stat().st_size - lost)
    with pytest.raises(ts.SlideError, match="truncated"):
        ts.open_slide(path)


def test_the_end_of_a_newer_file_comes_from_its_table_of_clusters():
    xml = cluster_table([(5000, [(0, 10), (10, 7)]), (1000, [(0, 900)])])
    assert isyntax._end_of_pixels(io.BytesIO(xml.encode() + b"\r\n\x04")) == 5017
