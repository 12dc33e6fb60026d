"""DICOM series and NDPI by URL, against OpenSlide on the same files, and the round trips of opening a slide."""

import json
import time
from dataclasses import replace

import numpy as np
import openslide
import pandas as pd
import pytest
import tifffile
from pydicom import Dataset, uid

import tilestream as ts
from tests.storage.test_remote import _server, s3  # noqa: F401
from tests.support.command import tilestream
from tests.support.dicom import frames_of, make_dual, write_idc_series, write_instance, write_series
from tests.support.files import collect, difference, openslide_region, read_all, reduced, tiles_of
from tests.support.formats import errors
from tests.support.http_server import COUNTING_LATENCY, HttpServer, Log, Request
from tests.support.ndpi import write_ndpi
from tests.support.runs import watch_for_redo
from tests.support.sparse import aperio_images, halving_images, write_sparse_ndpi, write_sparse_tiff
from tilestream.cohorts.slide_list import list_slides
from tilestream.slides.fingerprint import pixel_fingerprint
from tilestream.slides.formats import headers
from tilestream.slides.formats.dicom import reader as dicom_reader
from tilestream.slides.formats.table import scene_names
from tilestream.slides.formats.unsupported import DOWNLOAD
from tilestream.storage import urls
from tilestream.storage.urls import locate

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.* slides? failed")

SMALL = {"size": 128, "mpp": 1, "device": "cpu", "workers": 0, "quiet": True}


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path) as server:
        yield server


def urls_of(server, paths):
    return [server.url(path.relative_to(server.root)) for path in paths]


def only_slide(slides):
    (source,) = list_slides(slides)
    return source.open()


def assert_is_openslides(slide, path, finest=0):
    with openslide.OpenSlide(path) as reference, ts.open_slide(path) as local:
        assert (slide.levels, slide.properties) == (local.levels, local.properties | {"slide_id": slide.id})
        for level, size in list(enumerate(reference.level_dimensions))[finest:]:
            assert difference(slide.read(0, 0, *size, level), openslide_region(path, 0, 0, *size, level)) == 0
        assert pixel_fingerprint(slide) == pixel_fingerprint(local)


def round_trips(server, slide):
    server.latency = COUNTING_LATENCY
    with server.counted() as log:
        ts.open_slide(slide)
    server.latency = 0
    return log.round_trips


def test_a_list_of_signed_instances_is_one_slide(server, tissue, monkeypatch):
    monkeypatch.delattr(dicom_reader, "_walked_bounds")
    paths, server.signature = write_idc_series(server.root, tissue), "hunter2"
    slide = only_slide(urls_of(server, paths[::-1]))
    assert slide.id == paths[0].parent.name and "hunter2" not in str(slide.path)
    assert_is_openslides(slide, paths[1])
    assert round_trips(server, slide.path) <= 3


def test_a_run_reopens_every_level_of_a_series_and_notices_a_changed_one(server, scene):
    paths = write_idc_series(server.root, scene[:1024, :1024])
    run = ts.tile(urls_of(server, paths), server.root / "run", **SMALL)
    (record,) = run.records()
    assert difference(run.coords(record["slide_id"]), collect(paths[1], size=128, mpp=1)[1]) == 0
    assert_is_openslides(ts.open_slide(record["path"]), paths[1])
    write_instance(paths[2], reduced(scene[1024:0:-1, :1024], 2), mpp=1, series="1.1")
    (again,) = ts.tile(urls_of(server, paths), server.root / "run", **SMALL).records()
    assert "its file has changed" in again["last_failure"]


def test_a_series_keeps_its_id_in_a_run_when_it_is_downloaded(server, scene):
    paths = write_idc_series(server.root, scene[:512, :512], 0xABC, (1,))
    run = ts.tile(urls_of(server, paths), server.root / "run", **SMALL)
    (record,) = run.records()
    folder, is_redone = paths[0].parent, watch_for_redo(run, record["slide_id"])
    assert [source.id for source in list_slides(pd.DataFrame({"path": [str(folder)]}))] == [record["slide_id"]]
    folder = folder.rename(server.root / "downloads")
    assert [source.id for source in list_slides(folder)] == [paths[0].stem], "the id that version 0.3.0 gave"
    for redo in (False, False, True):
        (again,) = ts.tile(folder, server.root / "run", redo=redo, **SMALL).records()
        assert (again["slide_id"], again["path"]) == (record["slide_id"], str(folder / paths[0].name))
        assert is_redone() == redo


def test_no_instance_in_the_folder_of_an_idc_series_is_passed_over(server, tissue):
    paths = write_idc_series(server.root, tissue[:256, :256], factors=(1, 2))
    write_instance(paths[1], tissue[:256, :256], series="1.9")
    with pytest.raises(ts.SlideError, match="holds several DICOM series"):
        only_slide(urls_of(server, paths))
    paths[1].write_bytes(bytes(1000))
    with pytest.raises(ts.SlideError, match=f"{paths[1].name} is truncated or damaged"):
        only_slide(urls_of(server, paths))


def write_scenes(path, pixels, count):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for number in range(count):
            size = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
            tiff.write(pixels[: 512 - 16 * number, :512], tile=(256, 256), photometric="rgb", metadata=size)
    return path.name


def test_resuming_reads_the_scenes_of_a_remote_file_only_if_it_has_changed(server, scene):
    url, out = server.url(write_scenes(server.root / "a.ome.tif", scene, 2)), server.root / "run"
    records = ts.tile(url, out, **SMALL).records()
    with server.counted() as log:
        assert ts.tile(url, out, **SMALL).records() == records
    assert (len(records), len(log), log.bytes) == (2, 1, 1)
    write_scenes(server.root / "a.ome.tif", scene, 3)
    assert ts.tile(url, out, **SMALL).record("a.scene-3")["height"] == 480


def test_a_file_whose_scenes_could_not_be_counted_fails(server, scene):
    url = server.url(write_scenes(server.root / "a.ome.tif", scene, 2))
    server.fault = lambda _: 403
    (source,) = list_slides(url)
    server.fault = None
    with pytest.raises(ts.SlideError, match="HTTP 403"):
        source.open()


def test_instances_that_cannot_be_read_give_that_cause_and_no_clash_of_ids(server):
    server.fault = lambda _: 403
    sources = list_slides([server.url(f"case-A/level-{number}.dcm") for number in range(2)])
    assert [(source.id, "HTTP 403" in source.refusal) for source in sources] == [("case-A", True)] * 2


@pytest.mark.parametrize("fault", ["all", "first", "local"])
def test_instances_that_could_not_be_read_leave_no_failed_rows(server, scene, fault):
    write_series(server.root / "case", scene[:512, :512], factors=(1, 2, 4))
    paths, out = sorted((server.root / "case").iterdir()), server.root / "run"
    slides, content = paths[0].parent if fault == "local" else urls_of(server, paths), paths[2].read_bytes()
    server.fault = lambda request: 403 if fault == "all" or "a1.dcm" in request.path else None
    paths[2].write_bytes(b"" if fault == "local" else content)
    assert len(ts.tile(slides, out, **SMALL).records()) > 1
    server.fault = None
    paths[2].write_bytes(content)
    assert [(each["slide_id"], each["status"]) for each in ts.tile(slides, out, **SMALL).records()] == [("a1", "done")]


def test_a_web_page_is_called_one_even_if_it_comes_in_ranges(server):
    with pytest.raises(ts.SlideError, match="is a web page"):
        ts.open_slide(server.put("a.svs", b"\n<!DOCTYPE html><title>Sign in</title>"))


def test_series_in_one_folder_are_told_apart_and_none_opens_without_a_level(server, tissue):
    write_series(server.root / "x", tissue)
    write_series(server.root / "x", tissue[:300], "b", series="1.9", table="extended")
    urls = urls_of(server, sorted(server.root.glob("x/*")))
    slides = [source.open() for source in list_slides(urls)]
    assert [(slide.id, slide.height, len(slide.levels)) for slide in slides] == [("a1", 700, 2), ("b1", 300, 2)]
    assert "list the URLs of all" in ts.open_slide(urls[1]).notes[0]
    server.fault = lambda request: 403 if request.path.endswith("a1.dcm") else None
    found = json.loads(tilestream("inspect", *urls[:2], "--json").out)
    assert len(found) == 2 and all("a1.dcm" in each["error"] for each in found)


def test_a_label_or_a_truncated_instance_by_url_is_no_slide(server, tissue):
    paths = write_idc_series(server.root, tissue)
    with pytest.raises(ts.SlideError, match="no image of the tissue"):
        only_slide(urls_of(server, paths[:1]))
    paths[1].write_bytes(paths[1].read_bytes()[:50_000])
    with pytest.raises(ts.SlideError, match=f"{paths[1].name} is truncated"):
        only_slide(urls_of(server, paths))


def test_frames_with_no_table_are_found_in_large_blocks_up_to_a_limit(server, tissue, monkeypatch):
    path = write_instance(server.root / "a.dcm", tissue, table="empty", Rows=32, Columns=32)
    monkeypatch.setattr(dicom_reader, "_WALK_BYTES", 100_001)
    slide = ts.open_slide(server.url("a.dcm"))
    with server.counted() as log:
        slide.layer(0)
    assert len(log) <= 4 + path.stat().st_size // 100_001
    assert difference(slide.read(0, 0, 1000, 700), openslide_region(path, 0, 0, 1000, 700)) == 0
    monkeypatch.setattr(headers, "_LONGEST_SEARCH", 1000)
    with pytest.raises(ts.SlideError, match=r"no table of its frames.*download"):
        read_all(server.url("a.dcm"))


def test_large_metadata_does_not_slow_opening(server, tissue):
    places, frame = [(8 * x, 8 * y) for x in range(200) for y in range(100)], frames_of(tissue[:8, :8], side=8)[0]
    optical_path, canvas, frames = Dataset(), np.broadcast_to(0, (800, 1600, 3)), [frame] * len(places)
    optical_path.ICCProfile = bytes(300_000)
    options = {"places": places, "Rows": 8, "Columns": 8, "OpticalPathSequence": [optical_path], "table": "empty"}
    make_dual(write_instance(server.root / "a.dcm", canvas, frames, **options), frames)
    with server.counted() as log:
        slide = ts.open_slide(server.url("a.dcm"))
    assert len(log) <= 6 and log.bytes < 600_000
    assert (slide.layer(0).index.places > 0).all()


def test_what_only_openslide_reads_is_refused_or_left_out(server, tissue):
    frames, raw = [tile.tobytes() for tile in tiles_of(tissue[:256, :256])], {"syntax": uid.ExplicitVRLittleEndian}
    write_instance(server.root / "a.dcm", tissue[:512, :512])
    write_instance(server.root / "b.dcm", tissue[:256, :256], frames, PhotometricInterpretation="RGB", **raw)
    assert len(only_slide([server.url("a.dcm"), server.url("b.dcm")]).levels) == 1
    with pytest.raises(ts.SlideError, match="not read by URL, because its frames are neither"):
        ts.open_slide(server.url("b.dcm"))


def test_formats_that_need_a_local_file_say_so(server):
    starts = {"a.vsi": b"II*\0", "b.czi": b"ZISRAWFILE", "c.isyntax": b"<?xml"}
    urls = [server.put(name, start + bytes(200)) for name, start in starts.items()]
    assert errors(urls) == dict.fromkeys("abc", DOWNLOAD)
    assert all(scene_names(locate(url)) == [""] for url in urls)


def test_a_series_that_is_not_found_fails_under_the_id_that_it_will_have(s3, tmp_path):
    (manifest := tmp_path / "idc.s5cmd").write_text("cp s3://slides/one/* .\ncp s3://slides/two/* .")
    assert [source.id for source in list_slides(manifest)] == ["one", "two"]


def test_an_unreadable_instance_without_an_extension_is_not_passed_over(s3, tmp_path, tissue, monkeypatch):
    write_series(tmp_path / "case", tissue[:256, :256])
    for number, path in enumerate(sorted((tmp_path / "case").iterdir())):
        s3.put(f"plain/case/DCM_{number}", path)
    (tmp_path / "short").write_text("x")
    s3.put("plain/NOTE", tmp_path / "short")
    get = urls._get

    async def refuse_level_0(url, *span):
        if url.name == "DCM_0":
            raise urls.StoreError("access is denied")
        return await get(url, *span)

    monkeypatch.setattr(urls, "_get", refuse_level_0)
    sources = list_slides("s3://slides/plain/")
    assert {(source.id, "access is denied" in source.refusal) for source in sources} == {("case", True)}


def test_series_in_a_bucket(s3, tmp_path, tissue):
    first, second = (write_idc_series(tmp_path / "idc", tissue[: 256 * n, :512], n, (1, 2)) for n in (1, 2))
    write_series(tmp_path / "idc" / "flat", tissue[:256, :256])
    write_series(tmp_path / "idc" / "flat", tissue[:128, :256], "b", series="1.9")
    url = {path: s3.put(str(path.relative_to(tmp_path)), path) for path in tmp_path.rglob("*.dcm")}
    names = [first[0].parent.name, second[0].parent.name]
    sources = list_slides("s3://slides/idc/")
    assert [(each.id, len(each.open().levels)) for each in sources] == [(name, 2) for name in (*names, "a1", "b1")]

    prefix = f"s3://slides/idc/{names[1]}"
    for given in (prefix, url[second[2]], [url[path] for path in second]):
        assert list_slides(given) == [sources[1]]
    assert list_slides(url[tmp_path / "idc/flat/b4.dcm"]) == [sources[3]]
    assert ts.open_slide(f"{prefix}/").id == ts.open_slide(url[second[2]]).id == names[1]
    assert_is_openslides(ts.open_slide(f"{prefix}/"), second[1])

    lines = ["# To download, run s5cmd", f"cp {prefix}/* .", "", "cp s3://slides/idc/gone/* ."]
    (manifest := tmp_path / "idc.s5cmd").write_text("\r\n".join(lines), "utf-8-sig")
    found, gone = list_slides(manifest)
    assert found == sources[1] and "there is no slide under s3://slides/idc/gone/" in gone.refusal

    table = pd.DataFrame({"path": [f"s3://slides/idc/{names[0]}/", f"{prefix}/*"], "patient_id": ["P1", "P2"]})
    assert list_slides(table) == [replace(sources[n], patient_id=f"P{n + 1}") for n in (0, 1)]

    record = ts.tile(prefix, tmp_path / "run", **SMALL).record(names[1])
    with s3.counted() as resuming:
        assert ts.tile(prefix, tmp_path / "run", **SMALL).record(names[1]) == record
    assert resuming.requests <= 3

    def delay(_):
        log.append(request := Request("", "", {}, time.monotonic()))
        time.sleep(COUNTING_LATENCY)
        request.answered = time.monotonic()

    log, s3.denies = Log(), delay
    sources[1].open()
    assert log.round_trips <= 6


@pytest.mark.parametrize(("sampling", "planes"), [("444", (0,)), ("422", (-1200, 0))])
def test_every_level_of_an_ndpi_is_openslides(server, tissue, sampling, planes):
    path = write_ndpi(server.root / "a.ndpi", tissue[:256, :768], sampling=sampling, planes=planes)
    assert_is_openslides(ts.open_slide(server.put("data/1", path)), path)
    with pytest.raises(ts.SlideError, match="truncated"):
        ts.open_slide(server.put("cut.ndpi", path.read_bytes()[:-300]))


def test_a_real_ndpi_is_openslides(server, real_data):
    path = real_data / "slides" / "test3-DAPI-2-387.ndpi"
    assert_is_openslides(ts.open_slide(server.put(path.name, path)), path, finest=2)


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "luna-1065626.svs", "camelyon-jpeg.dcm", "test3-DAPI-2-387.ndpi"]
)
def test_real_slides_open_in_six_round_trips(server, real_data, name):
    assert round_trips(server, server.put(name, real_data / "slides" / name)) <= 6


def test_large_slides_open_in_six_round_trips(server):
    write_sparse_tiff(server.root / "a.svs", aperio_images(100_000))
    write_sparse_tiff(server.root / "b.tif", halving_images(60_000))
    write_sparse_ndpi(server.root / "c.ndpi", 1 << 17, (1, 4, 16, 64, 256))
    assert max(round_trips(server, server.url(name)) for name in ("a.svs", "b.tif", "c.ndpi")) <= 6
