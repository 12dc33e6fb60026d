"""Reasons to doubt a score: leaks, too few events, and outcomes that follow the batch."""

from typing import Any

import numpy as np
import pandas as pd

from ..common.confounders import Strings, association_note
from ..common.folds import pretraining_note
from .settings import BATCH, DAYS_IN
from .statistics import Outcomes, log_rank
from .study import Study

_FEW_EVENTS_A_SPLIT = 5
_FEWEST_EXPECTED = 3


def cautions(study: Study, metrics: dict[str, Any]) -> list[str]:
    patients, tests = study.evaluation.patients, study.evaluation.judge.folds.test
    notes = []
    for run in (runs := list({run.path: run for run in study.runs}.values())):
        tested = patients[np.array([each.path == run.path for each in study.runs]) @ tests].members
        own = filter(None, [pretraining_note(run, tested)])
        notes += [f"{run.path}: {note}" if len(runs) > 1 else note for note in own]
    if (events := np.mean([split["test_events"] for split in metrics["splits"]])) < _FEW_EVENTS_A_SPLIT:
        notes.append(f"A split tests only {events:.1f} events on average, so even the intervals are rough.")
    if (k := metrics["final"]["k"]) > metrics["events"]:
        notes.append(f"{metrics['events']} events say little about each of {k} clusters. A lower --k may do better.")
    if BATCH in metrics["models"] and metrics["models"][BATCH]["c_index_interval"][0] > 0.5:
        notes.append("Site, scanner and tile count alone predict the outcome, so the clusters may reflect those too.")
    return notes + association_note("outcome", metrics.get("batch_p", {}))


def batch_table(batches: dict[str, Strings], in_days: Outcomes) -> pd.DataFrame:
    """Events by site, codec and so on, beside those expected if the factor made no difference."""
    tables = []
    for factor, groups in batches.items():
        names, group = np.unique(groups, return_inverse=True)
        test, years = log_rank(groups, in_days), np.bincount(group, in_days.times) / DAYS_IN["years"]
        columns = {"factor": factor, "group": np.where(names == "", "unknown", names), "patients": np.bincount(group)}
        columns |= {"years": years, "events": test.observed.astype(int), "expected": test.expected}
        # One event in a tiny site would pass for proof, so such groups are tested as one.
        pooled = np.where(test.expected[group] < _FEWEST_EXPECTED, -1, group)
        tables.append(pd.DataFrame(columns).assign(p=log_rank(pooled, in_days).p()))
    return pd.concat(tables)
