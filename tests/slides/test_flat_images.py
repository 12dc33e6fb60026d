"""TIFF in strips, PNG and JPEG: whole, they have the pixels that were written, and damaged they fail."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import tilestream as ts
from tests.support.files import difference, overwrite_tile, read_all, set_tags
from tilestream.slides import fingerprint
from tilestream.slides.fingerprint import pixel_fingerprint, structure_fingerprint
from tilestream.slides.formats.untiled import FlatReader

PALETTE = np.random.default_rng(0).integers(256, size=(256, 3), dtype=np.uint16)


@pytest.fixture(scope="module")
def pixels(tissue):
    """Over one row and column of virtual tiles, and no whole number of strips."""
    return tissue[:531, :530]


def strips(path, samples, rows=100, **options):
    tifffile.imwrite(path, samples, rowsperstrip=rows, metadata=None, **{"compression": "zlib"} | options)
    return path


def ycbcr(path, pixels, **options):
    samples = np.asarray(Image.fromarray(pixels).convert("YCbCr"))
    return strips(path, samples, photometric="ycbcr", subsampling=(1, 1), **options)


@pytest.mark.parametrize("rows", [1, 7, 100, 531])
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
def test_strips_of_any_height(tmp_path, pixels, rows, compression):
    np.testing.assert_array_equal(read_all(strips(tmp_path / "a.tif", pixels, rows, compression=compression)), pixels)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_every_colour_model_gives_rgb(tmp_path, pixels, compression):
    path, grey = tmp_path / "a.tif", pixels[..., 1]
    clear = np.dstack([pixels, np.zeros_like(grey)])
    for samples, options, expected in [
        (pixels.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, pixels),
        (clear, {"photometric": "rgb"}, np.full_like(pixels, 255)),
        (255 - grey, {"photometric": "miniswhite"}, pixels[..., [1, 1, 1]]),
        (grey, {"photometric": "palette", "colormap": 257 * PALETTE.T}, PALETTE[grey]),
        (np.dstack([255 - pixels, np.zeros_like(grey)]), {"photometric": "separated"}, pixels),
    ]:
        np.testing.assert_array_equal(read_all(strips(path, samples, compression=compression, **options)), expected)
    assert difference(read_all(ycbcr(path, pixels, compression=compression)), pixels) <= 3


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "L", "RGBA", "CMYK"])
def test_jpeg_strips_are_libtiffs(tmp_path, pixels, mode):
    Image.fromarray(pixels).convert(mode).save(path := tmp_path / "a.tif", compression="jpeg")
    assert difference(read_all(path), Image.open(path).convert("RGB")) <= 1


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
@pytest.mark.parametrize("kind", ["zlib", "ycbcr", "lzw", "jpeg"])
def test_a_damaged_strip_fails_the_slide(tmp_path, pixels, kind, fill):
    path = tmp_path / "a.tif"
    ycbcr(path, pixels) if kind == "ycbcr" else strips(path, pixels, 96, compression=kind)
    with pytest.raises(ts.SlideError, match=r"damaged \(.*row (192|200)\b.*; download"):
        read_all(overwrite_tile(path, 2, 5000, 600 * fill))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_hole_in_a_picture_fails_the_slide(tmp_path, pixels, name):
    Image.fromarray(pixels).save(path := tmp_path / name)
    data = path.read_bytes()
    path.write_bytes(data[:20_000] + bytes(600) + data[20_600:])
    with pytest.raises(ts.SlideError, match="damaged"):
        read_all(path)


def test_a_private_tag_is_no_damage(tmp_path, pixels):
    path = strips(tmp_path / "a.tif", pixels, extratags=[(65_000, "s", 0, "scanner's own")])
    np.testing.assert_array_equal(read_all(path), pixels)


def test_subsampled_ycbcr_without_jpeg_is_refused_by_name(tmp_path, pixels):
    with pytest.raises(ts.SlideError, match="subsampled YCbCr"):
        ts.open_slide(set_tags(ycbcr(tmp_path / "a.tif", pixels), YCbCrSubSampling=(2, 2)))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_an_exif_orientation_is_refused_unless_it_is_upright(tmp_path, pixels, name):
    exif = Image.Exif()
    for orientation in (3, 6, 1):
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(path := tmp_path / name, exif=exif)
        if orientation > 1:
            with pytest.raises(ts.SlideError, match=f"EXIF Orientation {orientation}.*vips autorot"):
                ts.open_slide(path)
    assert difference(read_all(path), Image.open(path)) <= 1


@pytest.mark.parametrize("extension", ["png", "jpg", "tif"])
def test_fingerprints_find_a_copy_without_unpacking_the_image(tmp_path, pixels, monkeypatch, extension):
    monkeypatch.delattr(FlatReader, "_unpack")

    def fingerprints(name, image, description):
        exif = Image.Exif()
        exif[0x010E] = description
        Image.fromarray(image).save(path := tmp_path / f"{name}.{extension}", exif=exif)
        slide = ts.open_slide(path)
        return pixel_fingerprint(slide), structure_fingerprint(slide, 0)

    first, edited = fingerprints("a", pixels, "first"), fingerprints("b", pixels, "a longer description")
    assert first[0] == edited[0] != "" and first[1] != edited[1]
    assert fingerprints("c", pixels[::-1], "first")[0] not in ("", first[0])
    assert fingerprints("d", np.full_like(pixels, 255), "first")[0] == ""


def test_the_parts_of_a_slide_divide_one_budget_for_the_fingerprint(tmp_path, pixels, monkeypatch):
    slide = ts.open_slide(strips(tmp_path / "a.tif", pixels))
    slide.path = (tmp_path / "a.tif").rename(tmp_path / "a.mrxs")
    (tmp_path / "a").mkdir()
    for number in range(25):
        with (tmp_path / "a" / f"Data{number:04}.dat").open("wb") as part:
            part.truncate(20 << 20)
    spans, read_parts = [], fingerprint.read_parts
    monkeypatch.setattr(fingerprint, "read_parts", lambda *each: spans.extend(each[1]) or read_parts(*each))
    before = structure_fingerprint(slide, 0)
    assert sum(stop - start for start, stop in spans) <= 8 << 20
    with (tmp_path / "a" / "Data0024.dat").open("r+b") as part:
        part.write(b"edited")
    assert structure_fingerprint(slide, 0) != before
