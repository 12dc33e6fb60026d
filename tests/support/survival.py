"""Patients whose tissue decides their hazard, as proportions or as a run with a table."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from tests.support.runs import feature_run
from tilestream.analyses.common.bags import BagSource
from tilestream.analyses.common.fold_masks import FoldMasks
from tilestream.analyses.common.mil.checkpoints import Checkpoints
from tilestream.analyses.survival.attention import AttentionPredictions, train_attention
from tilestream.analyses.survival.neural import neural_scores
from tilestream.analyses.survival.statistics import Outcomes
from tilestream.runs.run import Run
from tilestream.tiling.settings import RegionSettings


def outcomes_of(rng, log_hazards, median_days=1500):
    """In days, with follow-up of up to seven years."""
    event_at = rng.exponential(median_days / np.log(2) / np.exp(log_hazards))
    last_seen = rng.uniform(100, 2500, len(event_at))
    return Outcomes(np.ceil(np.minimum(event_at, last_seen)), event_at <= last_seen, np.full(len(event_at), ""))


def with_proportions(rng, count, k, effect, median_days=1500):
    """`effect` is the log hazard ratio for a standard deviation of the first three clusters' proportion."""
    proportions, mean = rng.dirichlet(np.full(k, 0.3), count), 3 / k
    standardised = (proportions[:, :3].sum(axis=1) - mean) / np.sqrt(mean * (1 - mean) / (0.3 * k + 1))
    return proportions, outcomes_of(rng, effect * standardised, median_days)


def disjoint_folds(rng, count, folds=5):
    test = np.arange(count) % folds == np.arange(folds)[:, None]
    val = ~test & (rng.random(test.shape) < 1 / 8)
    return FoldMasks(~test & ~val, val, test)


NEURAL = ("deepsurv-tiles", "nnsurv-tiles", "deepsurv-mil", "nnsurv-mil")


def baseline_scores(name, fold, folder, **regions):
    """The risks and survival of a `NeuralFold`'s test patients. `folder` takes the checkpoints."""
    if name.endswith("-tiles"):
        return neural_scores(name, fold)
    slides = {slide for patient in (*fold.train.slides, *fold.val.slides, *fold.test) for slide in patient}
    source = BagSource.of(Run(fold.pixels.run.path), RegionSettings(**regions), slides)
    inputs = fold.train, fold.val, fold.horizon_bin, fold.settings, fold.device, fold.seed
    return AttentionPredictions.of(
        train_attention(name, source, *inputs, Checkpoints(folder)), source, fold.test
    ).values.T


def planted_cohort(
    folder, count, seed=0, effect=6.0, slides=1, tiles=24, width=8, kinds=4, texture=0.0, name="p", **encoder
):
    """Tissue 0 raises the log hazard by `effect` times its proportion. `texture` shifts all tiles of a patient."""
    rng, looks = np.random.default_rng(seed), 4 * np.random.default_rng(99).normal(size=(kinds, width))
    mixes, shifts = rng.dirichlet(np.ones(kinds), count), texture * rng.normal(size=(count, width))
    outcomes = outcomes_of(rng, effect * (mixes[:, 0] - 1 / kinds))
    patients = pd.DataFrame({"patient_id": [f"{name}{number:03}" for number in range(count)]})
    patients = patients.assign(days=outcomes.times.astype(int), recurred=outcomes.events.astype(int))
    patients = patients.assign(stage=rng.choice(["Stage IA", "Stage IB", "Stage IIA", "Stage III"], count))
    patients = patients.assign(age=rng.integers(40, 85, count), sex=rng.choice(["female", "male"], count))
    table = patients.loc[patients.index.repeat(slides)]
    table.insert(0, "slide_id", [f"{patient}-{number}" for patient in patients.patient_id for number in range(slides)])

    def features():
        for slide_id, patient in zip(table.slide_id, table.index, strict=True):
            kind = rng.choice(kinds, tiles, p=mixes[patient])
            yield slide_id, looks[kind] + shifts[patient] + rng.standard_normal((tiles, width), np.float32)

    run = feature_run(folder / "run", features(), **encoder)
    table.to_csv(folder / "clinical.csv", index=False)
    arguments = ("--table", folder / "clinical.csv", "--time", "days", "--event", "recurred")
    return SimpleNamespace(run=run, frame=table.reset_index(drop=True), mixes=mixes, arguments=arguments)
