"""A run keeps its finished work: moved, copied, half-copied and edited slides, and changed encoders."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile

import tilestream as ts
from tests.support.command import tilestream
from tests.support.dicom import write_series
from tests.support.files import resize_tiles, write_tiff
from tilestream.demo.slides import write_slide
from tilestream.runs.signature import require_same_features, signature
from tilestream.slides.fingerprint import Fingerprint

MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.float().{}((2, 3))

def model(): return Model()
"""
ADDED_AFTER_0_3_0 = ("checksum", "feature_fingerprint", "pixel_fingerprint", "structure_fingerprint", "mask_checksum")


@pytest.fixture
def folder(tmp_path, scene):
    (folder := tmp_path / "slides").mkdir()
    write_slide(folder / "a.svs", scene, 0.5)
    write_slide(folder / "b.svs", scene[::-1], 0.5)
    return folder


@pytest.fixture
def embed(tmp_path):
    def call(*arguments, pooling="mean", out="run"):
        (tmp_path / "model.py").write_text(MODEL.format(pooling))
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
        return tilestream("embed", *arguments, "--out", tmp_path / out, "--encoder", f"{tmp_path}/model.py:model")

    return call


@pytest.fixture
def run(embed, folder, tmp_path):
    assert embed(folder).status == 0
    return ts.open_run(tmp_path / "run")


def as_version_0_3_0(run):
    for record in run.records():
        old = {name: value for name, value in record.items() if name not in (*ADDED_AFTER_0_3_0, "scene")}
        run.record_path(record["slide_id"]).write_text(json.dumps(old))
    del run.info["encoder"]["probe"]
    (run.path / "run.json").write_text(json.dumps(run.info))


def edit_description(path, old, new):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tag = tiff.pages[0].tags["ImageDescription"]
        assert old in tag.value
        tag.overwrite(tag.value.replace(old, new))


def test_another_file_with_a_known_id_is_refused_after_the_first_is_archived(run, embed, folder, tmp_path, tissue):
    features = run.features("a")
    shutil.rmtree(folder)
    other = write_slide(tmp_path / "a.svs", tissue, 0.5)
    for flags in ([], ["--redo"]):
        result = embed(other, *flags)
        assert result.status == 1 and f"another file, {folder / 'a.svs'}" in result.err
        np.testing.assert_array_equal(run.features("a"), features)
    run.record_path("a").unlink()
    assert embed(other).status == 0 and len(run.features("a")) == 6


@pytest.mark.parametrize("is_old", [False, True])
def test_copied_slides_are_not_embedded_again_and_their_records_follow(run, embed, folder, tmp_path, is_old):
    if is_old:
        as_version_0_3_0(run)
    digests = run.slide_digests()
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(folder)
    assert "2 already in the run" in embed(moved).out
    assert list(run.slides.path) == [str(moved / "a.svs"), str(moved / "b.svs")]
    assert run.slide_digests() == digests == ts.open_run(shutil.copytree(run.path, tmp_path / "copy")).slide_digests()
    assert "probe" in ts.open_run(run.path).encoder


def test_digests_change_only_with_the_arrays(run, embed, folder, tissue):
    before = run.slide_digests()
    write_slide(folder / "a.svs", tissue, 0.5)
    assert "redo   a: its file has changed" in embed(folder).err
    assert "redo   b: --redo was given" in embed(folder, "--redo").err
    assert [run.slide_digests()[name] == before[name] for name in "ab"] == [False, True]


def test_an_edit_between_the_samples_is_noticed(embed, tmp_path, scene):
    path = write_tiff(tmp_path / "raw.tif", scene, compression=None)
    embed(path)
    before = Fingerprint.of(path).content
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 14)
        file.write(bytes(1000))
    assert Fingerprint.of(path).content == before
    assert "its file has changed" in embed(path).err


@pytest.mark.parametrize("damage", ["truncated", "empty", "zero-filled", "one torn tile"])
def test_a_half_copied_file_leaves_the_result(run, embed, folder, damage):
    path, features, digests = folder / "a.svs", run.features("a"), run.slide_digests()
    whole, half = path.read_bytes(), path.stat().st_size // 2
    if damage == "one torn tile":
        with tifffile.TiffFile(path) as tiff:
            resize_tiles(path, [int(np.argmax(tiff.pages[0].databytecounts))], 0.5)
    else:
        path.write_bytes({"truncated": whole[:half], "empty": b""}.get(damage, whole[:half].ljust(len(whole), b"\0")))
    result = embed(folder)
    assert result.status == 1 and "keeps its earlier result" in result.err
    assert list(run.slides.status) == ["done", "done"] and "the last attempt failed" in run.slides.notes[0]
    np.testing.assert_array_equal(run.features("a"), features)
    path.write_bytes(whole)
    assert "2 already in the run" in embed(folder).out
    assert (run.slides.notes[0], run.slide_digests()) == ("", digests)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_corrected_mask_is_never_overwritten(run, embed, folder, tissue, is_old):
    if is_old:
        as_version_0_3_0(run)
    corrected, untouched = run.path / "masks/a.geojson", run.path / "masks/b.geojson"
    outlines = json.loads(corrected.read_text())
    outlines["features"][0]["properties"]["name"] = "corrected"
    corrected.write_text(text := json.dumps(outlines))
    before = untouched.read_text()
    write_slide(folder / "b.svs", tissue, 0.5)
    for flags in ([], ["--size", 128]):
        assert "masks/a.geojson is kept" in embed(folder, "--redo", *flags).err
        assert corrected.read_text() == text
    assert (untouched.read_text() == before) == is_old


def test_edited_encoder_code_is_refused_until_all_slides_are_redone(run, embed, folder):
    means, model = run.features("a"), signature(run)
    result = embed(folder, pooling="amax")
    assert result.status == 2 and "its code has changed" in result.err
    result = embed(folder / "a.svs", "--redo", pooling="amax")
    assert result.status == 2 and "such as b, are not given" in result.err
    np.testing.assert_array_equal(run.features("a"), means)

    assert embed(folder, "--redo", pooling="amax").status == 0
    assert (run.features("a") > means).all() and not list(run.path.glob("replaced-*"))
    with pytest.raises(ts.InputError, match="their code differs"):
        require_same_features(model, ts.open_run(run.path))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_failed_redo_neither_mixes_encoders_nor_loses_features(run, embed, folder, is_old):
    if is_old:
        as_version_0_3_0(run)
    means, whole = run.features("b"), (folder / "b.svs").read_bytes()
    (folder / "b.svs").write_bytes(whole[:100])
    result = embed(folder, "--redo", pooling="amax")
    assert (result.status, list(run.slides.status)) == (1, ["done", "failed"]) and "replaced-1 keeps" in result.err
    np.testing.assert_array_equal(ts.open_run(run.path / "replaced-1").features("b"), means)
    (folder / "b.svs").write_bytes(whole)
    assert embed(folder, pooling="amax").status == 0 and not (run.path / "replaced-1").exists()


@pytest.mark.parametrize("name", ["x" * 248, "x" * 250, "x" * 251, "é" * 125], ids=len)
def test_a_long_id_fails_alone(embed, folder, tmp_path, name):
    shutil.copy(folder / "a.svs", folder / f"{name}.svs")
    assert embed(folder).status == 1
    slides = ts.open_run(tmp_path / "run").slides.set_index("slide_id")
    assert list(slides.status) == ["done", "done", "failed"] and "shorter name" in slides.reason[name]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_slide_with_an_edited_description_is_a_copy(embed, folder, tmp_path, is_old):
    edit_description(shutil.copy(folder / "a.svs", folder / "c.svs"), "Aperio", "Aperio anonymised")
    embed(folder)
    run = ts.open_run(tmp_path / "run")
    if is_old:
        as_version_0_3_0(run)
    assert list(run.slides.duplicate_of) == ["", "", "a"]
    embed(folder / "c.svs", out="external", pooling="mean" if is_old else "amax")
    external = ts.open_run(tmp_path / "external")
    shared = [bool(run.fingerprints(each) & external.fingerprints(external.record("c"))) for each in run.records()]
    assert shared == [True, False, True]


def test_a_moved_slide_with_an_edited_description_is_the_same_slide(run, embed, folder, tmp_path):
    edit_description(moved := shutil.move(folder / "a.svs", tmp_path / "a.svs"), "Aperio", "Aperio anonymised")
    assert embed(moved).status == 0 and run.record("a")["path"] == str(moved)


def test_a_folder_is_fingerprinted_by_content(tmp_path):
    (tmp_path / "a.ome.zarr/0").mkdir(parents=True)
    (chunk := tmp_path / "a.ome.zarr/0/0.0").write_bytes(b"pixels")
    before = Fingerprint.of(tmp_path / "a.ome.zarr").content
    os.utime(chunk, (1e9, 1e9))
    assert Fingerprint.of(tmp_path / "a.ome.zarr").content == before
    chunk.write_bytes(b"others")
    assert Fingerprint.of(tmp_path / "a.ome.zarr").content != before


def test_a_dicom_series_is_redone_when_a_level_changes_and_not_when_a_date_does(embed, tmp_path, scene):
    (folder := tmp_path / "series").mkdir()
    write_series(folder, scene)
    assert embed(folder).status == 0
    os.utime(folder / "a4.dcm", (1e9, 1e9))
    assert "1 already in the run" in embed(folder).out
    (folder / "a4.dcm").unlink()
    assert "its file has changed" in embed(folder).err
