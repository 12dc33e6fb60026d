"""Past a limit an input is refused at once, and just under it is read: both under a cap on memory."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile

import tilestream as ts
from tests.support import capped
from tests.support.dicom import write_instance
from tests.support.files import difference, jpeg, read_all, resize_tiles, set_tags, write_tiff
from tests.support.outlines import feature, write
from tests.support.oversized import features, hole, png, text, tiff, workbook
from tilestream.core import limits
from tilestream.core.settings import flags_as_keywords
from tilestream.slides.decoding import cpu as cpu_decode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")

PIXELS = np.full((16, 16, 3), 200, np.uint8)
ENTITIES = (
    '<!DOCTYPE a [<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10)) + "]>"
)
END_OF_CELLS = b"</sheetData>"


@pytest.fixture(scope="module")
def attempt(slide_file):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), capped.cap_memory, (slide_file,)) as process:
        yield lambda kind, path, **options: process.submit(capped.attempt, kind, path, options).result(120)


def dicom(path, width, height, side):
    size = {"TotalPixelMatrixColumns": width, "TotalPixelMatrixRows": height, "Rows": side, "Columns": side}
    return write_instance(path, PIXELS, [jpeg(PIXELS)], places=[(0, 0)], **size)


def progressive_jpeg(path, side):
    data = jpeg(PIXELS, progressive=True)
    at = data.index(b"\xff\xc2") + 5
    path.write_bytes(data[:at] + side.to_bytes(2) * 2 + data[at + 4 :])
    return path


def one_strip(path, side):
    tifffile.imwrite(path, PIXELS, compression="zlib", metadata=None)
    return set_tags(path, ImageWidth=side, ImageLength=side, RowsPerStrip=side)


def outline(path, ring, **properties):
    write(path, feature(ring, **properties))
    return path


def scribble(path, vertices):
    return outline(path, np.random.default_rng(0).uniform(0, 1e4, (vertices, 2)).tolist())


def merged(path, cells):
    return workbook(path, END_OF_CELLS, END_OF_CELLS + b'<mergeCells><mergeCell ref="%s"/></mergeCells>' % cells)


def nested_groups(path, depth):
    groups = "".join(f'<Group Name="{n}" PartOfGroup="{n + 1}"/>' for n in range(depth))
    return text(path, f'<ASAP_Annotations><Annotation PartOfGroup="0"/>{groups}</ASAP_Annotations>')


OVER = [
    ("SLIDE_SIDE", "slide", "a.tif", lambda path: tiff(path, (4_000_001, 256, 256))),
    ("SLIDE_PIXELS", "slide", "a.tif", lambda path: tiff(path, (1_000_001, 1_000_000, 8192))),
    ("SLIDE_PIXELS", "slide", "a.dcm", lambda path: dicom(path, 2_000_000, 2_000_000, 4096)),
    ("LEVELS", "slide", "a.tif", lambda path: tiff(path, *[(100_000 // n, 100_000 // n, 8192) for n in range(1, 66)])),
    ("SOURCE_TILE_SIDE", "slide", "a.tif", lambda path: tiff(path, (512, 512, 65_536))),
    ("SOURCE_TILE_SIDE", "slide", "a.dcm", lambda path: dicom(path, 512, 512, 65_535)),
    ("SOURCE_TILES", "slide", "a.tif", lambda path: tiff(path, (100_000, 100_000, 16))),
    ("SOURCE_TILES", "slide", "a.tif", lambda path: tiff(path, (100_000, 100_000, 16, 4))),
    ("SOURCE_TILES", "slide", "a.dcm", lambda path: dicom(path, 100_000, 100_000, 16)),
    ("TIFF_DIRECTORIES", "slide", "a.tif", lambda path: tiff(path, *[(256, 256, 256)] * 10_001)),
    ("TIFF_VALUES", "slide", "a.tif", lambda path: tiff(path, *[(256_000, 256_000, 256)] * 500)),
    ("TIFF_TEXT", "slide", "a.tif", lambda path: tiff(path, *[(256, 256, 256)] * 2000, description="a" * 10**6)),
    ("FLAT_SIDE", "slide", "a.png", lambda path: png(path, 3_000_000, 1000)),
    ("FLAT_PIXELS", "slide", "a.png", lambda path: png(path, 500_000, 500_000)),
    ("WHOLE_PIXELS", "slide", "a.png", lambda path: png(path, 60_000, 60_000, interlaced=True)),
    ("WHOLE_PIXELS", "slide", "a.tif", lambda path: one_strip(path, 60_000)),
    ("WHOLE_PIXELS", "slide", "a.jpg", lambda path: progressive_jpeg(path, 60_000)),
    ("MASK_PICTURE_PIXELS", "mask", "a.png", lambda path: png(path, 60_000, 60_000)),
    ("MASK_TIFF_SAMPLES", "mask", "a.tif", lambda path: tiff(path, (60_000, 60_000, 512))),
    ("MASK_TIFF_SAMPLES", "mask", "a.tif", lambda path: tiff(path, (512, 512, 65_536))),
    ("TIFF_VALUES", "mask", "a.tif", lambda path: tiff(path, *[(256_000, 256_000, 256)] * 500)),
    ("ANNOTATION_BYTES", "annotation", "a.geojson", lambda path: hole(path, 1 << 32)),
    ("ANNOTATION_VERTICES", "annotation", "a.geojson", lambda path: text(path, "[" + "[]," * 20_000_000 + "[]]")),
    ("ANNOTATION_CROSSINGS", "annotation", "a.geojson", lambda path: scribble(path, 20_000)),
    ("CLASS_DEPTH", "annotation", "a.geojson", lambda path: outline(path, [], name="a:" * 100_000)),
    ("CLASS_DEPTH", "annotation", "a.xml", lambda path: nested_groups(path, 50_000)),
    ("TABLE_BYTES", "table", "a.csv", lambda path: hole(path, 1 << 32)),
    ("TABLE_BYTES", "splits", "a.json", lambda path: hole(path, 1 << 32)),
    ("TABLE_ROWS", "keep", "a.csv", lambda path: text(path, "slide_id,x,y" + "\n" * 20_000_001)),
    ("TABLE_COLUMNS", "table", "a.csv", lambda path: text(path, "slide_id" + "," * 100_000)),
    ("TABLE_CELLS", "table", "a.csv", lambda path: text(path, "slide_id" + ",a" * 50_000 + "\nb" * 50_000)),
    ("TABLE_CELLS", "table", "a.xlsx", lambda path: workbook(path, cells=[(n, n, 1) for n in range(3, 16_000)])),
    ("WORKBOOK_BYTES", "table", "a.xlsx", lambda path: workbook(path, stated_size=1 << 30)),
    ("WORKBOOK_CELLS", "table", "a.xlsx", lambda path: merged(path, b"B1:XFD1048576")),
    ("LISTED_TILES", "features", "a.h5", lambda path: features(path, 10**10, 8)),
    ("FEATURE_VALUES", "features", "a.h5", lambda path: features(path, 1000, 10**8)),
]


def assert_refused(result, cause, error=ts.SlideError):
    refusal, seconds = result
    assert type(refusal) is error
    assert flags_as_keywords(cause) in flags_as_keywords(str(refusal))
    assert "; " in str(refusal)
    assert "\n" not in str(refusal)
    assert seconds < 3


def assert_over(result, limit):
    assert_refused(result, f"over the limit of {limit.most:,} {limit.unit}; {limit.remedy}", limit.error)


@pytest.mark.parametrize(("limit", "reader", "name", "make"), OVER, ids=[f"{each[0]}-{each[2]}" for each in OVER])
def test_an_input_over_a_limit_is_refused(attempt, tmp_path, limit, reader, name, make):
    assert_over(attempt(reader, make(tmp_path / name)), getattr(limits, limit))


def test_openslide_is_held_to_the_limits_too(attempt, tmp_path):
    path = tiff(tmp_path / "a.tif", (512, 512, 16_384))
    assert_over(attempt("slide", path, reader="openslide"), limits.SOURCE_TILE_SIDE)


@pytest.mark.parametrize(
    ("limit", "options"),
    [(limits.TILES, {"size": 8, "overlap": 0.9, "mpp": 0.25}), (limits.SPAN, {"size": 4096, "mpp": 2})],
)
def test_a_grid_over_a_limit_fails_its_slide(attempt, tmp_path, limit, options):
    assert_over(attempt("stream", tiff(tmp_path / "a.tif", (200_000, 100_000, 512)), **options), limit)


def test_xml_entities_are_never_expanded(attempt, tmp_path):
    outlines = text(tmp_path / "a.xml", f"{ENTITIES}<Annotations>&e10;</Annotations>")
    assert_refused(attempt("annotation", outlines), "DTD")
    slide = tiff(
        tmp_path / "a.ome.tif", (512, 512, 256), description=f'<?xml version="1.0"?>{ENTITIES}<OME>&e10;</OME>'
    )
    assert_refused(attempt("slide", slide), "DTD")
    book = workbook(tmp_path / "a.xlsx", b"<worksheet", ENTITIES.encode() + b"<worksheet")
    assert_refused(attempt("table", book), "DTD", ts.InputError)


def test_other_small_files_that_ask_for_much(attempt, tmp_path):
    assert_refused(attempt("annotation", text(tmp_path / "a.json", "[" * 100_000)), "cannot read")
    assert_refused(attempt("features", features(tmp_path / "a.h5", 1000, 10, "S1000000")), "not an array of numbers")


FOCAL_PLANES = '{"shape": [10000, 256, 256], "axes": "ZYX"}'
UNDER = {
    "levels": ("slide", "a.tif", lambda path: tiff(path, *[(100_000 // n,) * 2 + (8192,) for n in range(1, 65)]), 64),
    "directories": (
        "slide",
        "a.tif",
        lambda path: tiff(path, *[(256, 256, 256)] * 10_000, description=FOCAL_PLANES),
        1,
    ),
    "a long slide": ("slide", "a.tif", lambda path: tiff(path, (4_000_000, 32, 16), (2_000_000, 16, 16)), 2),
    "levels far apart": (
        "coarse",
        "a.tif",
        lambda path: with_a_tile(tiff(path, (16_384, 16_384, 256), (256, 256, 256))),
        (8, 8, 3),
    ),
    "crossings": ("annotation", "a.geojson", lambda path: scribble(path, 400), 1),
    "columns": ("table", "a.csv", lambda path: text(path, "slide_id" + "," * 99_999 + "\na"), 1),
    "a stray cell": (
        "table",
        "a.xlsx",
        lambda path: workbook(path, cells=[(1, 16_384, "x"), *[(n, 1, n) for n in range(3, 10_002)]]),
        10_000,
    ),
    "features": ("features", "a.h5", lambda path: features(path, 50_000, 2048, np.float64), (50_000, 2048)),
}


def with_a_tile(path):
    """The first source tile of level 0 gets pixels, so that the coarser tile over it must be drawn from there."""
    with tifffile.TiffFile(path) as file:
        index = file.pages[0].tags["TileOffsets"].valueoffset
    with path.open("r+b") as file:
        file.seek(index)
        file.write((1 << 16).to_bytes(4, "little"))  # the offset and the count alike
        file.truncate(1 << 17)
    return path


@pytest.mark.parametrize("case", UNDER)
def test_an_input_under_the_limits_is_read(attempt, tmp_path, case):
    reader, name, make, expected = UNDER[case]
    outcome, seconds = attempt(reader, make(tmp_path / name))
    assert outcome == expected
    assert seconds < 20


def test_unscanned_area_costs_no_decoding(attempt, tmp_path):
    outcome, seconds = attempt("stream", tiff(tmp_path / "a.tif", (500_000, 500_000, 1024)), size=512)
    assert outcome == "empty"
    assert seconds < 10


def test_a_tile_drawn_in_parts_equals_one_drawn_whole(tmp_path, tissue, monkeypatch):
    path = resize_tiles(write_tiff(tmp_path / "a.tif", tissue, factors=(1, 4)), [0], 0, page=1)
    whole = read_all(path, level=1)
    monkeypatch.setattr(cpu_decode, "_REDRAWN_SIDE", 400)
    assert difference(read_all(path, level=1), whole) == 0


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "slides.md").read_text("utf-8")
    stated = {name: limit.most for name, limit in vars(limits).items() if isinstance(limit, limits.Limit)}
    assert [name for name, most in stated.items() if f"| {most:,}" not in page] == []
