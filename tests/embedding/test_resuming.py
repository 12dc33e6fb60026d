"""A run keeps its finished work: moved, copied, half-copied and edited slides, and changed encoders."""

import json
import os
import re
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import tifffile

import tilestream as ts
from tests.support.command import tilestream
from tests.support.dicom import write_series
from tests.support.files import resize_tiles, write_tiff
from tests.support.outlines import feature, ring, write
from tests.support.runs import as_version_0_3_0
from tilestream.demo.slides import write_slide
from tilestream.runs.signature import require_same_features, signature
from tilestream.runs.writer import RunWriter
from tilestream.slides.fingerprint import Fingerprint

MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.float().{}((2, 3))

def model(): return Model()
"""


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


def test_a_dicom_series_is_redone_when_a_level_changes_and_not_when_a_date_does(embed, tmp_path, scene):
    (folder := tmp_path / "series").mkdir()
    write_series(folder, scene)
    assert embed(folder).status == 0
    os.utime(folder / "a4.dcm", (1e9, 1e9))
    assert "1 already in the run" in embed(folder).out
    (folder / "a4.dcm").unlink()
    assert "its file has changed" in embed(folder).err


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("is_link", [False, True])
def test_another_slide_at_the_same_path_is_refused_without_redo(run, embed, folder, scene, tmp_path, is_link, is_old):
    if is_old:
        as_version_0_3_0(run)
    features, other = run.features("a"), write_slide(tmp_path / "other.svs", scene[:, ::-1], 0.5)
    (folder / "a.svs").unlink()
    (folder / "a.svs").symlink_to(other) if is_link else shutil.copy(other, folder / "a.svs")
    result = embed(folder)
    assert result.status == 1 and "may now be another slide" in result.err
    np.testing.assert_array_equal(run.features("a"), features)

    assert embed(folder, "--redo").status == 0
    embed(other, out="alone")
    np.testing.assert_array_equal(run.features("a"), ts.open_run(tmp_path / "alone").features("other"))
    np.testing.assert_array_equal(ts.open_run(run.path / "replaced-1").features("a"), features)


def test_a_slide_whose_description_was_edited_in_place_is_processed_again(run, embed, folder):
    edit_description(folder / "a.svs", "Aperio", "Aperio anonymised")
    result = embed(folder)
    assert result.status == 0 and "redo   a: its file has changed" in result.err
    assert not list(run.path.glob("replaced-*"))


def test_tiling_an_embedded_run_again_keeps_its_features(run, folder):
    features = run.features("a")
    for _ in range(2):
        assert "replaced-1 keeps" in tilestream("tile", folder, "--out", run.path, "--redo").err
    np.testing.assert_array_equal(ts.open_run(run.path / "replaced-1").features("a"), features)


@pytest.mark.parametrize("change", ["settings", "annotations"])
def test_a_slide_that_now_ends_empty_keeps_its_features(embed, folder, tmp_path, change):
    write(tmp_path / "outlines/a.geojson", feature(ring(0, 0, 1600, 1300)))
    command = folder / "a.svs", "--annotations", tmp_path / "outlines"
    embed(*command)
    features = ts.open_run(tmp_path / "run").features("a")
    if change == "annotations":
        write(tmp_path / "outlines/a.geojson", feature(ring(0, 0, 5, 5)))
    embed(*command, "--redo", *(["--size", 2048] if change == "settings" else []))
    assert len(features) and list(ts.open_run(tmp_path / "run").slides.status) == ["empty"]
    np.testing.assert_array_equal(ts.open_run(tmp_path / "run/replaced-1").features("a"), features)


def give_old_id(run, slide_id, old_id):
    run.record_path(old_id).write_text(json.dumps(run.record(slide_id) | {"slide_id": old_id}))
    run.record_path(slide_id).unlink()
    run.store_path(slide_id).rename(run.store_path(old_id))


def test_slides_under_the_ids_of_version_0_3_0_are_not_embedded_twice(embed, tmp_path, scene):
    (folder := tmp_path / "slides").mkdir()
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    write_slide(folder / f"{decomposed}.svs", scene, 0.5)
    write_series(folder / "case-A", scene[::-1], name="DCM_", factors=[1])
    embed(folder)
    run = ts.open_run(tmp_path / "run")
    give_old_id(run, composed, decomposed)
    give_old_id(run, "case-A", "DCM_1")
    as_version_0_3_0(run)
    digests = run.slide_digests()
    assert "2 already in the run" in embed(folder).out and run.slide_digests() == digests

    write_series(folder / "case-B", scene[:, ::-1], name="DCM_", factors=[1])
    assert "3 done, 0 empty, 0 failed (2 already" in embed(folder).out
    assert set(run.slides.slide_id) == {decomposed, "DCM_1", "case-B"}
    for flags in ([], ["--size", 128]):
        copy = shutil.copytree(run.path, tmp_path / f"copy{len(flags)}")
        assert embed(folder, "--redo", *flags, out=copy.name).status == 0
        assert set(ts.open_run(copy).slides.slide_id) == {composed, "case-A", "case-B"}


def test_the_wrong_results_of_version_0_3_0_are_processed_again_and_no_others(embed, folder, tmp_path, tissue):
    tiled = {"tile": (256, 256), "compression": "zlib", "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}
    planes = np.moveaxis(tissue, 2, 0)
    tifffile.imwrite(folder / "channels.tif", planes, photometric="minisblack", metadata={"axes": "CYX"}, **tiled)
    for name, software in (("magenta", "OME Bio-Formats 7.3.1"), ("planar", "another writer")):
        path = folder / f"{name}.tif"
        tifffile.imwrite(
            path, planes, photometric="ycbcr", planarconfig="separate", subsampling=(1, 1), software=software, **tiled
        )
    embed(folder)
    run = ts.open_run(tmp_path / "run")
    # Version 0.3.0 ignored the Orientation tag.
    turned = write_tiff(folder / "b.svs", tissue, extratags=[(274, "H", 1, 6)])
    as_version_0_3_0(run, b={"source": asdict(Fingerprint.of(turned))})
    features = run.features("b")

    result = embed(folder)
    reasons = dict(re.findall(r"redo   (\w+): version 0.3.0 (.*)", result.err))
    assert reasons.keys() == {"channels", "magenta", "b"} and "2 already in the run" in result.out
    assert (
        "one of its three" in reasons["channels"] and "colours" in reasons["magenta"] and "Orientation" in reasons["b"]
    )
    assert list(run.slides.status) == ["done", "failed", "done", "done", "done"]
    np.testing.assert_array_equal(ts.open_run(run.path / "replaced-1").features("b"), features)
    assert "4 already in the run" in embed(folder).out


def test_a_slide_that_version_0_3_0_left_empty_for_halos_xml_is_processed_again(embed, folder, tmp_path):
    (outlines := tmp_path / "outlines").mkdir()
    region = '<Region Type="Rectangle"><Vertices><V X="0" Y="0"/><V X="1600" Y="1300"/></Vertices></Region>'
    (outlines / "a.xml").write_text(
        f'<Annotations><Annotation Name="Tumor"><Regions>{region}</Regions></Annotation></Annotations>'
    )
    write(outlines / "b.geojson", feature(ring(0, 0, 5, 5)))
    embed(folder, "--annotations", outlines)
    run = ts.open_run(tmp_path / "run")
    features = run.features("a")
    empty = {"status": "empty", "tiles": 0, "notes": "1 points or lines ignored"}
    as_version_0_3_0(run, a=empty | {"reason": "a.xml has no polygon to use (it has no classes)"})
    result = embed(folder, "--annotations", outlines)
    assert "redo   a: version 0.3.0 found no polygon" in result.err
    assert "redo   b: version 0.3.0 left it empty" in result.err and "1 done, 1 empty" in result.out
    np.testing.assert_array_equal(run.features("a"), features)


@pytest.mark.parametrize(
    ("scale", "size", "was", "now", "flags"),
    [
        ("level-0", 256, None, 224, "--input-size 0"),
        ("trident", 256, None, 224, "--input-size 0"),
        ("trident", 224, 224, 224, "--size 256"),
        ("trident", 224, 224, 248, "--size 256 --input-size 224"),
    ],
)
def test_a_run_of_an_earlier_preset_is_refused_with_the_flags_that_continue_it(tmp_path, scale, size, was, now, flags):
    writer = RunWriter(tmp_path, {"size": 256, "scale": scale}, {"name": "a", "size": was})
    writer.run.record_path("a").write_text(json.dumps({"slide_id": "a", "status": "done"}))
    with pytest.raises(ts.InputError, match=f"; give {flags} to continue it"):
        RunWriter(tmp_path, {"size": size, "scale": scale}, {"name": "a", "size": now})
