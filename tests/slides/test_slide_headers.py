"""Levels, pixel sizes, and files that must be refused."""

import struct

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given, settings, strategies as st
from PIL import Image

import tilestream as ts
from tests.support.files import leica_description, read_all, reduced, set_tags, write_tiff
from tilestream.demo.slides import write_slide
from tilestream.storage.byte_ranges import ByteRanges
from tilestream.storage.indexed_file import IndexedFile

TILED = {"tile": (256, 256), "compression": "zlib", "metadata": None}


def philips_xml(spacings):
    def spacing(mm):
        return f'<Attribute Name="DICOM_PIXEL_SPACING">"{mm}" "{mm}"</Attribute>'

    levels = "".join(f'<DataObject ObjectType="PixelDataRepresentation">{spacing(mm)}</DataObject>' for mm in spacings)
    return (
        '<?xml version="1.0"?><DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>'
        '<DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
        f"{spacing(0.000243)}"
        f'<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{levels}</Array></Attribute>'
        "</DataObject></Array></Attribute></DataObject>"
    )


@pytest.mark.parametrize(
    ("options", "mpp", "source"),
    [
        ({"description": "Aperio Image|AppMag = 40|MPP = 0.2520|Left = 1"}, 0.252, "Aperio description"),
        ({"description": "Aperio Image|MPP = 0,2520"}, 0.252, "Aperio description"),
        ({"description": "Aperio Image|MPP = 1000", "mpp": 0.3}, 0.3, "resolution tag"),
        ({"mpp": 0.486}, 0.486, "resolution tag"),
        ({"resolution": (50800, 50800), "resolutionunit": "INCH"}, 0.5, "resolution tag"),
    ],
)
def test_pixel_size_is_found_wherever_it_is_kept(tmp_path, tissue, options, mpp, source):
    slide = ts.open_slide(write_tiff(tmp_path / "a.tif", tissue, **{"mpp": None} | options), slide_mpp=1)
    assert (slide.mpp, slide.mpp_source) == (pytest.approx(mpp), source)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"description": "Aperio Image|AppMag = 40"}, "no pixel size"),
        ({"resolution": (72, 72), "resolutionunit": "INCH"}, "implausible"),
        ({"resolution": (1200, 1200), "resolutionunit": "INCH"}, "implausible"),
        ({"mpp": 0.005}, "implausible"),
        ({"description": "Aperio Image|MPP = nan"}, "implausible"),
        ({"resolution": (20000, 40000), "resolutionunit": "CENTIMETER"}, "not square"),
    ],
)
def test_an_unbelievable_pixel_size_fails_tiling_until_one_is_given(tmp_path, tissue, options, cause):
    path = write_tiff(tmp_path / "a.tif", tissue, **{"mpp": None} | options)
    assert ts.open_slide(path).mpp is None
    with pytest.raises(ts.SlideError, match=f"{cause}.*`slide_mpp`"):
        list(ts.TileStream(path))
    assert ts.open_slide(path, slide_mpp=0.25).mpp == 0.25


def test_a_zero_denominator_is_no_pixel_size(tmp_path, tissue):
    assert ts.open_slide(set_tags(write_tiff(tmp_path / "a.tif", tissue), XResolution=(5, 0))).mpp is None


def test_a_given_pixel_size_overrides_and_is_checked(slide_file):
    assert ts.open_slide(slide_file, mpp=0.25).mpp == 0.25
    with pytest.raises(ts.SlideError, match="implausible"):
        ts.open_slide(slide_file, mpp=-1).require_mpp()


def test_the_measured_pixel_size_wins_over_the_objective(tmp_path, tissue):
    slide = ts.open_slide(write_tiff(tmp_path / "a.svs", tissue, description="Aperio|AppMag = 20|MPP = 0.2325"))
    assert slide.mpp == 0.2325
    assert "unusual for 20x" in slide.notes[0]


def test_rounded_levels_have_whole_downsamples(tmp_path):
    pixels = np.full((3001, 4003, 3), 255, np.uint8)
    pixels[2976:2992, 3984:4000] = 0
    slide = ts.open_slide(write_tiff(tmp_path / "a.tif", pixels, factors=(1, 4, 16)))
    assert [level.downsample for level in slide.levels] == [1, 4, 16]
    assert all(slide.read(3984, 2976, 16 // 4**level, 16 // 4**level, level).max() == 0 for level in range(3))


@pytest.mark.parametrize("is_philips", [True, False])
def test_levels_padded_to_whole_tiles_stay_in_register(tmp_path, is_philips):
    pixels, factors, path = np.full((1280, 2816, 3), 255, np.uint8), (1, 2, 4), tmp_path / "a.tiff"
    pixels[1200:1232, 2720:2752] = 0
    vendor = {"software": "Philips DP v1.0", "description": philips_xml([0.000227 * n for n in factors])}
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            level = reduced(pixels, factor)
            padded = np.pad(level, [(0, -side % 256) for side in level.shape[:2]] + [(0, 0)])
            tiff.write(padded, subfiletype=int(factor > 1), **TILED, **(vendor if is_philips and factor == 1 else {}))
    slide = ts.open_slide(path)
    for level, factor in enumerate(factors):
        np.testing.assert_array_equal(read_all(path, level=level), reduced(pixels, factor))
        assert slide.read(2720, 1200, 32 // factor, 32 // factor, level).max() == 0
    if is_philips:
        reference = openslide.OpenSlide(path)
        assert (slide.format, slide.mpp) == ("philips", pytest.approx(float(reference.properties["openslide.mpp-x"])))
        assert tuple((level.width, level.height) for level in slide.levels) == reference.level_dimensions


def test_ome_levels_come_from_subifds(tmp_path, tissue):
    path, size = tmp_path / "a.ome.tif", {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(tissue, subifds=1, tile=(256, 256), photometric="rgb", metadata=size)
        tiff.write(reduced(tissue, 2), subfiletype=1, tile=(256, 256), photometric="rgb")
        tiff.write(reduced(tissue, 4)[::-1], tile=(256, 256), photometric="rgb")
    slide = ts.open_slide(path)
    assert (slide.id, slide.format, slide.mpp, len(slide.levels)) == ("a", "ome-tiff", 0.25, 2)
    np.testing.assert_array_equal(read_all(path, level=1), reduced(tissue, 2))


def test_labels_thumbnails_and_other_planes_are_not_levels(tmp_path, tissue):
    path, blank = tmp_path / "a.svs", np.zeros_like(tissue)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(tissue, description="Aperio Leica Biosystems GT450|MPP = 0.26", **TILED)
        tiff.write(blank[::2, ::2], metadata=None)
        tiff.write(blank, **TILED)
        tiff.write(reduced(tissue, 4), **TILED)
        tiff.write(blank[::4, ::4], **TILED)
        tiff.write(blank[::5, ::5], description="Aperio Image\nlabel 200x140", **TILED)
        tiff.write(blank[:100, :100], subfiletype=1, **TILED)
        tiff.write(blank[::10, ::10], subfiletype=9, **TILED)
    slide = ts.open_slide(path)
    assert [level.downsample for level in slide.levels] == [1, 4]
    assert slide.notes == ["reading the first of 2 planes"]
    np.testing.assert_array_equal(read_all(path, level=1), reduced(tissue, 4))


def test_a_ventana_file_without_its_joints_is_refused_and_not_read_as_a_grid(tmp_path, tissue):
    xmp = b'<iScan Magnification="40" ScanRes="0.25"/>'
    path = write_tiff(tmp_path / "a.tif", tissue, description="level=0 mag=40", extratags=[(700, 1, len(xmp), xmp)])
    with pytest.raises(ts.SlideError, match=r"OpenSlide cannot open it \(.*region metadata"):
        ts.open_slide(path)


def test_a_leica_file_opens_through_openslide_with_its_bounds(tmp_path, tissue):
    path = write_tiff(tmp_path / "a.scn", tissue, description=leica_description())
    slide, expected = ts.open_slide(path), np.full((1000, 1400, 3), 255, np.uint8)
    expected[100:800, 200:1200] = tissue
    assert (slide.format, slide.reader.header.bounds) == ("leica", (200, 100, 1000, 700))
    np.testing.assert_array_equal(read_all(path), expected)


def cut_short(path, fraction):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])


def ome_channels(path, tissue):
    tifffile.imwrite(path, 255 - tissue.transpose(2, 0, 1), ome=True, tile=(256, 256), photometric="minisblack")


def saved(path, tissue):
    Image.fromarray(tissue).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.svs", lambda path, _: None, "No such file"),
        ("a.svs", lambda path, _: path.touch(), "is empty"),
        ("a.svs", lambda path, _: path.write_text("<html>403</html>"), "unknown file format"),
        ("a.svs", lambda path, _: path.write_bytes(b"II*\0"), "truncated"),
        ("a.svs", lambda path, tissue: cut_short(write_slide(path, tissue, 0.5), 0.6), "truncated"),
        ("a.svs", lambda path, tissue: cut_short(write_slide(path, tissue, 0.5), 0.999), "truncated"),
        ("a.tif", lambda path, tissue: cut_short(saved(path, tissue), 0.6), "truncated"),
        ("a.png", lambda path, tissue: cut_short(saved(path, tissue), 0.6), "truncated"),
        ("a.jpg", lambda path, tissue: cut_short(saved(path, tissue), 0.6), "truncated"),
        ("a.mrxs", lambda path, tissue: Image.fromarray(tissue).save(path, "JPEG"), "needs its folder"),
        ("a.dcm", lambda path, _: path.write_bytes(bytes(128) + b"DICM"), "DICOM"),
        ("a.tif", lambda path, tissue: write_tiff(path, tissue.astype(np.uint16)), "16-bit"),
        ("a.tif", lambda path, tissue: set_tags(write_tiff(path, tissue), Compression=33007), "compression 33007"),
        ("a.ome.tif", ome_channels, "3 separate channels"),
    ],
)
def test_bad_files_get_a_cause_and_a_remedy(tmp_path, tissue, name, make, cause):
    make(tmp_path / name, tissue)
    with pytest.raises(ts.SlideError, match=f"{cause}[^\n]*; [^\n]+$"):
        read_all(tmp_path / name)


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "luna-1065626.svs", "test3-DAPI-2-387.ndpi"])
def test_real_files_cut_short_are_called_truncated(tmp_path, real_data, name):
    (tmp_path / name).write_bytes((real_data / "slides" / name).read_bytes())
    cut_short(tmp_path / name, 0.6)
    with pytest.raises(ts.SlideError, match=r"truncated|complete"):
        ts.open_slide(tmp_path / name)


def test_a_directory_that_points_to_itself_is_read_once(tmp_path, tissue):
    path = write_tiff(tmp_path / "a.tif", tissue)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.next_page_offset)
        file.write(struct.pack("<I", tiff.pages[0].offset))
    np.testing.assert_array_equal(read_all(path), tissue)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(4, 330), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_gives_pixels_or_a_slide_error(tmp_path_factory, slide_file, changes):
    data, path = bytearray(slide_file.read_bytes()), tmp_path_factory.getbasetemp() / "fuzzed.svs"
    for at, value in changes:
        data[at] = value
    path.write_bytes(data)
    try:
        assert ts.open_slide(path).read(0, 0, 300, 300).shape == (300, 300, 3)
    except ts.SlideError as error:
        assert "\n" not in str(error)


@given(st.lists(st.tuples(st.integers(0, 400_000), st.integers(0, 30_000)), max_size=40))
def test_merged_reads_return_every_range(slide_file, spans):
    offsets, counts = np.array(spans, np.int64).reshape(-1, 2).T
    ranges, data = ByteRanges(offsets, counts), slide_file.read_bytes()
    buffer = np.empty(ranges.size, np.uint8)
    assert not ranges.read([IndexedFile.of(slide_file)], buffer).errors
    assert (np.diff(ranges.runs[:, 1]) > 0).all()
    for offset, count, start in zip(offsets, counts, ranges.starts, strict=True):
        assert buffer[start : start + count].tobytes() == data[offset : offset + count]


def test_neighbouring_ranges_share_a_read_in_any_order_and_past_4_gb():
    offsets = 2**32 + np.random.default_rng(0).permutation(100) * 20_000
    ranges = ByteRanges(offsets, np.full(100, 19_000))
    assert ranges.runs[:, 1].tolist() == [2**32]
    np.testing.assert_array_equal(ranges.starts, offsets - 2**32)
