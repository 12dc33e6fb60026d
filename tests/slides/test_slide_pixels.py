"""Regions of slides against OpenSlide, tifffile and the pixels that were written."""

import io
import multiprocessing
import pickle
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, strategies as st
from PIL import Image, ImageCms

import tilestream as ts
from tests.support.files import (
    collect,
    difference,
    jpeg,
    openslide_region,
    overwrite_tile,
    read_all,
    reduced,
    resize_tiles,
    set_tags,
    tiles_of,
    unjpeg,
    write_encoded,
    write_tiff,
)
from tilestream.demo.slides import write_slide
from tilestream.slides.decoding.jpeg import JpegStream

JFIF = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"


@given(st.integers(-300, 1700), st.integers(-300, 1400), st.integers(1, 500), st.integers(1, 500))
def test_any_region_of_an_aperio_slide_is_openslides(device, slide_file, x, y, width, height):
    region = ts.open_slide(slide_file).read(x, y, width, height, device=device)
    np.testing.assert_array_equal(region.cpu(), openslide_region(slide_file, x, y, width, height))


def test_rgb_tiles_without_a_marker_keep_their_colours(device, slide_file, scene):
    assert np.abs(read_all(slide_file, device).mean((0, 1)) - scene.mean((0, 1))).max() < 1


def test_reduced_levels_are_tifffiles_and_take_level_0_coordinates(device, slide_file):
    region = ts.open_slide(slide_file).read(403, 802, 200, 100, level=1, device=device)
    np.testing.assert_array_equal(region.cpu(), tifffile.imread(slide_file, key=1)[200:300, 100:300])


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("CMU-1-Small-Region.svs", 0),
        ("CMU-1-Small-Region.jpeg.tiff", 0),
        ("tcga-cr-7395-01a-01-ts1.svs", 2),
        ("luna-1065626.svs", 2),
        ("test3-DAPI-2-387.ndpi", 0),
        ("camelyon-jpeg.dcm", 0),
    ],
)
def test_real_slides_are_openslides(device, real_data, name, tolerance):
    path = real_data / "slides" / name
    with ts.open_slide(path) as slide:
        box = max(0, slide.width - 2300), max(0, slide.height - 3000), 2400, 3100
        assert difference(slide.read(*box, device=device).cpu(), openslide_region(path, *box)) <= tolerance


def test_a_real_ome_tiff_is_tifffiles(device, real_data):
    path = real_data / "slides" / "bfconvert-JPEG.ome.tiff"
    np.testing.assert_array_equal(read_all(path, device), tifffile.imread(path))


@pytest.mark.parametrize("subsampling", [(1, 1), (2, 1), (2, 2)])
def test_ycbcr_bigtiff_is_openslides(device, tmp_path, tissue, subsampling):
    path = write_tiff(tmp_path / "a.tif", tissue, bigtiff=True, compression="jpeg", subsampling=subsampling)
    np.testing.assert_array_equal(read_all(path, device), openslide_region(path, 0, 0, 1000, 700))


def rgb_under_a_jfif_marker(tile):
    segments = [bytearray(segment) for segment in JpegStream.parse(jpeg(tile, "rgb"), b"").segments]
    next(segment for segment in segments if segment[1] == 0xC0)[10::3] = segments[-1][5:11:2] = b"\1\2\3"
    return b"\xff\xd8" + JFIF + b"".join(segments)


@pytest.mark.parametrize(
    ("photometric", "sampling", "encode"),
    [(2, "420", None), (2, "444", None), (6, "rgb", None), (2, "rgb", rgb_under_a_jfif_marker)],
)
def test_colour_follows_the_tiles_where_tags_contradict_them(device, tmp_path, tissue, photometric, sampling, encode):
    pixels = tissue[:256, :256]
    stream = encode(pixels) if encode else jpeg(pixels, sampling)
    path = write_encoded(tmp_path / "a.tif", pixels.shape, [stream], tags={"PhotometricInterpretation": photometric})
    np.testing.assert_array_equal(read_all(path, device), unjpeg(jpeg(pixels, sampling)))
    assert "disagree on colour" in ts.open_slide(path).notes[0]


@pytest.mark.parametrize("code", [33003, 33005])
def test_both_aperio_jpeg_2000_codes_give_rgb(tmp_path, tissue, code):
    pixels = tissue[:256, :256]
    samples = np.asarray(Image.fromarray(pixels).convert("YCbCr")) if code == 33003 else pixels
    stream = imagecodecs.jpeg2k_encode(samples, codecformat="j2k", mct=code == 33005, reversible=True)
    options = {"compression": 33005, "description": "Aperio Image", "tags": {"Compression": code}}
    path = write_encoded(tmp_path / "a.svs", pixels.shape, [stream], **options)
    assert difference(read_all(path), openslide_region(path, 0, 0, 256, 256)) <= 2
    assert difference(read_all(path), pixels) <= 3


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd", "packbits"])
def test_lossless_codecs(device, tmp_path, tissue, compression):
    np.testing.assert_array_equal(
        read_all(write_tiff(tmp_path / "a.tif", tissue, compression=compression), device), tissue
    )


def test_planar_grey_and_transparent_samples(tmp_path, tissue):
    planar = write_tiff(tmp_path / "planar.tif", tissue.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    np.testing.assert_array_equal(read_all(planar), tissue)
    np.testing.assert_array_equal(read_all(write_tiff(tmp_path / "grey.tif", tissue[..., 1])), tissue[..., [1, 1, 1]])
    rgba, expected = np.dstack([tissue, np.full(tissue.shape[:2], 255, np.uint8)]), tissue.copy()
    rgba[:100], expected[:100] = 0, 255
    np.testing.assert_array_equal(read_all(write_tiff(tmp_path / "rgba.tif", rgba, photometric="rgb")), expected)
    Image.fromarray(rgba).save(tmp_path / "rgba.png")
    np.testing.assert_array_equal(read_all(tmp_path / "rgba.png"), expected)


@pytest.mark.parametrize("name", ["flat.png", "flat.jpg", "flat.tif", "odd [1] é.png"])
def test_flat_images_are_pillows(tmp_path, tissue, name):
    Image.fromarray(tissue).save(tmp_path / name)
    np.testing.assert_array_equal(read_all(tmp_path / name), Image.open(tmp_path / name))


@pytest.mark.parametrize("reader", ["cucim", "openslide"])
def test_other_readers_give_the_same_pixels(slide_file, reader):
    pytest.importorskip(reader)
    assert ts.open_slide(slide_file, reader=reader).decoder(0, on_gpu=True) == reader
    np.testing.assert_array_equal(read_all(slide_file, reader=reader), read_all(slide_file))
    if reader == "cucim":
        np.testing.assert_array_equal(read_all(slide_file, level=2, reader=reader), read_all(slide_file, level=2))


def test_padding_never_shows(device, tmp_path, tissue):
    raw = [tile.tobytes() for tile in tiles_of(tissue, padding=(255, 0, 255))]
    path = write_encoded(tmp_path / "a.tif", tissue.shape, map(imagecodecs.zlib_encode, raw), compression="zlib")
    region = ts.open_slide(path).read(900, 600, 200, 200, device=device).cpu().numpy()
    images, _, _ = collect(path, size=50, mpp=1, max_background=1, device=device)
    assert (region[100:] == 255).all()
    assert (region[:, 100:] == 255).all()
    assert len(images) == 70
    assert not ((images[..., 1] < 10) & (images[..., 2] > 245)).any()


@pytest.mark.parametrize("reader", ["auto", "openslide"])
def test_missing_tiles_are_white_and_move_nothing(device, tmp_path, tissue, reader):
    path = write_slide(tmp_path / "a.svs", tissue, 0.5)
    expected = read_all(path)
    expected[:240, :240] = expected[240:480, 480:720] = expected[480:, 960:] = 255
    np.testing.assert_array_equal(read_all(resize_tiles(path, [0, 7, 14], 0), device, reader=reader), expected)


def test_a_coarse_tile_above_a_missing_one_is_redrawn(device, tmp_path, tissue):
    path = write_slide(tmp_path / "a.svs", tissue, 0.5)
    with tifffile.TiffFile(path) as tiff:
        unrelated = {"TileOffsets": tiff.pages[0].dataoffsets[:1], "TileByteCounts": tiff.pages[0].databytecounts[:1]}
    set_tags(resize_tiles(path, [0], 0, page=1), page=2, **unrelated)
    assert np.abs(read_all(path, device, level=2) - reduced(tissue, 16).astype(int)).mean() < 2


@pytest.mark.parametrize("reader", ["auto", "openslide", "cucim"])
@pytest.mark.parametrize("damage", ["cut", "start"])
def test_a_damaged_tile_raises_and_spoils_no_other(device, tmp_path, slide_file, damage, reader):
    if reader == "cucim":
        pytest.importorskip("cucim")
    path = shutil.copy(slide_file, tmp_path / "a.svs")
    resize_tiles(path, [17], 0.5) if damage == "cut" else overwrite_tile(path, 17, 0, bytes(8))
    slide = ts.open_slide(path, reader=reader)
    with pytest.raises(ts.SlideError, match=r"tile at \(720, 480\) of level 0 is damaged"):
        slide.read(700, 470, 100, 100, device=device)
    np.testing.assert_array_equal(slide.read(0, 0, 700, 700, device=device).cpu(), read_all(slide_file)[:700, :700])


def test_damage_inside_a_scan_is_noticed(device, tmp_path, slide_file):
    path = overwrite_tile(shutil.copy(slide_file, tmp_path / "a.svs"), 17, 5000, bytes(600))
    with pytest.raises(ts.SlideError, match="damaged"):
        read_all(path, device)


def test_padded_and_cropped_jpeg_tiles_are_not_damage(device, tmp_path, tissue):
    streams = [jpeg(tissue[:256, :256]), jpeg(tissue[:256, 256:300])]
    stored = [streams[0][:-2] + bytes(64) + streams[0][-2:] + bytes(3), streams[1]]
    path = write_encoded(tmp_path / "a.tif", (256, 300, 3), stored)
    np.testing.assert_array_equal(read_all(path, device), np.hstack([unjpeg(stream) for stream in streams]))


def test_an_icc_profile_is_applied_only_when_asked(device, tmp_path, tissue):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    plain = read_all(write_tiff(tmp_path / "plain.tif", tissue, compression="jpeg"))
    path = write_tiff(tmp_path / "a.tif", tissue, compression="jpeg", iccprofile=swapped)
    expected = ImageCms.profileToProfile(Image.fromarray(plain), io.BytesIO(swapped), ImageCms.createProfile("sRGB"))
    np.testing.assert_array_equal(read_all(path, device), plain)
    np.testing.assert_array_equal(read_all(path, device, icc=True), expected)
    assert difference(plain, expected) > 50


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_slide_survives_pickling_and_forking(tmp_path, slide_file, scene, is_flat):
    Image.fromarray(scene).save(tmp_path / "flat.jpg")
    slide = ts.open_slide(tmp_path / "flat.jpg" if is_flat else slide_file, mpp=0.3)
    expected, copy = slide.read(700, 600, 8, 8).numpy().tobytes(), pickle.loads(pickle.dumps(slide))
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def read_both():
        results.put([each.read(700, 600, 8, 8).numpy().tobytes() for each in (slide, copy)])

    context.Process(target=read_both, daemon=True).start()
    assert (results.get(timeout=30), copy.mpp) == ([expected] * 2, 0.3)


def test_a_file_replaced_after_opening_is_not_read_with_the_old_index(tmp_path, tissue):
    slide = ts.open_slide(write_slide(tmp_path / "a.svs", tissue, 0.5))
    write_slide(tmp_path / "a.svs", tissue[::-1], 0.5)
    with pytest.raises(ts.SlideError, match="changed while"):
        slide.read(0, 0, 10, 10)
