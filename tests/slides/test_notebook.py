"""What a slide offers in a notebook: thumbnails, properties, regions at a pixel size, and its inline display."""

import base64
import io
import re

import numpy as np
import pytest
import tifffile
from PIL import Image

import tilestream as ts
from tests.support.files import collect, difference, reduced, write_tiff
from tilestream.slides import slide as slide_module


@pytest.fixture(scope="module")
def path(tmp_path_factory, tissue):
    return write_tiff(tmp_path_factory.mktemp("notebook") / "a.tif", tissue, factors=(1, 4))


@pytest.mark.parametrize("mpp", [0.5, 0.51, 0.7, 1.0, 2.0, 3.0])
def test_a_region_at_a_pixel_size_is_the_streams_tile(device, path, mpp):
    images, coords, _ = collect(path, size=64, mpp=mpp)
    x, y = coords[-1].tolist()
    np.testing.assert_array_equal(ts.open_slide(path).read(x, y, 64, 64, device=device, mpp=mpp).cpu(), images[-1])


def test_a_region_is_upsampled_only_when_asked(path, tissue):
    slide = ts.open_slide(path)
    with pytest.raises(ts.SlideError, match="upsample=True"):
        slide.read(0, 0, 100, 60, mpp=0.25)
    expected = Image.fromarray(tissue[20:50, 10:60]).resize((100, 60), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(slide.read(10, 20, 100, 60, mpp=0.25, upsample=True), expected)
    for options in ({"mpp": 0}, {"mpp": float("nan")}, {"mpp": 2, "level": 1}):
        with pytest.raises(ts.InputError, match="mpp"):
            slide.read(0, 0, 8, 8, **options)


def test_a_thumbnail_fits_its_size_and_comes_from_the_coarsest_level_that_serves(path, tissue, monkeypatch):
    monkeypatch.setattr(slide_module, "_BAND_PIXELS", 1)
    slide = ts.open_slide(path)
    for size, source, shape in [
        (100, reduced(tissue, 4), (100, 70)),
        ((900, 350), tissue, (500, 350)),
        (5000, tissue, (1000, 700)),
    ]:
        assert difference(slide.thumbnail(size), Image.fromarray(source).resize(shape, Image.Resampling.BILINEAR)) == 0
    for size in 0, (100, 0), (1, 2, 3), "large":
        with pytest.raises(ts.InputError, match="size"):
            slide.thumbnail(size)


def test_a_resized_region_is_white_outside_the_slide(path, tissue):
    padded = np.pad(tissue, [(300, 500), (150, 50), (0, 0)], constant_values=255)
    expected = Image.fromarray(padded).resize((400, 500), Image.Resampling.BILINEAR)
    slide = ts.open_slide(path)
    np.testing.assert_array_equal(slide.read(-150, -300, 400, 500, mpp=1.5), expected)
    assert slide.read(0, 5000, 8, 8, mpp=1.5).min() == 255


def test_arguments_in_another_librarys_order_are_explained(path):
    slide = ts.open_slide(path)
    with pytest.raises(ts.InputError, match="separate numbers"):
        slide.read((0, 0), 0, (8, 8), 8)
    with pytest.raises(ts.InputError, match="give a pixel size as mpp"):
        slide.read(0, 0, 8, 8, 0.5)


def test_a_path_may_start_at_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    assert ts.open_slide("~/a.tif").path == path


def test_the_display_escapes_text_and_shows_neither_the_label_nor_the_description(tmp_path, tissue):
    path = write_tiff(tmp_path / "<script>.svs", tissue, description="Aperio|MPP = 0.5|AppMag = 20|Patient = Doe")
    tifffile.imwrite(path, np.zeros((269, 384, 3), np.uint8), append=True, description="Aperio\nlabel", metadata=None)
    slide = ts.open_slide(path)
    expected = {"format": "aperio", "width": 1000, "height": 700, "mpp": 0.5, "objective": 20}
    assert expected.items() <= slide.properties.items()
    _, picture, text = re.split('src="data:image/jpeg;base64,([^"]*)"', slide._repr_html_())
    assert "&lt;script&gt;" in text and "<script>" not in text and "Doe" not in text
    assert abs(np.mean(Image.open(io.BytesIO(base64.b64decode(picture)))) - tissue.mean()) < 2
