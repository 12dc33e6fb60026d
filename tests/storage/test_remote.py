"""Slides by URL: s3:// from a moto server on this machine, and gs:// from a file system in memory."""

import json
import logging
import os
import shutil
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from threading import Thread
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import tifffile
import torch

import tilestream as ts
from tests.slides.test_slide_headers import philips_xml
from tests.support.command import tilestream
from tests.support.files import collect, difference, leica_description, openslide_region, read_all, write_tiff
from tilestream.cohorts.slide_list import list_slides
from tilestream.core.errors import InputError, SlideError
from tilestream.demo.slides import write_large_slide
from tilestream.pretraining.training_set import _copies
from tilestream.slides.fingerprint import Fingerprint
from tilestream.storage import event_loop, urls

pytest.importorskip("s3fs")
pytest.importorskip("moto")

import boto3
import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import create_backend_app
from werkzeug.serving import make_server

SMALL = ["--size", 128, "--mpp", 1, "--device", "cpu"]


class Server:
    """Moto, behind a door that counts what passes and can turn it away."""

    def __init__(self):
        self.requests, self.sent, self.denies = [], 0, lambda _: False
        self._moto = create_backend_app("s3")
        self.http = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.port}"
        Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def put(self, key, file):
        self.client.put_object(Bucket="slides", Key=key, Body=file if isinstance(file, bytes) else file.read_bytes())
        return f"s3://slides/{key}"

    @contextmanager
    def counted(self):
        self.requests, self.sent = [], 0
        yield (count := SimpleNamespace())
        count.requests, count.gets, count.bytes = len(self.requests), self.requests.count("GET"), self.sent

    def stop(self):
        self.http.shutdown()
        self.http.server_close()

    def _serve(self, request, respond):
        self.requests.append(request["REQUEST_METHOD"])
        if self.denies(request):
            respond("403 Forbidden", [("Content-Length", "0")])
            return []
        self.is_signed = "HTTP_AUTHORIZATION" in request
        body = b"".join(self._moto(request, respond))
        self.sent += len(body)
        return [body]


class MemoryGcs(MemoryFileSystem):
    """Describes objects as gcsfs does."""

    protocol = ("gs", "gcs")
    store: ClassVar = {}

    def info(self, path, **options):
        return super().info(path, **options) | {"mtime": datetime(2025, 1, 1, tzinfo=UTC), "generation": "1"}


class AsyncGcs(AsyncFileSystemWrapper):
    def __init__(self, **options):
        super().__init__(MemoryGcs(), **options)


@pytest.fixture(scope="module")
def _server():
    server = Server()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "ENDPOINT_URL": server.endpoint,
            "EC2_METADATA_DISABLED": "true",
            "DEFAULT_REGION": "us-east-1",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
            "MAX_ATTEMPTS": "1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("BOTO_CONFIG", os.devnull)
        patch.setitem(fsspec.config.conf, "s3", {})
        event_loop.close_clients()
        for scheme in MemoryGcs.protocol:
            patch.setitem(sys.modules["fsspec.registry"]._registry, scheme, AsyncGcs)
        server.client = boto3.client("s3")
        server.client.create_bucket(Bucket="slides")
        yield server
    server.stop()


@pytest.fixture(autouse=True)
def s3(_server):
    yield _server
    _server.denies = lambda _: False


@pytest.fixture
def new_clients():
    event_loop.close_clients()
    yield
    event_loop.close_clients()


@pytest.fixture(scope="module")
def cohort(_server, six_slides):
    return [_server.put(f"cohort/{path.name}", path) for path in six_slides[:3]]


def drawn(slides, **options):
    sampler = ts.UniformSampler(steps=2)
    stream = ts.TileStream(slides, 128, 1.0, sampler=sampler, batch_size=12, device="cpu", **options)
    return torch.cat([batch.images for batch in stream])


def corner(slide):
    return slide.read(300, 300, 200, 200).numpy()


def errors(*slides):
    return [facts["error"] for facts in json.loads(tilestream("inspect", *slides, "--json").out)]


def test_pixels_are_those_of_the_file_and_of_openslide(s3, slide_file, torch_device):
    url = s3.put("a b+c@2.svs", slide_file)
    with ts.open_slide(url) as slide:
        assert (slide.id, str(slide.path), slide.mpp) == ("a b+c@2", url, 0.5)
        assert difference(corner(slide), openslide_region(slide_file, 300, 300, 200, 200)) == 0
    remote, local = (collect(each, device=torch_device) for each in (url, slide_file))
    assert difference(remote[0], local[0]) == difference(remote[1], local[1]) == 0
    assert remote[2].decoder == local[2].decoder


@pytest.mark.parametrize("kind", ["bigtiff", "jpeg2000", "planar", "ome", "philips"])
def test_every_kind_of_tiled_tiff(s3, tmp_path, tissue, kind):
    path = tmp_path / "a.tif"
    if kind == "ome":
        tifffile.imwrite(path, tissue, tile=(256, 256), ome=True, compression="jpeg")
    elif kind == "planar":
        tifffile.imwrite(path, np.moveaxis(tissue, 2, 0), tile=(256, 256), photometric="rgb", compression="lzw")
    elif kind == "philips":
        write_tiff(path, tissue, software="Philips DP v1.0", description=philips_xml([0.0005]))
    else:
        write_tiff(path, tissue, factors=(1, 4), **({"bigtiff": True} if kind == "bigtiff" else {"compression": kind}))
    url = s3.put("kind.tif", path)
    assert ts.open_slide(url).reader.header == ts.open_slide(path).reader.header
    assert difference(read_all(url), read_all(path)) == 0


def test_only_headers_and_the_needed_tiles_are_fetched(s3, tmp_path):
    path = write_large_slide(tmp_path / "large.svs", 8000)
    url, size = s3.put("large.svs", path), path.stat().st_size
    with s3.counted() as fingerprinting:
        assert Fingerprint.of(urls.locate(url)).content == Fingerprint.of(path).content
    with s3.counted() as opening:
        slide = ts.open_slide(url)
    with s3.counted() as reading:
        slide.read(4000, 4000, 1024, 512)
    assert (fingerprinting.requests, fingerprinting.bytes) == (9, 8 << 14)
    assert opening.requests <= 20 and opening.bytes < size / 8
    assert reading.gets <= 4 and reading.bytes < size / 15


def test_samplers_mix_stores_and_files_and_a_second_stream_fetches_nothing(s3, cohort, six_slides, tmp_path):
    MemoryGcs().pipe("bucket/d.svs", six_slides[3].read_bytes())
    slides = [cohort[0], six_slides[1], cohort[2], "gs://bucket/d.svs"]
    expected, cache = drawn(six_slides[:4]), ts.CacheSettings(local_cache=tmp_path, local_cache_gb=0.05)
    keeps_the_cache = ts.TileStream(slides, 128, 1.0, sampler=ts.UniformSampler(), batch_size=1, cache=cache).plan()
    assert torch.equal(drawn(slides, cache=cache), expected)
    with s3.counted() as again:
        assert torch.equal(drawn(slides, cache=cache), expected)
    assert (again.requests, again.gets) == (2, 0)
    assert torch.equal(drawn(slides, cache=ts.CacheSettings(local_cache_gb=0)), expected)
    del keeps_the_cache


def test_a_sampler_goes_on_without_an_object_that_is_denied(s3, cohort):
    stream = ts.TileStream(cohort, 128, 1.0, sampler=ts.UniformSampler(steps=1), batch_size=12, device="cpu")
    assert stream.plan()._cache
    s3.denies = lambda request: request["PATH_INFO"].endswith("b.svs")
    with pytest.warns(UserWarning, match="b: no access to s3://slides/cohort/b.svs"):
        assert set(next(iter(stream)).slide.tolist()) == {0, 2}


def test_a_prefix_is_listed_like_a_folder(s3):
    names = ["b.svs", "deep/a.ome.tif", ".hidden/c.svs", "notes.txt", "run/run.json", "run/masks/b.png", "odd.svs/"]
    for name in names:
        s3.put(f"tree/{name}", b"")
        MemoryGcs().pipe(f"bucket/tree/{name.rstrip('/')}" + "/x" * name.endswith("/"), b"")
    s3.put("tree-2/d.svs", b"")
    for prefix in ("s3://slides/tree", "s3://slides/tree/", "gs://bucket/tree/"):
        found = [str(source.path).removeprefix(prefix.rstrip("/")) for source in list_slides(prefix)]
        assert found == ["/b.svs", "/deep/a.ome.tif"]
    assert [source.id for source in list_slides(s3.put("no-extension", b""))] == ["no-extension"]
    with pytest.raises(InputError, match="no slides in s3://slides/nothing/"):
        list_slides("s3://slides/nothing/")
    with pytest.raises(InputError, match="is a table"):
        list_slides("s3://slides/list.csv")


def test_a_run_resumes_notices_a_changed_object_and_outlasts_a_denial(s3, six_slides, tmp_path, tiny_weights):
    listed = [s3.put(f"resumed/{path.name}", path) for path in six_slides[:2]]
    flags = ["--out", tmp_path / "run", "--encoder", "test_resnet", "--weights", tiny_weights, *SMALL]

    def versions():
        return [(tmp_path / "run" / "slides" / f"{name}.json").stat().st_mtime_ns for name in "ab"]

    assert tilestream("embed", "s3://slides/resumed/", *flags).status == 0
    assert [ts.open_run(tmp_path / "run").record(name)["path"] for name in "ab"] == listed
    first = versions()
    s3.put("resumed/b.svs", six_slides[2])
    (tmp_path / "list.csv").write_text("\n".join(["path", *listed]))
    refused = tilestream("embed", tmp_path / "list.csv", *flags)
    assert refused.status == 1 and "its file has changed" in refused.err
    assert tilestream("embed", listed[1], *flags, "--redo").status == 0
    second = versions()
    assert first[0] == second[0] and first[1] != second[1]
    assert difference(ts.open_run(tmp_path / "run").coords("b"), collect(six_slides[2], size=128, mpp=1)[1]) == 0

    namesake = shutil.copy(six_slides[4], tmp_path / "a.svs")
    s3.denies = lambda request: request["PATH_INFO"].endswith("b.svs")
    result = tilestream("embed", namesake, listed[1], *flags)
    kept = [ts.open_run(tmp_path / "run").record(name) for name in "ab"]
    assert (result.status, [(record["status"], record["path"]) for record in kept]) == (
        1,
        [("done", url) for url in listed],
    )
    assert f"has this id from another file, {listed[0]}" in result.err and f"no access to {listed[1]}" in result.err


def test_a_change_is_noticed_by_an_open_slide_even_within_a_second(s3, slide_file):
    slide, data = ts.open_slide(s3.put("changing.svs", slide_file)), slide_file.read_bytes()
    s3.put("changing.svs", data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(SlideError, match="changed while it was being read"):
        corner(slide)


def test_pretrain_and_split_take_urls_and_know_a_copy(cohort, six_slides, tmp_path):
    pytest.importorskip("nvidia.dali")
    assert _copies(list_slides([*cohort, "s3://slides/gone.svs"]), list_slides(six_slides[1])) == ["b"]
    flags = ["--arch", "test_resnet", "--size", 32, "--mpp", 2, "--batch", 8, "--slides-per-batch", 2, "--steps", 2]
    assert tilestream("pretrain", "s3://slides/cohort", "--out", tmp_path / "out", *flags).status == 0
    (table := tmp_path / "patients.csv").write_text("slide_id,patient_id\na,1\nb,2\nc,3\nd,4")
    slides = ["--slides", "s3://slides/cohort/", "--slides", six_slides[3]]
    assert tilestream("split", table, "--out", tmp_path / "splits.json", "--folds", 3, *slides).status == 0


def test_a_worker_process_reads_from_a_bucket(cohort, tmp_path):
    assert tilestream("tile", cohort[0], "--out", tmp_path / "run", "--workers", 1, *SMALL).status == 0


def test_what_needs_a_file_is_refused(s3, tmp_path, tissue, cohort):
    write_tiff(tmp_path / "b.scn", tissue, description=leica_description())
    tifffile.imwrite(tmp_path / "strips.tif", tissue)
    refusals = errors(*(s3.put(f"refused/{name}", tmp_path / name) for name in ("b.scn", "strips.tif")))
    assert [each.partition(" read by URL; ")[2] for each in refusals] == 2 * ["download this slide"]
    with pytest.raises(SlideError, match='`reader="openslide"` cannot read a URL'):
        ts.open_slide(cohort[0], reader="openslide")


def test_faults_fail_their_own_slides_in_one_line(s3, cohort, slide_file):
    empty, cut = s3.put("empty.svs", b""), s3.put("cut.svs", slide_file.read_bytes()[:100_000])
    s3.denies = lambda request: request["PATH_INFO"].endswith("b.svs")
    good, *bad = errors(*cohort[:2], "s3://slides/gone.svs", "s3://no-bucket/x.svs", "gs://bucket/y.svs", empty, cut)
    causes = ["no access to", *["there is no"] * 3, "is empty", "truncated"]
    assert good is None
    for cause, error in zip(causes, bad, strict=True):
        assert cause in error and "; " in error and "\n" not in error


def test_a_failed_read_of_a_header_is_not_taken_for_damage(s3, slide_file):
    url = s3.put("flaky.svs", slide_file)
    with s3.counted() as opening:
        ts.open_slide(url)
    for failing in range(1, opening.requests + 1):
        s3.denies = lambda _, failing=failing: len(s3.requests) >= failing
        with s3.counted(), pytest.raises(SlideError, match=r"^no access"):
            ts.open_slide(url)


def test_a_server_that_goes_away(cohort, new_clients, monkeypatch):
    server = Server()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    slide = ts.open_slide(cohort[0])
    server.stop()
    with pytest.raises(SlideError, match=r"^cannot read s3://slides/cohort/a.svs \(.*\); check the network"):
        corner(slide)
    assert "check the network" in errors(cohort[0])[0]


def test_a_missing_package_is_named(new_clients, monkeypatch, slide_file):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    good, on_s3, on_gcs = errors(slide_file, "s3://slides/a.svs", "gs://bucket/b.svs")
    assert good is None and "pip install 's3fs>=" in on_s3 and "pip install 'gcsfs>=" in on_gcs


def test_a_public_bucket_is_read_without_credentials(s3, cohort, new_clients, monkeypatch):
    s3.client.put_object_acl(Bucket="slides", Key="cohort/a.svs", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert errors(cohort[0])[0].startswith("no access")
    event_loop.close_clients()
    fsspec.config.set_conf_env(configured := {}, {"FSSPEC_S3": '{"anon": true}'})
    monkeypatch.setitem(fsspec.config.conf, "s3", configured["s3"])
    assert errors(cohort[0]) == [None] and not s3.is_signed


def test_no_secret_reaches_a_run_or_a_message(s3, tmp_path):
    given = [
        "s3://me:hunter2/hunter2@slides/a.svs",
        "s3://slides/b c.svs?X-Amz-Signature=hunter2&by=me@hunter2",
        "gs://hunter2@bucket/d.svs",
        f"ftp{s3.endpoint[4:]}/slides/e.svs?Signature=hunter2",
        "s3://me:hunter2?hunter2=@slides/f.svs",
    ]
    (table := tmp_path / "list.csv").write_text(
        "\n".join(["path,patient_id", *(f"{url},{number}" for number, url in enumerate(given[:4]))])
    )
    out = tmp_path / "out"
    with s3.counted() as count:
        results = [
            tilestream("tile", table, "--out", out / "run", *SMALL),
            tilestream("split", table, "--out", out / "splits.json", "--folds", 3),
            *(tilestream("inspect", url, "--json") for url in [*given, "s3://me:hunter2@slides/"]),
        ]
    assert (results[0].status, results[1].status, count.requests) == (1, 0, 0)
    written = [str(file) + file.read_text() for file in out.rglob("*") if file.is_file()]
    assert not [text for text in [*written, *map(str, results)] if "hunter2" in text]
    assert "s3://slides/a.svs was given with a login or a query" in results[0].err
