"""Whether `regress` finds a planted number, and how often its intervals cover 0 when there is nothing to find."""

import numpy as np
from tests.support.regress import QUICK, measured_cohort

import tilestream as ts

TRIALS = 200


def test_planted_number_with_the_defaults(tmp_path, report, benchmark):
    run, table = measured_cohort(tmp_path, 60)
    result = benchmark.pedantic(lambda: ts.regress(run, table=table, target="score"), rounds=1)
    report("Pearson r", result.metrics["pearson"], "over 0.8")
    report("Pearson r of the linear model", result.metrics["linear"]["pearson"])


def test_shuffled_targets(tmp_path, report, benchmark):
    (run, table), rng, covered = measured_cohort(tmp_path, 60), np.random.default_rng(0), []

    def trials():
        for seed in range(TRIALS):
            shuffled, options = table.assign(score=rng.permutation(table.score)), QUICK | {"folds": 5, "epochs": 4}
            metrics = ts.regress(run, table=shuffled, seed=seed, out=tmp_path / str(seed), **options).metrics
            covered.append([low <= 0 <= high for low, high in map(metrics["intervals"].get, ("pearson", "spearman"))])

    benchmark.pedantic(trials, rounds=1)
    for name, fraction in zip(("Pearson", "Spearman"), np.mean(covered, axis=0), strict=True):
        report(f"% of {name} intervals that cover 0", 100 * fraction, "95")
