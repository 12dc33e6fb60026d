"""Whether DeepSurv and NN-Surv find the synthetic cohort's planted risk, and how long a split takes."""

import time

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from tests.support.survival import NEURAL, baseline_scores

import tilestream as ts
from tilestream.analyses.survival.neural import LabelledPatients, NeuralFold
from tilestream.analyses.survival.settings import NeuralSettings
from tilestream.core.devices import resolve_device
from tilestream.demo.cohort import write_cohort
from tilestream.runs.pixels import RunPixels

SMALL = NeuralSettings(
    baseline_arch="test_resnet", baseline_size=32, baseline_tiles=16, baseline_epochs=4, baseline_learning_rate=0.003
)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    write_cohort(folder := tmp_path_factory.mktemp("cohort"), 60, side=1536)
    run = ts.embed(folder / "slides", folder / "run", "tilestream.demo.encoder:small", size=128, workers=0, quiet=True)
    return RunPixels(run.select(annotations=folder / "annotations")), pd.read_csv(folder / "clinical.csv")


def patients(table):
    return LabelledPatients(
        [[slide] for slide in table.slide_id], table.days.to_numpy() // 180 + 1, table.recurred.to_numpy() > 0
    )


@pytest.mark.parametrize("name", NEURAL)
def test_planted_risk(cohort, name, device, report, benchmark, tmp_path):
    (pixels, table), correlations, seconds = cohort, [], []

    def five_splits():
        for fold in range(5):
            is_test, started = np.arange(60) % 5 == fold, time.perf_counter()
            test, (val, train) = table[is_test], (table[~is_test][rows] for rows in (slice(6), slice(6, None)))
            parts = patients(train), patients(val), patients(test).slides
            inputs = NeuralFold(pixels, *parts, 4, SMALL, resolve_device(device), fold)
            risk, _ = baseline_scores(name, inputs, tmp_path, annotations=pixels.run.path.with_name("annotations"))
            seconds.append(time.perf_counter() - started)
            correlations.append(spearmanr(risk, test.planted_necrosis)[0])

    benchmark.pedantic(five_splits, rounds=1)
    report("Spearman with the necrosis proportion", np.mean(correlations))
    report("seconds a split", np.median(seconds), "about 3" if "tiles" in name else "seconds")
