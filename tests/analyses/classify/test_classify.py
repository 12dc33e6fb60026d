"""`classify`, as users run it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import tilestream as ts
from tests.support.clam import PlainClam
from tests.support.classify import QUICK, cohort, refusal, succeeds, train_on_features, train_within_annotations
from tests.support.runs import feature_run
from tilestream.analyses.classify.evaluation import evaluate
from tilestream.analyses.classify.result import ClassifyResult
from tilestream.analyses.classify.settings import ClamSettings
from tilestream.analyses.heatmap.result import HeatmapResult
from tilestream.runs.results.reader import Result


@pytest.fixture
def trained(tmp_path_factory):
    return train_on_features(tmp_path_factory.getbasetemp())


@pytest.fixture
def annotated(synthetic, tmp_path_factory):
    return train_within_annotations(
        tmp_path_factory.getbasetemp(), synthetic.run.path, synthetic.table, synthetic.annotations
    )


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
    page = trained.result.section().to_html()
    assert "&lt;b&gt;+" in page and "<b>+" not in page and f"{metrics['auc']:.2f}" in page


def test_the_linear_model_is_scikit_learns_on_the_other_patients_mean_vectors(trained):
    run, rows = ts.open_run(trained.run), trained.result.slide_predictions.query("fold == 0")
    means = np.array([run.features(each).astype(float).mean(axis=0) for each in rows.slide_id])
    is_test = (rows.part == "test").to_numpy()
    scaled = (means - means[~is_test].mean(axis=0)) / means[~is_test].std(axis=0)
    reference = LogisticRegression(class_weight="balanced").fit(scaled[~is_test], rows.label[~is_test] == "<b>+")
    ours = trained.result.table("linear.csv").query("fold == 0")["p_<b>+"].to_numpy()
    assert ours == pytest.approx(reference.predict_proba(scaled[is_test])[:, 1], abs=1e-3)
    metrics = trained.result.metrics
    assert metrics["linear"]["model_gain"] == pytest.approx(metrics["auc"] - metrics["linear"]["auc"])
    assert all(
        "Linear model on mean slide vectors" in text for text in (trained.out, trained.result.section().to_html())
    )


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
    result = ClassifyResult(run / "classify")
    metrics, rows = result.json("metrics.json"), result.table("predictions.csv")
    assert (metrics["patients"], metrics["slides"]) == (60, 180)
    assert rows.groupby(["fold", "patient_id"]).part.nunique().max() == 1
    assert (rows.label == rows.predicted)[rows.part == "train"].mean() > 0.9
    assert metrics["intervals"]["auc"][0] < 0.5 and 0.3 < metrics["auc"] < 0.7
    assert "may have learnt nothing" in result.section().to_html()


def test_intervals_cover_the_true_auc_with_few_patients_a_fold():
    rng, covered, has = np.random.default_rng(0), 0, np.arange(40) % 2 == 1
    for _ in range(30):
        scores = 1 / (1 + np.exp(0.5 - rng.normal(has * 1.0)))
        rows = {"slide_id": range(40), "patient_id": range(40), "fold": np.arange(40) // 8}
        rows |= {"label": np.where(has, "b", "a"), "p_a": 1 - scores, "p_b": scores}
        low, high = evaluate(pd.DataFrame(rows), ["a", "b"], is_external=False)[0]["intervals"]["auc"]
        covered += low < 0.760 < high and high - low < 0.55
    assert covered >= 26


def test_three_classes_with_branches_and_monte_carlo_folds(tmp_path, torch_device):
    run, table = cohort(tmp_path, ["2", "10", "1"] * 10)
    device = "--device", torch_device
    succeeds(
        "classify", run, "--table", table, *QUICK, "--clam", "mb", "--monte-carlo", "--precision", "bfloat16", *device
    )
    result = ClassifyResult(run / "classify")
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
        (["a", "b"] * 4, ("--model", "anywhere"), "trains nothing; leave out --folds"),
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
    whole = ClassifyResult(annotated.path / table.result[1], "classify")
    assert (annotated.table("slides.csv").tiles < whole.table("slides.csv").tiles).all()
    assert "Settings compared" in annotated.section().to_html()
    assert "CLAM-SB on whole tissue at 20x" in whole.section().to_html()

    other, _ = cohort(tmp_path, ["a", "b"] * 13, sizes=(25, 25, 0))
    succeeds("classify", other, trained.run, "--table", trained.table, *QUICK, "--epochs", 1)
    first, second = (Result(other / "classify" / each) for each in (".", "compared/1-run-whole"))
    assert first.json("splits.json") == second.json("splits.json") and second.json("metrics.json")["patients"] == 24
    rows = first.table("comparison.csv")
    assert rows.encoder.tolist() == [ts.open_run(other).encoder["name"]] * 2 and np.isnan(rows.auc_difference[0])
    assert rows.auc_difference[1] == pytest.approx(rows.auc_mean[1] - rows.auc_mean[0])
    assert rows.difference_low[1] < rows.auc_difference[1] < rows.difference_high[1]
    succeeds("heatmap", trained.run, "--classifier", second.path, "--only", "s05", "--out", tmp_path / "maps")
    assert "or give its run" in refusal("heatmap", other, "--classifier", second.path)


def test_folds_predict_an_external_run_together(trained, tmp_path):
    run, table = cohort(tmp_path, ["<b>-", "<b>+"] * 5, prefix="new-", seed=1)
    succeeds("classify", run, "--model", trained.run)
    result = ClassifyResult(run / "classify")
    assert result.json("metrics.json")["auc"] is None and "No patient has a label" in result.section().to_html()
    means = result.table("predictions.csv").groupby("slide_id")["p_<b>+"].agg(["mean", "count"])
    assert result.table("patients.csv")["p_<b>+"].tolist() == pytest.approx(means["mean"].tolist())
    assert set(means["count"]) == {4}
    assert "would replace the models" in refusal("classify", run, "--model", trained.run, "--out", trained.result.path)
    succeeds("heatmap", run, "--only", "new-s01")
    assert "new-s01: predicted &lt;b&gt;+ (probability" in HeatmapResult(run / "heatmaps").section().to_html()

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
    for row in ClassifyResult(run / "classify").table("predictions.csv").itertuples():
        logits = plain(torch.from_numpy(ts.open_run(run).features(row.slide_id)).float())[0]
        assert (row.fold, row.p_yes) == (3, pytest.approx(logits.softmax(dim=0)[1].item(), abs=1e-5))
    assert "--class-names" in refusal("classify", run, "--model", file, "--table", table)
    (tmp_path / "splits_3.csv").write_text(",train,val,test\n0,s00,s01,s02\n")
    assert "2 patients were in the model's training" in refusal("classify", run, "--model", file)
    for content in (b"", b"not a model", file.read_bytes()[:900]):
        file.write_bytes(content)
        assert "is not a gated CLAM" in refusal("classify", run, "--model", file)


def test_features_are_learnt_alike_at_any_scale(trained, tmp_path):
    run, scales = ts.open_run(trained.run), np.array([0.004] * 7 + [1000])
    scaled = feature_run(tmp_path / "run", {name: 0.25 + run.features(name) * scales for name in run.slides.slide_id})
    succeeds("classify", scaled.path, "--table", trained.table, *QUICK, "--out", tmp_path / "own")
    assert Result(tmp_path / "own").json("metrics.json")["accuracy"] > 0.9
    succeeds("classify", scaled.path, "--table", trained.table, *QUICK, "--no-standardise")
    assert Result(scaled.path / "classify").json("metrics.json")["accuracy"] < 0.75


@pytest.mark.parametrize(
    ("used", "named", "message"),
    [
        ("uni", "UNI", ""),
        ("resnet50", "uni", "trained on features from uni, but"),
        ("unknown", "uni", "does not name its encoder"),
    ],
)
def test_the_encoder_of_a_checkpoint_is_checked_if_it_is_named(tmp_path, used, named, message):
    run, _ = cohort(tmp_path, ["no", "yes"], name=used)
    torch.save(PlainClam(8, 2, ClamSettings(hidden=4, attention_hidden=2)).state_dict(), file := tmp_path / "model.pt")
    unchecked = ts.classify(run, model=file)
    for text in (unchecked.summary(), unchecked.section().to_html()):
        assert "The encoder was not checked" in text and f"({used})" in text
    if message:
        assert message in refusal("classify", run, "--model", file, "--model-encoder", named)
    else:
        assert "was not checked" not in succeeds("classify", run, "--model", file, "--model-encoder", named).out


def test_python_callers_pass_runs_and_frames_and_get_typed_results(trained, tmp_path):
    run, frame = ts.open_run(trained.run), pd.read_csv(trained.table).rename(columns={"label": "p16"})
    small = {"hidden": 16, "attention_hidden": 8, "learning_rate": 0.01, "epochs": 6}
    result = ts.classify(run, table=frame, label="p16", folds=4, out=str(tmp_path / "out"), **small)
    assert result.path == tmp_path / "out" and result.metrics == trained.result.metrics
    pd.testing.assert_frame_equal(result.predictions, trained.result.predictions)
    assert len(result.predictions) == 27 and len(result.slide_predictions) == 4 * 27 and len(result.excluded) == 1

    other, _ = cohort(tmp_path, ["<b>-", "<b>+"], prefix="new-", seed=1)
    assert ts.classify(str(other), model=result).predictions.predicted.tolist() == ["<b>-", "<b>+"]
    maps = ts.heatmap(run, classifier=result, only="s05", top=2, out=tmp_path / "maps")
    assert maps.maps.slide_id.tolist() == ["s05"] and maps.top_tiles["rank"].max() == 2
    with pytest.raises(ts.InputError, match="too few for 20 folds; give `folds=13`"):
        ts.classify(run, table=frame, label="p16", folds=20)
    with pytest.raises(ts.InputError, match="records its own encoder; leave out `model_encoder`"):
        ts.classify(other, model=result, model_encoder="uni")
