"""Small cohorts for `classify`, and trained results that several test files share."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd

from tests.support.command import tilestream
from tests.support.runs import feature_run
from tilestream.analyses.classify.result import ClassifyResult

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
    """Each patient has one slide. Its first four tiles show its class, and one more feature marks those tiles."""
    rng, names, features = np.random.default_rng(seed), sorted(set(labels)), {}
    for number, label in enumerate(labels):
        bag = features[f"{prefix}s{number:02}"] = rng.normal(size=(sizes[number] if number < len(sizes) else 25, 8))
        bag[:4, [names.index(label), len(names)]] += 5
    table = pd.DataFrame({"slide_id": list(features), "label": labels})
    table.assign(patient_id="p" + table.slide_id).to_csv(folder / f"{prefix}table.csv", index=False)
    return feature_run(folder / f"{prefix}run", features, **encoder).path, folder / f"{prefix}table.csv"


@cache
def train_on_features(base):
    """The cohort includes bags of 0, 1, 7 and 15 tiles."""
    (folder := base / "classify-features").mkdir()
    run, table = cohort(folder, ["<b>-", "<b>+"] * 14, sizes=(0, 1, 7, 15))
    done = succeeds("classify", run, "--table", table, *QUICK)
    return SimpleNamespace(run=run, table=table, result=ClassifyResult(run / "classify"), out=done.out)


@cache
def train_within_annotations(base, run, table, annotations):
    flags = "--annotations", annotations, "--whole-tissue-too", "--epochs", 15, "--out", base / "classify-annotated"
    succeeds("classify", run, "--table", table, "--label", "p16", *QUICK, *flags)
    return ClassifyResult(base / "classify-annotated")
