import io
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import numpy as np
import openslide
import pytest
import shapely
from PIL import Image

import tilestream as ts
from tests.support.files import write_tiff
from tests.support.outlines import feature, ring, write
from tilestream.analyses.common.maps.scales import Classes, ColourScale, scale_colours
from tilestream.analyses.common.maps.tile_map import ClassGrid
from tilestream.reporting.viewer.cache import LruCache
from tilestream.reporting.viewer.geometry import SIDE, MapTile, scale_bar
from tilestream.reporting.viewer.outlines import AnnotationFolder
from tilestream.reporting.viewer.overlays import TileOverlay, tile_at
from tilestream.reporting.viewer.pyramid import Pyramid
from tilestream.tiling.regions.slide_files import SlideFiles

MAP_TILES = [MapTile(-3, 0, 0), MapTile(-1, 1, 0), MapTile(0, 2, 1), MapTile(2, 7, 5)]


def decoded(data, mode="RGBA"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode)).astype(int)


def pixel_centres(tile):
    return np.meshgrid(*((start * SIDE + np.arange(SIDE) + 0.5) / 2**tile.zoom for start in (tile.column, tile.row)))


@pytest.mark.parametrize("scale", [Classes("abc"), Classes(range(300)), ColourScale(0, 3)], ids=["3", "300", "numbers"])
def test_each_pixel_has_the_colour_of_the_tile_under_it(scale):
    rng, side = np.random.default_rng(0), 226
    coords = rng.permutation([(13 + side * x, 70 + side * y) for x in range(7) for y in range(5)])[:26]
    values = rng.integers(0, 3, len(coords)) * (140.0 if scale == Classes(range(300)) else 1.0)
    colours = scale.colours[values.astype(int)] if isinstance(scale, Classes) else scale_colours(values / 3)
    values[::7] = np.nan
    grid = ClassGrid.of(coords, np.arange(len(coords)), side, side)
    for tile in MAP_TILES:
        (x, y), expected = pixel_centres(tile), np.zeros((SIDE, SIDE, 4))
        for (left, top), value, colour in zip(coords, values, colours, strict=True):
            if not np.isnan(value):
                expected[(x > left) & (x <= left + side) & (y > top) & (y <= top + side)] = *colour, 255
        drawn = decoded(TileOverlay("", "", "", grid, values, scale).png(tile))
        assert expected.any() and np.abs(drawn - expected).max() <= 2
    assert [tile_at(grid, x + 1, y + side - 1) for x, y in coords] == list(range(len(coords)))
    assert tile_at(grid, 5, 5) is tile_at(grid, 1e6, -1e6) is None


@pytest.mark.parametrize(("frame", "origin"), [("auto", (100, 40)), ("slide", (0, 0))])
def test_outlines_are_drawn_where_their_polygons_are(tmp_path, frame, origin):
    rings = [[200, 100], [90_000, 30_000], [900, 700], [200, 100]], ring(1100, 550, 1300, 650)
    files = SlideFiles(write(tmp_path / "a.geojson", feature(*rings, name="Tumor")), (".geojson",), "annotation")
    record = {"slide_id": "a", "path": None, "mpp_source": "", "bounds": [100, 40, 99_000, 99_000]}
    overlay = AnnotationFolder(files, frame).overlay(record)
    polygon = shapely.Polygon(np.add(rings[0], origin), [np.add(rings[1], origin)])
    for tile in MAP_TILES:
        alpha, (x, y) = decoded(overlay.png(tile))[::3, ::3, 3], (each[::3, ::3] for each in pixel_centres(tile))
        distance = shapely.distance(polygon.boundary, shapely.points(x, y)) / tile.downsample
        assert ((alpha > 0) == shapely.contains_xy(polygon, x, y))[distance > 2.5].all()
        assert (alpha[distance < 0.3] == 255).all() and (alpha[distance > 2.5] < 64).all() and alpha.any()
    assert [overlay.names_at(*np.add(point, origin)) for point in ((1000, 600), (1200, 600))] == ["Tumor", "none"]


def test_a_class_of_annotations_has_one_colour_on_all_slides(tmp_path):
    for slide_id, names in {"a": ["Tumor"], "b": ["Tumor", *map(str, range(9))]}.items():
        write(tmp_path / f"{slide_id}.geojson", [feature(ring(0, 0, 9, 9), name=name) for name in names])
    folder = AnnotationFolder(SlideFiles(tmp_path, (".geojson",), "annotation"), "slide")
    records = ({"slide_id": slide_id, "path": None, "mpp_source": "", "bounds": None} for slide_id in "ab")
    first, second = (
        dict(zip(each.names, map(tuple, each.colours), strict=True)) for each in map(folder.overlay, records)
    )
    assert first["Tumor"] == second["Tumor"] and len(set(second.values())) == 10


@pytest.mark.parametrize("factors", [(1,), (1, 3)])
def test_the_pixels_are_openslides_at_every_zoom_whatever_the_levels(tmp_path, scene, factors):
    pixels = np.tile(scene, (1, 3, 1))[:, :4500]
    write_tiff(path := tmp_path / "wide.tiff", pixels, factors=factors)
    whole = Image.new("RGB", (8192, 8192), "white")
    whole.paste(openslide.OpenSlide(path).read_region((0, 0), 0, (4500, 1300)).convert("RGB"))
    pyramid = Pyramid(ts.open_slide(path), LruCache(1 << 20, len), "wide")
    for tile in (MapTile(0, 4, 1), MapTile(-1, 1, 0), MapTile(-2, 1, 0), MapTile(-3, 1, 0), MapTile(-4, 0, 0)):
        expected = np.asarray(whole.resize((SIDE, SIDE), Image.Resampling.BOX, tile.box)).astype(int)
        drawn = decoded(pyramid.jpeg(tile, Event()), "RGB")
        errors = [np.abs(np.roll(drawn, shift, (0, 1)) - expected).mean() for shift in ((0, 0), (0, 1), (1, 0))]
        assert errors[0] < 5 and errors[0] == min(errors)
    (cancelled := Event()).set()
    with pytest.raises(CancelledError):
        Pyramid(pyramid.slide, LruCache(0), "wide").jpeg(MapTile(-4, 0, 0), cancelled)


def test_requests_at_the_same_time_read_each_part_of_the_overview_once(tmp_path, scene, monkeypatch):
    slide = ts.open_slide(write_tiff(tmp_path / "wide.tiff", np.tile(scene[:256], (1, 3, 1))[:, :4500]))
    pyramid, read, reads = Pyramid(slide, LruCache(1 << 24, len), "wide"), slide.read_level, []
    monkeypatch.setattr(slide, "read_level", lambda *box, **options: reads.append(box) or read(*box, **options))
    with ThreadPoolExecutor() as threads:
        list(threads.map(pyramid.jpeg, [MapTile(-4, 0, 0), MapTile(-3, 0, 0), MapTile(-3, 1, 0)], [Event()] * 3))
    assert sorted(left for _, left, *_ in reads) == [0, 2048, 4096]


def test_the_scale_bar_has_the_length_that_it_states():
    assert scale_bar(0, 0.25) == (80, "20 µm · 40x")
    assert scale_bar(-6, 0.5) == (156.25, "5 mm · 0.31x")
    assert scale_bar(2, 0.25) == (160, "10 µm · 160x")
    assert scale_bar(-1, None) == (100, "200 px")


def test_the_cache_forgets_what_was_not_used_lately():
    cache = LruCache(5, len)
    cache.put("a", b"12"), cache.put("b", b"34"), cache.get("a"), cache.put("c", b"56")
    assert [cache.get(key) for key in "abc"] == [b"12", None, b"56"]
