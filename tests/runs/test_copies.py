"""Copies, unnamed encoders and tile sizes in imported runs, and what the analyses' cohort makes of them."""

import json
import shutil

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import tilestream as ts
from tests.embedding.test_resuming import edit_description
from tests.runs.test_exchange import write_h5
from tests.support.command import tilestream
from tests.support.files import write_tiff
from tilestream.analyses.common.cohort import cohort_of
from tilestream.cohorts.settings import CohortSettings
from tilestream.demo.slides import write_slide
from tilestream.runs.copies import content_of, find_copies
from tilestream.runs.signature import require_same_features, signature

GRID = np.column_stack(np.divmod(np.arange(12), 4))


def write_bag(folder, name, seed, order=slice(None), side=256):
    features = np.random.default_rng(seed).normal(size=(len(GRID), 8)).astype(np.float32)
    write_h5(folder / f"{name}.h5", coords=side * GRID[order], features=features[order])
    return folder


def run_import(folder, out, *flags):
    return tilestream("import", folder, "--out", out, "--slide-mpp", 0.5, *flags)


def members(folder, slides, ids, **options):
    (folder / "table.csv").write_text("slide_id,patient_id\n" + "".join(f"{name},p{name}\n" for name in ids))
    return [each.slide_id for each in cohort_of([folder / "table.csv"], [slides], CohortSettings(), **options).members]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_bag_in_another_row_order_is_a_copy(tmp_path, is_old):
    for name, seed, order in (("a", 0, slice(None)), ("b", 1, slice(None)), ("c", 0, slice(None, None, -1))):
        write_bag(tmp_path / "clam", name, seed, order)
    run_import(tmp_path / "clam", tmp_path / "run")
    run = ts.open_run(tmp_path / "run")
    expected = run.fingerprints(run.record("c"))
    for record in run.records() if is_old else ():
        del record["feature_fingerprint"]
        run.record_path(record["slide_id"]).write_text(json.dumps(record))
    assert run.fingerprints(run.record("c")) == expected
    assert list(run.slides.duplicate_of) == ["", "", "a"]
    assert members(tmp_path, run.path, "abc") == ["a", "b"]


def test_files_with_the_same_pixels_are_copies_before_they_are_embedded(tmp_path, scene):
    (folder := tmp_path / "slides").mkdir()
    write_slide(folder / "a.svs", scene, 0.5)
    edit_description(shutil.copy(folder / "a.svs", folder / "b.svs"), "Aperio", "Aperio anonymised")
    write_tiff(folder / "c.tif", scene[::-1], compression="lzw")
    write_tiff(folder / "d.tif", scene[::-1], compression="zlib")
    write_tiff(folder / "e.tif", scene[:, ::-1], compression="zlib")
    assert members(tmp_path, folder, "abcde") == ["a", "c", "e"]


def test_scenes_of_one_file_are_not_copies():
    record = {"source": {"content": "0123"}}
    assert content_of(record) == content_of(record | {"scene": 1}) == "0123" != content_of(record | {"scene": 2})


def test_copies_are_the_connected_components():
    rng = np.random.default_rng(0)
    for _ in range(50):
        fingerprints = {f"s{number}": {f"f{each}" for each in rng.integers(40, size=2)} for number in range(15)}
        ids = np.array(sorted(fingerprints))
        shared = np.array([[len(fingerprints[a] & fingerprints[b]) for a in ids] for b in ids])
        count, labels = connected_components(shared)
        groups = [ids[labels == label] for label in range(count)]
        assert find_copies(fingerprints) == {copy: group[0] for group in groups for copy in group[1:]}


def test_tiles_of_different_physical_size_are_refused(tmp_path):
    for seed, (name, side) in enumerate((("a", 256), ("b", 300), ("c", 512))):
        write_bag(tmp_path / "clam", name, seed, side=side)
    run_import(tmp_path / "clam", run := tmp_path / "run")
    with pytest.raises(ts.InputError, match=r"128 µm \(a\) to 256 µm \(c\)"):
        members(tmp_path, run, "abc")
    assert members(tmp_path, run, "ab") == ["a", "b"]
    assert members(tmp_path, run, "abc", one_tile_size=False) == ["a", "b", "c"]


def test_two_unnamed_encoders_never_share_a_run(tmp_path):
    resnet, uni = write_bag(tmp_path / "clam/resnet", "a", 0), write_bag(tmp_path / "clam/uni", "b", 1)
    assert run_import(tmp_path / "clam", tmp_path / "both").status == 2
    run = tmp_path / "run"
    assert run_import(resnet, run).status == 0
    for flags in ([], ["--encoder", "uni"]):
        result = run_import(uni, run, *flags)
        assert result.status == 2 and "unnamed encoder" in result.err

    assert run_import(write_bag(resnet, "c", 2), run).status == 0
    assert run_import(resnet, run, "--encoder", "resnet50").status == 0
    assert "--encoder resnet50 (now uni)" in run_import(uni, run, "--encoder", "uni").err
    assert run_import(write_bag(tmp_path / "more", "d", 3), run, "--encoder", "resnet50").status == 0
    assert list(ts.open_run(run).slides.slide_id) == ["a", "c", "d"]


def test_a_model_of_an_unnamed_encoder_scores_only_its_own_features(tmp_path):
    for seed, name in enumerate("ab"):
        run_import(write_bag(tmp_path / name, name, seed), tmp_path / f"run-{name}")
    model = signature(ts.open_run(tmp_path / "run-a"))
    require_same_features(model, ts.open_run(shutil.move(tmp_path / "run-a", tmp_path / "moved")))
    with pytest.raises(ts.InputError, match="--encoder NAME"):
        require_same_features(model, ts.open_run(tmp_path / "run-b"))


def test_an_import_keeps_finished_slides_and_survives_a_long_id(tmp_path):
    run_import(write_bag(tmp_path / "first", "a", 0), tmp_path / "run", "--encoder", "uni")
    run = ts.open_run(tmp_path / "run")
    features = run.features("a")
    shutil.rmtree(tmp_path / "first")
    for seed, name in enumerate(["a", "b", "x" * 252], start=1):
        write_bag(tmp_path / "second", name, seed)
    result = run_import(tmp_path / "second", run.path, "--encoder", "uni")
    assert result.status == 1 and "from another file" in result.err
    assert list(run.slides.status) == ["done", "done", "failed"]
    np.testing.assert_array_equal(run.features("a"), features)


def test_one_shared_file_does_not_let_an_unnamed_encoder_into_a_run(tmp_path):
    resnet = write_bag(write_bag(tmp_path / "resnet", "a", 0), "b", 1)
    run_import(resnet, run := tmp_path / "run")
    shutil.copy(resnet / "a.h5", write_bag(tmp_path / "uni", "c", 2))
    result = run_import(tmp_path / "uni", run)
    assert result.status == 2 and "unnamed encoder" in result.err
    assert list(ts.open_run(run).slides.slide_id) == ["a", "b"]


def test_a_changed_feature_file_does_not_destroy_the_imported_features(tmp_path):
    options = {"out": tmp_path / "run", "slide_mpp": 0.5, "encoder": "uni"}
    before = ts.import_features(write_bag(tmp_path / "in", "a", 0), **options).features("a")
    run = ts.import_features(write_bag(tmp_path / "in", "a", 1), **options)
    assert (run.features("a") != before).any()
    np.testing.assert_array_equal(ts.open_run(run.path / "replaced-1").features("a"), before)
