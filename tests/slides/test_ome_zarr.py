"""OME-Zarr, against the pixels that zarr was given to write."""

import json
import os
import shutil

import numcodecs
import numpy as np
import pytest
from zarr import codecs

import tilestream as ts
from tests.support.files import read_all, write_tiff
from tests.support.formats import assert_streams, assert_survives_threads_pickling_and_forking, errors
from tests.support.http_server import COUNTING_LATENCY, HttpServer
from tests.support.ome_zarr import edit_multiscale, omero, write_series, write_zarr
from tilestream.cohorts.slide_list import SlideSource, list_slides
from tilestream.runs.copies import fingerprints_of_file
from tilestream.runs.pixels import RunPixels
from tilestream.slides.fingerprint import Fingerprint
from tilestream.storage.urls import locate

SHARDS = {"c": 3, "y": 512, "x": 512}
LAYOUTS = {
    "blosc": {"axes": "tczyx", "compressors": numcodecs.Blosc()},
    "channels together": {"chunks": {"c": 3, "y": 100, "x": 300}, "compressors": numcodecs.Zlib(1)},
    "two channels a chunk": {"chunks": {"c": 2}, "compressors": numcodecs.LZ4()},
    "interleaved": {"axes": "yxc", "chunks": {"c": 3}, "compressors": None},
    "x before y": {"axes": "cxy"},
    "fortran order": {"chunks": {"c": 3}, "order": "F"},
    "0.5": {"version": 3, "compressors": [codecs.GzipCodec(level=1), codecs.Crc32cCodec()]},
    "0.5 transposed": {"version": 3, "chunks": {"c": 3}, "filters": [codecs.TransposeCodec(order=(1, 2, 0))]},
    "sharded": {"version": 3, "axes": "tczyx", "shards": SHARDS},
    "index first": {
        "version": 3,
        "chunks": SHARDS,
        "compressors": None,
        "serializer": codecs.ShardingCodec(chunk_shape=(1, 256, 256), index_location="start"),
    },
}


@pytest.fixture(scope="module")
def small(tissue):
    return tissue[:300, :400]


@pytest.fixture(scope="module")
def stores(tmp_path_factory, tissue):
    folder = tmp_path_factory.mktemp("stores")
    write_zarr(folder / "blosc.ome.zarr", tissue, compressors=numcodecs.Blosc())
    write_zarr(folder / "sharded.zarr", tissue, 3, shards=SHARDS)
    return folder


@pytest.fixture
def store(stores, tmp_path):
    return shutil.copytree(stores / "blosc.ome.zarr", tmp_path / "a.ome.zarr")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_written_pixels(tmp_path, tissue, layout):
    pixels = tissue[:300, :600]
    slide = ts.open_slide(path := write_zarr(tmp_path / "a.ome.zarr", pixels, **LAYOUTS[layout]))
    assert (slide.id, slide.format, slide.mpp, slide.notes) == ("a", "ome-zarr", 0.5, [])
    assert [level.downsample for level in slide.levels] == [1, 4]
    assert np.array_equal(read_all(path), pixels) and np.array_equal(read_all(path, level=1), pixels[::4, ::4])


def test_a_store_streams_and_survives_threads_pickling_and_forking(stores, tissue, device):
    assert_streams(stores / "sharded.zarr", tissue, device)
    assert_survives_threads_pickling_and_forking(ts.open_slide(stores / "sharded.zarr"), tissue)


def test_grey_is_read_and_so_is_the_first_of_several_planes(tmp_path, small):
    grey = write_zarr(tmp_path / "a.zarr", small[..., 1], axes="yx")
    assert np.array_equal(read_all(grey), small[..., [1, 1, 1]])
    planes = write_zarr(tmp_path / "b.zarr", small[..., :2], chunks={"c": 2})
    edit_multiscale(planes, lambda image: image["axes"][0].update(name="z", type="space"))
    assert np.array_equal(read_all(planes), small[..., [0, 0, 0]])
    assert ts.open_slide(planes).notes == ["reading the first of 2 planes"]


@pytest.mark.parametrize(
    "channels",
    [[("Blue", "FFFFFF"), ("Green", "FFFFFF"), ("Red", "FFFFFF")], [("0", "0000FF"), ("1", "00FF00"), ("2", "FF0000")]],
)
def test_the_order_of_the_colours_comes_from_omero(tmp_path, small, channels):
    path = write_zarr(tmp_path / "a.zarr", small[..., ::-1], axes="yxc", chunks={"c": 3}, extra=omero(*channels))
    assert np.array_equal(read_all(path), small)


@pytest.mark.parametrize(
    ("scale", "unit", "expected"),
    [(250, "nanometer", 0.25), (0.0005, "millimeter", 0.5), (0.5, "µm", 0.5), (0.5, "parsec", None), (0, "", None)],
)
def test_units(tmp_path, small, scale, unit, expected):
    slide = ts.open_slide(write_zarr(tmp_path / "a.zarr", small, mpp=scale, unit=unit))
    assert slide.mpp == pytest.approx(expected) and slide.levels[1].downsample == 4


def test_transformations(store):
    def levels(change):
        slide = ts.open_slide(edit_multiscale(store, change))
        return slide.mpp, [level.downsample for level in slide.levels], slide.notes

    def of_level_1(scale, shift):
        steps = [{"type": "scale", "scale": [1, scale, scale]}, {"type": "translation", "translation": [0, 0, shift]}]
        return lambda image: image["datasets"][1].update(coordinateTransformations=steps)

    whole = [{"type": "scale", "scale": [1, 0.5, 0.5]}, {"type": "translation", "translation": [0, 900, -70]}]
    assert levels(lambda image: image.update(coordinateTransformations=whole)) == (0.25, [1, 4], [])
    assert levels(of_level_1(2, 0.75)) == (0.25, [1, 4], [])
    assert levels(of_level_1(1, 0)) == (0.25, [1, 4], [])  # The stated factor of 2 is wrong.
    assert levels(of_level_1(2, 40)) == (0.25, [1], ["1 of its levels are not read, because they do not match level 0"])


@pytest.mark.parametrize("version", [2, 3])
def test_the_series_of_bioformats2raw_are_scenes_but_never_its_photographs(tmp_path, tissue, small, version):
    photograph = tissue[:256, :512]
    images = [("label image", photograph, 0), ("a.czi #1", small[:200], 0.5), ("a.czi #2", small, 0.5)]
    path = write_series(tmp_path / "a", [*images, ("macro image", photograph, 0.5), ("", photograph, 20)], version)
    assert errors(tmp_path) == errors(path) == {"a": None, "a.scene-2": None}
    assert np.array_equal(read_all(path), small) and np.array_equal(read_all(path, scene=2), small[:200])
    assert ts.open_slide(path).notes[1].count("512 x 256 px") == 3
    with pytest.raises(ts.SlideError, match="no scene 3"):
        ts.open_slide(path, scene=3)


def test_an_unnamed_series_that_may_be_a_label_is_not_read(tmp_path, small):
    path = write_series(tmp_path / "a.zarr", [("", small[:150], 0), ("", small[:200], 0.5)], has_xml=False)
    found = errors(path)
    assert found["a"] is None and "photograph of the label" in found["a.scene-2"]
    assert ts.open_slide(path).height == 200


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda pixels: pixels.astype(np.uint16), {}, "uint16 samples"),
        (lambda pixels: pixels[..., :2], {}, "2 separate channels"),
        (lambda pixels: pixels // 4, {}, "dark background"),
        (None, {"extra": omero(("DAPI", "0000FF"), ("FITC", "00FF00"), ("Cy3", "FF0000"))}, "fluorescence"),
        (None, {"extra": {"plate": {}}}, "plate"),
        (None, {"extra": {"image-label": {}}}, "segmentation"),
        (None, {"name": "label image", "mpp": 0}, "only a label"),
        (None, {"mpp": -0.5}, "mirrors"),
        (None, {"compressors": numcodecs.BZ2()}, "codec bz2"),
        (None, {"filters": [numcodecs.Delta("u1")]}, "filter delta"),
    ],
)
def test_what_is_not_a_brightfield_slide_is_refused_by_name(tmp_path, small, change, options, cause):
    pixels = small[:64, :64]
    with pytest.raises(ts.SlideError, match=cause):
        ts.open_slide(write_zarr(tmp_path / "a.zarr", change(pixels) if change else pixels, **options))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image: image.update(version="0.3"), "0.3 is not supported"),
        (lambda image: image["axes"][0].update(name="z", type="space"), "3 grey planes"),
        (lambda image: image["axes"][0].update(name="angle", type=None), "axes angle, y, x"),
        (lambda image: image["axes"].pop(), "damaged .*2 axes"),
        (lambda image: image.pop("datasets"), "damaged .*datasets"),
        (lambda image: image.update(coordinateTransformations=[{"type": "affine"}]), "affine"),
        (lambda image: image["datasets"][1].update(path="../a.ome.zarr/1"), "within the store"),
        (lambda image: image["datasets"][1].update(path="7"), "array 7 is missing"),
    ],
)
def test_ambiguous_or_damaged_metadata_is_refused(store, change, cause):
    with pytest.raises(ts.SlideError, match=cause):
        ts.open_slide(edit_multiscale(store, change))


@pytest.mark.parametrize("options", [{}, {"fill_value": 240}, {"version": 3, "shards": SHARDS}])
def test_chunks_that_were_never_written_are_background(tmp_path, tissue, options):
    pixels = tissue.copy()
    pixels[:, 256:] = options.get("fill_value", 0)
    path = write_zarr(tmp_path / "a.zarr", pixels, **options)
    assert not any((path / "0" / name).exists() for name in ("0.0.1", "c/0/0/1"))
    found = read_all(path)
    assert np.array_equal(found[:, :256], tissue[:, :256]) and (found[:, 256:] == options.get("fill_value", 255)).all()
    coords = np.concatenate([batch.coords for batch in ts.TileStream(path, device="cpu")])
    assert len(coords) and not coords[:, 0].any()


@pytest.mark.parametrize("damage", ["truncated", "empty", "one colour", "all colours"])
def test_a_damaged_or_lost_chunk_is_reported(store, tissue, damage):
    files = [store / "0" / f"{channel}.1.1" for channel in range(3)]
    if damage in ("truncated", "empty"):
        os.truncate(files[0], 5000 * (damage == "truncated"))
    for file in {"one colour": files[:1], "all colours": files}.get(damage, ()):
        file.unlink()
    slide = ts.open_slide(store)
    assert np.array_equal(slide.read(0, 0, 1000, 256), tissue[:256])
    with pytest.raises(ts.SlideError, match=r"\(256, 256\) of level 0 is damaged"):
        slide.read(0, 0, 600, 600)


def test_an_unfinished_or_removed_store_is_not_taken_for_an_empty_slide(store, stores, tmp_path):
    slide = ts.open_slide(store)
    for file in (store / "1").glob("[0-9]*"):
        file.unlink()
    with pytest.raises(ts.SlideError, match="smallest level has no chunks"):
        ts.open_slide(store)
    shutil.rmtree(store)
    with pytest.raises(ts.SlideError, match="changed while"):
        slide.read(0, 0, 8, 8)
    os.truncate(shutil.copytree(stores / "sharded.zarr", store) / "0/c/0/0/0", 9000)
    with pytest.raises(ts.SlideError, match="shard 0/c/0/0/0 is truncated"):
        read_all(store)


def test_the_fingerprint_follows_the_content_and_lists_no_folder(store, stores, tissue, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("scandir", "listdir"):
            patch.delattr(os, name)
        original = Fingerprint.of(store).content
    assert original == Fingerprint.of(stores / "blosc.ome.zarr").content
    edited = tissue.copy()
    edited[-20:, -20:] = 255
    found = {original, Fingerprint.of(write_zarr(store, edited, compressors=numcodecs.Blosc())).content}
    edit_multiscale(store, lambda image: image["axes"][1].update(unit="nanometer"))
    found.add(Fingerprint.of(store).content)
    (store / ".zattrs").write_text("{")
    assert len(found | {Fingerprint.of(store).content}) == 4


@pytest.mark.parametrize("name", ["blosc.ome.zarr", "sharded.zarr"])
def test_a_store_is_read_by_a_signed_url_despite_failed_requests(stores, tissue, name):
    with HttpServer(stores, signature="private-signature", latency=COUNTING_LATENCY, retry_after=0) as server:
        with server.counted() as log:
            slide = ts.open_slide(url := server.url(name))
        assert log.round_trips <= 4 and slide.id == name.partition(".")[0] and "private" not in str(slide.path)
        server.latency = 0
        assert Fingerprint.of(locate(url)).content == Fingerprint.of(stores / name).content
        server.failure_rate = 0.05
        assert_streams(url, tissue)
        server.failure_rate, server.fault = 0, lambda request: 403 if "/0/" in request.path else None
        with pytest.raises(ts.SlideError, match="no access") as refused:
            slide.read(0, 0, 8, 8)
        assert "private" not in str(refused.value)


@pytest.mark.parametrize("by_url", [False, True])
def test_a_run_keeps_an_unchanged_store_and_notices_a_rewritten_one(store, tissue, tmp_path, by_url):
    with HttpServer(tmp_path) as server:

        def embed():
            slides = server.url(store.name) if by_url else tmp_path
            return ts.embed(slides, tmp_path / "run", "tilestream.demo.encoder:small", workers=0, device="cpu")

        run = embed()
        first = run.record_path("a").read_bytes()
        assert run.slides.status.tolist() == embed().slides.status.tolist() == ["done"]
        assert run.record_path("a").read_bytes() == first and run.record("a")["decoder"] == "cpu-blosc"
        assert RunPixels(run).source("a").path.name == store.name
        (source,) = list_slides(run.record("a")["path"])
        assert fingerprints_of_file(source) == fingerprints_of_file(SlideSource(store)) != set()
        write_zarr(store, tissue[::-1], compressors=numcodecs.Blosc())
        assert "its file has changed" in embed().record("a")["last_failure"]


def test_only_ome_zarr_is_a_slide_and_a_converted_copy_keeps_its_id(store, tmp_path, small):
    (tmp_path / "features.zarr").mkdir()
    (tmp_path / "features.zarr" / "zarr.json").write_text(json.dumps({"attributes": {"note": "multiscales"}}))
    assert errors(tmp_path) == {"a": None}
    with pytest.raises(ts.SlideError, match="not OME-Zarr"):
        ts.open_slide(tmp_path / "features.zarr")
    with pytest.raises(ts.SlideError, match="OpenSlide does not read OME-Zarr"):
        ts.open_slide(store, reader="openslide")
    write_tiff(tmp_path / "a.ome.tif", small)
    found = errors(tmp_path)
    assert found.pop("a") is None and "is read instead" in found.pop("a.ome.zarr") and not found


def test_a_series_that_cannot_be_read_does_not_make_two_stores_look_alike(tmp_path, small):
    """The macro image of a Zeiss scanner has 16-bit samples."""
    macro = ("macro image", small[:40, :40].astype(np.uint16), None)
    paths = [write_series(tmp_path / f"{n}.zarr", [("", small[n : n + 64, :64], 0.5), macro]) for n in range(2)]
    assert np.array_equal(read_all(paths[0]), small[:64, :64])
    assert Fingerprint.of(paths[0]).content != Fingerprint.of(paths[1]).content


@pytest.mark.parametrize("dtype", [">u1", "<u1"])
def test_bytes_may_state_a_byte_order(tmp_path, small, dtype):
    path = write_zarr(tmp_path / "a.zarr", small)
    for file in path.glob("*/.zarray"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": dtype}))
    assert np.array_equal(read_all(path), small)


def test_an_unfinished_store_with_a_white_fill_value_is_not_taken_for_an_empty_slide(tmp_path, small):
    path = write_zarr(tmp_path / "a.zarr", small, fill_value=255)
    for file in (path / "1").glob("[0-9]*"):
        file.unlink()
    with pytest.raises(ts.SlideError, match="smallest level has no chunks"):
        ts.open_slide(path)
