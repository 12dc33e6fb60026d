"""`classify` and `heatmap`, as users call them."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

import tilestream as ts
from tests.support.clam import PlainClam
from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.classify import result as classify_report
from tilestream.analyses.classify.metrics import summarise
from tilestream.analyses.classify.settings import ClamSettings
from tilestream.analyses.heatmap import result as heatmap_report
from tilestream.analyses.heatmap.maps import colours
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue
from tilestream.reporting.page import render_page
from tilestream.runs.results.reader import Result
from tilestream.runs.store import chunk_path

SMALL = ClamSettings(hidden=16, attention_hidden=8)
QUICK = "--hidden", 16, "--attention-hidden", 8, "--learning-rate", 0.01, "--epochs", 6, "--folds", 4


def succeeds(*arguments):
    done = tilestream(*arguments)
    assert done.status == 0, done.err
    return done


def refusal(*arguments):
    done = tilestream(*arguments)
    assert done.status == 2 and done.err.count("\n") == 1, done.err
    return done.err


def cohort(folder, labels, sizes=(), prefix="", seed=0, **encoder):
    """A slide a patient. Its first four tiles show its class, and the feature after the classes' marks them."""
    rng, names, features = np.random.default_rng(seed), sorted(set(labels)), {}
    for number, label in enumerate(labels):
        bag = features[f"{prefix}s{number:02}"] = rng.normal(size=(sizes[number] if number < len(sizes) else 25, 8))
        bag[:4, [names.index(label), len(names)]] += 5
    table = pd.DataFrame({"slide_id": list(features), "label": labels})
    table.assign(patient_id="p" + table.slide_id).to_csv(folder / f"{prefix}table.csv", index=False)
    return feature_run(folder / f"{prefix}run", features, **encoder).path, folder / f"{prefix}table.csv"


def page_of(module, folder):
    return render_page("", None, [module.section(Result(folder))]).decode()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With bags of 0, 1, 7 and 15 tiles."""
    run, table = cohort(tmp_path_factory.mktemp("trained"), ["<b>-", "<b>+"] * 14, sizes=(0, 1, 7, 15))
    done = succeeds("classify", run, "--table", table, *QUICK)
    return SimpleNamespace(run=run, table=table, result=Result(run / "classify"), out=done.out)


@pytest.fixture(scope="module")
def annotated(painted, tmp_path_factory):
    out = tmp_path_factory.mktemp("annotated") / "classify"
    flags = "--annotations", painted.annotations, "--whole-tissue-too", "--epochs", 15, "--out", out
    succeeds("classify", painted.run.path, "--table", painted.table, "--label", "p16", *QUICK, *flags)
    return Result(out)


def test_metrics_are_those_of_held_out_patients(trained):
    rows, metrics = trained.result.table("predictions.csv", ["label"]), trained.result.json("metrics.json")
    assert trained.result.facts["classes"] == ["<b>-", "<b>+"]
    tested = rows[rows.part == "test"]
    assert sorted(tested.slide_id) == [f"s{number:02}" for number in range(1, 28)]
    aucs = [roc_auc_score(own.label == "<b>+", own["p_<b>+"]) for _, own in tested.groupby("fold")]
    assert [fold["auc"] for fold in metrics["folds"]] == pytest.approx(aucs)
    assert metrics["auc"] == pytest.approx(np.mean(aucs)) and metrics["auc"] > 0.9
    assert metrics["accuracy"] == pytest.approx((tested.label == tested.predicted).mean())
    ranked = sorted(metrics["folds"], key=lambda fold: (-fold["val_auc"], fold["val_loss"]))
    assert trained.result.facts["folds_by_validation"] == [fold["fold"] for fold in ranked]
    assert trained.result.table("excluded.csv").slide_id.tolist() == ["s00"]
    assert "Left out: empty in the run (1)" in trained.out
    page = page_of(classify_report, trained.result.path)
    assert "&lt;b&gt;+" in page and "<b>+" not in page and f"{metrics['auc']:.2f}" in page


def test_test_patients_have_no_say_in_a_folds_model(trained, tmp_path):
    run, splits = ts.open_run(trained.run), trained.result.path / "splits.json"
    tested = ts.load_splits(splits)[0].slides["test"]
    altered = {name: run.features(name) * (-9 if name in tested else 1) for name in run.slides.slide_id}
    models = []
    for path in (trained.run, feature_run(tmp_path / "altered", altered).path):
        flags = "--splits", splits, "--epochs", 2, "--device", "cpu", "--out", tmp_path / "out"
        succeeds("classify", path, "--table", trained.table, *QUICK, *flags)
        models.append([load_file(tmp_path / f"out/models/fold-{fold}.safetensors") for fold in (0, 1)])
    is_same = [
        all(torch.equal(before[name], after[name]) for name in before) for before, after in zip(*models, strict=True)
    ]
    assert is_same == [True, False]


def test_a_patients_texture_with_random_labels_scores_at_chance(tmp_path):
    rng = np.random.default_rng(0)
    textures, labels = 3 * rng.normal(size=(60, 64)), rng.permutation(["a", "b"] * 30)
    features = {f"{p}-{n}": textures[p] + rng.normal(size=(6, 64)) for p in range(60) for n in range(3)}
    rows = [(name, name.split("-")[0], labels[int(name.split("-")[0])]) for name in features]
    pd.DataFrame(rows, columns=["slide_id", "patient_id", "label"]).to_csv(tmp_path / "t.csv", index=False)
    run = feature_run(tmp_path / "run", features).path
    succeeds("classify", run, "--table", tmp_path / "t.csv", *QUICK, "--epochs", 2, "--validation", 0)
    result = Result(run / "classify")
    metrics, rows = result.json("metrics.json"), result.table("predictions.csv")
    assert (metrics["patients"], metrics["slides"]) == (60, 180)
    assert rows.groupby(["fold", "patient_id"]).part.nunique().max() == 1
    assert (rows.label == rows.predicted)[rows.part == "train"].mean() > 0.9
    assert metrics["intervals"]["auc"][0] < 0.5 and 0.3 < metrics["auc"] < 0.7
    assert "may have learnt nothing" in page_of(classify_report, result.path)


def test_intervals_cover_the_true_auc_with_few_patients_a_fold():
    rng, covered, has = np.random.default_rng(0), 0, np.arange(40) % 2 == 1
    for _ in range(30):
        scores = 1 / (1 + np.exp(0.5 - rng.normal(has * 1.0)))
        rows = {"slide_id": range(40), "patient_id": range(40), "fold": np.arange(40) // 8}
        rows |= {"label": np.where(has, "b", "a"), "p_a": 1 - scores, "p_b": scores}
        low, high = summarise(pd.DataFrame(rows), ["a", "b"], is_external=False)["intervals"]["auc"]
        covered += low < 0.760 < high and high - low < 0.55
    assert covered >= 26


def test_three_classes_with_branches_and_monte_carlo_folds(tmp_path, torch_device):
    run, table = cohort(tmp_path, ["2", "10", "1"] * 10)
    device = "--device", torch_device
    succeeds(
        "classify", run, "--table", table, *QUICK, "--clam", "mb", "--monte-carlo", "--precision", "bfloat16", *device
    )
    result = Result(run / "classify")
    assert result.facts["classes"] == ["1", "2", "10"] and result.json("metrics.json")["auc"] > 0.9
    succeeds("heatmap", run, "--only", result.table("patients.csv").patient_id[0][1:], *device)
    tiles = Result(run / "heatmaps").table("top_tiles.csv", ["predicted"])
    held_out, training = (tiles[tiles.role == role] for role in ("held-out", "training"))
    assert held_out.duplicated(["slide_id", "rank"]).any() and len(training)
    assert set(held_out.patient_id).isdisjoint(training.patient_id)
    for row in held_out[held_out["rank"] == 1].itertuples():
        plain = PlainClam(8, 3, ClamSettings(clam="mb", hidden=16, attention_hidden=8)).eval()
        plain.load_state_dict(load_file(result.path / f"models/fold-{row.fold}.safetensors"))
        scores = plain(torch.from_numpy(ts.open_run(run).features(row.slide_id)).float())[1]
        assert row.attention == pytest.approx(
            scores[result.facts["classes"].index(row.predicted)].max().item(), abs=1e-4
        )


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        (["a"] * 9 + ["b"] * 3, (), "'b' has 3 patients, too few for 4 folds; give --folds 3"),
        (["a", "A", "a"] * 3, (), "every patient's label is 'A'"),
        (["a", "b"] * 4, ("--class-names", "a,c"), "has 'b', which is not among the classes a, c"),
        (["a", "b"] * 4, ("--label", "p16"), "p16"),
        (["a", "b"] * 4, ("--whole-tissue-too",), "give --annotations too"),
        (["a", "b"] * 4, ("--dropout", 1), "--dropout must be"),
        (["a", "b"] * 4, ("--model", "anywhere"), "trains nothing; leave out --attention-hidden"),
        (["a", "b"] * 4, ("--learning-rate", 1e30), "--learning-rate"),
    ],
)
def test_bad_input_is_named(tmp_path, labels, flags, message):
    run, table = cohort(tmp_path, labels)
    assert message in refusal("classify", run, "--table", table, *QUICK, *flags)
    assert not (run / "classify").exists()


def test_two_labels_for_a_patient_and_features_that_are_no_numbers_are_named(tmp_path):
    run, table = cohort(tmp_path, ["a", "b"] * 6)
    (tmp_path / "twice.csv").write_text(table.read_text().replace("ps01", "ps00"))
    assert "ps00 has two labels, a on s00 and b on s01" in refusal("classify", run, "--table", tmp_path / "twice.csv")
    for number, value in enumerate((np.nan, -np.inf)):
        features = {f"s{n:02}": np.array([[-65504, value if n == 5 else 65504, n]]) for n in range(12)}
        broken = feature_run(tmp_path / f"broken{number}", features).path
        assert "s05 has features that are not finite" in refusal("classify", broken, "--table", table, *QUICK)


def test_settings_are_compared_on_the_same_patients_and_folds(trained, annotated, tmp_path):
    table = annotated.table("comparison.csv")
    assert table[["magnification", "tissue"]].values.tolist() == [["20x", "annotated"], ["20x", "whole"]]
    assert annotated.json("metrics.json")["auc"] == pytest.approx(table.auc_mean[0]) and table.auc_mean[0] > 0.85
    whole = Result(annotated.path / table.result[1], "classify")
    assert (annotated.table("slides.csv").tiles < whole.table("slides.csv").tiles).all()
    assert "Settings compared" in page_of(classify_report, annotated.path)
    assert "CLAM-SB on whole tissue at 20x" in page_of(classify_report, whole.path)

    other, _ = cohort(tmp_path, ["a", "b"] * 13, sizes=(25, 25, 0))
    succeeds("classify", other, trained.run, "--table", trained.table, *QUICK, "--epochs", 1)
    first, second = (Result(other / "classify" / each) for each in (".", "compared/1-run-whole"))
    assert first.json("splits.json") == second.json("splits.json") and second.json("metrics.json")["patients"] == 24
    succeeds("heatmap", trained.run, "--classifier", second.path, "--only", "s05", "--out", tmp_path / "maps")
    assert "or give its run" in refusal("heatmap", other, "--classifier", second.path)


def test_folds_predict_an_external_run_together(trained, tmp_path):
    run, table = cohort(tmp_path, ["<b>-", "<b>+"] * 5, prefix="new-", seed=1)
    succeeds("classify", run, "--model", trained.run)
    result = Result(run / "classify")
    assert result.json("metrics.json")["auc"] is None and "No patient has a label" in page_of(
        classify_report, result.path
    )
    means = result.table("predictions.csv").groupby("slide_id")["p_<b>+"].agg(["mean", "count"])
    assert result.table("patients.csv")["p_<b>+"].tolist() == pytest.approx(means["mean"].tolist())
    assert set(means["count"]) == {4}
    assert "would replace the models" in refusal("classify", run, "--model", trained.run, "--out", trained.result.path)
    succeeds("heatmap", run, "--only", "new-s01")
    assert "new-s01: predicted &lt;b&gt;+" in page_of(heatmap_report, run / "heatmaps")

    table.write_text(table.read_text().replace("<b>-", "", 1))
    succeeds("classify", run, "--model", trained.result.path, "--table", table)
    metrics = result.json("metrics.json")
    assert (metrics["auc"], metrics["patients"], metrics["labelled_patients"]) == (1, 10, 9)
    # The predictions without a table answer another question, so they are kept, and the maps still belong to them.
    assert Result(Result(run / "heatmaps").source("classify")).json("metrics.json")["auc"] is None
    table.write_text(table.read_text().replace("pnew-s03", "PS09"))
    assert "such as PS09 (slide new-s03)" in refusal("classify", run, "--model", trained.run, "--table", table)
    assert "27 patients were in the model's training" in refusal("classify", trained.run, "--model", trained.run)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("encoder", {"name": "other"}, "another encoder other"),
        ("settings", {"mpp": 1.0}, "another mpp 1.0"),
        ("settings", {"stain": "vahadane"}, "another stain vahadane"),
        ("settings", {"annotations": "given", "classes": "Tumor"}, "tiles chosen by --annotations --classes tumor"),
    ],
)
def test_an_unlike_external_run_is_refused(trained, tmp_path, part, change, message):
    run, _ = cohort(tmp_path, ["a", "b"], prefix="new-")
    info = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(info | {part: info[part] | change}))
    assert message in refusal("classify", run, "--model", trained.run)


@pytest.mark.parametrize(("kind", "layer"), [("sb", "attention_net.module.2."), ("mb", "attention_net.3.")])
def test_clams_own_checkpoints_predict(tmp_path, kind, layer):
    torch.manual_seed(0)
    run, table = cohort(tmp_path, ["no", "yes"] * 2)
    plain, file = (
        PlainClam(8, 2, ClamSettings(clam=kind, hidden=16, attention_hidden=8)).eval(),
        tmp_path / "s_3_checkpoint.pt",
    )
    weights = {name.replace("attention_net.3.", layer): value for name, value in plain.state_dict().items()}
    torch.save(
        weights | {"instance_loss_fn.labels": torch.arange(2)}, file, _use_new_zipfile_serialization=kind == "mb"
    )
    succeeds("classify", run, "--model", tmp_path, "--table", table, "--class-names", "no,yes")
    for row in Result(run / "classify").table("predictions.csv").itertuples():
        logits = plain(torch.from_numpy(ts.open_run(run).features(row.slide_id)).float())[0]
        assert (row.fold, row.p_yes) == (3, pytest.approx(logits.softmax(dim=0)[1].item(), abs=1e-5))
    assert "--class-names" in refusal("classify", run, "--model", file, "--table", table)
    (tmp_path / "splits_3.csv").write_text(",train,val,test\n0,s00,s01,s02\n")
    assert "2 patients were in the model's training" in refusal("classify", run, "--model", file)
    for content in (b"", b"not a model", file.read_bytes()[:900]):
        file.write_bytes(content)
        assert "is not a gated CLAM" in refusal("classify", run, "--model", file)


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
        plain = PlainClam(8, 2, SMALL).eval()
        plain.load_state_dict(load_file(trained.result.path / f"models/fold-{row.fold}.safetensors"))
        scores = plain(torch.from_numpy(run.features(row.slide_id)).float())[1][0].detach().numpy()
        table = pd.read_csv(tmp_path / f"maps/{row.slide_id}.csv")
        np.testing.assert_allclose(table.attention, scores, atol=1e-4)
        np.testing.assert_allclose(table.percentile, 100 * (rankdata(scores) - 0.5) / len(scores), atol=1e-3)
        best = tiles.query("role == 'held-out' and slide_id == @row.slide_id")[["x", "y"]].values.tolist()
        assert best == run.coords(row.slide_id)[np.argsort(-scores)[: 5 * (row.fold in chosen)]].tolist()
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


def test_features_are_learnt_alike_at_any_scale(trained, tmp_path):
    run, scales = ts.open_run(trained.run), np.array([0.004] * 7 + [1000])
    scaled = feature_run(tmp_path / "run", {name: 0.25 + run.features(name) * scales for name in run.slides.slide_id})
    succeeds("classify", scaled.path, "--table", trained.table, *QUICK, "--out", tmp_path / "own")
    assert Result(tmp_path / "own").json("metrics.json")["accuracy"] > 0.9
    succeeds("classify", scaled.path, "--table", trained.table, *QUICK, "--no-standardise")
    assert Result(scaled.path / "classify").json("metrics.json")["accuracy"] < 0.75


def test_top_and_random_tiles_keep_to_the_annotations(painted, annotated, tmp_path):
    inside = painted.run.select(annotations=painted.annotations)
    whole = annotated.path / annotated.table("comparison.csv").result[1]
    for classifier, flags, roles in (
        (whole, ("--annotations", painted.annotations), ["random"]),
        (annotated.path, (), ["random", "held-out", "training"]),
    ):
        succeeds("heatmap", painted.run.path, "--classifier", classifier, "--out", tmp_path, "--only", "demo-1", *flags)
        result = Result(tmp_path)
        tiles = result.table("top_tiles.csv")
        assert result.facts["random_from"] == "annotations"
        for slide_id, own in tiles[tiles.role.isin(roles)].groupby("slide_id"):
            assert set(zip(own.x, own.y, strict=True)) <= set(map(tuple, inside.coords(slide_id)))
    shown = tiles.query("role == 'held-out' and correct == 1")
    assert len(list((tmp_path / "top_tiles").iterdir())) == len(shown) > 0
    row = shown.iloc[0]
    saved = np.array(Image.open(tmp_path / f"top_tiles/{row.slide_id}.fold-{row.fold}.rank-1.jpg"), float)
    with ts.open_slide(painted.slides / f"{row.slide_id}.svs") as slide:
        assert np.abs(saved - slide.read(row.x, row.y, 128, 128).numpy()).mean() < 5
    assert page_of(heatmap_report, tmp_path).count("<img") == 3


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
    hottest = 0.65 * np.subtract(*colours(np.array(98.4))[:2].astype(float))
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
