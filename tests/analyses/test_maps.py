"""`tile_map`, against Shapely's union of the tiles and against the pixels of its pictures."""

import io
import json
import time

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from scipy import ndimage

import tilestream as ts
from tests.support.runs import feature_run
from tilestream.analyses.common.figures import palette
from tilestream.analyses.common.maps.legend import draw_legend
from tilestream.analyses.common.maps.scales import Classes, ColourScale
from tilestream.analyses.common.maps.tile_map import ClassGrid
from tilestream.runs.run import NO_LEVEL0
from tilestream.runs.store import chunk_path


def square_run(folder, across, step=256, **record):
    """One slide, `s`, with tiles of 256 px in rows of `across`."""
    run = feature_run(folder / "run", {"s": np.zeros((across**2, 1))})
    np.rint(run.coords("s") / 256 * step).astype(np.int64).tofile(chunk_path(run.store_path("s"), "coords"))
    run.record_path("s").write_text(json.dumps(run.record("s") | record))
    return run


def exported(tile_map, folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    features = json.loads(tile_map.save(folder / "s.geojson").read_text(), parse_constant=refuse)["features"]
    return [(shapely.geometry.shape(each["geometry"]), each["properties"]) for each in features]


def by_class(tile_map, folder):
    found = {}
    for polygon, properties in exported(tile_map, folder):
        assert polygon.is_valid and polygon.geom_type == "Polygon" and properties["objectType"] == "annotation"
        found.setdefault(properties["classification"]["name"], []).append(polygon)
    return found


def union(coords, side=256):
    return shapely.union_all(shapely.box(*coords.T, *(coords + side).T))


@pytest.mark.parametrize("seed", range(4))
def test_each_connected_area_of_a_class_is_one_valid_polygon(tmp_path, seed):
    run = square_run(tmp_path, 20)
    values = np.random.default_rng(seed).choice(np.array(["a", "b", None]), 400, p=(0.62, 0.25, 0.13))
    found = by_class(ts.tile_map(run, "s", values), tmp_path)
    assert found.keys() == {"a", "b"} and any(each.interiors for each in found["a"])
    for name, polygons in found.items():
        assert len(polygons) == ndimage.label((values == name).reshape(20, 20))[1]
        assert shapely.MultiPolygon(polygons).equals(union(run.coords("s")[values == name]))


@pytest.mark.parametrize(("step", "side"), [(128, 256), (64, 256), (192, 256), (256.4, 256.4), (127.7, 255.4)])
def test_overlapping_and_rounded_tiles_are_divided_without_gaps(tmp_path, step, side):
    run = square_run(tmp_path, 12, step, tile_side=side)
    coords, values = run.coords("s"), np.random.default_rng(0).integers(0, 3, 144)
    found = {
        name: shapely.MultiPolygon(each) for name, each in by_class(ts.tile_map(run, "s", values), tmp_path).items()
    }
    whole = (coords.max() + side) ** 2
    assert sum(each.area for each in found.values()) == pytest.approx(whole)
    assert shapely.union_all(list(found.values())).area == pytest.approx(whole)
    for name, area in found.items():
        for offset in (-0.45 * step, 0, 0.45 * step):
            assert shapely.contains_xy(area, coords + side / 2 + offset).tolist() == (values == int(name)).tolist()
    assert len(by_class(ts.tile_map(run, "s", ["all"] * 144), tmp_path)["all"]) == 1


def test_tiles_on_no_grid_are_covered_within_bounded_memory():
    coords = np.random.default_rng(0).integers(0, (50_000, 2000), (3000, 2))
    grid = ClassGrid.of(coords, np.zeros(3000, int), 256, 256)
    polygons, expected = grid.polygons()[0], union(coords)
    assert max(grid.cells.shape) < 5010 and shapely.is_valid(polygons).all()
    assert shapely.union_all(polygons).symmetric_difference(expected).area < 0.03 * expected.area


def test_a_hundred_thousand_tiles_take_seconds(tmp_path):
    run = square_run(tmp_path, 317)
    values = np.digitize(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(317, 317)), 1), (-0.1, 0.1))
    started = time.process_time()
    ts.tile_map(run, "s", values.ravel()).save(tmp_path / "s.geojson")
    assert time.process_time() - started < 5
    features = json.loads((tmp_path / "s.geojson").read_text())["features"]
    assert len(features) == sum(ndimage.label(values == each)[1] for each in range(3))


def test_names_stay_text_and_qupath_reads_the_scanned_area_back(tmp_path):
    run = square_run(tmp_path, 3, bounds=[100, 50, 600, 700])
    names = ['a "b" \\', "01", "1", "nan", "100%s", "$x_$", "<b>µ癌</b>", "two\nlines", "x" * 300]
    tile_map = ts.tile_map(run, "s", names, name="y" * 300)
    found = by_class(tile_map, tmp_path / "qupath")
    assert [found[name][0].bounds[:2] for name in names] == [(x - 100, y - 50) for x, y in run.coords("s")]
    assert run.select(annotations=tmp_path / "qupath", classes="01").coords("s").tolist() == [[256, 0]]
    assert Image.open(io.BytesIO(tile_map._repr_jpeg_())).width == 1200


def test_numbers_are_exported_as_tiles_without_the_missing_ones(tmp_path):
    run, name = square_run(tmp_path, 2, bounds=[100, 50, 400, 400]), '5% "of" %d'
    tiles = exported(ts.tile_map(run, "s", [-2.5, np.nan, np.inf, 1e-7], name=name), tmp_path)
    assert [shape.bounds for shape, _ in tiles] == [(-100, -50, 156, 206), (156, 206, 412, 462)]
    assert [each["measurements"] for _, each in tiles] == [{name: -2.5}, {name: 1e-7}]
    assert [each["color"] for _, each in tiles] == [[40, 60, 150], [175, 0, 35]]
    for nothing in ([np.nan] * 4, [None] * 4):
        tile_map = ts.tile_map(run, "s", nothing)
        assert exported(tile_map, tmp_path) == [] and tile_map.overlay().min() == 255 and tile_map.picture().size


def test_pictures_show_each_tile_in_the_colour_of_the_legend(tmp_path):
    run = square_run(tmp_path, 2)

    def colours(values, **options):
        picture = np.array(Image.open(ts.tile_map(run, "s", values, **options).save(tmp_path / "new/s.png")), float)
        return (picture[[250, 250, 750, 750], [350, 850, 350, 850]] - 0.35 * 255) / 0.65

    white, blue, yellow, red = (255, 255, 255), (40, 60, 150), (255, 250, 195), (175, 0, 35)
    np.testing.assert_allclose(colours([0.0, 5, np.nan, 1], limits=(0, 2)), [blue, red, white, yellow], atol=3)
    np.testing.assert_allclose(colours([7.0] * 4), [yellow] * 4, atol=3)
    expected = [palette(3)[2], palette(3)[0], white, palette(3)[2]]
    np.testing.assert_allclose(colours(["c", "z", None, "c"], classes=["z", "b", "c"]), expected, atol=2)
    swatch = draw_legend(Classes(["z", "b", "c"]))[35, 35]
    np.testing.assert_allclose(swatch, 0.65 * palette(3)[0] + 0.35 * 170, atol=1)
    assert ColourScale(1000.25, 1000.75).labels == ("1000", "1001")


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (np.array([True] * 4), ["False", "True"]),
        (np.array([[10], [9], [10], [9]]), ["9", "10"]),
        ([1, None, 2, 1], ["1", "2"]),
        ([1, np.nan, 2, 1], ["1", "2"]),
        ([1, np.nan, 2.5, 1], None),
        (pd.array([1, None, 2, 1], "Int64"), ["1", "2"]),
        (pd.Categorical(["b"] * 4, ["b", "a"]), ["b", "a"]),
        (torch.tensor([3, 1, 1, 1]), ["1", "3"]),
        (torch.ones(4, dtype=torch.bfloat16, requires_grad=True), None),
        (np.ones(4, np.float16), None),
    ],
)
def test_the_type_of_the_values_decides_between_classes_and_numbers(tmp_path, values, names):
    assert getattr(ts.tile_map(square_run(tmp_path, 2), "s", values).scale, "names", None) == names


def test_a_list_may_hold_none_or_scalar_tensors(tmp_path):
    run = square_run(tmp_path, 2)
    assert ts.tile_map(run, "s", [0.5, None, 1, 3]).scale == ColourScale(0.5, 3)
    assert ts.tile_map(run, "s", list(torch.tensor([0.5, 1, 2, 4]))).scale == ColourScale(0.5, 4)
    many = np.array([None, *range(120)], object)
    assert ts.tile_map(square_run(tmp_path / "many", 11), "s", many).scale == ColourScale(0, 119)


def test_bad_input_is_named(tmp_path):
    run = square_run(tmp_path, 2, mpp_source=NO_LEVEL0)
    for values, options, message in (
        ([1, 2], {}, r"s has 4 tiles, but the values have the shape \[2\]"),
        (np.ones((4, 2)), {}, r"the shape \[4, 2\]"),
        ("focsu", {}, "focsu has no value for each tile"),
        (list("abcd"), {"classes": list("abc")}, "the value 'd'; add it to `classes`"),
        (list("abcd"), {"limits": (0, 1)}, "`limits` is for numbers"),
        (np.ones(4), {"limits": (1, 0)}, "a lower and a higher number"),
        (np.ones(4), {"column": "score"}, "`column` chooses among the values of a result"),
    ):
        with pytest.raises(ts.InputError, match=message):
            ts.tile_map(run, "s", values, **options)
    with pytest.raises(ts.InputError, match=r"end the name in \.png"):
        ts.tile_map(run, "s", np.ones(4)).save(tmp_path / "s.svg")
    with pytest.raises(ts.SlideError, match="positions of its tiles on the slide are unknown"):
        ts.tile_map(run, "s", np.ones(4)).save(tmp_path / "s.geojson")


def test_stored_values_are_found_for_the_tiles_of_a_view(synthetic, tmp_path):
    run, view = synthetic.run, synthetic.run.select(annotations=synthetic.annotations)
    rows = view.selection("demo-1")[0]
    np.testing.assert_array_equal(ts.tile_map(view, "demo-1", "focus").values, run.focus("demo-1")[rows])

    clusters = ts.cluster(view.path, annotations=synthetic.annotations, k=3, umap=0, maps=0, out=tmp_path / "clusters")
    with np.load(clusters.path / "tiles/demo-1.npz") as stored:
        drawn = ts.tile_map(run, "demo-1", clusters)
        assert drawn.coords.tolist() == stored["coords"].tolist() and drawn.values.tolist() == list(stored["clusters"])
        assert drawn.scale.names == ["0", "1", "2"] and "without a value" in drawn.caption[1]
        posteriors = ts.tile_map(view, "demo-1", clusters.path, column="cluster_2").values
        np.testing.assert_array_equal(posteriors, stored["posteriors"][:, 2])
    with pytest.raises(ts.InputError, match="give `column` one of cluster, cluster_0"):
        ts.tile_map(run, "demo-1", clusters, column="score")

    tumour = ts.filter(run, annotations=synthetic.annotations, table=synthetic.table, out=tmp_path / "filter")
    kept = run.select(keep=tumour.path).coords("demo-1")
    scores = ts.tile_map(run, "demo-1", tumour)
    assert scores.coords[scores.values >= 0.5].tolist() == kept.tolist()
    polygons = by_class(ts.tile_map(run, "demo-1", tumour, column="keep"), tmp_path)["kept"]
    assert shapely.MultiPolygon(polygons).equals(union(kept, 128))
