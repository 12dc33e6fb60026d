"""DICOM slides through their frames, against OpenSlide."""

import hashlib
import json
import os
import time

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms
from pydicom import Dataset, uid

import tilestream as ts
from tests.support.command import tilestream
from tests.support.dicom import EMPTY_TABLE, frames_of, make_dual, write_instance, write_series
from tests.support.files import (
    assert_streams_openslides_tiles,
    collect,
    difference,
    openslide_region,
    read_all,
    reduced,
    tiles_of,
)
from tests.support.fuzz import mutants, reads_or_fails_cleanly
from tests.support.runs import watch_for_redo
from tilestream.cohorts.slide_list import list_slides
from tilestream.demo.dicom import items, write_large_dicom
from tilestream.slides.files import companions
from tilestream.slides.fingerprint import Fingerprint
from tilestream.slides.formats.dicom import reader as dicom_reader, series as dicom_series

PLACES = [(x, y) for y in range(0, 700, 256) for x in range(0, 1000, 256)]


@pytest.fixture(scope="module")
def expected(tmp_path_factory, tissue):
    return openslide_region(write_instance(tmp_path_factory.mktemp("plain") / "a.dcm", tissue), 0, 0, 1000, 700)


def assert_is_openslides(path, device="cpu", tolerance=0):
    pixels = read_all(path, device)
    assert difference(pixels, openslide_region(path, 0, 0, *pixels.shape[1::-1])) <= tolerance


def facts(slide):
    header = slide.reader.header
    return slide.id, slide.format, slide.levels, slide.mpp, slide.mpp_source, header.objective, header.bounds


@pytest.mark.parametrize(
    ("sampling", "model", "table"),
    [("422", "YBR_FULL_422", "basic"), ("420", "YBR_FULL_422", "empty"), ("rgb", "RGB", "extended")],
)
def test_jpeg_frames_are_openslides(device, tmp_path, tissue, sampling, model, table):
    frames = frames_of(tissue, sampling)
    path = write_instance(tmp_path / "a.dcm", tissue, frames, table=table, PhotometricInterpretation=model)
    assert ts.open_slide(path).decoder(0, on_gpu=True) == "gpu-jpeg"
    assert_is_openslides(path, device)


def test_full_chroma_needs_no_openslide(tmp_path, tissue):
    paths = [
        write_instance(tmp_path / f"{n}.dcm", tissue, frames_of(tissue, "444"), series=n, PhotometricInterpretation=m)
        for n, m in (("1", "YBR_FULL"), ("2", "YBR_FULL_422"))
    ]
    assert difference(read_all(paths[0]), openslide_region(paths[1], 0, 0, 1000, 700)) == 0


@pytest.mark.parametrize(
    ("model", "has_transform"), [("RGB", False), ("YBR_RCT", True), ("YBR_ICT", True), ("YBR_FULL", False)]
)
def test_jpeg_2000_frames_get_their_colours(tmp_path, tissue, model, has_transform):
    pixels, is_ycbcr = tissue[:200, :300], model == "YBR_FULL"
    stored = np.asarray(Image.fromarray(pixels).convert("YCbCr")) if is_ycbcr else pixels
    options = {"codecformat": "j2k", "mct": has_transform, "reversible": model != "YBR_ICT"}
    frames = [imagecodecs.jpeg2k_encode(tile, **options) for tile in tiles_of(stored)]
    path = write_instance(tmp_path / "a.dcm", pixels, frames, syntax=uid.JPEG2000, PhotometricInterpretation=model)
    index = ts.open_slide(path).layer(0).index
    assert (index.codec, index.is_ycbcr) == ("jpeg2000", is_ycbcr)
    assert difference(read_all(path), pixels) <= 4
    if not is_ycbcr:
        assert_is_openslides(path, tolerance=2)


def jpegls_in_planes(tile):
    """One frame header, and a scan for each colour."""
    scans = []
    for number, plane in enumerate(np.moveaxis(tile, 2, 0).copy(), 1):
        grey = imagecodecs.jpegls_encode(plane)
        scan = grey[grey.index(b"\xff\xda") : -2]
        scans.append(scan[:5] + bytes([number]) + scan[6:])
    return b"".join([bytes.fromhex("ffd8fff70011080100010003011100021100031100"), *scans, b"\xff\xd9"])


@pytest.mark.parametrize("encode", [imagecodecs.jpegls_encode, jpegls_in_planes])
def test_jpeg_ls_frames_are_lossless_and_a_damaged_one_is_found(device, tmp_path, tissue, encode):
    pixels, options = tissue[:200, :600], {"syntax": uid.JPEGLSLossless, "PhotometricInterpretation": "RGB"}
    frames = [encode(tile) for tile in tiles_of(pixels)]
    path = write_instance(tmp_path / "a.dcm", pixels, frames, **options)
    assert ts.open_slide(path).decoder(0, on_gpu=True) == "cpu-jpegls"
    assert difference(read_all(path, device), pixels) == 0
    write_instance(path, pixels, [frames[0], frames[1][:-900], frames[2]], **options)
    assert ts.open_slide(path).read_level(0, 0, 0, 600, 200, device)[1].tolist() == [1]


def test_a_real_jpeg_ls_file(real_data):
    """The hash is of pydicom's pixels through pylibjpeg-libjpeg, which shares no code with our decoder."""
    pixels = np.asarray(read_all(real_data / "awkward" / "jpeg-ls.dcm"))
    assert hashlib.sha256(pixels.tobytes()).hexdigest().startswith("c05080458a5d583e")


def shift_one(offsets):
    offsets[5] += 2


def shift_all(offsets):
    offsets[:] = [offset + 2 for offset in offsets]


@pytest.mark.parametrize(("bigtiff", "edit"), [(False, None), (True, None), (False, shift_one), (False, shift_all)])
def test_a_tiff_directory_stands_in_for_the_offset_table_if_it_is_right(
    tmp_path, tissue, expected, monkeypatch, bigtiff, edit
):
    frames = frames_of(tissue)
    path = make_dual(write_instance(tmp_path / "a.dcm", tissue, frames, table="empty"), frames, bigtiff, edit)
    if not edit:
        monkeypatch.delattr(dicom_reader, "_walked_bounds")
    assert ts.open_slide(path).format == "dicom"
    assert difference(read_all(path), expected) == difference(openslide_region(path, 0, 0, 1000, 700), expected) == 0


def test_the_positions_in_dicom_win_over_the_order_of_a_tiff_directory(tmp_path, tissue, expected):
    frames = frames_of(tissue)[::-1]
    path = make_dual(write_instance(tmp_path / "a.dcm", tissue, frames, table="empty", places=PLACES[::-1]), frames)
    assert difference(read_all(path), expected) == 0


def test_any_file_of_a_series_gives_openslides_header(tmp_path, tissue):
    path, profile = Dataset(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    path.ICCProfile, path.ObjectiveLensPower = profile, "20"
    write_series(tmp_path, tissue, factors=(1, 3, 8), OpticalPathSequence=[path])
    write_series(tmp_path, tissue[:300], "other", series="1.2.4")
    for kind in ("LABEL", "OVERVIEW", "THUMBNAIL"):
        write_instance(tmp_path / f"{kind}.dcm", tissue[:256, :256], ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"])
    (tmp_path / "a8.dcm").rename(tmp_path / "no-extension")
    for name in ("a1.dcm", "a3.dcm", "LABEL.dcm", "no-extension"):
        slide = ts.open_slide(tmp_path / name)
        assert facts(slide) == facts(ts.open_slide(tmp_path / name, reader="openslide"))
        assert (len(slide.levels), slide.reader.header.icc_profile) == (3, profile)
    assert [source.id for source in list_slides(tmp_path)] == [tmp_path.name, "other1"]
    assert difference(read_all(tmp_path / "a1.dcm", icc=True), read_all(tmp_path / "a1.dcm")) <= 1
    with pytest.raises(ts.SlideError, match="not that of one DICOM series"):
        ts.open_slide(tmp_path)


def test_a_real_header_is_openslides(real_data):
    path = real_data / "slides" / "camelyon-jpeg.dcm"
    assert facts(ts.open_slide(path)) == facts(ts.open_slide(path, reader="openslide"))
    assert ts.open_slide(path).layer(0).index


def test_a_series_opens_by_its_folder(tmp_path, tissue, expected):
    write_series(tmp_path / "case", tissue)
    assert ts.open_slide(tmp_path / "case").id == "case"
    assert difference(read_all(tmp_path / "case"), expected) == 0
    assert Fingerprint.of(tmp_path / "case").series


def test_a_label_alone_is_no_slide(tmp_path, tissue):
    path = write_instance(tmp_path / "a.dcm", tissue, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    with pytest.raises(ts.SlideError, match="no image of the tissue"):
        ts.open_slide(path)


@pytest.mark.parametrize("mpp", [0.5, 2.0])
def test_levels_stream(device, tmp_path, scene, mpp):
    assert_streams_openslides_tiles(write_series(tmp_path, scene[:1280]), device, mpp)


def test_frames_that_a_sparse_slide_lacks_are_white(device, tmp_path, tissue):
    frames, kept = frames_of(tissue), [7, 0, 11, 2, 5, 4]
    path = write_instance(tmp_path / "a.dcm", tissue, [frames[n] for n in kept], places=[PLACES[n] for n in kept])
    assert_is_openslides(path, device)
    assert (read_all(path)[:256, 256:512] == 255).all()


def test_the_positions_of_100000_frames_take_no_time_until_needed(tmp_path, tissue, monkeypatch):
    places, frame = [(8 * x, 8 * y) for x in range(400) for y in range(250)], frames_of(tissue[:8, :8], side=8)[0]
    canvas = np.broadcast_to(0, (2000, 3208, 3))
    path = write_instance(tmp_path / "a.dcm", canvas, [frame] * len(places), places=places, Rows=8, Columns=8)
    with monkeypatch.context() as patch:
        patch.delattr(dicom_reader, "index_frames")
        assert json.loads(tilestream("inspect", path, "--json").out)[0]["decoder"]["gpu"] == "gpu-jpeg"
    started = time.process_time()
    assert (ts.open_slide(path).layer(0).index.places > 0).sum() == 100_000
    assert time.process_time() - started < 2


@pytest.mark.parametrize("layout", ["full", "focus", "paths", "files"])
def test_the_first_of_several_planes_is_read(tmp_path, tissue, expected, layout):
    first, second, path = frames_of(tissue), frames_of(255 - tissue), tmp_path / "b.dcm"
    if layout == "full":
        write_instance(path, tissue, first + second, TotalPixelMatrixFocalPlanes=2)
    elif layout == "files":
        write_instance(path, tissue, first, InstanceNumber=1)
        write_instance(tmp_path / "a.dcm", tissue, second, InstanceNumber=2, SOPInstanceUID="1.9")
    else:
        other, count = (
            ((1.5, "1"), "TotalPixelMatrixFocalPlanes") if layout == "focus" else ((0, "2"), "NumberOfOpticalPaths")
        )
        places = [PLACES[0], *((*place, *other) for place in PLACES), *PLACES[1:]]
        write_instance(path, tissue, [first[0], *second, *first[1:]], places=places, **{count: 2})
    assert difference(read_all(path), expected) == 0
    assert ts.open_slide(path).notes == ["reading the first of 2 planes"]


@pytest.mark.parametrize("table", ["basic", "extended", "empty"])
def test_frames_may_lie_past_4_gb(tmp_path, tissue, expected, table):
    """The first two frames are holes in the file."""
    frames, hole = frames_of(tissue), 3 << 30
    data = write_instance(path := tmp_path / "a.dcm", tissue, frames, table="empty").read_bytes()
    sizes = np.array([hole + 8] * 2 + [len(item) for item in items(frames[2:])][:-1])
    offsets = np.cumsum(sizes) - sizes
    tables = {
        "basic": EMPTY_TABLE[:-4] + np.array([48, *offsets]).astype("<u4").tobytes(),
        "extended": b"\xe0\x7f\x01\x00OV\0\0\x60\0\0\0" + offsets.tobytes() + EMPTY_TABLE,
        "empty": EMPTY_TABLE,
    }
    with path.open("wb") as file:
        file.write(data.partition(EMPTY_TABLE)[0] + tables[table])
        for _ in range(2):
            file.write(EMPTY_TABLE[-8:-4] + hole.to_bytes(4, "little"))
            file.seek(hole, 1)
        file.writelines(items(frames[2:]))
    assert difference(ts.open_slide(path).read(0, 256, 1000, 444), expected[256:]) == 0


def test_other_layouts_stay_with_openslide(tmp_path, tissue):
    def write_raw(path, pixels, **options):
        frames, syntax = [tile.tobytes() for tile in tiles_of(pixels)], uid.ExplicitVRLittleEndian
        return write_instance(path, pixels, frames, syntax=syntax, PhotometricInterpretation="RGB", **options)

    whole = ts.open_slide(write_raw(tmp_path / "raw.dcm", tissue, series="1.2.4"))
    assert whole.reader.header.unindexed == {0: "its frames are neither baseline JPEG nor JPEG 2000"}
    write_raw(tmp_path / "a2.dcm", reduced(tissue, 2))
    mixed = ts.open_slide(write_instance(tmp_path / "a1.dcm", tissue))
    assert [mixed.decoder(level, on_gpu=False) for level in (0, 1)] == ["cpu-jpeg", "openslide"]
    assert difference(mixed.read(0, 0, 500, 350, 1), reduced(tissue, 2)) == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fragments": 2, "table": "empty"}, "its frames are split into fragments"),
        ({"places": [(x + 3, y) for x, y in PLACES]}, "its frames do not lie on a grid"),
    ],
)
def test_some_layouts_show_only_when_a_level_is_indexed(tmp_path, tissue, options, reason):
    slide = ts.open_slide(write_instance(tmp_path / "a.dcm", tissue, **options))
    assert slide.layer(0).index is None
    assert (slide.reader.header.unindexed, slide.decoder(0, on_gpu=True)) == ({0: reason}, "openslide")


@pytest.mark.parametrize("table", ["basic", "extended", "empty"])
@pytest.mark.parametrize("kept", [560, 700, 50_000, -20])
def test_a_truncated_file_fails_its_series_by_name(tmp_path, tissue, table, kept):
    path = write_series(tmp_path, tissue, table=table)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ts.SlideError, match=r"a1.dcm is truncated.*; download"):
        ts.open_slide(tmp_path / "a4.dcm")


def test_a_level_that_cannot_be_indexed_fails_only_its_slide(tmp_path, scene, slide_file):
    path = write_series(tmp_path, scene)
    write_instance(path, scene, frames_of(scene)[:-1])
    stream = ts.TileStream([path, slide_file], device="cpu")
    with pytest.warns(UserWarning, match="neither fill it"):
        assert sum(len(batch.images) for batch in stream)
    assert [report.status for report in stream.reports.values()] == ["failed", "done"]


def test_a_folder_of_many_series_is_read_once(tmp_path, tissue, monkeypatch):
    paths = [write_instance(tmp_path / f"{n}.dcm", tissue[:8, :8], series=f"1.{n}") for n in range(30)]
    for path in [*paths, tmp_path]:
        os.utime(path, (1e9, 1e9))
    listings, list_folder = [], dicom_series._Folder._list
    monkeypatch.setattr(dicom_series._Folder, "_list", lambda *each: listings.append(list_folder(*each)))
    assert all(len(ts.open_slide(path).levels) == 1 for path in paths)
    assert len(listings) == 1
    write_instance(tmp_path / "late.dcm", tissue[:4, :4], series="1.0")
    assert len(ts.open_slide(paths[0]).levels) == 2


def test_a_change_to_the_level_that_was_read_redoes_the_slide_and_a_new_date_does_not(tmp_path, scene):
    path = write_series(tmp_path, scene)

    def embedded():
        options = {"size": 64, "mpp": 2, "workers": 0, "device": "cpu", "quiet": True}
        return ts.embed(path, tmp_path / "run", "tilestream.demo.encoder:small", **options)

    run = embedded()
    first, is_redone = run.record("a1")["structure_fingerprint"], watch_for_redo(run, "a1")
    os.utime(tmp_path / "a4.dcm", (1e9, 1e9))
    assert embedded().record("a1")["structure_fingerprint"] == first and not is_redone()
    write_instance(tmp_path / "a4.dcm", reduced(scene[::-1], 4), mpp=2)
    assert embedded().record("a1")["structure_fingerprint"] != first and is_redone()
    assert companions(path) == [tmp_path / "a4.dcm"]


def test_the_large_series_is_openslides(tmp_path):
    path = write_large_dicom(tmp_path / "large", 4096, margin=0)
    images, coords, report = collect(path.parent)
    assert (report.slide_id, len(ts.open_slide(path).levels)) == ("large", 3)
    assert difference(images[-1], openslide_region(path, *coords[-1].tolist(), 256, 256)) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("table", ["basic", "extended", "empty"])
def test_damaged_headers_give_pixels_or_a_slide_error(tmp_path, tissue, table):
    places = [(0, 0), (16, 0), (0, 16), (16, 16)] if table == "basic" else None
    path = write_instance(tmp_path / "a.dcm", tissue[:32, :32], table=table, places=places, Rows=16, Columns=16)
    data, outcomes = path.read_bytes(), set()
    for number, mutant in enumerate(mutants(data, 200, np.arange(128, data.index(b"\xff\xd8\xff") + 30))):
        path.write_bytes(mutant)
        os.utime(path, (number, number))
        outcomes.add(reads_or_fails_cleanly(path))
    assert outcomes == {True, False}


def test_a_folder_of_slides_does_not_open_as_its_one_series(tmp_path, tissue):
    write_instance(tmp_path / "a.dcm", tissue)
    (tmp_path / "preview.jpg").touch()
    assert ts.open_slide(tmp_path).width == 1000
    (tmp_path / "b.svs").touch()
    with pytest.raises(ts.SlideError, match="a folder of several slides"):
        ts.open_slide(tmp_path)
