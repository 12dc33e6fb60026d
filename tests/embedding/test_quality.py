"""Focus scores, flags and segmenters, from the slides to the run folder."""

import json
import os
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import zarr

import tilestream as ts
from tests.support.command import tilestream
from tests.support.runs import as_version_0_3_0, feature_run
from tests.support.tissue import BACKGROUND, lung_section
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section
from tilestream.runs.flags import find_flags

SMALL = {
    "encoder": "tilestream.demo.encoder:small",
    "size": 128,
    "mpp": 1,
    "workers": 0,
    "device": "cpu",
    "quiet": True,
}
EXPECTED = {"blurred": "blurred", "folded": "folds", "faded": "weak stain"}


def half_blurred(pixels):
    middle = pixels.shape[1] // 2
    return np.hstack([pixels[:, :middle], cv2.GaussianBlur(pixels[:, middle:], (0, 0), 4)])


def write_faulty_cohort(folder, tissue, mpp):
    """Four clean slides, and one each that is half blurred, folded and 75% faded."""
    tissue = tissue.clip(0, BACKGROUND)
    folded = tissue.copy()
    folded[700:950] = tissue[700:950] * (tissue[950:1200] / BACKGROUND)
    faded = cv2.LUT(tissue, (BACKGROUND * (np.arange(256) / BACKGROUND) ** 0.25).astype(np.uint8))
    sections = {f"clean-{turns}": np.rot90(tissue, turns) for turns in range(4)}
    for name, pixels in (sections | {"blurred": half_blurred(tissue), "folded": folded, "faded": faded}).items():
        padded = np.pad(pixels, ((256, 256), (256, 256), (0, 0)), constant_values=BACKGROUND)
        write_slide(folder / f"{name}.svs", padded, mpp)
    return folder


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    scene = generate_tissue(1600, 1300, 1.0, cover=section(1600, 1300))
    folder = tmp_path_factory.mktemp("focus")
    write_slide(folder / "sharp.svs", scene, 1.0)
    write_slide(folder / "half.svs", half_blurred(scene), 1.0)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, slides):
    return ts.embed(slides, tmp_path_factory.mktemp("run"), **SMALL)


@pytest.mark.parametrize("source", ["synthetic", "real"])
def test_blurred_folded_and_faded_slides_are_flagged_alone_and_in_a_cohort(request, tmp_path, source):
    if source == "real":
        tissue, mpp = lung_section(request.getfixturevalue("real_data") / "lung-tiles/lung_aca", 10), 0.5
    else:
        tissue, mpp = generate_tissue(1792, 1792, 1.0), 1.0
    (folder := tmp_path / "slides").mkdir()
    write_faulty_cohort(folder, tissue, mpp)
    cohort = ts.embed(folder, tmp_path / "cohort", **SMALL)
    table = pd.read_csv(cohort.path / "slides.csv", keep_default_na=False).set_index("slide_id")
    assert set(table.index[table["flags"] != ""]) == set(EXPECTED)
    assert table.blurred_fraction["blurred"] > 0.35 and table.blurred_fraction.drop("blurred").max() < 0.1
    assert set(table.tissue_detector) == {"tilestream-2"} and not table.blurred_tiles.any()
    assert "3 slides are flagged" in cohort.summary()
    page = ts.report(cohort).path.read_text("utf-8")
    assert "Stain strength" in page and "found by tilestream-2" in page
    for name, reason in EXPECTED.items():
        assert reason in table["flags"][name] and f"{reason}: 1" in cohort.summary() and table["flags"][name] in page
        alone = tilestream("tile", folder / f"{name}.svs", "--out", tmp_path / name, "--size", 128, "--mpp", 1)
        assert alone.status == 0 and f"1 slide is flagged ({reason}: 1)" in alone.out
    assert (
        "no slide is flagged" in tilestream("tile", folder / "clean-0.svs", "--out", tmp_path / "clean", "--mpp", 1).out
    )


def test_each_shard_counts_its_own_flags_and_the_table_compares_all_slides(tmp_path, six_slides):
    tiny = write_slide(tmp_path / "tiny.svs", generate_tissue(200, 200, 1.0), 1.0)
    options = SMALL | {"size": 96}
    for shard in ("0/2", "1/2"):
        ts.embed([*six_slides, tiny], tmp_path / "run", shard=shard, **options)
    flags = pd.read_csv(tmp_path / "run/slides.csv").set_index("slide_id")["flags"].dropna()
    assert list(flags.index) == ["tiny"] and "less tissue" in flags["tiny"]
    again = [ts.embed([*six_slides, tiny], tmp_path / "run", shard=f"{n}/2", **options).summary() for n in range(2)]
    assert sorted("1 slide is flagged" in summary for summary in again) == [False, True]


@pytest.mark.parametrize(("area", "shown"), [(151.16, "150"), (1.04, "1"), (0.256, "0.26")])
def test_an_area_of_ink_is_written_without_an_exponent(run, area, shown):
    record = next(each for each in run.records() if each["status"] == "done") | {"ink_mm2": area, "tissue_mm2": 1}
    assert f"pen ink ({shown} mm²)" in find_flags([record], {})[record["slide_id"]]


def test_flags_need_no_features(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    made = feature_run(tmp_path, {f"s{n}": rng.normal(1 + 2 * (n == 4), 1, (300, 16)) for n in range(40)})
    with monkeypatch.context() as patch:
        patch.setattr(np, "memmap", None)
        assert made.flags() == {"s4": ["unusual features"]}
    as_version_0_3_0(made)
    assert made.flags() == {"s4": ["unusual features"]}


def test_a_run_stores_the_streams_scores(run, slides):
    scores = np.concatenate([batch.focus for batch in ts.TileStream(slides / "half.svs", 128, 1, device="cpu")])
    np.testing.assert_array_equal(run.focus("half"), scores)
    np.testing.assert_array_equal(zarr.open_group(run.store_path("half"))["focus"][:, 0], scores)
    assert run.focus("half").dtype == np.float32


def test_min_focus_drops_the_same_tiles_in_every_job(run, slides, tmp_path):
    is_sharp = run.focus("half") >= 0.3
    lefts = run.coords("half")[:, 0]
    assert is_sharp[lefts < 800 - 128].all() and not is_sharp[lefts >= 800].any()
    flags = "--size", 128, "--mpp", 1, "--min-focus", 0.3
    assert tilestream("tile", slides, "--out", tmp_path / "tiled", *flags, "--workers", 1).status == 0
    embedded = ts.embed(slides, tmp_path / "embedded", min_focus=0.3, **SMALL)
    selected, view = ts.select(run, tmp_path / "selected", min_focus=0.3), run.select(min_focus=0.3)
    for each in (ts.open_run(tmp_path / "tiled"), embedded, selected, view):
        np.testing.assert_array_equal(each.coords("half"), run.coords("half")[is_sharp])
        np.testing.assert_array_equal(each.focus("half"), run.focus("half")[is_sharp])
        assert each.count_tiles("half") == is_sharp.sum()
    for each in (embedded, selected):
        np.testing.assert_allclose(each.features("half"), view.features("half"), atol=2e-3)
        record = each.record("half")
        assert (record["blurred_tiles"], record["unselected_tiles"]) == ((~is_sharp).sum(), 0)
        assert record["blurred_fraction"] == run.record("half")["blurred_fraction"]
    with pytest.raises(ts.InputError, match="min_focus"):
        ts.embed(slides, tmp_path / "embedded", **SMALL)
    with pytest.raises(ts.InputError, match="min_focus"):
        ts.select(run, tmp_path / "selected")
    with pytest.raises(ts.InputError, match="from 0 to 1"):
        run.select(min_focus=30)
    assert "too blurred" in ts.select(run, tmp_path / "none", min_focus=1).record("half")["reason"]


def test_lost_scores_are_restored_and_do_not_change_the_digest(run, slides, tmp_path):
    copy = ts.open_run(shutil.copytree(run.path, tmp_path / "copy"))
    shutil.rmtree(copy.store_path("half") / "focus")
    assert "1 already in the run" in ts.embed(slides, copy.path, **SMALL).summary()
    np.testing.assert_array_equal(copy.focus("half"), run.focus("half"))
    as_version_0_3_0(copy)
    assert ts.select(copy, tmp_path / "unscored").slide_digests() == run.slide_digests()


def test_an_old_run_keeps_its_slides_and_retries_the_empty_ones(run, slides, tmp_path):
    old = ts.open_run(shutil.copytree(run.path, tmp_path / "old"))
    as_version_0_3_0(old)
    with pytest.raises(ts.InputError, match="no focus scores"):
        ts.select(old, tmp_path / "refused", min_focus=0.3)
    assert not (tmp_path / "refused").exists()
    empty = {"status": "empty", "tiles": 0, "tissue_mm2": 0.0, "reason": "no tile holds enough tissue"}
    as_version_0_3_0(old, half=empty)
    (old.path / "masks/half.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    digest = old.slide_digests()["sharp"]

    assert "2 done, 0 empty, 0 failed (1 already in the run)" in ts.embed(slides, old.path, **SMALL).summary()
    assert list(old.slides.tissue_detector) == ["tilestream-2", "tilestream-1"]
    assert old.slide_digests()["sharp"] == digest and old.record("sharp")["feature_summary"]
    assert json.loads((old.path / "masks/half.geojson").read_text())["features"]
    with pytest.raises(ts.SlideError, match=r"sharp has no focus scores.*--redo"):
        old.focus("sharp")
    mixed = tilestream("select", old.path, "--out", tmp_path / "mixed", "--min-focus", 0.3)
    assert mixed.status == 1 and list(ts.open_run(tmp_path / "mixed").slides.status) == ["done", "failed"]


def test_an_old_slide_that_stays_empty_is_retried_once_and_keeps_its_digest(tmp_path):
    blank = write_slide(tmp_path / "blank.svs", np.full((600, 600, 3), 240, np.uint8), 1.0)
    as_version_0_3_0(old := ts.embed(blank, tmp_path / "run", **SMALL))
    before = old.slide_digests()
    assert ["already" in ts.embed(blank, old.path, **SMALL).summary() for _ in range(2)] == [False, True]
    assert old.slide_digests() == before


def test_an_import_has_no_scores(run, tmp_path):
    ts.export(run, tmp_path / "trident", format="trident")
    imported = ts.import_features(tmp_path / "trident", tmp_path / "imported")
    assert set(imported.slides.tissue_detector) == {""}
    with pytest.raises(ts.SlideError, match="because it was imported"):
        imported.select(min_focus=0.3).coords("half")


SEGMENTER = """
import os
from pathlib import Path

def left(overview, mpp):
    Path(__file__).with_name("process").write_text(str(os.getpid()))
    mask = overview.min(axis=2) < 220
    mask[:, mask.shape[1] // 2 :] = False
    return mask
"""


@pytest.mark.parametrize("form", ["file", "importable", "local"])
def test_a_segmenter_reaches_the_workers(run, slides, tmp_path, monkeypatch, capsys, form):
    (tmp_path / f"segmenter_{form}.py").write_text(SEGMENTER)
    monkeypatch.syspath_prepend(tmp_path)
    left = __import__(f"segmenter_{form}").left
    segmenter = {"file": f"{tmp_path}/segmenter_file.py:left", "importable": left, "local": lambda *given: left(*given)}
    job, options = (ts.embed, SMALL) if form == "file" else (ts.tile, {"size": 128, "mpp": 1})
    made = job(slides / "sharp.svs", tmp_path / "run", segmenter=segmenter[form], **options | {"workers": 1})
    assert made.coords("sharp")[:, 0].max() < 800 < run.coords("sharp")[:, 0].max()
    assert ("lambda>@" if form == "local" else "left@") in made.slides.tissue_detector[0]
    assert made.flags() == {"sharp": ["tissue left out"]}
    is_in_this_process = (tmp_path / "process").read_text() == str(os.getpid())
    assert is_in_this_process == (form == "local") == ("runs in this process" in capsys.readouterr().err)
    with pytest.raises(ts.InputError, match="segmenter"):
        job(slides / "sharp.svs", tmp_path / "run", **options | {"workers": 0})


def test_coords_from_remembers_that_a_filter_saw_the_patient(run, slides, tmp_path):
    source = ts.open_run(shutil.copytree(run.path, tmp_path / "source"))
    ts.tile(slides, tmp_path / "earlier", coords_from=source.path, workers=0)
    source.record_path("half").write_text(json.dumps(source.record("half") | {"seen_by_filter": True}))
    ts.export(source, tmp_path / "trident", format="trident")
    for out, tiles in [("earlier", source.path), ("new", source.path), ("of-tool", tmp_path / "trident")]:
        made = ts.tile(slides, tmp_path / out, coords_from=tiles, workers=0)
        assert (made.seen_by_filter("half"), made.seen_by_filter("sharp")) == (True, False)
