"""The speed of `survival`, and whether its intervals hold what they promise."""

import time
from importlib import import_module

import numpy as np
import pytest
from scipy.stats import t as student
from tests.support.command import tilestream
from tests.support.survival import disjoint_folds, planted_cohort, with_proportions

from benchmarks.conftest import GPU, needs_gpu
from benchmarks.environment import SMALL
from tilestream.analyses.survival import cluster_model
from tilestream.analyses.survival.cluster_model import hazard_ratios
from tilestream.analyses.survival.cox import fit_cox, fit_fold, predictions_of
from tilestream.analyses.survival.evaluation import FoldEvaluator, FoldPredictions, first_tests, risk_halves
from tilestream.analyses.survival.statistics import concordance, log_rank
from tilestream.core.bootstrap import interval

TRIALS = 200


def timed_survival(cohort, *flags):
    started = time.perf_counter()
    done = tilestream("survival", cohort.run.path, *cohort.arguments, *flags)
    assert done.status == 0, done.err
    return time.perf_counter() - started


def test_the_cox_part(tmp_path, report, monkeypatch):
    """The whole command on few tiles, with the splits' clustering timed apart."""
    cohort, clustering = planted_cohort(tmp_path, 700, tiles=40, width=16, kinds=50, effect=20), []
    cohort.frame.assign(site=np.arange(700) % 42).to_csv(cohort.arguments[1], index=False)

    def timed(*arguments, untimed=cluster_model.cluster_proportions):
        started = time.perf_counter()
        found = untimed(*arguments)
        clustering.append(time.perf_counter() - started)
        return found

    monkeypatch.setattr(cluster_model, "cluster_proportions", timed)
    import_module("tilestream.analyses.survival.job")
    seconds = timed_survival(cohort, "--method", "kmeans", "--device", "cpu")
    report("seconds", seconds - sum(clustering), "under 20 on two cores")


@needs_gpu
def test_a_million_tiles(tmp_path, report):
    patients, tiles, width, kinds = (60, 20, 16, 4) if SMALL else (700, 715, 1536, 50)
    cohort = planted_cohort(tmp_path, patients, slides=2, tiles=tiles, width=width, kinds=kinds, effect=20)
    report("seconds", timed_survival(cohort, "--k", kinds, "--device", GPU), "under 120 on an H100")


@pytest.mark.parametrize("effect", [0, 0.3, 0.8])
def test_coverage_across_folds(report, effect):
    """400 patients, 20 clusters and five folds. The truth is the five fitted models' mean C-index on new patients."""
    rng, found = np.random.default_rng(0), []
    new_proportions, new_outcomes = with_proportions(rng, 6000, 20, effect, 3000)
    new_outcomes = new_outcomes.binned(180)
    for trial in range(TRIALS):
        columns, in_days = with_proportions(rng, 400, 20, effect, 3000)
        evaluator = FoldEvaluator(in_days.binned(180), disjoint_folds(rng, 400), 4, trial, rounds=500)
        prediction = predictions_of([fit_fold(columns, evaluator, fold, [1.0]) for fold in range(5)])
        scores, rows = evaluator.scores(prediction), rng.choice(6000, (5, 1200), replace=False)
        slopes = np.linalg.lstsq(columns, prediction.risks.T)[0].T
        truths = [
            concordance(new_proportions[at] @ slope, new_outcomes[at]) for slope, at in zip(slopes, rows, strict=True)
        ]
        truth, own = np.mean(truths) if effect else 0.5, scores.c_index
        unrelated = np.tile(rng.integers(3, size=400) / 2, (5, 1))
        difference = scores.minus(evaluator.scores(FoldPredictions(unrelated, unrelated))).c_index
        reach = student.ppf(0.975, 4) * own.of_folds.std(ddof=1) / np.sqrt(5)
        bounds = (
            own.interval,
            interval(own.rounds),
            (own.value - reach, own.value + reach),
            np.add(difference.interval, 0.5),
        )
        index, outcomes = first_tests(in_days, evaluator.folds)
        p = log_rank(risk_halves(prediction.risks, in_days, evaluator.folds)[index], outcomes).p(own.variance_factor)
        found.append([low <= truth <= high for low, high in bounds] + [p < 0.05])
    names = "% covered", "% covered, plain bootstrap", "% covered, t across splits", "% covered, paired difference"
    for name, proportion in zip((*names, "% with log-rank p < 0.05"), np.mean(found, axis=0), strict=True):
        report(name, 100 * proportion, "about 95" if name in (names[0], names[3]) else "")


@pytest.mark.parametrize("alpha", [0.01, 10])
def test_coverage_of_hazard_ratios(report, alpha):
    """Three of 20 clusters carry a risk."""
    rng, found = np.random.default_rng(0), []
    slope = 0.8 / np.sqrt(0.15 * 0.85 / 7)
    truth = np.exp(0.1 * slope * ((np.arange(20) < 3) - 0.15))
    for _ in range(TRIALS):
        columns, in_days = with_proportions(rng, 400, 20, 0.8, 3000)
        outcomes = in_days.binned(180)
        ratios = hazard_ratios(fit_cox(columns, outcomes, [alpha])[0], columns, outcomes).sort_index()
        found.append((ratios.low <= truth) & (truth <= ratios.high))
    report("% covered, risky clusters", 100 * np.mean(found, axis=0)[:3].mean(), "about 95")
    report("% covered, the others", 100 * np.mean(found, axis=0)[3:].mean(), "about 95")
