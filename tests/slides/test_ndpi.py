"""NDPI through its restart intervals, against OpenSlide."""

from contextlib import suppress

import numpy as np
import openslide
import pytest
from PIL import Image, ImageCms

import tilestream as ts
from tests.support.files import assert_streams_openslides_tiles, collect, difference, openslide_region, read_all
from tests.support.fuzz import mutants, reads_or_fails_cleanly
from tests.support.ndpi import add_image, intervals_of, write_ndpi
from tilestream.demo.ndpi import NdpiWriter, image_tags, interval_tags, write_large_ndpi
from tilestream.slides.decoding import decode
from tilestream.slides.formats.ndpi import strip
from tilestream.slides.formats.ndpi.directories import Tag, directories
from tilestream.slides.reader import unpack_places


@pytest.fixture(scope="module")
def picture(scene):
    return scene[:1280, :1536]


@pytest.fixture(scope="module")
def ndpi(tmp_path_factory, picture):
    return write_ndpi(tmp_path_factory.mktemp("ndpi") / "a.ndpi", picture, 768)


def assert_is_openslides(path, device="cpu", finest=0):
    with ts.open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        assert [(level.width, level.height) for level in slide.levels] == list(reference.level_dimensions)
        assert tuple(level.downsample for level in slide.levels) == reference.level_downsamples
        for number, size in list(enumerate(reference.level_dimensions))[finest:]:
            pixels = slide.read(0, 0, *size, number, device).cpu()
            assert difference(pixels, openslide_region(path, 0, 0, *size, number)) == 0


@pytest.mark.parametrize("sampling", ["444", "422"])
def test_every_level_is_openslides(device, tmp_path, tissue, sampling):
    assert_is_openslides(write_ndpi(tmp_path / "a.ndpi", tissue[:256, :768], sampling=sampling), device)


def test_a_real_slide_is_openslides_at_its_coarse_levels_too(device, real_data):
    path = real_data / "slides" / "test3-DAPI-2-387.ndpi"
    assert_is_openslides(path, device, finest=2)
    assert list(ts.open_slide(path).reader.header.unindexed) == [5, 6]


def test_the_header_says_which_levels_stay_with_openslide(ndpi):
    slide, forced = ts.open_slide(ndpi), ts.open_slide(ndpi, reader="openslide")
    assert (slide.format, slide.mpp, slide.mpp_source) == (forced.format, forced.mpp, forced.mpp_source)
    assert [slide.decoder(level, on_gpu=True) for level in range(5)] == ["gpu-jpeg"] * 4 + ["openslide"]
    assert slide.reader.header.unindexed[4] == "its JPEG has no restart markers"
    assert forced.decoder(0, on_gpu=True) == "openslide"


@pytest.mark.parametrize("mpp", [0.5, 1.0, 2.0])
def test_stored_and_halved_levels_stream(device, ndpi, mpp):
    assert_streams_openslides_tiles(ndpi, device, mpp)


def test_tiles_lie_where_they_do_with_openslide(ndpi):
    (images, coords, _), (expected, places, _) = (
        collect(ndpi, size=64, mpp=1.3, reader=r) for r in ("auto", "openslide")
    )
    assert difference(coords, places) == difference(images, expected) == 0


def shift_starts(tags):
    tags[Tag.INTERVAL_STARTS][1:] += 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda tags: tags.pop(Tag.INTERVAL_STARTS),
        lambda tags: tags[Tag.INTERVAL_STARTS].fill(0),
        lambda tags: tags.update({Tag.INTERVAL_STARTS: tags[Tag.INTERVAL_STARTS][:-3]}),
        shift_starts,
    ],
)
def test_markers_are_searched_for_when_their_list_is_missing_or_wrong(tmp_path, tissue, monkeypatch, edit):
    monkeypatch.setattr(strip, "_SEARCH_BYTES", 7)
    whole, edited = (write_ndpi(tmp_path / f"{n}.ndpi", tissue[:64, :512], edit=e) for n, e in enumerate([None, edit]))
    assert difference(read_all(edited), read_all(whole)) == 0


def test_a_lost_marker_damages_only_its_tile(device, tmp_path, tissue):
    path = write_ndpi(tmp_path / "a.ndpi", tissue[:64, :512])
    offsets, _ = unpack_places(ts.open_slide(path).layer(0).index.places)
    with path.open("r+b") as file:
        file.seek(offsets[5] - 50)
        file.write(b"\xff" * 50)
    assert ts.open_slide(path).read_level(0, 0, 0, 512, 64, device)[1].tolist() == [4]


@pytest.mark.parametrize("level", [0, 1])
def test_intervals_decoded_together_are_as_if_decoded_alone(tmp_path, tissue, monkeypatch, level):
    path = write_ndpi(tmp_path / "a.ndpi", tissue[:64, :128], 64)
    data, (offsets, _) = path.read_bytes(), unpack_places(ts.open_slide(path).layer(0).index.places)
    for mutant in mutants(data, 40, np.arange(offsets[0], offsets[-1])):
        path.write_bytes(mutant + data[len(mutant) :])
        with suppress(ts.SlideError), ts.open_slide(path) as slide, monkeypatch.context() as patch:
            together = slide.read_level(level, 0, 0, 128, 64)
            patch.setattr(decode, "_TALLEST", 0)
            np.testing.assert_equal(
                list(map(np.asarray, slide.read_level(level, 0, 0, 128, 64))), list(map(np.asarray, together))
            )


def test_only_the_plane_in_focus_is_read(tmp_path, tissue):
    path = write_ndpi(tmp_path / "a.ndpi", tissue[:128, :512], planes=(-1200, 0, 1200))
    assert_is_openslides(path)
    assert ts.open_slide(path).notes == ["reading the plane in focus, of 3"]


def test_a_slide_may_lie_past_4_gb(device, tmp_path, tissue):
    path = write_ndpi(tmp_path / "a.ndpi", tissue[:128, :512], hole=5 << 30)
    assert 0 not in ts.open_slide(path).reader.header.unindexed
    assert_is_openslides(path, device)


@pytest.mark.parametrize("has_high_words", [True, False])
def test_a_strip_may_be_longer_than_4_gb(tmp_path, tissue, has_high_words):
    """Holes in the file stretch all but its last row of intervals."""
    pixels, path = np.tile(tissue[:8, :16], (300, 1, 1)), tmp_path / "a.ndpi"
    header, scans = intervals_of(pixels, 16)
    starts = len(header) + np.arange(300) * 16_000_000
    with path.open("wb") as file:
        writer = NdpiWriter(file)
        file.write(header)
        for number, start in enumerate(starts[1:].tolist()):
            file.seek(12 + start - 2)
            file.write(bytes([0xFF, 0xD0 + number % 8]))
        file.write(scans[-1] + b"\xff\xd9")
        tags = {Tag.STRIP_OFFSET: 12, Tag.STRIP_BYTES: file.tell() - 12} | interval_tags(starts)
        # OpenSlide hashes the smallest level, which must be small.
        writer.add_directory(
            image_tags(16, 2400, 0.5) | {t: v for t, v in tags.items() if has_high_words or t != 65432}
        )
        add_image(writer, pixels[::2, ::2], 1.0, 8)
    slide = ts.open_slide(path)
    assert difference(unpack_places(slide.layer(0).index.places)[0], 12 + starts) == 0
    assert difference(slide.read(0, 2392, 16, 8), pixels[-8:]) < 60


def test_a_side_may_exceed_what_jpeg_can_state(device, tmp_path, tissue):
    with (tmp_path / "a.ndpi").open("wb") as file:
        add_image(NdpiWriter(file), np.tile(tissue[:16, :512], (1, 132, 1)), 0.5, 2048)
    box = 66_000, 0, 1584, 16
    pixels = ts.open_slide(tmp_path / "a.ndpi").read(*box, device=device).cpu()
    assert difference(pixels, openslide_region(tmp_path / "a.ndpi", *box)) == 0


def test_the_readers_own_decoder_gives_the_same_pixels(ndpi):
    plain, converted = ts.open_slide(ndpi), ts.open_slide(ndpi)
    srgb = ImageCms.createProfile("sRGB")
    converted.icc_transform = ImageCms.buildTransform(srgb, srgb, "RGB", "RGB")
    expected = converted.icc_transform.apply(Image.fromarray(plain.read(600, 500, 300, 40, 1).numpy()))
    assert difference(converted.read(600, 500, 300, 40, 1), expected) == 0


def test_a_large_slide_is_decoded_about_once(tmp_path):
    path = write_large_ndpi(tmp_path / "large.ndpi", 4096, margin=0)
    images, coords, report = collect(path)
    assert difference(images[-1], openslide_region(path, *coords[-1].tolist(), 256, 256)) == 0
    assert report.source_tiles * 2048 * 8 <= 1.05 * 4096**2


def test_damaged_headers_give_pixels_or_a_slide_error(tmp_path, tissue):
    path = write_ndpi(tmp_path / "a.ndpi", tissue[:64, :128], 64)
    data = path.read_bytes()
    with path.open("rb") as file:
        first = next(directories(file, len(data)))
    strip_end = first.value(Tag.STRIP_OFFSET) + first.value(Tag.STRIP_BYTES)
    outcomes = set()
    for mutant in mutants(data, 250, np.r_[4:660, strip_end : strip_end + 400, strip_end : strip_end + 400]):
        path.write_bytes(mutant)
        outcomes.add(reads_or_fails_cleanly(path))
    assert outcomes == {True, False}
