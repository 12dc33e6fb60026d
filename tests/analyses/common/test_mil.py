"""What the three heads of the attention model share: stacking, resuming and saved models."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import tilestream as ts
from tests.support.classify import train_on_features
from tests.support.regress import QUICK, measured_cohort
from tests.support.runs import feature_run
from tests.support.survival import planted_cohort
from tilestream.analyses.common.bags import BagSource
from tilestream.analyses.common.mil import checkpoints
from tilestream.analyses.common.mil.folds import each_once, make_folds
from tilestream.analyses.common.mil.loader import BagLoader
from tilestream.analyses.common.mil.settings import MilTrainingSettings, NetworkSettings
from tilestream.analyses.common.mil.trainer import MilTrainer
from tilestream.analyses.models import load_model
from tilestream.analyses.regress.network import Regressor
from tilestream.core.devices import CPU
from tilestream.tiling.settings import RegionSettings
from tilestream.training.stepper import Stepper

SURVIVAL = {"time": "days", "event": "recurred", "k": 4, "method": "kmeans", "folds": 2, "baseline_epochs": 4}


def test_stacked_regressors_learn_as_they_would_alone(tmp_path):
    run, table = measured_cohort(tmp_path, 12)
    source, targets = BagSource.of(run, RegionSettings(), table.slide_id), table.score.to_numpy()
    bags = BagLoader(source, [[each] for each in table.slide_id], targets, CPU)
    network, training = NetworkSettings(hidden=8, attention_hidden=4, dropout=0), MilTrainingSettings(epochs=3)
    parts = [np.split(np.roll(np.arange(12), cut), [cut]) for cut in (9, 6)]
    stacked = make_folds(
        bags, parts, lambda rows: Regressor.for_targets(8, network, targets[rows]), each_once, training, 0
    )
    alone = copy.deepcopy(stacked)
    for size, folds in ((2, stacked), (1, alone)):
        MilTrainer(bags, training, size, 0).train(folds, checkpoints.Checkpoints(tmp_path / str(size)))
    for first, second in zip(stacked, alone, strict=True):
        assert first.stopping.losses == pytest.approx(second.stopping.losses, abs=1e-5)


@pytest.mark.parametrize("kind", ["classify", "regress", "survival"])
def test_an_interrupted_job_resumes_with_the_same_result(tmp_path, monkeypatch, capsys, kind):
    own = planted_cohort(tmp_path, 24)
    table = own.frame.assign(score=own.mixes[:, 0], label=np.where(own.mixes[:, 0] > 0.2, "yes", "no"))
    options = QUICK | {"min_epochs": 1, "patience": 1, "learning_rate": 0.03}
    if kind == "classify":
        del options["target"]
    if kind == "survival":
        options = SURVIVAL | {"baselines": "deepsurv-mil", "alpha": 1.0}
    steps, limit, take_step = 0, np.inf, Stepper.__call__

    def step(*arguments):
        nonlocal steps
        if (steps := steps + 1) > limit:
            raise KeyboardInterrupt
        return take_step(*arguments)

    def job(name, **changes):
        return getattr(ts, kind)(own.run, table=table, out=tmp_path / name, device="cpu", **options | changes)

    monkeypatch.setattr(Stepper, "__call__", step)
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", True)
    whole = job("whole")
    total, steps, limit = steps, 0, steps * 3 // 4
    with pytest.raises(KeyboardInterrupt):
        job("resumed")
    assert not (tmp_path / "resumed").exists()
    steps, limit = 0, 0
    with pytest.raises(KeyboardInterrupt):
        job("resumed", seed=1)
    assert "resuming" not in capsys.readouterr().err
    steps, limit = 0, np.inf
    resumed = job("resumed")
    assert 0 < steps <= 0.6 * total and "resuming an interrupted training" in capsys.readouterr().err
    assert resumed.metrics == whole.metrics and not list(tmp_path.glob(".*.checkpoints"))
    pd.testing.assert_frame_equal(resumed.predictions, whole.predictions, check_exact=True)


def test_a_saved_classifier_predicts_as_its_folds_did_and_knows_its_training_slides(tmp_path_factory, tmp_path):
    trained = train_on_features(tmp_path_factory.getbasetemp())
    model, run = load_model(trained.result.path, CPU), ts.open_run(trained.run)
    expected = trained.result.slide_predictions.query("slide_id == 's05'")[["p_<b>-", "p_<b>+"]].mean()
    predicted = model.predict(run, "s05")
    assert predicted.values == pytest.approx({"prediction": "<b>+", **expected})
    scores = torch.tensor(np.array(list(trained.result.attention(run, "s05")[1].values())))
    assert predicted.tile_values == pytest.approx(scores.softmax(dim=1).mean(dim=0).numpy(), abs=1e-6)
    vector = model.training.vectors[model.training.slide_ids.index("s05")]
    assert vector == pytest.approx(run.features("s05").astype(float).mean(axis=0), abs=1e-5)
    other = feature_run(tmp_path / "run", {"renamed": run.features("s05"), "new": -run.features("s05")})
    assert [model.training.includes(other, each) for each in ("renamed", "new")] == [True, False]
    assert model.training.includes(other, "new", "PS05") and model.run_info == run.info
    with pytest.raises(ts.SlideError, match="no tile"):
        model.predict(run, "s00")


def test_every_survival_model_is_saved_and_the_attention_models_have_maps(tmp_path, torch_device):
    own, names = planted_cohort(tmp_path, 50, effect=10), ["deepsurv-mil", "nnsurv-mil"]
    result = ts.survival(own.run, table=own.frame, baselines=",".join(names), device=str(torch_device), **SURVIVAL)
    models, rows = result.metrics["models"], result.predictions.set_index(["model", "patient_id"])
    assert list(models) == ["clusters", "batch", "linear", *names] and models["linear"]["c_index"] > 0.65
    assert "Attention MIL, NN-Surv: C-index minus" in result.summary()

    clusters = load_model(own.run.path, CPU).predict(own.run, "p007-0")
    assert [clusters.values["risk"], clusters.tile_values.mean()] == pytest.approx(
        [result.scores.risk[7]] * 2, abs=1e-4
    )
    features = torch.from_numpy(own.run.features("p007-0"))
    for name in names:
        assert models[name]["c_index"] > 0.6
        gain = models[name]["c_index"] - models["linear"]["c_index"]
        assert models[name]["minus_linear"]["c_index"] == pytest.approx(gain)
        row = rows.loc[name, "p007"]
        by_fold = {fold: each.predict_bag(features)[0] for fold, each in result.fold_models(name).load().items()}
        assert by_fold[row.split].tolist() == pytest.approx([row.risk, row.survival], abs=1e-4)
        values = load_model(result.path, CPU, name).predict(own.run, "p007-0").values
        assert values["prediction"] == values["risk"] == pytest.approx(float(by_fold[0][0] + by_fold[1][0]) / 2)
        maps = ts.heatmap(own.run, model_name=name, only="p007-0")
        assert maps.maps.predicted.tolist() == pytest.approx([row.risk]) and models[name]["title"] in maps.info["title"]
    with pytest.raises(ts.InputError, match="no attention model 'stage'"):
        load_model(result.path, CPU, "stage")
