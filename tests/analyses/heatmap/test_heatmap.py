"""`heatmap`, as users run it."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.stats import rankdata

import tilestream as ts
from tests.support.clam import PlainClam
from tests.support.classify import QUICK, cohort, refusal, succeeds, train_on_features, train_within_annotations
from tilestream.analyses.classify.settings import ClamSettings
from tilestream.analyses.common.maps.scales import scale_colours
from tilestream.analyses.heatmap.result import HeatmapResult
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.runs.results.reader import Result
from tilestream.runs.store import chunk_path


@pytest.fixture
def trained(tmp_path_factory):
    return train_on_features(tmp_path_factory.getbasetemp())


@pytest.fixture
def annotated(synthetic, tmp_path_factory):
    return train_within_annotations(
        tmp_path_factory.getbasetemp(), synthetic.run.path, synthetic.table, synthetic.annotations
    )


def test_heatmap_without_slides_gives_the_models_own_scores(trained, tmp_path):
    assert "blank backdrop" in succeeds("heatmap", trained.run, "--out", tmp_path).out
    result, run = Result(tmp_path), ts.open_run(trained.run)
    tested = trained.result.table("predictions.csv", ["label", "predicted"]).query("part == 'test'")
    tiles, chosen = result.table("top_tiles.csv", ["predicted"]), trained.result.facts["folds_by_validation"][:2]
    assert set(tiles.slide_id[tiles.role == "held-out"]) == set(tested.slide_id[tested.fold.isin(chosen)])
    assert set(tiles.slide_id[tiles.role == "training"]) == set(tested.slide_id[~tested.fold.isin(chosen)])
    counts = tiles[tiles.role == "random"].groupby("slide_id").size()
    assert counts.tolist() == [1] + [5] * 26 and not tiles.duplicated(["slide_id", "role", "x", "y"]).any()

    for row in tested.itertuples():
        plain = PlainClam(8, 2, ClamSettings(hidden=16, attention_hidden=8)).eval()
        plain.load_state_dict(load_file(trained.result.path / f"models/fold-{row.fold}.safetensors"))
        scores = plain(torch.from_numpy(run.features(row.slide_id)).float())[1][0].detach().numpy()
        table = pd.read_csv(tmp_path / f"maps/{row.slide_id}.csv")
        np.testing.assert_allclose(table.attention, scores, atol=1e-4)
        np.testing.assert_allclose(table.percentile, 100 * (rankdata(scores) - 0.5) / len(scores), atol=1e-3)
        best = tiles.query("role == 'held-out' and slide_id == @row.slide_id")[["x", "y"]].values.tolist()
        assert best == run.coords(row.slide_id)[np.argsort(-scores)[: 5 if row.fold in chosen else 0]].tolist()
        features = json.loads((tmp_path / f"maps/{row.slide_id}.geojson").read_text())["features"]
        boxes = [shapely.geometry.shape(each["geometry"]).bounds for each in features]
        assert boxes == [(x, y, x + 256, y + 256) for x, y in run.coords(row.slide_id)]
        assert [each["properties"]["measurements"]["attention"] for each in features] == pytest.approx(scores, abs=1e-4)


def test_a_vast_slide_is_drawn_small_and_qupath_gets_its_scanned_area(trained, tmp_path):
    run, _ = cohort(tmp_path, ["a"], prefix="vast-")
    record = ts.open_run(run).record_path("vast-s00")
    vast = {"width": 200_000, "height": 100_000, "bounds": [100, 50, 190_000, 90_000]}
    record.write_text(json.dumps(json.loads(record.read_text()) | vast))
    succeeds("classify", run, "--model", trained.run)
    succeeds("heatmap", run)
    assert max(Image.open(run / "heatmaps/maps/vast-s00.jpg").size) <= 2000
    first = json.loads((run / "heatmaps/maps/vast-s00.geojson").read_text())["features"][0]
    assert shapely.geometry.shape(first["geometry"]).bounds == (-100, -50, 156, 206)


def test_naming_the_classifier_or_leaving_out_the_geojson_asks_the_same_question(trained, tmp_path):
    run, out = shutil.copytree(trained.run, tmp_path / "run"), tmp_path / "maps"
    only = ts.open_result(run / "classify").slide_predictions.slide_id[0]
    result = ts.heatmap(run, out=out, only=only)
    assert "--only limits the maps, not this list" in result.summary()
    for role, count in result.top_tiles.role.value_counts().items():
        assert f'  {count} "{role}" tiles ' in result.summary()
    ts.heatmap(run, out=out, only=only, classifier=run / "classify", no_geojson=True)
    assert not list(tmp_path.glob("maps.*"))
    ts.heatmap(run, out=out, only=only, top=2)
    assert (tmp_path / "maps.top-5").is_dir()


def test_heatmap_refuses_features_that_changed_since(trained, tmp_path):
    run, _ = cohort(tmp_path, ["<b>-", "<b>+"] * 14, sizes=(0, 1, 7, 15), seed=5)
    shutil.copytree(trained.result.path, run / "classify")
    assert "run `tilestream classify` again" in refusal("heatmap", run)
    assert "--only s99 is not a tested slide" in refusal("heatmap", trained.run, "--only", "s99")
    assert "--overlap reads the slides" in refusal("heatmap", trained.run, "--overlap", 0.5)


@pytest.mark.parametrize("change", ["coords", "tile_side", "gone", "scores"])
def test_heatmap_refuses_tiles_that_moved_or_went(trained, tmp_path, change):
    run = ts.open_run(shutil.copytree(trained.run, tmp_path / "run"))
    if change == "coords":
        (run.coords("s09") + 128).tofile(chunk_path(run.store_path("s09"), "coords"))
    elif change == "tile_side":
        run.record_path("s09").write_text(json.dumps(run.record("s09") | {"tile_side": 512.0}))
    elif change == "gone":
        run.record_path("s09").unlink()
    else:
        (run.path / "classify/attention/s09.safetensors").write_bytes(b"")
    assert re.search("s09.*classify`? again", refusal("heatmap", run.path))
    assert not (run.path / "heatmaps").exists()


@pytest.mark.parametrize(("folds", "best"), [(2, 1), (3, 1), (8, 3)])
def test_heatmap_leaves_training_patients_with_any_number_of_folds(tmp_path, folds, best):
    run, table = cohort(tmp_path, ["a", "b"] * 8)
    succeeds("classify", run, "--table", table, *QUICK, "--folds", folds, "--epochs", 1)
    succeeds("heatmap", run, "--only", "s00")
    result = Result(run / "heatmaps")
    patients = result.table("top_tiles.csv").groupby("role").patient_id.nunique()
    assert len(result.facts["folds"]) == best and patients["held-out"] + patients["training"] == 16
    assert patients["training"] >= 8


def test_top_and_random_tiles_keep_to_the_annotations(synthetic, annotated, tmp_path):
    inside = synthetic.run.select(annotations=synthetic.annotations)
    whole = annotated.path / annotated.table("comparison.csv").result[1]
    for classifier, flags, roles in (
        (whole, ("--annotations", synthetic.annotations), ["random"]),
        (annotated.path, (), ["random", "held-out", "training"]),
    ):
        succeeds(
            "heatmap", synthetic.run.path, "--classifier", classifier, "--out", tmp_path, "--only", "demo-1", *flags
        )
        result = Result(tmp_path)
        tiles = result.table("top_tiles.csv")
        assert result.facts["random_from"] == "annotations"
        for slide_id, own in tiles[tiles.role.isin(roles)].groupby("slide_id"):
            assert set(zip(own.x, own.y, strict=True)) <= set(map(tuple, inside.coords(slide_id)))
    shown = tiles.query("role == 'held-out' and correct == 1")
    assert len(list((tmp_path / "top_tiles").iterdir())) == len(shown) > 0
    row = shown.iloc[0]
    saved = np.array(Image.open(tmp_path / f"top_tiles/{row.slide_id}.fold-{row.fold}.rank-1.jpg"), float)
    with ts.open_slide(synthetic.slides / f"{row.slide_id}.svs") as slide:
        assert np.abs(saved - slide.read(row.x, row.y, 128, 128).numpy()).mean() < 5
    page = HeatmapResult(tmp_path).section().to_html()
    assert page.count("; true label: ") == 2 and f"<span>{row.slide_id}</span>x={row.x}, y={row.y}" in page


def test_a_marked_tile_is_hottest_where_it_lies_on_a_wide_slide_read_from_a_reduced_level(tmp_path):
    pixels = generate_tissue(2048, 1024)
    pixels[256:512, 1280:1536] = pixels[256:512, 1280:1536] // 3 + (10, 0, 40)
    slide, encoder = write_slide(tmp_path / "wide.svs", pixels, 0.5), "tilestream.demo.encoder:small"
    run = ts.embed(slide, tmp_path / "run", encoder, size=64, mpp=2.0, workers=0, quiet=True)
    features, marked = run.features("wide").astype(np.float32), run.coords("wide").tolist().index([1280, 256])
    assert run.record("wide")["level"] > 0
    # A model whose attention rises with likeness to the marked tile.
    plain, towards = PlainClam(64, 2, ClamSettings(hidden=1, attention_hidden=1)), features[marked] - features.mean(0)
    weights = {name: torch.full_like(value, name.endswith("weight")) for name, value in plain.state_dict().items()}
    weights["attention_net.0.weight"] = torch.from_numpy(towards / (towards @ towards))[None]
    weights["attention_net.0.bias"] = 1 - weights["attention_net.0.weight"] @ torch.from_numpy(features.mean(0))
    torch.save(weights, tmp_path / "model.pt")
    succeeds("classify", run.path, "--model", tmp_path / "model.pt")

    def redness(*flags):
        succeeds("heatmap", run.path, *flags)
        picture = np.array(Image.open(run.path / "heatmaps/maps/wide.jpg"), float)[:500, 1000:]
        return picture[..., 0] - picture[..., 1]

    coarse, scale = redness(), 1000 / 2048
    hottest = 0.65 * np.subtract(*scale_colours(np.array(0.984))[:2].astype(float))
    for x, y in ((1300, 276), (1516, 492)):
        assert coarse[round(y * scale), round(x * scale)] == pytest.approx(hottest, abs=6)
    top = Result(run.path / "heatmaps").table("top_tiles.csv").iloc[0]
    assert (top.x, top.y) == (1280, 256)
    fine = redness("--overlap", 0.5)
    assert fine[135:240, 635:740].min() > 0.9 * hottest and np.abs(fine - coarse).mean() > 5
    (tmp_path / "other.py").write_text("import torch\ndef make():\n    return torch.nn.Conv2d(3, 64, 64), {}\n")
    assert "the run's own --encoder" in refusal(
        "heatmap", run.path, "--overlap", 0.5, "--encoder", f"{tmp_path}/other.py:make"
    )
