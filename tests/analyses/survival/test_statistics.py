"""Survival statistics and ridge Cox, against scikit-survival and lifelines."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from lifelines import CoxPHFitter
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import concordance_index
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import brier_score, concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from tests.support.survival import disjoint_folds, with_proportions
from tilestream.analyses.survival.cluster_model import hazard_ratios
from tilestream.analyses.survival.cox import (
    BaselineHazard,
    best_alpha,
    fit_cox,
    fit_fold,
    partial_likelihood,
    predictions_of,
)
from tilestream.analyses.survival.evaluation import (
    FoldEvaluator,
    FoldMasks,
    FoldPredictions,
    first_tests,
    risk_halves,
    variance_factor,
)
from tilestream.analyses.survival.settings import ALPHAS
from tilestream.analyses.survival.statistics import (
    Outcomes,
    brier_terms,
    concordance,
    kaplan_meier,
    log_rank,
)

seeds = st.integers(0, 10_000)


def sample(seed, count=80, k=6, effect=0.7):
    proportions, outcomes = with_proportions(np.random.default_rng(seed), count, k, effect)
    return proportions, outcomes.binned(180)


def structured(outcomes):
    return Surv.from_arrays(outcomes.events, outcomes.times)


def in_two_strata(outcomes):
    return Outcomes(outcomes.times, outcomes.events, np.where(np.arange(len(outcomes)) % 3, "TCGA", "CPTAC"))


@given(seeds)
def test_concordance_with_tied_times_and_risks_is_both_libraries(seed):
    proportions, outcomes = sample(seed)
    risks = proportions[:, 0].round(1)
    ours = concordance(risks, outcomes)
    assert ours == pytest.approx(concordance_index_censored(outcomes.events, outcomes.times, risks)[0])
    assert ours == pytest.approx(concordance_index(outcomes.times, -risks, outcomes.events))


def test_a_higher_risk_means_an_earlier_event():
    outcomes = Outcomes(np.arange(1, 6), np.ones(5, bool), np.zeros(5))
    assert [concordance(sign * np.arange(5.0), outcomes) for sign in (-1, 0, 1)] == [1, 0.5, 0]
    assert np.isnan(concordance(np.arange(5.0), Outcomes(np.arange(5), np.zeros(5, bool), np.zeros(5))))


@given(seeds)
def test_weights_are_repeated_patients(seed):
    proportions, outcomes = sample(seed)
    counts = np.random.default_rng(seed).poisson(1, (2, len(outcomes)))
    drawn = [np.repeat(np.arange(len(outcomes)), row) for row in counts]
    expected = [concordance(proportions[rows, 0], outcomes[rows]) for rows in drawn]
    assert concordance(proportions[:, 0], outcomes, counts) == pytest.approx(expected)


@given(seeds)
def test_kaplan_meier_and_brier_are_scikit_survivals(seed):
    proportions, outcomes = sample(seed, 120)
    times, free = kaplan_meier_estimator(outcomes.events, outcomes.times)
    assert kaplan_meier(outcomes, [0, *times]) == pytest.approx([1, *free])
    train, rows = outcomes[np.arange(80)], 80 + np.flatnonzero(outcomes.times[80:] < outcomes.times[:80].max())
    expected = brier_score(structured(train), structured(outcomes[rows]), proportions[rows, :1], [4])[1][0]
    assert brier_terms(proportions[rows, 0], outcomes[rows], train, 4).mean() == pytest.approx(expected)


def test_there_is_no_brier_score_past_the_follow_up():
    proportions, outcomes = sample(0)
    assert np.isnan(brier_terms(proportions[:, 0], outcomes, outcomes, 99)).all()
    short = Outcomes(np.array([1, 2]), np.array([True, False]), np.array(["", ""]))
    assert np.isnan(brier_terms(proportions[:, 0], outcomes, short, 4)).all()


@pytest.mark.parametrize("groups", [2, 4])
def test_log_rank_is_lifelines(groups):
    proportions, outcomes = sample(groups)
    group = proportions[:, :groups].argmax(axis=1)
    theirs, ours = multivariate_logrank_test(outcomes.times, group, outcomes.events), log_rank(group, outcomes)
    assert (ours.chi_square, ours.p()) == pytest.approx((theirs.test_statistic, theirs.p_value))


def test_patients_meet_only_within_a_stratum():
    proportions, outcomes = sample(1)
    stratified = in_two_strata(outcomes)
    offset, parts = 9.0 * (stratified.strata == "TCGA"), list(stratified.stratum_masks())
    counts = np.array(
        [concordance_index_censored(outcomes.events[p], outcomes.times[p], proportions[p, 0])[1:3] for p in parts]
    )
    assert concordance(proportions[:, 0] + offset, stratified) == pytest.approx(counts[:, 0].sum() / counts.sum())
    assert np.isnan(log_rank(offset, stratified).p())
    each = [log_rank(proportions[part, 0] > 0.1, outcomes[part]) for part in parts]
    excess = [test.observed[0] - test.expected[0] for test in each]
    variance = sum(own**2 / test.chi_square for own, test in zip(excess, each, strict=True))
    assert log_rank(proportions[:, 0] > 0.1, stratified).chi_square == pytest.approx(sum(excess) ** 2 / variance)


def test_coefficients_and_survival_are_scikit_survivals_at_every_alpha():
    proportions, outcomes = sample(2, 300, 20)
    models = fit_cox(proportions, outcomes, ALPHAS)
    assert [model.alpha for model in models] == ALPHAS[::-1]
    for model in models[::2]:
        theirs = CoxPHSurvivalAnalysis(model.alpha, ties="efron", tol=1e-13).fit(proportions, structured(outcomes))
        assert model.coefficients == pytest.approx(theirs.coef_, abs=1e-4)
        assert model.coefficients.sum() == pytest.approx(0, abs=1e-6)
        risks = model.risks(proportions)
        ours = BaselineHazard.fit(risks, outcomes, 4).survival(risks, outcomes.strata)
        assert ours == pytest.approx([curve(4) for curve in theirs.predict_survival_function(proportions)], abs=1e-5)


def test_a_stratified_fit_is_lifelines_own():
    proportions, outcomes = sample(3, 150)
    outcomes, columns = in_two_strata(outcomes), proportions[:, :3]
    frame = pd.DataFrame(columns).add_prefix("x").assign(t=outcomes.times, e=outcomes.events, s=outcomes.strata)
    theirs = CoxPHFitter().fit(frame, "t", "e", strata=["s"], fit_options={"precision": 1e-12})
    (model,) = fit_cox(columns, outcomes, [1e-8])
    risks = model.risks(columns)
    assert model.coefficients == pytest.approx(theirs.params_.to_numpy(), abs=1e-3)
    assert partial_likelihood(risks, outcomes) == pytest.approx(theirs.log_likelihood_)
    free = theirs.predict_survival_function(frame, times=[4]).loc[4, frame.index].to_numpy()
    assert BaselineHazard.fit(risks, outcomes, 4).survival(risks, outcomes.strata) == pytest.approx(free, abs=1e-3)


@pytest.mark.parametrize("alpha", [0.01, 10])
def test_a_penalised_stratified_fit_and_its_covariance_are_lifelines(alpha):
    proportions, outcomes = sample(3, 150)
    outcomes = in_two_strata(outcomes)
    frame = pd.DataFrame(proportions).add_prefix("x").assign(t=outcomes.times, e=outcomes.events, s=outcomes.strata)
    # lifelines penalises the mean likelihood, on standardised columns.
    fitter = CoxPHFitter(penalizer=alpha / (150 * proportions.var(axis=0, ddof=1)))
    fitter.fit(frame, "t", "e", strata=["s"], fit_options={"precision": 1e-12, "r_precision": 1e-14})
    (model,) = fit_cox(proportions, outcomes, [alpha])
    assert model.coefficients == pytest.approx(fitter.params_.to_numpy(), abs=1e-5)
    assert model.covariance == pytest.approx(fitter.variance_matrix_.to_numpy(), abs=1e-4)


def test_degenerate_proportions_give_finite_ratios_and_no_warning(recwarn):
    proportions, outcomes = sample(4, 60)
    rng = np.random.default_rng(0)
    only_survivors, trace = 0.3 * ~outcomes.events, 1e-9 * rng.random(60)
    proportions = np.column_stack([proportions, np.zeros(60), only_survivors, trace, proportions[:, 0]])
    proportions /= proportions.sum(axis=1, keepdims=True)
    for model in fit_cox(proportions, outcomes, ALPHAS)[::3]:
        theirs = CoxPHSurvivalAnalysis(model.alpha, ties="efron", tol=1e-13).fit(proportions, structured(outcomes))
        assert model.coefficients == pytest.approx(theirs.coef_, abs=2e-3)
        assert model.coefficients[6] == 0 and model.coefficients[7] < 0
        assert np.isfinite(hazard_ratios(model, proportions, outcomes).to_numpy()).all()
    assert not recwarn


def test_more_clusters_than_patients_and_no_varying_column():
    proportions, outcomes = sample(5, 25, 60)
    assert len(fit_cox(proportions, outcomes, ALPHAS)) == len(ALPHAS)
    (flat,) = fit_cox(np.column_stack([np.ones(25), np.full(25, np.nan)]), outcomes, [1.0])
    assert not flat.risks(np.ones((3, 2))).any()


def test_a_ratio_is_for_ten_points_of_an_even_mix_and_its_interval_is_the_datas():
    proportions, outcomes = sample(6, 300)
    model = fit_cox(proportions, outcomes, ALPHAS)[-1]
    ratios = hazard_ratios(model, proportions, outcomes).set_index("cluster")
    rest = 0.9 * proportions[0]
    risks = model.risks(np.array([rest + 0.1 * np.eye(6)[2], rest + 0.1 / 6]))
    assert ratios.hazard_ratio[2] == pytest.approx(np.exp(risks[0] - risks[1]))
    # Without a penalty, in a coding whose coefficients sum to zero.
    frame = (
        pd.DataFrame(proportions[:, :5] - proportions[:, 5:])
        .add_prefix("x")
        .assign(t=outcomes.times, e=outcomes.events)
    )
    bounds = np.exp(0.1 * CoxPHFitter().fit(frame, "t", "e").confidence_intervals_.to_numpy())
    assert ratios.loc[range(5), ["low", "high"]].to_numpy() == pytest.approx(bounds, abs=1e-3)


def test_a_strong_penalty_does_not_narrow_the_ratios_intervals():
    proportions, outcomes = sample(6, 300)
    strong, light = (
        hazard_ratios(each, proportions, outcomes).sort_index() for each in fit_cox(proportions, outcomes, [100, 0.01])
    )
    assert strong.hazard_ratio.between(0.97, 1.03).all() and strong.hazard_ratio.between(strong.low, strong.high).all()
    assert (strong.low <= light.low + 1e-6).all() and (strong.high >= light.high - 1e-6).all()


def test_validation_alone_chooses_alpha():
    proportions, outcomes = sample(7, 200)
    folds = disjoint_folds(np.random.default_rng(0), 200)
    flipped = Outcomes(outcomes.times + 3 * folds.test[0], outcomes.events ^ folds.test[0], outcomes.strata)
    first, second = (
        fit_fold(proportions, FoldEvaluator(each, folds, 4), 0, ALPHAS[::4]) for each in (outcomes, flipped)
    )
    assert first.losses == second.losses and (first.survival == second.survival).all()
    assert first.losses[first.alpha] == min(first.losses.values())
    assert best_alpha([{0.1: 0.0, 10.0: 0.0, 1.0: 0.0}]) == 10


def test_risks_of_different_folds_never_meet():
    proportions, outcomes = sample(8, 100)
    folds, risks = disjoint_folds(np.random.default_rng(0), 100), np.tile(proportions[:, 0], (5, 1))
    moved, evaluator = risks * np.arange(1, 6)[:, None] + 50 * np.arange(5)[:, None], FoldEvaluator(outcomes, folds, 4)
    plain, shifted = (evaluator.scores(FoldPredictions(each, risks)) for each in (risks, moved))
    assert plain.c_index.interval == pytest.approx(shifted.c_index.interval, abs=1e-3)
    assert (risk_halves(moved, outcomes, folds).sum(axis=1) == 10).all()
    assert plain.minus(plain).c_index.interval == (0, 0)


def test_testing_a_patient_again_adds_no_certainty():
    proportions, outcomes = sample(9, 100)
    test, found = np.arange(100) < 50, []
    for repeats in (1, 8):
        folds = FoldMasks(*(np.tile(part, (repeats, 1)) for part in (~test, test & False, test)))
        risks = np.tile(proportions[:, 0], (repeats, 1))
        found.append(FoldEvaluator(outcomes, folds, 4).scores(FoldPredictions(risks, risks)).c_index.interval)
        assert len(first_tests(outcomes, folds)[1]) == 50
    assert found[0] == pytest.approx(found[1])


def test_intervals_widen_for_fitted_noise_and_not_for_signal():
    factors = []
    for effect in (0, 2):
        proportions, outcomes = sample(10, 300, 12, effect)
        evaluator = FoldEvaluator(outcomes, disjoint_folds(np.random.default_rng(0), 300), 4)
        factors.append(
            variance_factor(
                predictions_of([fit_fold(proportions, evaluator, n, [1.0]) for n in range(5)]).risks, evaluator.folds
            )
        )
    assert factors[0] > 1.6 and factors[1] < 1.1
    assert variance_factor(np.where(evaluator.folds.test, 1.0, np.nan), evaluator.folds) == pytest.approx(
        1 + 7 / 8, abs=0.03
    )


def test_intervals_of_a_fixed_score_cover_the_truth():
    proportions, outcomes = sample(0, 3000)
    truth, folds, covered = concordance(proportions[:, 0], outcomes), disjoint_folds(np.random.default_rng(0), 200), []
    for seed in range(1, 201):
        proportions, outcomes = sample(seed, 200)
        risks = np.tile(proportions[:, 0], (5, 1))
        low, high = (
            FoldEvaluator(outcomes, folds, 4, seed, rounds=200).scores(FoldPredictions(risks, risks)).c_index.interval
        )
        covered.append(low <= truth <= high)
    assert 0.9 <= np.mean(covered) <= 0.99
