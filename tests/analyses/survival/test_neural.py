"""DeepSurv and NN-Surv."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import spearmanr
from sksurv.linear_model.coxph import CoxPHOptimizer
from sksurv.nonparametric import kaplan_meier_estimator

import tilestream as ts
from tests.support.runs import feature_run
from tests.support.survival import NEURAL, baseline_scores
from tilestream.analyses.survival.networks import DiscreteHazards, ProportionalHazards, SurvivalTargets
from tilestream.analyses.survival.neural import LabelledPatients, NeuralFold, neural_scores
from tilestream.analyses.survival.settings import NeuralSettings
from tilestream.core.devices import CPU, resolve_device
from tilestream.runs.pixels import RunPixels

SMALL = NeuralSettings(
    baseline_arch="test_resnet", baseline_size=32, baseline_batch=32, baseline_epochs=4, baseline_learning_rate=0.003
)


def outcomes(seed, count):
    rng = np.random.default_rng(seed)
    events = np.append(True, rng.random(count - 1) < 0.6)
    return SurvivalTargets(
        torch.from_numpy(rng.integers(1, 6, count)), torch.from_numpy(events), torch.ones(count).double()
    )


@given(st.integers(0, 999), st.integers(2, 40))
def test_the_cox_loss_is_scikit_survivals_with_efrons_ties(seed, count):
    known, risks = outcomes(seed, count), np.random.default_rng(seed).normal(0, 3, (count, 1))
    reference = CoxPHOptimizer(risks, known.events.numpy(), known.bins.numpy().astype(float), np.zeros(1), "efron")
    loss = ProportionalHazards().loss(torch.from_numpy(risks), *known)
    assert float(loss * known.events.sum()) == pytest.approx(reference.nlog_likelihood(np.ones(1)) * count, abs=1e-8)


def test_a_batch_without_events_teaches_deepsurv_nothing():
    risks = torch.randn(5, 1, requires_grad=True)
    ProportionalHazards().loss(risks, torch.arange(1, 6), torch.zeros(5, dtype=torch.bool), torch.ones(5)).backward()
    assert not risks.grad.any()


def test_with_nothing_to_go_by_both_give_the_kaplan_meier_curve():
    known = outcomes(0, 2000)
    expected = kaplan_meier_estimator(known.events.numpy(), known.bins.numpy())[1]
    discrete = DiscreteHazards(known, horizon=8)
    assert discrete.curves(discrete.initial_outputs[None])[0, :5].tolist() == pytest.approx(expected, abs=1e-3)
    discrete.loss((start := discrete.initial_outputs.clone().requires_grad_()).expand(2000, -1), *known).backward()
    assert len(start) == 9 and start.grad.abs().max() < 1e-3
    risks = torch.full((2000, 1), 70.0).double()
    curve = [float(ProportionalHazards().survival(risks[:1], horizon, risks, known)) for horizon in range(6)]
    assert curve == pytest.approx([1, *expected], abs=1e-3)


@pytest.mark.parametrize("name", NEURAL)
def test_each_recovers_the_planted_risk(synthetic, name, torch_device, tmp_path):
    table = pd.read_csv(synthetic.table)
    # Every patient is scored: the necrosis proportion is shown to no model.
    train, val, test = (
        LabelledPatients(
            [[slide] for slide in part.slide_id], part.days.to_numpy() // 180 + 1, part.recurred.to_numpy() > 0
        )
        for part in (table[:24], table[24:], table)
    )
    pixels, device = RunPixels(synthetic.run.select(annotations=synthetic.annotations)), resolve_device(torch_device)
    fold = NeuralFold(pixels, train, val, test.slides, 4, SMALL, device, 0)
    risk, survival = baseline_scores(name, fold, tmp_path, annotations=synthetic.annotations)
    assert spearmanr(risk, table.planted_necrosis)[0] > 0.6 and spearmanr(risk, survival)[0] < -0.8
    assert 0 <= survival.min() < survival.max() <= 1


@pytest.mark.parametrize("name", NEURAL[2:])
def test_a_patients_slides_are_one_bag_and_other_test_patients_have_no_say(tmp_path, name):
    rng = np.random.default_rng(0)
    features = {str(number): rng.normal(0, 1, (10 + number, 6)) for number in range(12)}
    features |= {
        "both": np.vstack([features["10"], features["11"]]),
        "odd": np.full((3, 6), 99),
    }
    pixels = RunPixels(feature_run(tmp_path, features))
    train = LabelledPatients([[str(number)] for number in range(10)], rng.integers(1, 4, 10), np.arange(10) < 6)
    nobody = LabelledPatients([], np.empty(0, int), np.empty(0, bool))
    first, second = (
        baseline_scores(name, NeuralFold(pixels, train, nobody, test, 9, SMALL, CPU, 0), tmp_path / test[0][0])
        for test in ([["10", "11"], ["10"]], [["both"], ["odd"]])
    )
    assert first[:, 0] == pytest.approx(second[:, 0]) and first[0, 0] != first[0, 1]
    with pytest.raises(ts.SlideError, match="is not known to the run"):
        neural_scores(name.replace("mil", "tiles"), NeuralFold(pixels, train, nobody, [["10"]], 4, SMALL, CPU, 0))
