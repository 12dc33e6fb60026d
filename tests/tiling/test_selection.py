"""Masks, annotations and keep lists, on slides and on finished runs."""

import io
import json
import shutil

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import assume, given, strategies as st
from PIL import Image

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import collect, leica_description, write_tiff
from tests.support.outlines import feature, ring, write
from tilestream.demo.slides import write_slide
from tilestream.tiling.regions.annotations import read_annotations
from tilestream.tiling.regions.regions import RegionSelector, SlideTiles
from tilestream.tiling.regions.slide_files import SlideFiles
from tilestream.tiling.settings import RegionSettings

GRID = np.array([(x, y) for y in range(0, 1000, 100) for x in range(0, 1000, 100)])


def cells(left, top, right, bottom, side=100):
    return {(x, y) for x in range(left, right, side) for y in range(top, bottom, side)}


def as_set(coords):
    return set(map(tuple, np.asarray(coords).tolist()))


@pytest.fixture
def pick(tmp_path):
    """Selects from a 10 x 10 grid of 100 px tiles."""

    def run(content, name="a.geojson", role="annotations", bounds=None, **options):
        regions = RegionSelector(RegionSettings(**{role: write(tmp_path / role / name, content)}, **options))
        run.tiles = SlideTiles("a", GRID, 100, (1000, 1000), bounds)
        kept = regions.in_mask(run.tiles) & regions.restrict(run.tiles)
        run.notes = "; ".join(run.tiles.notes)
        return as_set(GRID[kept])

    return run


def test_holes_islands_and_parts_all_count(pick):
    parts = [ring(0, 0, 700, 700), ring(100, 100, 600, 600)], [ring(300, 300, 400, 400)], [ring(800, 800, 1000, 1000)]
    expected = (cells(0, 0, 700, 700) - cells(100, 100, 600, 600)) | {(300, 300)} | cells(800, 800, 1000, 1000)
    assert pick(feature(*parts, kind="MultiPolygon")) == expected


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), min_size=3, max_size=3, unique=True))
def test_a_tile_counts_when_its_centre_is_inside(tmp_path_factory, corners):
    assume(shapely.Polygon(corners).area)
    corners = np.add(corners, (0.1234, 0.5678))
    folder = write(tmp_path_factory.getbasetemp() / "triangle" / "a.json", feature(corners.tolist()))
    edges, offsets = np.roll(corners, -1, axis=0) - corners, (GRID + 50)[:, None] - corners
    sides = edges[:, 0] * offsets[..., 1] - edges[:, 1] * offsets[..., 0]
    kept = RegionSelector(RegionSettings(annotations=folder)).restrict(SlideTiles("a", GRID, 100, None, None))
    np.testing.assert_array_equal(kept, (sides > 0).all(axis=1) | (sides < 0).all(axis=1))


SQUARE = feature(ring(0, 0, 200, 200), name="Tumor")


@pytest.mark.parametrize(
    "content",
    [
        SQUARE,
        [SQUARE | {"id": "PathAnnotationObject", "properties": {"classification": {"name": "Tumor", "colorRGB": -1}}}],
        {"type": "FeatureCollection", "features": [SQUARE, {"type": "Feature", "geometry": None, "properties": None}]},
        feature(ring(0, 0, 200, 200), classification={"names": ["Tumor", "Positive"]}),
        feature(ring(0, 0, 200, 200)[:-1], name="TUMOR: Positive"),
        feature([[*point, 0] for point in ring(0, 0, 200, 200)], classification="Tumor"),
        [SQUARE, feature(ring(500, 500, 600, 600), name="Tumor", objectType="cell")],
        json.dumps(SQUARE).encode("utf-8-sig"),
        json.dumps(SQUARE).encode("utf-16"),
    ],
)
def test_geojson_of_every_shape(pick, content):
    assert pick(content, classes="tumor") == cells(0, 0, 200, 200)


def test_a_bow_tie_keeps_both_lobes_and_is_reported(pick):
    found = pick(feature([[0, 0], [0, 0], [1000, 990], [1000, 0], [0, 990], [0, 0]]))
    assert {(0, 400), (900, 400)} <= found
    assert not {(400, 0), (400, 900)} & found
    assert "1 self-crossing polygons repaired (+495,000 px²)" in pick.notes


def test_classes_choose_and_exclude_and_what_is_left_is_reported(pick):
    content = [
        feature(ring(0, 0, 300, 300), name="Tumor"),
        feature(ring(200, 0, 500, 100), name="Stroma"),
        feature(ring(0, 200, 100, 300), name="Ignore*"),
        feature(ring(900, 900, 1000, 1000)),
        feature(ring(5000, 0, 5100, 100), name="Tumor"),
        feature(1, 2, kind="Point"),
    ]
    tumour = cells(0, 0, 300, 300) - {(0, 200)}
    assert pick(content) == tumour | cells(200, 0, 500, 100) | {(900, 900)}
    assert pick(content, classes="Tumor", exclude_classes="Stroma") == tumour - {(200, 0)}
    assert pick(content, classes=["Tumor", "Necrosis"]) == tumour
    for note in ("1 points or lines", "1 unclassified", "no class Necrosis", "1 of 2 polygons miss the tissue"):
        assert note in pick.notes
    with pytest.raises(ts.SlideError, match=r"unknown class Tumour \(it has Ignore\*, Stroma, Tumor"):
        pick(content, classes="Tumour")


def vertices(tag, points):
    return "".join(f'<{tag} Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(points))


def test_asap_groups_and_decimal_commas(pick):
    shapes = [
        ("Polygon", "grade 3", (0, 0, 300, 300)),
        ("Spline", "Exclusion", (0, 0, 100, 100)),
        ("PointSet", "grade 3", (0, 0, 900, 900)),
    ]
    body = "".join(
        f'<Annotation Type="{kind}" PartOfGroup="{group}"><Coordinates>{vertices("Coordinate", ring(*box)[:-1])}'
        "</Coordinates></Annotation>"
        for kind, group, box in shapes
    )
    groups = '<AnnotationGroups><Group Name="grade 3" PartOfGroup="Tumor"/></AnnotationGroups>'
    content = f"<ASAP_Annotations><Annotations>{body}</Annotations>{groups}</ASAP_Annotations>"
    assert pick(content, "a.XML", classes="Tumor", bounds=(100, 100, 900, 900)) == cells(0, 0, 300, 300) - {(0, 0)}


def test_imagescope_layers_negative_regions_and_ellipses(pick):
    def region(points, kind=0, negative=0):
        return (
            f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices("Vertex", points)}</Vertices></Region>'
        )

    holed = region(ring(0, 0, 500, 500), 1) + region(ring(100, 100, 400, 400), 0, 1) + region(ring(200, 200, 300, 300))
    round_ = region([(600, 600), (1000, 1000)], 2) + region([(0, 0), (900, 900)], 4)
    layers = (
        f'<Annotation Name="{name}"><Regions>{body}</Regions></Annotation>'
        for name, body in (("A", holed), ("B", round_))
    )
    content, corners = f"<Annotations>{''.join(layers)}</Annotations>", cells(600, 600, 1000, 1000, 300)
    assert pick(content, "a.xml", classes="A") == (cells(0, 0, 500, 500) - cells(100, 100, 400, 400)) | {(200, 200)}
    assert pick(content, "a.xml", classes="B") == cells(600, 600, 1000, 1000) - corners


@pytest.mark.parametrize(
    ("name", "areas", "classes"),
    [
        ("camelyon17-patient_004_node_4.xml", 3, {"Tumor"}),
        ("wsiprocess-CMU-1_segmentation.xml", 4, {"malignant", "benign"}),
        ("dicom_wsi-annotation.xml", 15, {"Fibroblast", "Necrosis", "ROI", "Stroma", "Tumor"}),
        ("dlup-qupath05.geojson", 3, set()),
        ("histoqc-holed.geojson", 1, set()),
        ("qupath-wand.json", 1, set()),
    ],
)
def test_real_annotation_files(real_data, name, areas, classes):
    found = read_annotations(path := real_data / "annotations" / name).areas
    assert (len(found), {name for area in found for name in area.classes}) == (areas, classes)
    if "holed" in name:
        assert found[0].shape.equals(shapely.from_geojson(path.read_text()))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("{", "a.json"),
        ("", "a.geojson"),
        ([{"x": 1}], "a.json"),
        ("<svg/>", "a.xml"),
        ("<a", "a.xml"),
        (feature([["x", 1]] * 3), "a.json"),
    ],
)
def test_a_bad_annotation_file_is_named(pick, content, name):
    with pytest.raises(ts.SlideError, match=f"{name}.*; export"):
        pick(content, name)


@pytest.mark.parametrize("name", ["a.svs.geojson", "A.GeoJSON", "a_annotations.json", "a.ndpi - 20x.geojson"])
def test_files_are_found_as_people_name_them(pick, name):
    assert pick(SQUARE, name) == cells(0, 0, 200, 200)


@pytest.mark.parametrize("kind", ["L", "1", "P", "RGB", "RGBA", "labels", "jpg", "pyramid"])
def test_mask_images_of_any_scale_and_type(pick, kind):
    mask, stream = np.zeros((250, 250), np.uint8), io.BytesIO()
    mask[50:100, 25:200] = 255
    if kind == "pyramid":
        tifffile.imwrite(stream, mask // 255, tile=(64, 64), compression="zlib")
    else:
        image = Image.fromarray(
            mask // 127 if kind == "labels" else np.dstack([0 * mask] * 3 + [mask]) if kind == "RGBA" else mask
        )
        (image.convert(kind) if kind in ("1", "P", "RGB") else image).save(stream, "JPEG" if kind == "jpg" else "PNG")
    name = {"jpg": "a.jpg", "pyramid": "a_mask.tif"}.get(kind, "a.png")
    assert pick(stream.getvalue(), name, "masks") == cells(100, 200, 800, 400)


def test_a_mask_image_fits_the_slide_or_its_scanned_area_or_is_refused(pick):
    Image.new("L", (40, 10), 255).save(stream := io.BytesIO(), "PNG")
    assert pick(stream.getvalue(), "a.png", "masks", bounds=(200, 100, 800, 200)) == cells(200, 100, 1000, 300)
    with pytest.raises(ts.SlideError, match="40 x 10 px, but the slide is 1000 x 1000"):
        pick(stream.getvalue(), "a.png", "masks")


def test_a_mask_replaces_the_tissue_and_annotations_restrict_it(tmp_path, slide_file):
    folder, everywhere = (
        write(tmp_path / "f" / "scene.geojson", feature(ring(0, 0, 1600, 512))),
        as_set(collect(slide_file)[1]),
    )
    top = cells(0, 0, 1536, 512, 256)
    assert as_set(collect(slide_file, masks=folder)[1]) == top > top & everywhere
    assert as_set(collect(slide_file, masks=folder, max_background=0.85)[1]) == top & everywhere
    _, coords, report = collect(slide_file, annotations=folder)
    assert as_set(coords) == top & everywhere
    assert report.tiles + report.unselected_tiles + report.background_tiles == 30


def test_qupaths_frame_is_the_scanned_area_in_both_directions(tmp_path, tissue):
    slide = write_tiff(tmp_path / "a.scn", tissue, description=leica_description())
    options = {"size": 100, "slide_mpp": 0.5}
    folder = write(tmp_path / "qupath" / "a.geojson", SQUARE)
    assert as_set(collect(slide, annotations=folder, **options)[1]) == cells(200, 100, 400, 300)
    assert "miss the tissue; check --frame" in collect(slide, annotations=folder, frame="slide", **options)[2].reason
    plain = write(tmp_path / "plain" / "a.geojson", feature(ring(200, 100, 400, 300))["geometry"])
    assert as_set(collect(slide, annotations=plain, **options)[1]) == cells(200, 100, 400, 300)
    tilestream("tile", slide, "--out", tmp_path / "run", "--size", 100, "--slide-mpp", 0.5)
    outline = shapely.from_geojson((tmp_path / "run/masks/a.geojson").read_text())
    np.testing.assert_allclose(outline.bounds, (0, 0, 1000, 700), atol=20)
    assert as_set(collect(slide, masks=tmp_path / "run/masks", **options)[1]) == cells(200, 100, 1200, 800)


def test_the_tissue_outline_is_valid_geojson_with_its_holes(tmp_path, scene):
    holed = scene.copy()
    holed[400:900, 550:1050] = scene[0, 0]
    tilestream("tile", write_slide(tmp_path / "a.svs", holed, 0.5), "--out", tmp_path / "run")
    (piece,) = json.loads((tmp_path / "run/masks/a.geojson").read_text())["features"]
    shape = shapely.geometry.shape(piece["geometry"])
    assert (shape.is_valid, len(shape.interiors), piece["properties"]["objectType"]) == (True, 1, "annotation")
    assert shape.area * 0.25e-6 == pytest.approx(ts.open_run(tmp_path / "run").slides.tissue_mm2[0], rel=0.02)


def test_a_finished_run_selects_what_the_stream_would(tmp_path, slide_file, tiny_weights):
    folder = write(tmp_path / "f" / "scene.geojson", feature(ring(500, 300, 1100, 900), name="Tumor"))
    (keep := tmp_path / "keep.csv").write_text(
        "Slide;X;Y;keep\nscene.svs;512;512;yes\nscene;768;512;1\nscene;512;256;0\nscene;3;3;1\n"
    )
    embed = "embed", slide_file, "--encoder", "test_resnet", "--weights", tiny_weights, "--stain", "vahadane", "--out"
    flags = "--annotations", folder, "--classes", "Tumor", "--keep", keep
    tilestream(*embed, tmp_path / "all")
    assert "1 of its 3 rows in keep.csv match no tile" in tilestream(*embed, tmp_path / "direct", *flags).err
    assert tilestream("select", tmp_path / "all", "--out", tmp_path / "selected", *flags).status == 0
    direct, view = (
        ts.open_run(tmp_path / "direct"),
        ts.open_run(tmp_path / "all").select(annotations=folder).select(keep=keep),
    )
    for run in (direct, view, ts.open_run(tmp_path / "selected")):
        assert run.coords("scene").tolist() == [[512, 512], [768, 512]]
        np.testing.assert_allclose(run.features("scene"), direct.features("scene"), rtol=5e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,x\na,1\n", "no 'y' column"),
        ("slide_id,x,y\na,1,2\na,1.5,2\n", "'x', row 3"),
        ("slide_id,x,y,keep\na,1,2,?\n", "'keep', row 2"),
    ],
)
def test_a_bad_keep_list_names_the_place(tmp_path, text, message):
    (tmp_path / "keep.csv").write_text(text)
    with pytest.raises(ts.InputError, match=f"keep.csv.*{message}"):
        RegionSelector(RegionSettings(keep=tmp_path / "keep.csv"))


def test_each_slide_reports_its_annotations_and_is_processed_again_when_they_change(tmp_path, slide_file):
    slides, folder = [shutil.copy(slide_file, tmp_path / f"{name}.svs") for name in "abcd"], tmp_path / "f"
    write(folder / "a.geojson", feature(ring(500, 500, 800, 800), name="Tumor"))
    write(folder / "b.geojson", feature(ring(500, 500, 800, 800), name="Stroma"))
    write(folder / "c.geojson", feature(ring(0, 0, 200, 200), name="Tumor"))
    command = "tile", *slides, "--out", tmp_path / "run", "--annotations", folder, "--classes", "Tumor"
    assert tilestream(*command).status == 1
    run = ts.open_run(tmp_path / "run")
    assert run.slides.status.tolist() == ["done", "empty", "empty", "failed"]
    for reason, words in zip(
        run.slides.reason, ["", "it has Stroma", "miss the tissue", "no annotation file"], strict=True
    ):
        assert words in reason
    write(folder / "a.geojson", feature(ring(500, 500, 1000, 800), name="Tumor"))
    assert "2 already in the run" in tilestream(*command).out
    assert len(run.coords("a")) == 2
    (folder / "a.geojson").unlink()
    assert "failed a: no annotation file" in tilestream(*command).err
    assert len(run.coords("a")) == 2
    assert "--classes tumor (now stroma)" in tilestream(*command[:-1], "Stroma").err


def test_an_ignored_area_is_cut_out_of_a_mask(pick):
    content = [feature(ring(0, 0, 200, 200), name="Tissue"), feature(ring(0, 0, 200, 100), name="Ignore*")]
    assert pick(content, role="masks") == cells(0, 100, 200, 200)


def test_select_does_not_replace_another_selection(tmp_path, slide_file):
    folder = write(tmp_path / "f" / "scene.geojson", feature(ring(500, 300, 1100, 900), name="Tumor"))
    tilestream("tile", slide_file, "--out", tmp_path / "run")
    command = "select", tmp_path / "run", "--out", tmp_path / "part", "--annotations", folder, "--classes"
    assert [tilestream(*command, name).status for name in ("Tumor", "Stroma", "tumor")] == [0, 2, 0]


def test_a_view_follows_a_reprocessed_slide_and_returns_new_arrays(tmp_path, scene):
    folder = write(tmp_path / "f" / "a.geojson", feature(ring(0, 0, 1600, 1300)))
    command = "tile", write_slide(tmp_path / "a.svs", scene, 0.5), "--out", tmp_path / "run"
    tilestream(*command)
    run = ts.open_run(tmp_path / "run")
    view = run.select(annotations=folder)
    view.coords("a")[:] = -1
    np.testing.assert_array_equal(view.coords("a"), run.coords("a"))
    write_slide(tmp_path / "a.svs", scene[:700], 0.5)
    tilestream(*command)
    np.testing.assert_array_equal(view.coords("a"), run.coords("a"))


def halo(**layers):
    def region(kind, points, negative=0, open_ended=0):
        corners = "".join(f'<V X="{x}" Y="{y}" />' for x, y in points)
        flags = f'Type="{kind}" HasEndcaps="{open_ended}" NegativeROA="{negative}"'
        return f"<Region {flags}><Vertices>{corners}</Vertices><Comments /></Region>"

    return "<Annotations>{}</Annotations>".format(
        "".join(
            f'<Annotation Name="{name}"><Regions>{"".join(region(*each) for each in regions)}</Regions></Annotation>'
            for name, regions in layers.items()
        )
    )


@pytest.mark.parametrize("name", ["a.xml", "a.annotations"])
def test_halo(pick, name):
    content = halo(
        Tumor=[("Polygon", ring(0, 0, 500, 500)), ("Rectangle", [(100, 400), (400, 100)], 1), ("Pin", [(950, 50)])],
        Stroma=[("Ellipse", [(600, 600), (1000, 1000)]), ("Polygon", ring(0, 600, 400, 1000)[:3], 0, 1)],
    )
    assert pick(content, name, classes="Tumor") == cells(0, 0, 500, 500) - cells(100, 100, 400, 400)
    in_circle = {(x, y) for x, y in as_set(GRID) if np.hypot(x - 750, y - 750) < 200}
    assert pick(content, name, classes="Stroma") == in_circle
    assert "2 points or lines" in pick.notes


@pytest.mark.parametrize("name", ["qupath-polyline.json", "qupath-multipoint.json"])
def test_real_files_of_only_points_or_lines_fail(real_data, name):
    with pytest.raises(ts.SlideError, match="has no polygon"):
        read_annotations(real_data / "annotations" / name)


def test_real_halo_file(real_data):
    rectangle, polygon = read_annotations(real_data / "awkward" / "halo.xml").areas
    assert (rectangle.classes, rectangle.shape.bounds, rectangle.shape.area) == (("Layer 1",), (1, 1, 10, 40), 351)
    assert (polygon.classes, polygon.shape.bounds) == (("Tumor",), (1, 2, 5, 30))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (halo(Tumor=[("Polygon", ring(0, 0, 500, 500))]).replace("<V ", "<Point "), "a.xml"),
        ('<Annotations><Annotation><Shape points="0,0 9,0 9,9"/></Annotation></Annotations>', "a.xml"),
        (halo(Tumor=[("Polygon", ring(0, 0, 500, 500), 1)]), "a.xml"),
        (feature(5, 5, kind="Point"), "a.geojson"),
    ],
)
def test_a_file_with_shapes_but_no_area_fails_the_slide(pick, content, name):
    with pytest.raises(ts.SlideError, match="has no polygon"):
        pick(content, name)


@pytest.mark.parametrize(
    ("content", "name"), [(halo(Tumor=[]), "a.xml"), ([], "a.geojson"), (feature(kind="MultiPolygon"), "a.geojson")]
)
def test_a_file_in_which_nothing_is_drawn_selects_nothing(pick, content, name):
    assert pick(content, name) == set()


def test_camelyon16s_normal_tissue_is_cut_out_of_its_tumour(pick):
    outlines = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}">{vertices("Coordinate", ring(*box))}</Annotation>'
        for group, box in [("_0", (0, 0, 500, 500)), ("_2", (100, 100, 400, 400))]
    )
    content = f"<ASAP_Annotations>{outlines}</ASAP_Annotations>"
    normal = cells(100, 100, 400, 400)
    assert pick(content, "a.xml") == pick(content, "a.xml", classes="_0") == cells(0, 0, 500, 500) - normal
    assert pick(content, "a.xml", classes="_2") == pick(content, "a.xml", classes="Exclusion") == normal
    assert pick(content, "a.xml", classes="_0,_2") == cells(0, 0, 500, 500)


def test_qupaths_export_goes_to_the_scene_that_it_names(tmp_path):
    path = tmp_path / "a.ome.tif"
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, shape in [("small: left", (64, 96)), ("large", (128, 128)), ("third", (48, 48))]:
            tiff.write(np.zeros((*shape, 3), np.uint8), photometric="rgb", tile=(16, 16), metadata={"Name": name})

    def selected(slide_id, slide_path=path):
        selector = RegionSelector(RegionSettings(annotations=tmp_path / "f"))
        return as_set(GRID[selector.restrict(SlideTiles(slide_id, GRID, 100, None, None, slide_path))])

    write(tmp_path / "f" / "a.ome.tif - small left.geojson", SQUARE)
    assert selected("a.scene-2") == cells(0, 0, 200, 200)
    with pytest.raises(ts.SlideError, match=r"for the scene 'large' .*files for 'small left'"):
        selected("a")
    write(tmp_path / "f" / "a.ome.tif - large.geojson", feature(ring(0, 0, 100, 100)))
    write(tmp_path / "f" / "a.scene-3.geojson", feature(ring(100, 0, 200, 100)))
    assert (selected("a"), selected("a.scene-2"), selected("a.scene-3")) == (
        {(0, 0)},
        cells(0, 0, 200, 200),
        {(100, 0)},
    )
    with pytest.raises(ts.SlideError, match=r"scenes cannot be read; rename .* to a\.geojson"):
        selected("a", tmp_path / "moved.ome.tif")


@pytest.mark.parametrize(("in_file", "slide_id"), [("Zoe\u0308", "Zoë"), ("Zoë", "Zoe\u0308")])
def test_files_and_rows_match_a_slide_in_either_unicode_form(tmp_path, in_file, slide_id):
    write(tmp_path / "outlines" / f"{in_file}.geojson", SQUARE)
    write(tmp_path / "keep.csv", f"slide_id,x,y\n{in_file},0,0\n{in_file},900,900\n")
    Image.new("L", (10, 10), 255).save(tmp_path / f"{in_file}_mask.png")
    paths = {"annotations": "outlines", "keep": "keep.csv", "masks": f"{in_file}_mask.png"}
    regions = RegionSelector(RegionSettings(**{name: tmp_path / path for name, path in paths.items()}))
    tiles = SlideTiles(slide_id, GRID, 100, (1000, 1000), None)
    assert as_set(GRID[regions.in_mask(tiles) & regions.restrict(tiles)]) == {(0, 0)}


def test_one_annotation_file_with_another_name_is_told_its_right_name(tmp_path):
    write(file := tmp_path / "outlines.geojson", feature(ring(0, 0, 200, 200)))
    with pytest.raises(ts.SlideError, match=r"is not named after this slide; rename it to a\.geojson"):
        SlideFiles(file, (".geojson",), "annotation").find("a")
