"""`embed` and `tile` through the command line, and the run that they leave."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import timm
import torch
import zarr
from PIL import Image
from safetensors.torch import load_file, save_file

import tilestream as ts
from tests.support.command import tilestream
from tests.support.files import openslide_region, resize_tiles, write_tiff
from tests.support.runs import feature_run
from tilestream.demo.slides import write_slide
from tilestream.runs.store import StoreWriter


@pytest.fixture
def cohort(tmp_path, scene):
    folder = tmp_path / "cohort"
    folder.mkdir()
    write_slide(folder / "007.svs", scene, 0.5)
    write_slide(folder / "b.1.svs", scene[::-1], 0.5)
    return folder


@pytest.fixture
def embed(tmp_path, tiny_weights):
    def run(*arguments, out="run"):
        defaults = {"--encoder": "test_resnet", "--weights": tiny_weights}
        flags = [each for flag, value in defaults.items() if flag not in arguments for each in (flag, value)]
        return tilestream("embed", "--out", tmp_path / out, *flags, *arguments)

    return run


def table(run):
    with (run / "slides.csv").open(newline="") as file:
        return {row["slide_id"]: row for row in csv.DictReader(file)}


def write_times(run):
    return {path.parts[-3]: path.stat().st_mtime_ns for path in run.glob("slides/*.zarr/features/c.0.0")}


def reference_features(model, path, coords, size, filter=None):
    tiles = [Image.fromarray(openslide_region(path, x, y, 256, 256)).resize((size, size), filter) for x, y in coords]
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    with torch.no_grad():
        return model.eval()(((torch.from_numpy(np.stack(tiles)) / 255 - mean) / std).permute(0, 3, 1, 2))


def cosines(features, expected):
    return torch.cosine_similarity(torch.from_numpy(features).float(), torch.as_tensor(expected).float())


def test_resnet50_is_clams_on_openslides_tiles(tmp_path, slide_file):
    try:
        model = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=[3])
    except OSError:
        pytest.skip("the weights cannot be downloaded")
    assert tilestream("embed", slide_file, "--out", tmp_path, "--encoder", "resnet50").status == 0
    run = ts.open_run(tmp_path)
    features = run.features("scene")
    expected = reference_features(model, slide_file, run.coords("scene").tolist(), 256)[0].mean((2, 3))
    assert (features.dtype, features.shape[1]) == (np.float16, 1024)
    assert cosines(features, expected).min() > 0.999
    np.testing.assert_allclose(features, expected, atol=0.02)


def test_a_timm_model_gets_its_own_preprocessing(tmp_path, slide_file):
    torch.manual_seed(0)
    save_file((model := timm.create_model("test_vit")).state_dict(), weights := tmp_path / "vit.safetensors")
    model.reset_classifier(0)
    assert tilestream("embed", slide_file, "--out", tmp_path, "--encoder", "test_vit", "--weights", weights).status == 0
    run = ts.open_run(tmp_path)
    expected = reference_features(model, slide_file, run.coords("scene").tolist(), 160, Image.Resampling.BICUBIC)
    np.testing.assert_allclose(run.features("scene"), expected, atol=0.01)


def test_a_run_is_plain_zarr_with_provenance(tmp_path, cohort, embed):
    result = embed(cohort, "--stain", "vahadane")
    run, store = ts.open_run(tmp_path / "run"), zarr.open_group(tmp_path / "run/slides/007.zarr", mode="r")
    assert (result.status, run.slides.slide_id.tolist(), set(run.slides.status)) == (0, ["007", "b.1"], {"done"})
    np.testing.assert_array_equal(store["features"][:], run.features("007"))
    np.testing.assert_array_equal(store["coords"][:], torch.cat([b.coords for b in ts.TileStream(cohort / "007.svs")]))
    assert (store.attrs["mpp"], np.shape(store.attrs["stains"])) == (0.5, (2, 3))
    assert table(run.path)["007"]["tiles"] == str(len(run.coords("007")))
    assert (run.info["format"], len(run.info["encoder"]["weights_sha256"])) == (1, 64)
    assert Image.open(run.path / "masks" / "007.jpg").width == 800
    assert not list(run.path.rglob(".unfinished*"))


def test_features_do_not_depend_on_the_batch_size(tmp_path, cohort, embed):
    for size in (1, 7, 256):
        embed(cohort, "--batch-size", size, out=f"run{size}")
    first, *others = (ts.open_run(tmp_path / f"run{size}") for size in (1, 7, 256))
    for other in others:
        np.testing.assert_array_equal(other.coords("b.1"), first.coords("b.1"))
        np.testing.assert_allclose(other.features("b.1"), first.features("b.1"), rtol=5e-3, atol=1e-3)


def test_a_second_job_redoes_only_what_it_is_asked_to(tmp_path, cohort, embed, tissue):
    embed(cohort)
    before = write_times(tmp_path / "run")
    assert "2 already in the run" in embed(cohort, "--batch-size", 3).out
    assert write_times(tmp_path / "run") == before
    write_slide(cohort / "007.svs", tissue, 0.5)
    assert embed(cohort / "007.svs", "--redo").status == 0
    assert write_times(tmp_path / "run")["b.1.zarr"] == before["b.1.zarr"]
    assert ts.open_run(tmp_path / "run").features("007").shape[0] == 6


def test_a_store_that_lost_a_file_is_refused_and_redone(tmp_path, cohort, embed):
    embed(cohort)
    run = ts.open_run(tmp_path / "run")
    expected = run.features("007")
    (run.path / "slides/007.zarr/features/c.0.0").unlink()
    with pytest.raises(ts.SlideError, match="incomplete"):
        run.features("007")
    embed(cohort)
    np.testing.assert_allclose(run.features("007"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "named"),
    [(["--mpp", 1], "--mpp 0.5 (now 1.0)"), (["--stain", "vahadane"], "--stain none (now vahadane)"), ([], "weights")],
)
def test_changed_settings_are_refused_by_name(tmp_path, cohort, embed, tiny_weights, change, named):
    embed(cohort)
    before = write_times(tmp_path / "run")
    save_file({name: 2 * value for name, value in load_file(tiny_weights).items()}, tmp_path / "other.safetensors")
    result = embed(cohort, *(change or ["--weights", tmp_path / "other.safetensors"]))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert named in result.err
    assert write_times(tmp_path / "run") == before


def test_every_slide_is_accounted_for(tmp_path, cohort, embed, tissue):
    (cohort / "empty.svs").touch()
    (cohort / "twin.svs").touch()
    (cohort / "twin.ndpi").touch()
    write_tiff(cohort / "no-size.tif", tissue, mpp=None)
    write_tiff(cohort / "glass.tif", np.full_like(tissue, 240))
    write_tiff(cohort / "crumb.tif", tissue[:100, :100])
    resize_tiles(write_slide(cohort / "torn.svs", tissue, 0.5), [6], 0.5)
    shutil.copy(cohort / "007.svs", cohort / "=copy.svs")
    result = embed(cohort, tmp_path / "absent.svs")
    rows, run = table(tmp_path / "run"), ts.open_run(tmp_path / "run")
    assert result.status == 1
    assert {name: row["status"] for name, row in rows.items()} == {
        **dict.fromkeys(["007", "b.1", "'=copy"], "done"),
        **dict.fromkeys(["glass", "crumb"], "empty"),
        **dict.fromkeys(["empty", "twin", "no-size", "torn", "absent"], "failed"),
    }
    assert all(row["reason"] in result.err for row in rows.values())
    assert rows["'=copy"]["duplicate_of"] == "007"
    assert run.features("glass").shape == (0, run.features("=copy").shape[1])
    with pytest.raises(ts.SlideError, match="damaged"):
        run.features("torn")
    assert not list(run.path.rglob(".unfinished*"))


def test_remedies_work_in_the_same_run(tmp_path, cohort, embed, tissue):
    path = write_tiff(cohort / "no-size.tif", tissue, mpp=None)
    assert embed(cohort, "--mpp", 0.25).status == 1
    assert embed(cohort).status == 1
    assert embed(cohort, "--slide-mpp", 0.5).status == 0
    assert table(tmp_path / "run")["no-size"]["tiles"] == "6"
    assert "2 already" in embed(cohort, "--slide-mpp", 0.25).out
    assert table(tmp_path / "run")["no-size"]["tiles"] == "1"
    (tmp_path / "sizes.csv").write_text(f"path,mpp\n{path},0.5\ncohort/007.svs,0.25\n")
    embed(tmp_path / "sizes.csv")
    assert ts.open_run(tmp_path / "run").slides.slide_mpp.tolist() == [0.25, 0.5, 0.5]


def test_finished_slides_are_not_given_up(tmp_path, cohort, embed, tissue):
    embed(cohort)
    before, namesake = write_times(tmp_path / "run"), write_slide(tmp_path / "007.svs", tissue, 0.5)
    assert "the run has this id from" in embed(namesake).err
    assert "same id" in embed(namesake, cohort).err
    (cohort / "b.1.svs").unlink()
    assert embed(cohort / "b.1.svs").status == 1
    assert write_times(tmp_path / "run") == before
    assert set(ts.open_run(tmp_path / "run").slides.status) == {"done"}


def test_a_folder_of_the_users_own_is_not_written_over(tmp_path, cohort, embed):
    (tmp_path / "slides.csv").write_text("path\ncohort/007.svs\n")
    assert embed(tmp_path / "slides.csv", out=".").status == 2
    assert (tmp_path / "slides.csv").read_text() == "path\ncohort/007.svs\n"


def test_features_that_overflow_fail_the_slide(tmp_path, slide_file, embed, tiny_weights):
    weights = load_file(tiny_weights)
    weights["bn1.bias"] += 1e9
    save_file(weights, tmp_path / "huge.safetensors")
    result = embed(slide_file, "--weights", tmp_path / "huge.safetensors")
    assert result.status == 1
    assert "not finite" in result.err


def test_a_full_disk_publishes_no_short_slide(tmp_path, cohort, embed, monkeypatch):
    append, calls = StoreWriter.append, iter(range(99))

    def fail_once(self, **arrays):
        if next(calls) == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(self, **arrays)

    monkeypatch.setattr(StoreWriter, "append", fail_once)
    result = embed(cohort, "--batch-size", 8)
    assert (result.status, table(tmp_path / "run")) == (2, {})
    assert "No space left" in result.err
    assert embed(cohort).status == 0


def test_killed_and_concurrent_jobs_leave_a_whole_run(tmp_path, slide_file):
    (cohort := tmp_path / "cohort").mkdir()
    for number in range(12):
        shutil.copy(slide_file, cohort / f"{number}.svs")
    command = [
        sys.executable,
        "-m",
        "tilestream",
        "tile",
        cohort,
        "--images",
        "--batch-size",
        "4",
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as victim:
        while victim.poll() is None and not list(tmp_path.glob("run/slides/*.json")):
            time.sleep(0.01)
        victim.kill()
    jobs = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    run, expected = ts.open_run(tmp_path / "run"), next(iter(ts.TileStream(slide_file))).coords
    for number in range(12):
        np.testing.assert_array_equal(run.coords(str(number)), expected)
        assert len(list(run.path.glob(f"tiles/{number}/*.png"))) == len(expected)
    assert not list(run.path.rglob(".unfinished*"))


def test_tile_saves_openslides_pixels(tmp_path, slide_file):
    assert tilestream("tile", slide_file, "--out", tmp_path, "--images").status == 0
    run = ts.open_run(tmp_path)
    for x, y in run.coords("scene").tolist():
        saved = Image.open(tmp_path / "tiles" / "scene" / f"{x}_{y}.png")
        np.testing.assert_array_equal(saved, openslide_region(slide_file, x, y, 256, 256))
    with pytest.raises(ts.InputError, match="no features"):
        run.features("scene")


def test_a_newer_run_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ts.InputError, match="upgrade tilestream"):
        ts.open_run(tmp_path)


def test_a_runs_table_can_be_given_back_as_its_slides(tmp_path, embed, scene):
    embed(write_slide(tmp_path / "40x.svs", scene, 0.25))
    assert "1 already in the run" in embed(shutil.copy(tmp_path / "run/slides.csv", tmp_path / "again.csv")).out


def test_a_withdrawn_pixel_size_is_undone(tmp_path, slide_file, embed):
    (tmp_path / "sizes.csv").write_text(f"path,mpp\n{slide_file},0.25\n")
    embed(tmp_path / "sizes.csv")
    embed(slide_file)
    assert table(tmp_path / "run")["scene"]["slide_mpp"] == "0.5"


def test_a_run_may_live_in_its_slides_folder(cohort, embed):
    assert [embed(cohort, out="cohort").status for _ in range(2)] == [0, 0]


def test_a_run_shows_in_a_notebook_with_its_names_as_text(tmp_path):
    run = feature_run(tmp_path / "<i>run", {"<script>": np.ones((3, 2)), "b": np.ones((0, 2))}, name="<b>x")
    page = run._repr_html_()
    assert "1 done, 1 empty, 0 failed; 3 stored tiles; 2 features from &lt;b&gt;x" in page
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page
