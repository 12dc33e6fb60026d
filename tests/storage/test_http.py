"""Slides by http:// and https:// URL, from servers on loopback."""

import asyncio
import datetime
import ipaddress
import logging
import os
import ssl
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import count
from urllib.parse import quote

import numpy as np
import pytest
import torch

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import collect, difference, openslide_region
from tests.support.http_server import FAULTS, HttpServer
from tilestream.core.errors import SlideError
from tilestream.slides.reader import unpack_places
from tilestream.storage import event_loop, gdc, http
from tilestream.storage.byte_ranges import ByteRanges, read_ranges
from tilestream.storage.indexed_file import IndexedFile
from tilestream.storage.remote_ranges import RecentReads
from tilestream.storage.urls import MissingObjectError, StoreError, get_many, locate, stat_many
from tilestream.stream import chunks
from tilestream.stream.plan import start_job

SECRET = "hunter2hunter2"
DATA = np.random.default_rng(0).bytes(200_000)
SMALL = ["--size", 128, "--mpp", 1, "--device", "cpu"]


@pytest.fixture(autouse=True)
def _short_waits_and_no_proxy(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_S", 0.001)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def new_client():
    event_loop.close_clients()
    yield
    event_loop.close_clients()


@pytest.fixture
def server():
    with HttpServer(signature=SECRET) as started:
        yield started


@pytest.fixture
def other():
    with HttpServer() as started:
        started.put("a", DATA)
        yield started


@pytest.fixture
def url(server):
    return locate(server.put("a", DATA))


def first(*faults):
    remaining = iter(faults)
    return lambda _: next(remaining, None)


def failure_of(url):
    """The message, once it is known that the whole traceback is free of the signature."""
    with pytest.raises(StoreError) as raised:
        url.get(0, 100)
    assert raised.value.__context__ is None and SECRET not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


def test_ranges_are_slices_whatever_fails(server, url):
    server.failure_rate = 0.3
    slices = [(None, None), (5, 100), (-10, None), (-(10**7), None), (199_990, 300_000), (300_000, 300_005), (7, None)]
    found = get_many((url, *each) for each in 5 * slices)
    assert [each.data for each in found] == [DATA[start:stop] for start, stop in 5 * slices]
    assert {each.stat for each in found} == {url.stat()} and url.stat().st_size == len(DATA)
    assert {request.status for request in server.log} >= {*FAULTS}
    assert {request.method for request in server.log} == {"GET"}
    assert asyncio.run(url.get_async(-3)).data == DATA[-3:]


def test_a_missing_file_is_asked_for_once_and_an_empty_one_has_no_size(server, url):
    missing, empty = stat_many([url.parent / "gone", locate(server.put("empty", b""))])
    assert isinstance(missing, MissingObjectError) and empty.st_size == 0 and len(server.log) == 2


def test_only_the_rest_of_a_cut_body_is_requested(server, url):
    server.fault = first("cut", "cut")
    assert url.get(1000, 101_000).data == DATA[1000:101_000]
    assert (len(server.log), server.log.bytes) == (3, 100_000)


def test_a_stall_is_retried(server, url, monkeypatch, new_client):
    monkeypatch.setattr(http, "STALL_S", 0.2)
    server.fault = first("stall")
    assert url.get(0, 10).data == DATA[:10]


def test_the_waits_grow_and_then_the_cause_is_given(server, url):
    server.fault = lambda _: 503
    assert "(HTTP 503, 8 attempts); check the network" in failure_of(url)
    waits = np.diff([request.began for request in server.log])
    assert len(waits) == 7 and (waits >= 0.0005 * 2 ** np.arange(7)).all()
    server.stop()
    assert "connection refused" in failure_of(url)


def test_a_server_that_never_answers_is_not_tried_in_full_for_every_slide(server, url, new_client, monkeypatch):
    server.fault = lambda _: "drop"
    cause, attempts = failure_of(url), len(server.log)
    assert failure_of(url) == cause and len(server.log) == attempts
    server.fault = None
    with monkeypatch.context() as later:
        later.setattr(http, "_UNREACHABLE_S", 0)
        assert url.get(0, 1).data == DATA[:1]
    server.fault = lambda _: "drop"
    failure_of(url)
    server.fault = None
    assert url.get(0, 1).data == DATA[:1], "an outage in the middle of a job must not fail the remaining slides"


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_every_request_to_the_server(server, url, as_date):
    server.fault, server.retry_after = first(429), formatdate(time.time() + 1.5, usegmt=True) if as_date else 1
    refused = event_loop.submit(http.get(url, 0, 1))
    while not any(each.paused_until > time.monotonic() for each in _servers()) and not refused.done():
        time.sleep(0.005)
    assert url.get(1, 2).data == DATA[1:2] and refused.result().data == DATA[:1]
    assert min(request.began for request in server.log[1:]) - server.log[0].began >= 1


def _servers():
    client = event_loop.current().clients.get("http")
    return [*client._servers.values()] if client else []


def test_a_long_retry_after_is_not_waited_for(server, url):
    server.fault, server.retry_after = first(503), 3600
    assert "asks to wait 3600 s; run again later" in failure_of(url) and len(server.log) == 1


def test_a_server_that_ignores_ranges_is_refused_before_the_download(server, tmp_path):
    with (path := tmp_path / "a.svs").open("wb") as file:
        file.truncate(10**9)
    server.ignores_ranges, server.rate = True, 20e6
    with pytest.raises(SlideError, match="does not support range requests; download the file"):
        ts.open_slide(server.put("a.svs", path))
    time.sleep(0.1)
    sent = server.log.bytes
    time.sleep(0.1)
    assert len(server.log) == 1 and server.log.bytes == sent < 10**8
    assert locate(server.put("small", DATA)).get().data == DATA


def test_denials_say_what_to_do(server, url):
    assert "has expired (HTTP 403); get a new one" in failure_of(locate(f"{url}?Signature=expired"))
    assert "is wrong or has expired" in failure_of(locate(f"{url}?Signature={SECRET}x"))
    assert "give the slide again with its signature" in failure_of(locate(str(url)))
    assert len(server.log) == 3
    assert "give the whole URL as --slides" in failure_of(locate(str(locate(f"{url}?unknown={SECRET}"))))


def test_a_redirect_is_followed_once_and_carries_no_secret_to_another_server(server, other):
    server.redirect = lambda request: f"{other.address}{request.target}&own=a%2Fb"
    url = locate(server.url("a").replace("//", f"//me:{SECRET}@"))
    assert [url.get(at, at + 5).data for at in range(3)] == [DATA[at : at + 5] for at in range(3)]
    assert len(server.log) == 1 and "Authorization" in server.log[0].headers
    assert [(request.target, "Authorization" in request.headers) for request in other.log] == [
        ("/a?own=a%2Fb", False)
    ] * 3


@pytest.mark.parametrize("kind", ["signature", "short", "unknown", "bare", "login", "gdc"])
def test_a_secret_that_a_redirect_repeats_stays_with_its_server(other, kind, tmp_path, monkeypatch):
    with HttpServer() as server:
        address, secret = f"{server.address}/data/{uuid.UUID(int=1)}", f"{SECRET}+/="
        if kind == "gdc":
            (tmp_path / "token").write_text(secret)
            monkeypatch.setenv(gdc.ENDPOINT_VARIABLE, server.address)
            monkeypatch.setenv(gdc.TOKEN_VARIABLE, str(tmp_path / "token"))
        queries = {"signature": f"sig={quote(secret)}", "short": "token=abc", "unknown": f"k={SECRET}", "bare": SECRET}
        url = locate(address.replace("//", "//me:pw@") if kind == "login" else f"{address}?{queries.get(kind, '')}")

        def copied(request):
            return quote(request.headers.get("X-Auth-Token") or request.headers.get("Authorization") or request.target)

        server.redirect = lambda request: f"{other.address}/a?own=1&next={copied(request)}"
        assert url.get(0, 5).data == DATA[:5]
        if kind not in ("unknown", "bare"):
            server.redirect = lambda request: f"{other.address}/{copied(request)}"
            with pytest.raises(StoreError, match="redirects to another host with its signature or token"):
                url.stat()
    assert [(each.target, {"X-Auth-Token", "Authorization"} & {*each.headers}) for each in other.log] == [
        ("/a?own=1", set())
    ]


def test_a_refusal_after_a_redirect_names_the_other_host(server, other, url):
    server.redirect, other.signature = lambda request: other.address + request.target, SECRET
    assert "redirects to 127.0.0.1, which refuses the request (HTTP 403)" in failure_of(url)


def test_a_login_page_is_not_taken_for_a_small_file(server, other):
    server.redirect, other.ignores_ranges = lambda _: other.put("login.html", b"<html>Sign in</html>"), True
    with pytest.raises(SlideError, match="is a web page, such as a login form"):
        ts.open_slide(server.url("a.svs"))


def test_a_redirect_is_renewed_when_its_target_expires(server, other, url):
    server.redirect, other.signature = lambda _: other.url("a"), "first"
    url.get(0, 5)
    other.signature = "second"
    assert url.get(5, 9).data + url.get(9, 12).data == DATA[5:12] and len(server.log) == 2
    other.put("b", b"newer")
    server.redirect = lambda _: other.url("b")
    assert url.stat().st_size == 5


def test_redirects_that_lead_nowhere(server, url):
    server.redirect = lambda request: request.target
    assert "redirects more than 10 times" in failure_of(url)
    server.redirect = lambda _: f"http://[{SECRET}"
    assert "is not valid" in failure_of(url)


@pytest.fixture
def certificate(tmp_path):
    """A self-signed certificate for 127.0.0.1, with its key."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "server.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return path


def test_https_needs_a_trusted_certificate_and_is_not_left_for_http(certificate, other, monkeypatch, new_client):
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
    with HttpServer(tls=tls, signature=SECRET) as server:
        url = locate(server.put("a", DATA))
        assert "its certificate is not trusted" in failure_of(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        event_loop.close_clients()
        assert url.get(3, 9).data == DATA[3:9]
        server.redirect = lambda request: other.address + request.target
        assert "without HTTPS" in failure_of(url) and not other.log


def test_a_proxy_is_used_unless_the_host_is_exempt(server, other, url, monkeypatch, new_client):
    monkeypatch.setenv("http_proxy", other.address)
    assert url.get(0, 5).data == DATA[:5]
    assert (len(server.log), other.log[0].target) == (0, server.url("a"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    event_loop.close_clients()
    assert url.get(0, 5).data == DATA[:5] and len(server.log) == len(other.log) == 1


def test_a_change_is_noticed_between_reads_and_within_one(server, url, slide_file):
    slide, data = ts.open_slide(server.put("a.svs", slide_file.read_bytes())), slide_file.read_bytes()
    server.put("a.svs", data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(SlideError, match="changed while it was being read"):
        slide.read(300, 300, 200, 200)
    numbers = count()
    server.fault = lambda _: server.put("a", DATA[::-1]) and None if next(numbers) else "cut"
    assert "changed while it was being read" in failure_of(url)


def test_scattered_overlapping_and_repeated_ranges(server, url):
    random = np.random.default_rng(1)
    offsets, counts = random.integers(0, 190_000, 40), random.integers(1, 3000, 40)
    offsets[1], counts[1] = offsets[0], counts[0]
    buffer, starts = read_ranges(IndexedFile.of(url), offsets, counts)
    for start, offset, length in zip(starts, offsets, counts, strict=True):
        assert buffer[start : start + length].tobytes() == DATA[offset : offset + length]
    assert server.log.bytes < 1.15 * counts.sum()


def test_reads_that_share_ranges_get_their_own_bytes_in_any_order(server, url):
    contents, random = [DATA, DATA[::-1]], np.random.default_rng(2)
    files = [IndexedFile.of(each) for each in (url, locate(server.put("b", contents[1])))]
    recent, server.failure_rate = RecentReads(4), 0.05

    def is_read_right(offsets, counts, file_of, order):
        ranges = ByteRanges(offsets, counts, file_of)
        buffer = np.zeros(ranges.size, np.uint8)
        return not ranges.read([files[each] for each in order], buffer, recent).errors and all(
            buffer[start : start + length].tobytes() == contents[order[file]][offset : offset + length]
            for start, offset, length, file in zip(ranges.starts, offsets, counts, file_of, strict=True)
        )

    offsets, counts = 9000 * random.integers(0, 8, (30, 6)), random.choice([100, 9000, 20_000], (30, 6))
    orders = [random.permutation(2) for _ in offsets]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_read_right, offsets, counts, random.integers(0, 2, (30, 6)), orders))


def test_a_grid_is_that_of_the_file_and_fetches_each_source_tile_once(server, slide_file, monkeypatch, torch_device):
    url, expected = server.put("a.svs", slide_file), collect(slide_file, device=torch_device)
    with ts.open_slide(url) as slide:
        assert difference(slide.read(300, 300, 200, 200).numpy(), openslide_region(slide_file, 300, 300, 200, 200)) == 0
        level, places = slide.levels[0], slide.reader.tile_index(0).places
    monkeypatch.setattr(chunks, "chunk_pixels", lambda *_: 14 * 240**2)
    server.failure_rate = 0.2
    found = collect(url, device=torch_device)
    assert difference(found[0], expected[0]) == difference(found[1], expected[1]) == 0

    server.failure_rate, stream = 0, ts.TileStream(url, device=torch_device)
    job = start_job(0, stream.slides[0], stream.config)
    tiles = np.unique([tile for x, y in job.plan.selection.coords for tile in level.tiles_under(x, y, 256, 256).flat])
    with server.counted() as log:
        assert len([*chunks.render_chunks([job], stream.config)]) > 2
    assert 1 <= log.bytes / unpack_places(places[tiles])[1].sum() < 1.05


def test_a_stored_plan_is_read_with_the_new_signature(server, six_slides, tmp_path):
    def drawn(slides):
        cache = ts.CacheSettings(plan_cache=tmp_path, local_cache_gb=0)
        options = {"sampler": ts.UniformSampler(steps=1), "batch_size": 8, "device": "cpu", "cache": cache}
        return next(iter(ts.TileStream(slides, 128, 1.0, **options))).images

    expected = drawn(server.put("a.svs", six_slides[0]))
    plans = {file: file.read_bytes() for file in tmp_path.iterdir()}
    server.signature = "second"
    assert torch.equal(drawn(server.url("a.svs")), expected) and {*tmp_path.iterdir()} == plans.keys()
    assert not [file for file, data in plans.items() if SECRET.encode() in data]
    assert torch.equal(drawn(six_slides[0]), expected)


def test_a_plan_is_not_reused_for_another_file_if_the_server_states_no_version(server, six_slides):
    server.has_etag, size = False, max(path.stat().st_size for path in six_slides)
    for path in six_slides[:2]:
        url = server.put("a.svs", path.read_bytes().ljust(size))
        assert difference(collect(url, size=128, mpp=1)[1], collect(path, size=128, mpp=1)[1]) == 0


def test_jobs_take_signed_urls_and_keep_no_secret(server, six_slides, tmp_path, monkeypatch, caplog, capfd):
    def listed(*names):
        (tmp_path / "list.csv").write_text("\n".join(["path", *map(server.url, names)]))
        return tmp_path / "list.csv"

    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("XDG_CACHE_HOME", str(out := tmp_path / "out"))
    server.root, server.failure_rate = six_slides[0].parent, 0.05
    flags = ["--encoder", "tilestream.demo.encoder:small", *SMALL]
    results = [tilestream("embed", listed("a.svs", "b.svs", "gone.svs"), "--out", out / "run", *flags, "--workers", 1)]
    assert results[0].status == 1 and f"there is no {server.address}/gone.svs" in results[0].err
    tilestream("embed", *six_slides[:2], "--out", tmp_path / "local", *flags)
    run, local = ts.open_run(out / "run"), ts.open_run(tmp_path / "local")
    assert all(np.array_equal(run.features(name), local.features(name)) for name in "ab")

    server.signature, records = f"{SECRET}-again", [run.record_path(name).stat().st_mtime_ns for name in "ab"]
    results.append(tilestream("embed", server.url("a.svs"), server.url("b.svs"), "--out", out / "run", *flags))
    assert [run.record_path(name).stat().st_mtime_ns for name in "ab"] == records

    slides = ["--slides", server.url("a.svs"), "--slides", server.url("b.svs")]
    x, y = run.coords("a")[0]
    with server.counted() as log:
        results.append(tilestream("search", out / "run", "a", x, y, *slides))
    assert results[-1].status == 0 and {each.path for each in log if each.status == 206} == {"a.svs", "b.svs"}
    results += [
        tilestream("search", out / "run", "a", x, y, "--out", out / "unsigned"),
        tilestream("report", out / "run", *slides),
        tilestream("inspect", server.url("a.svs"), server.url("gone.svs"), "--json"),
        tilestream("inspect", server.url("list.csv")),
        tilestream("report", out / "run", server.url("a.svs")),
        tilestream("inspect", server.url("folder/")),
        tilestream("embed", server.url("a.svs"), "--out", out / "masked", "--masks", server.url("masks"), *flags),
    ]
    shown = [*map(str, results), caplog.text, *capfd.readouterr(), repr(ts.TileStream(server.url("a.svs")).slides)]
    written = [bytes(file) + file.read_bytes() for file in out.rglob("*") if file.is_file()]
    assert not [text for text in shown if SECRET in text]
    assert not [data[:200] for data in written if SECRET.encode() in data]
