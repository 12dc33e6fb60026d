"""`predict`, against `embed` followed by each analysis's own --model."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax

import tilestream as ts
from tests.support.classify import refusal, succeeds
from tests.support.command import tilestream
from tilestream.analyses.models import load_model
from tilestream.analyses.predict.job import TrainingDistance
from tilestream.core.devices import CPU
from tilestream.demo.cohort import write_cohort
from tilestream.demo.slides import write_slide
from tilestream.demo.synthetic_tissue import generate_tissue, section

ENCODER = "tilestream.demo.encoder:small"
SMALL = {"hidden": 8, "attention_hidden": 4, "learning_rate": 0.01, "epochs": 2, "folds": 2}
QUICK = {"workers": 0, "quiet": True, "no_maps": True}
OWN_ENCODER = """import torch
def make():
    torch.manual_seed({seed})
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.{activation}(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*layers), {{}}
"""
SEGMENTER = """import numpy as np
def segment(image, mpp):
    mask = np.zeros(image.shape[:2], bool)
    mask[{rows}] = True
    return mask
"""


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Two slides that no model has seen, with their annotations and their run."""
    folder = tmp_path_factory.mktemp("new")
    write_cohort(folder, 2, side=1280)
    for file in list(folder.glob("*/demo-*")):
        file.rename(file.with_name(file.name.replace("demo-", "0")))
    run = ts.embed(folder / "slides", folder / "run", ENCODER, size=128, workers=0, quiet=True)
    return SimpleNamespace(slides=folder / "slides", one=folder / "slides/01.svs", run=run, folder=folder)


@pytest.fixture(scope="module")
def classifier(synthetic, tmp_path_factory):
    return ts.classify(synthetic.run, table=synthetic.table, label="p16", out=tmp_path_factory.mktemp("p16"), **SMALL)


def test_a_classifier_gives_the_answers_of_classify_and_flags_what_needs_a_look(synthetic, new, classifier, tmp_path):
    slides, out = shutil.copytree(new.slides, tmp_path / "slides"), tmp_path / "out"
    trained = classifier.slide_predictions.query("part == 'train'").slide_id.unique()
    shutil.copy(synthetic.slides / f"{trained[0]}.svs", slides / "renamed.svs")
    write_slide(slides / f"{trained[1]}.svs", generate_tissue(1024, 1024, 0.5, 99, section(1024, 1024, 99)), 0.5)
    write_slide(slides / "swapped.svs", generate_tissue(1024, 1024, cover=section(1024, 1024))[..., [1, 2, 0]], 0.5)
    write_slide(slides / "blank.svs", np.full((512, 512, 3), 245, np.uint8), 0.5)
    (slides / "broken.svs").write_bytes(b"not a slide")
    done = tilestream("predict", slides, "--model", classifier.path, "--out", out, "--workers", 0)
    assert done.status == 1, done.err

    result = ts.open_result(out)
    found = result.predictions.set_index("slide_id")
    expected = ts.classify(new.run, model=classifier, out=tmp_path / "applied").predictions.set_index("patient_id")
    columns = ["p_negative", "p_positive"]
    np.testing.assert_allclose(found.loc[["01", "02"], columns], expected[columns], atol=1e-5)
    assert found.prediction[["01", "02"]].tolist() == expected.predicted.tolist()
    assert f"01: p16 = {found.prediction['01']} (probability {found.loc['01', columns].max():.2f})" in done.out
    assert set(found.index[found.trained_on]) == {"renamed", trained[1]}
    assert "this slide" in found["flags"]["renamed"] and "with this id" in found["flags"][trained[1]]
    assert found.unlike_training["swapped"] and not found.unlike_training[["01", "02", "renamed"]].any()
    assert result.failed.slide_id.tolist() == ["blank", "broken"] and "broken: failed: " in done.out

    attention = pd.read_csv(out / "maps/01.csv")
    assert attention[["x", "y"]].values.tolist() == new.run.coords("01").tolist()
    assert attention.share.sum() == pytest.approx(1) and attention.share.idxmax() == attention.percentile.idxmax()
    assert len(json.loads((out / "maps/01.geojson").read_text())["features"]) == len(attention)
    assert Image.open(out / "maps/01.jpg").width >= 1200
    np.testing.assert_allclose(ts.tile_map(result.run, "01", result).values, attention.percentile)
    page = ts.report(result.run, include=out, out=tmp_path / "report.html").path.read_text()
    assert "Predictions for new slides" in page and "whose predictions may be wrong" in page


def survival_in_numpy(file, features):
    """The risk, the survival and the attention of one saved model, from the formulas of the papers."""
    weights = {name: value[0].astype(float) for name, value in load_file(file).items()}

    def layer(name, values):
        return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"][0]

    tiles = layer("project", (features - weights["centre"]) * weights["scale"]).clip(min=0)
    gated = np.tanh(layer("attention.content", tiles)) * expit(layer("attention.gate", tiles))
    attention = softmax(layer("attention.score", gated)[:, 0])
    outputs = layer("head", attention @ tiles)
    if "log_hazard" in weights:
        return outputs[0], np.exp(-np.exp(weights["log_hazard"] + outputs[0])), attention
    curve = np.cumprod(1 - expit(outputs[0] + 0.1 * outputs[1:]))
    return -curve.sum(), curve[int(weights["horizon"]) - 1], attention


def test_regression_and_survival_models_give_their_own_answers(synthetic, new, tmp_path):
    number = ts.regress(synthetic.run, table=synthetic.table, target="age", out=tmp_path / "age", **SMALL)
    found = ts.predict(synthetic.slides / "demo-1.svs", model=number, out=tmp_path / "out", **QUICK)
    of_folds = number.slide_predictions.query("slide_id == 'demo-1'").predicted
    assert len(of_folds) == 2 and found.predictions.prediction[0] == pytest.approx(of_folds.mean(), rel=1e-5)
    assert f"demo-1: age = {of_folds.mean():.4g} [the model was trained on this slide]" in found.summary()

    outcome = {"table": synthetic.table, "time": "days", "event": "recurred", "folds": 2, "k": 3, "alpha": 0.1}
    models = {"method": "kmeans", "baselines": "deepsurv-mil,nnsurv-mil", "baseline_epochs": 1}
    survival = ts.survival(synthetic.run, out=tmp_path / "survival", **outcome, **models)
    found = ts.predict(new.slides, model=survival, out=tmp_path / "out", workers=0, quiet=True)
    expected = ts.survival(new.run, model=survival, out=tmp_path / "scored").table("scores.csv")
    np.testing.assert_allclose(found.predictions[["risk", "survival"]], expected[["risk", "survival"]], atol=1e-5)
    assert pd.read_csv(found.path / "maps/01.csv").risk.mean() == pytest.approx(expected.risk[0], abs=1e-4)
    found = ts.predict(new.one, model=survival, model_name="deepsurv-mil", out=tmp_path / "out", **QUICK)
    assert found.info["tile_value"] == "attention" and "probability of no event by day" in found.summary()
    beside = sorted(each.name.partition("-")[0] for each in tmp_path.glob("out.*"))
    assert beside == ["out.features", "out.label", "out.made"]

    for name in ("deepsurv-mil", "nnsurv-mil"):
        files = [survival.path / name / f"models/fold-{fold}.safetensors" for fold in range(2)]
        tested = survival.predictions.query("model == @name").set_index("patient_id").loc["patient-1"]
        held_out = survival_in_numpy(files[tested.split], synthetic.run.features("demo-1"))
        assert held_out[:2] == pytest.approx((tested.risk, tested.survival), abs=1e-4)

        found = ts.predict(new.one, model=survival, model_name=name, out=tmp_path / "out", workers=0, quiet=True)
        by_fold = [survival_in_numpy(file, new.run.features("01")) for file in files]
        risk, survived, attention = (np.mean(each, axis=0) for each in zip(*by_fold, strict=True))
        row = found.predictions.iloc[0]
        assert (row.prediction, row.risk, row.survival) == pytest.approx((risk, risk, survived), abs=1e-4)
        np.testing.assert_allclose(pd.read_csv(found.path / "maps/01.csv").share, attention, rtol=1e-3)
        assert not row.trained_on


def test_all_folds_of_clam_mb_show_the_attention_of_the_predicted_class(synthetic, new, tmp_path):
    result = ts.classify(synthetic.run, table=synthetic.table, label="p16", clam="mb", out=tmp_path, **SMALL)
    ensemble, features = load_model(result.path, CPU), torch.from_numpy(new.run.features("01"))
    # The first fold is sure of "positive", and the second leans towards "negative".
    for model, logits in zip(ensemble._models, ([0.0, 9.0], [1.0, 0.0]), strict=True):
        model.start_from(torch.tensor(logits))
    found = ensemble.predict(new.run, "01")
    expected = [softmax(model.predict(features[None])[1][0, 1].numpy()) for model in ensemble._models]
    assert found.values["prediction"] == "positive"
    np.testing.assert_allclose(found.tile_values, np.mean(expected, axis=0), rtol=1e-4)


def test_another_segmenter_gets_its_own_features(new, classifier, tmp_path):
    tiles = []
    for name, tissue in (("all", ":"), ("top", ": len(image) // 2")):
        (tmp_path / f"{name}.py").write_text(SEGMENTER.format(rows=tissue))
        options = {"segmenter": f"{tmp_path / name}.py:segment", "out": tmp_path / "out"}
        tiles.append(ts.predict(new.slides, model=classifier, **options, **QUICK).predictions.tiles)
    assert (tiles[1] < tiles[0]).all()


def test_it_resumes_and_keeps_every_prediction_that_it_does_not_repeat(
    synthetic, new, classifier, tmp_path, monkeypatch
):
    monkeypatch.setattr("tilestream.analyses.predict.job._MAPS_IN_MEMORY", 1)
    slides, out = shutil.copytree(new.slides, tmp_path / "slides"), tmp_path / "out"
    model = shutil.copytree(classifier.path, tmp_path / "model")

    def predict(given, **options):
        table = ts.predict(given, model=model, out=out, **QUICK | options).predictions
        return table, [pd.read_csv(each) for each in sorted(tmp_path.glob("out.made-*/predictions.csv"))]

    predict(slides / "01.svs")
    first = ts.open_result(out).run.record("01")
    both, kept = predict(slides, no_maps=False)
    assert ts.open_result(out).run.record("01") == first and len(both) == 2 and not kept
    assert sorted(each.stem for each in out.glob("maps/*.jpg")) == ["01", "02"]
    _, kept = predict(slides / "02.svs")
    assert [each.p_positive.tolist() for each in kept] == [both.p_positive.tolist()]

    ts.classify(synthetic.run, table=synthetic.table, label="p16", out=model, **SMALL | {"epochs": 1, "hidden": 4})
    retrained, kept = predict(slides / "02.svs")
    assert kept[1].p_positive[0] == both.p_positive[1] != retrained.p_positive[0]

    # The features of the file that had this name must not answer for the new one.
    shutil.copy(slides / "01.svs", slides / "02.svs")
    with pytest.raises(ts.InputError, match="no slide could be predicted; 02: its file has changed"):
        predict(slides / "02.svs")
    replaced, kept = predict(slides / "02.svs", redo=True)
    assert len(kept) == 3 and replaced.p_positive[0] != kept[2].p_positive[0]


def test_the_stored_settings_are_used_and_another_encoder_is_refused(synthetic, new, tmp_path):
    for name, seed, activation in (("own", 0, "ReLU"), ("reseeded", 1, "ReLU"), ("rewritten", 0, "Sigmoid")):
        (tmp_path / f"{name}.py").write_text(OWN_ENCODER.format(seed=seed, activation=activation))
    own, out, annotations = f"{tmp_path}/own.py:make", tmp_path / "out", new.folder / "annotations"
    settings = {"size": 32, "mpp": 2.0, "overlap": 0.25, "stain": "vahadane", "input_size": 24, "max_background": 0.5}
    settings |= {"workers": 0, "quiet": True}
    patients = pd.read_csv(synthetic.table).groupby("p16").head(4)
    training = [synthetic.slides / f"{each}.svs" for each in patients.slide_id]
    run = ts.embed(training, tmp_path / "run", own, annotations=synthetic.annotations, **settings)
    ts.classify(run, table=patients, label="p16", **SMALL)
    same = ts.embed(new.slides, tmp_path / "same", own, annotations=annotations, **settings)
    expected = ts.classify(same, model=run).predictions
    model = shutil.move(run.path / "classify", tmp_path / "model")
    shutil.rmtree(run.path)

    command = "predict", new.slides, "--model", model, "--out", out, "--workers", 0, "--quiet", "--no-maps"
    assert "give --annotations for the new slides too" in refusal(*command)
    command += "--annotations", annotations
    assert "needs the encoder own.py:make; if that came from files, give them as --encoder" in refusal(*command)
    assert "another encoder weights_sha256" in refusal(*command, "--encoder", f"{tmp_path}/reseeded.py:make")
    assert "so their code differs; give the --encoder" in refusal(
        *command, "--encoder", f"{tmp_path}/rewritten.py:make"
    )
    assert not list(tmp_path.glob("out*"))
    assert "fewer than 10 of them" in succeeds(*command, "--encoder", own).out
    result = ts.open_result(out)
    assert result.run.slide_digests() == same.slide_digests()
    np.testing.assert_allclose(result.predictions.p_positive, expected.p_positive, atol=1e-5)


def test_regions_that_were_chosen_after_embedding_apply_too(synthetic, new, classifier, tmp_path):
    regions = {"annotations": new.folder / "annotations"}
    model = ts.classify(
        synthetic.run,
        table=synthetic.table,
        label="p16",
        annotations=synthetic.annotations,
        out=tmp_path / "m",
        **SMALL,
    )
    found = ts.predict(new.one, model=model, out=tmp_path / "out", **regions, **QUICK).predictions
    expected = ts.classify(new.run, model=model, out=tmp_path / "applied", **regions).predictions
    assert found.p_positive[0] == pytest.approx(expected.p_positive[0], abs=1e-5)
    assert found.tiles[0] == new.run.select(**regions).count_tiles("01") < new.run.count_tiles("01")
    with pytest.raises(ts.InputError, match="trained on the whole tissue; leave out `annotations`"):
        ts.predict(new.one, model=classifier, out=tmp_path / "out", **regions)
    assert "is not a result of `predict`" in refusal(
        "predict", new.one, "--model", classifier.path, "--out", new.folder
    )


def test_a_model_of_imported_features_needs_consent_and_gets_that_tools_tiles(synthetic, new, tmp_path):
    patients, settings = pd.read_csv(synthetic.table).groupby("p16").head(4), {"preset": "trident", "size": 128}
    ts.export(synthetic.run, format="trident", out=tmp_path / "trident")
    run = ts.import_features(tmp_path / "trident", out=tmp_path / "run", encoder=ENCODER, slides=synthetic.slides)
    model = ts.classify(run, table=patients, label="p16", **SMALL)
    with pytest.raises(ts.InputError, match="its weights cannot be verified; give `encoder`"):
        ts.predict(new.one, model=model, out=tmp_path / "out", **QUICK)
    found = ts.predict(new.one, model=model, out=tmp_path / "out", encoder=ENCODER, **QUICK)
    same = ts.embed(new.one, tmp_path / "same", ENCODER, workers=0, quiet=True, **settings)
    assert found.run.info["settings"] == same.info["settings"] and found.run.slide_digests() == same.slide_digests()
    assert "Only the encoder's name and width were verified" in found.summary()


def test_a_study_runs_it_once(new, classifier, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(f"[predict]\nslides = '{new.one}'\nmodel = '{classifier.path}'\nout = 'out'\nno_maps = true\n")
    assert ts.study(study).executed == ["predict"] and ts.study(study).executed == []
    assert ts.open_result(tmp_path / "out").predictions.slide_id.tolist() == ["01"]


@pytest.mark.parametrize("width", [8, 512])
def test_few_slides_of_the_training_sites_are_flagged_and_all_between_them_are(width):
    rng = np.random.default_rng(0)

    def slides(count, sites):
        return (rng.normal(size=(count, width)) + 12 * rng.choice(sites, (count, 1))).astype(np.float32)

    distance = TrainingDistance(slides(60, (0, 1)))
    assert np.mean([distance(each) > distance.limit for each in slides(300, (0, 1))]) <= 0.02
    assert all(distance(each) > distance.limit for each in slides(20, (0.5,)))


def test_distances_are_exact_beside_a_large_common_offset():
    training, new = (1000 + np.random.default_rng(0).normal(size=(2, 300, 512))).astype(np.float32)
    typical = np.median(np.sort(cdist(training, training))[:, 1:6].mean(axis=1))
    expected = np.sort(cdist(new[:5], training))[:, :5].mean(axis=1) / typical
    assert list(map(TrainingDistance(training), new[:5])) == pytest.approx(expected, rel=1e-5)
