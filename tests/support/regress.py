"""Patients whose tiles show a number, for `regress`."""

import numpy as np
import pandas as pd

from tests.support.runs import feature_run

QUICK = {"target": "score", "hidden": 16, "attention_hidden": 8, "learning_rate": 0.01, "epochs": 6, "folds": 3}


def measured_cohort(folder, count, seed=0, prefix="", width=8, tiles=20, **encoder):
    """The first four tiles of a slide are marked by feature 1, and their feature 0 shows the patient's score."""
    rng = np.random.default_rng(seed)
    signal, bags = rng.normal(size=count), rng.normal(size=(count, tiles, width))
    bags[:, :4, 0] += 3 * signal[:, None]
    bags[:, :4, 1] += 5
    ids = [f"{prefix}s{number:03}" for number in range(count)]
    table = pd.DataFrame({"slide_id": ids, "patient_id": [f"p{each}" for each in ids]})
    run = feature_run(folder / f"{prefix}run", dict(zip(ids, bags, strict=True)), **encoder)
    return run, table.assign(score=(50 + 10 * signal).round(2))
