"""`embed --dry-run`, against the job that it estimates."""

import shutil

import numpy as np
import pytest

import tilestream as ts
from tests.support.command import tilestream
from tilestream.demo.slides import write_slide
from tilestream.embedding import dry_run

ENCODER = "tilestream.demo.encoder:small"
SMALL = {"encoder": ENCODER, "size": 128, "mpp": 1, "workers": 0, "device": "cpu", "quiet": True}


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(dry_run, "_TIMED_SECONDS", 0.05)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_the_estimate_matches_the_job(six_slides, tmp_path, monkeypatch):
    whole = ts.embed(six_slides, tmp_path / "run", dry_run=True, **SMALL)
    monkeypatch.setattr(dry_run, "_SAMPLED_SLIDES", 3)
    sampled = ts.embed(six_slides, tmp_path / "run", dry_run=True, **SMALL)
    assert not (tmp_path / "run").exists()
    tiles = ts.embed(six_slides, tmp_path / "run", **SMALL).slides.tiles.sum()
    size = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert (whole.tiles, whole.runs[0].tiles_error) == (tiles, 0)
    assert sampled.tiles == pytest.approx(tiles, rel=0.1) and sampled.runs[0].sampled_slides == 3
    assert whole.disk_bytes == pytest.approx(size, rel=0.1)
    assert 3600 * whole.hours > tiles / whole.runs[0].encoder_tiles_per_second > 0


def test_finished_and_failing_slides_are_listed_and_the_run_is_not_touched(six_slides, tmp_path):
    slides, out = shutil.copytree(six_slides[0].parent, tmp_path / "slides"), tmp_path / "run"
    ts.embed([slides / "a.svs", slides / "b.svs"], out, **SMALL)
    (slides / "broken.svs").write_bytes(b"no slide")
    (slides / "cut.svs").write_bytes((slides / "c.svs").read_bytes()[:20_000])
    write_slide(slides / "coarse.svs", np.zeros((600, 600, 3), np.uint8), 4.0)
    before, flags = files_in(out), ("--encoder", ENCODER, "--size", 128, "--mpp", 1, "--dry-run")

    result = tilestream("embed", slides, "--out", out, *flags)
    assert result.status == 1 and "4 to process, 2 already finished, 3 would fail" in result.out
    with pytest.warns(UserWarning, match="3 slides would fail"):
        (estimate,) = ts.embed(slides, out, dry_run=True, **SMALL).runs
    assert "--size 128 (now 64)" in tilestream("embed", slides, "--out", out, *flags, "--size", 64).err
    assert "6 to process, 0 already" in tilestream("embed", slides, "--out", out, *flags, "--size", 64, "--redo").out
    assert files_in(out) == before

    with pytest.warns(UserWarning, match="3 slides failed"):
        table = ts.embed(slides, out, **SMALL).slides.set_index("slide_id")
    assert estimate.failing == table.reason[table.status == "failed"].to_dict()
    assert (estimate.finished, estimate.tiles) == (["a", "b"], table.tiles[list("cdef")].sum())


def test_a_cohort_without_tissue_needs_no_tiles(tmp_path):
    blank = write_slide(tmp_path / "blank.svs", np.full((600, 600, 3), 240, np.uint8), 1.0)
    estimate = ts.embed(blank, tmp_path / "run", dry_run=True, **SMALL)
    assert (estimate.tiles, estimate.runs[0].pending) == (0, ["blank"]) and "expect 0 tiles" in estimate.summary()
