"""What analyses share: result folders, a run's pixels, maps, folds and statistics."""

import os
import shutil
import time

import numpy as np
import openslide
import pandas as pd
import pytest
import zarr
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.common.classification_metrics import auc
from tilestream.analyses.common.cohort import splits_of
from tilestream.analyses.common.figures import rasterise_tiles
from tilestream.cohorts.settings import SplitSettings
from tilestream.runs.pixels import RunPixels
from tilestream.runs.results.reader import Result
from tilestream.runs.results.writer import write_result
from tilestream.runs.signature import require_same_features, signature


def write(out, number, kind="cluster"):
    with write_result(out, kind) as draft:
        draft.table("a.csv", pd.DataFrame({"slide_id": ["007", "=1+1", "NA"], "value": [number, np.nan, -1.5]}))
        draft.json(f"only/{number}.json", {"value": np.float32("nan")})


def test_a_result_reads_back_with_its_ids_as_text(tmp_path):
    write(tmp_path / "r", 1)
    result = Result(tmp_path / "r", "cluster")
    assert result.table("a.csv").slide_id.tolist() == ["007", "=1+1", "NA"]
    np.testing.assert_array_equal(result.table("a.csv").value, [1, np.nan, -1.5])
    assert "'=1+1" in (tmp_path / "r/a.csv").read_text()
    assert result.json("only/1.json") == {"value": None}


def test_a_rerun_replaces_its_own_files_and_keeps_the_users(tmp_path):
    write(out := tmp_path / "r", 1)
    (out / "a.csv").write_text("filled in")
    (out / "only/notes.txt").write_text("mine")
    for number in (2, 3):
        write(out, number)
        assert (out / "a.edited.csv").read_text() == "filled in"
        assert sorted(each.name for each in (out / "only").iterdir()) == [f"{number}.json", "notes.txt"]
    with pytest.raises(KeyboardInterrupt), write_result(out, "cluster"):
        raise KeyboardInterrupt
    assert Result(out).table("a.csv").value[0] == 3
    assert [each.name for each in tmp_path.iterdir()] == ["r"]


def test_a_draft_of_several_days_outlives_other_jobs_in_its_run(tmp_path):
    feature_run(tmp_path, {"a": np.ones((1, 2))})
    with write_result(tmp_path / "classify", "classify") as draft:
        os.utime(draft.folder, (time.time() - 3 * 86400,) * 2)
        feature_run(tmp_path, {"b": np.ones((1, 2))})
        write(tmp_path / "clusters", 1)
    assert Result(tmp_path / "classify").kind == "classify"


def test_a_result_never_replaces_another_folder(tmp_path):
    write(tmp_path / "r", 1)
    for out in (tmp_path, tmp_path / "r", tmp_path / "r/a.csv"):
        with pytest.raises(ts.InputError, match="choose another --out"):
            write(out, 2, "survival")


def test_features_are_those_that_zarr_reads(synthetic):
    stored = zarr.open_group(synthetic.run.store_path("demo-1"), mode="r")
    np.testing.assert_array_equal(synthetic.run.features("demo-1"), stored["features"][:])
    np.testing.assert_array_equal(synthetic.run.coords("demo-1"), stored["coords"][:])
    view = synthetic.run.select(annotations=synthetic.annotations)
    np.testing.assert_array_equal(view.features("demo-1", slice(1, None, 3)), view.features("demo-1")[1::3])


def test_tiles_are_openslides(synthetic):
    ids, coords = ["demo-2", "demo-1", "demo-2"], synthetic.run.coords("demo-1")[[3, 20, 40]]
    for slide_id, place, tile in zip(ids, coords, RunPixels(synthetic.run).tiles(ids, coords), strict=True):
        expected = openslide.OpenSlide(synthetic.slides / f"{slide_id}.svs").read_region(tuple(place), 0, (128, 128))
        np.testing.assert_array_equal(tile, expected.convert("RGB"))


@pytest.mark.parametrize("stain", ["none", "vahadane", "vahadane-per-tile"])
def test_normalised_tiles_are_the_streams(tmp_path, slide_file, stain):
    assert tilestream("tile", slide_file, "--out", tmp_path, "--stain", stain, "--mpp", 0.8, "--size", 96).status == 0
    (batch,) = ts.TileStream(slide_file, 96, 0.8, stain, device="cpu")
    again = RunPixels(ts.open_run(tmp_path)).tiles(["scene"] * len(batch.coords), batch.coords.numpy(), normalised=True)
    np.testing.assert_array_equal(again, batch.images)


def test_a_moved_slide_is_found_and_another_is_refused(tmp_path, six_slides):
    shutil.copy(six_slides[0], tmp_path / "a.svs")
    tilestream("tile", tmp_path / "a.svs", "--out", tmp_path / "run", "--mpp", 1)
    run = ts.open_run(tmp_path / "run")
    shutil.copy(six_slides[1], tmp_path / "a.svs")
    assert "not the file that the run read" in RunPixels(run).faults(["a"])["a"]
    (tmp_path / "a.svs").unlink()
    assert "--slides" in RunPixels(run).faults(["a"])["a"]
    assert RunPixels(run, six_slides[0].parent).faults(["a"]) == {}


def test_a_model_refuses_a_run_of_other_weights(tmp_path):
    first, renamed, other = (
        feature_run(tmp_path / name, {"a": np.ones((2, 4))}, name=name, weights_sha256=weights)
        for name, weights in (("first", "1"), ("renamed", "1"), ("other", "2"))
    )
    require_same_features(signature(first), renamed)
    with pytest.raises(ts.InputError, match="weights_sha256 2"):
        require_same_features(signature(first), other)


def test_a_split_file_that_parts_a_patient_is_refused(tmp_path):
    (tmp_path / "old.csv").write_text("slide_id,patient_id\n" + "".join(f"s{n},p{n}\n" for n in range(12)))
    (tmp_path / "new.csv").write_text("slide_id,patient_id\n" + "".join(f"s{n},q{n % 2}\n" for n in range(12)))
    tilestream("split", tmp_path / "old.csv", "--out", tmp_path / "splits.json")
    with pytest.raises(ts.InputError, match="on two sides"):
        splits_of(ts.load_cohort(tmp_path / "new.csv"), tmp_path / "splits.json", SplitSettings())


@given(st.integers(0, 999))
def test_auc_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, labels, weights = rng.integers(0, 6, 20), rng.permutation(20) < 7, rng.integers(1, 4, (3, 20))
    expected = [roc_auc_score(labels, scores, sample_weight=each) for each in weights]
    np.testing.assert_allclose(auc(scores, labels, weights), expected)


@given(st.integers(0, 999))
def test_overlapping_tiles_are_averaged_in_place(seed):
    rng = np.random.default_rng(seed)
    coords, values = 4 * rng.integers(0, (26, 11), (9, 2)), rng.random((9, 1))
    totals, counts = np.zeros((2, 14, 29))
    for (x, y), value in zip(coords // 4, values, strict=True):
        totals[y : y + 3, x : x + 3] += value
        counts[y : y + 3, x : x + 3] += 1
    means, covered = rasterise_tiles((14, 29), 4, coords, 12, values)
    np.testing.assert_array_equal(covered, counts > 0)
    np.testing.assert_allclose(means[covered, 0], totals[covered] / counts[covered], rtol=1e-5)
