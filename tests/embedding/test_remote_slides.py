"""What `embed` fetches of remote slides: each once for all its encoders, and almost nothing when it resumes."""

import shutil
from dataclasses import replace

import pytest

import tilestream as ts
from tests.support.files import difference, write_tiff
from tests.support.http_server import HttpServer
from tests.support.ome_zarr import write_zarr
from tilestream.embedding import job

pytestmark = pytest.mark.filterwarnings("ignore:.* slides? failed")

SMALL = {"device": "cpu", "workers": 0, "quiet": True}


@pytest.mark.parametrize(("name", "write"), [("a.svs", write_tiff), ("a.zarr", write_zarr)])
def test_encoders_with_different_tiles_fetch_a_slide_once(tmp_path, scene, monkeypatch, name, write):
    encoders = [f"{tmp_path / 'models.py'}:{name}" for name in "abc"]
    (tmp_path / "models.py").write_text("from tilestream.demo.encoder import small\na = b = c = small")
    tiles = dict(zip(encoders, [(256, 0.5), (224, 0.5), (128, 0.8)], strict=True))

    def own_tiles(settings, *rest):  # as named encoders have
        size, mpp = tiles[rest[-1].encoder]
        return replace(settings, size=size, mpp=mpp)

    monkeypatch.setattr(job, "resolve_tile_settings", own_tiles)
    path = write(tmp_path / name, scene, factors=(1, 4))
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    with HttpServer(tmp_path, latency=0.005) as server:
        ts.embed(server.url(name), tmp_path / "remote", encoders, **SMALL)
    # The fingerprint takes 128 kB, and each stream fetches the first 64 kB of a file when it opens it.
    assert 0.9 * size < server.log.bytes < size + 350_000
    ts.embed(path, tmp_path / "local", encoders, **SMALL)
    for run in ("models.py-a", "models.py-b", "models.py-c"):
        remote, local = (ts.open_run(tmp_path / each / run).features("a") for each in ("remote", "local"))
        assert len(local) and (remote == local).all()


@pytest.mark.parametrize("has_etag", [True, False])
def test_resuming_trusts_only_a_version_that_the_server_states(tmp_path, six_slides, has_etag):
    shutil.copy(six_slides[0], tmp_path / "a.svs")
    with HttpServer(tmp_path, has_etag=has_etag) as server:

        def tile():
            return ts.tile(server.url("a.svs"), tmp_path / "run", size=128, mpp=2, **SMALL)

        first = tile().coords("a")
        with server.counted() as log:
            assert not tile().record("a").get("last_failure")
        assert (len(log) == 1) == has_etag
        shutil.copy(six_slides[1], tmp_path / "a.svs")
        assert "its file has changed" in tile().record("a")["last_failure"]
        assert difference(ts.open_run(tmp_path / "run").coords("a"), first) == 0
