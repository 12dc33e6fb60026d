"""What `embed` fetches of remote slides: each once for all its encoders, and almost nothing when it resumes."""

import shutil
from dataclasses import replace

import pytest

import tilestream as ts
from tests.support.files import difference, write_tiff
from tests.support.http_server import HttpServer
from tilestream.embedding import job

pytestmark = pytest.mark.filterwarnings("ignore:.* slides failed")

SMALL = {"device": "cpu", "workers": 0, "quiet": True}


def test_encoders_with_different_tiles_fetch_a_slide_once(tmp_path, scene, monkeypatch):
    encoders = [f"{tmp_path / 'models.py'}:{name}" for name in "abc"]
    (tmp_path / "models.py").write_text("from tilestream.demo.encoder import small\na = b = c = small")
    tiles = dict(zip(encoders, [(256, 0.5), (224, 0.5), (128, 0.8)], strict=True))

    def own_tiles(settings, *rest):  # as named encoders have
        size, mpp = tiles[rest[-1].encoder]
        return replace(settings, size=size, mpp=mpp)

    monkeypatch.setattr(job, "resolve_tile_settings", own_tiles)
    path = write_tiff(tmp_path / "a.svs", scene, factors=(1, 4))
    with HttpServer(tmp_path, latency=0.005) as server:
        ts.embed(server.url("a.svs"), tmp_path / "remote", encoders, **SMALL)
    assert 0.9 < server.log.bytes / path.stat().st_size < 1.15
    ts.embed(path, tmp_path / "local", encoders, **SMALL)
    for name in ("models.py-a", "models.py-b", "models.py-c"):
        remote, local = (ts.open_run(tmp_path / each / name).features("a") for each in ("remote", "local"))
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
