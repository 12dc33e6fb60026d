"""A stored final model scores another run, and is judged on it if outcomes are given."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...cohorts.columns import Member
from ...cohorts.ids import patient_from_name
from ...cohorts.settings import CohortSettings
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.settings import flag
from ...runs.results.reader import MANIFEST, Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import region_rule, require_one_tile_size, require_same_features
from ...tiling.settings import RegionSettings
from ..common.cohort import cohort_of
from ..common.folds import pretraining_note
from ..common.label_values import known_values
from .evaluation import Evaluation
from .events import describe_events
from .final import FinalModel, fingerprints_of
from .fold_metrics import Folds, Judge, Prediction
from .outcomes import Outcome, of_patient, read_outcomes
from .patients import Patients, binned, leave_out_normal, leave_out_tileless, tile_fault, tileless_note
from .settings import CLUSTERS, TITLES, CoxSettings, OutcomeSettings
from .statistics import Outcomes


def score_run(
    path: Path,
    source: Path,
    tables: list[Path],
    outcome: OutcomeSettings,
    regions: RegionSettings,
    cohort_settings: CohortSettings,
    out: Path | None,
    device_name: str,
) -> Result:
    run, out = Run(path).select(**asdict(regions)), out or default_output(path, "survival")
    folder = source if (source / MANIFEST).is_file() else default_output(source, "survival")
    fitted = Result(folder, "survival", as_model=True)
    if "trained_in" in fitted.facts:
        raise InputError(f"{fitted.path} holds scores; give --model {fitted.facts['trained_in']}, which made them")
    if (out / "model.json").exists():
        raise InputError(f"the scores would replace the model in {out}; give another --out")
    model, stored = FinalModel.load(fitted, resolve_device(device_name)), fitted.facts["settings"]
    require_same_features(model.clusters.signature, run)
    if (rule := region_rule(run, regions)) != fitted.facts["region_rule"]:
        own, theirs = (
            " ".join(map(_as_flag, each.items())) or "no regions" for each in (rule, fitted.facts["region_rule"])
        )
        raise InputError(f"the model's tiles were chosen by {theirs}, and these by {own}; choose them alike")
    cox = CoxSettings(bin_days=stored["bin_days"], horizon_years=stored["horizon_years"])

    known, stratum_of, input_notes = {}, {}, {}
    if tables:
        cohort = cohort_of(tables, [path], cohort_settings)
        leave_out_normal(cohort, cohort_settings)
        if not outcome.strata and stored["strata"] and cohort.has(stored["strata"]):
            outcome = replace(outcome, strata=stored["strata"])
        known = read_outcomes(cohort, outcome) if outcome.time else {}
        notes = leave_out_tileless(cohort, [run])
        if outcome.strata:
            stratum_of = of_patient(
                cohort, outcome.strata, [each or None for each in known_values(cohort, outcome.strata)]
            )
        input_notes["table_notes"] = cohort.notes
        if known:
            _require_known_unit(known, outcome, cox.horizon_bin * cox.bin_days)
            events = {patient: each.event for patient, each in known.items()}
            input_notes["label_notes"] = [describe_events(cohort, outcome, events)]
        patients, excluded = Patients.of(cohort.members), cohort.excluded
    elif outcome.time or outcome.strata or cohort_settings.where:
        raise InputError("--time, --strata and --where name columns of a table; give --table too")
    else:
        patients, excluded, notes = _from_names(run)

    strata = np.array([stratum_of.get(patient, "") for patient in patients.ids])
    if stored["strata"] and (unseen := sum(stratum not in model.baseline.of_strata for stratum in strata)):
        notes.append(f"{unseen} patients are in none of the model's --strata, and get the baseline hazard of all.")
    question = {"tables": tables, "model": folder}
    with write_result(out, "survival", outcome, cox, regions, cohort_settings, runs=[run], question=question) as draft:
        draft.used_slides(patients.slide_ids)
        draft.facts |= {"run": path.resolve(), "trained_in": fitted.path.resolve()} | input_notes
        scores = model.scores(patients, model.clusters.assign(run, patients.slide_ids), strata)
        is_new = _is_new(model, run, patients)
        scores.insert(1, "in_training", ~is_new)
        if seen := (~is_new).sum():
            notes.append(f"The model was fitted on {seen} of these patients, by id or slide file. They test nothing.")
        metrics: dict[str, Any] = {"horizon_days": cox.horizon_bin * cox.bin_days}
        if known and is_new.any():
            metrics = _judged(draft, patients[is_new], patients[is_new].outcomes(known), scores[is_new], cox, notes)
            metrics["time_unit"] = outcome.unit_of(outcome.time)
            notes += filter(None, [pretraining_note(run, patients[is_new].members)])
        left_out = excluded.reason.value_counts().to_dict()
        draft.json("metrics.json", metrics | {"scored": len(scores), "left_out": left_out, "notes": notes})
        draft.table("scores.csv", scores)
        draft.table("excluded.csv", excluded)
    return Result(out)


def _require_known_unit(known: dict[str, Outcome], outcome: OutcomeSettings, horizon: float) -> None:
    """Months that are read as days would all fall into the first bin."""
    if not outcome.stated_unit(outcome.time) and (longest := max(each.days for each in known.values())) < horizon:
        raise InputError(
            f"the longest {outcome.time} is {longest:g}, which as days is short of the model's horizon of {horizon:g}; "
            "say which unit it has with --time-unit"
        )


def _as_flag(rule: tuple[str, str]) -> str:
    return f"{flag(rule[0])} {rule[1]}".removesuffix(" given")


def _from_names(run: Run) -> tuple[Patients, pd.DataFrame, list[str]]:
    """Each slide is a patient, unless barcodes say otherwise."""
    names = [record["slide_id"] for record in run.records()]
    faults = {Member(name, patient_from_name(name)): tile_fault(run, name) for name in names}
    if not (kept := [member for member, fault in faults.items() if not fault]):
        raise InputError(f"no slide of {run.path} has a tile to use; see its slides.csv, and check the regions")
    require_one_tile_size(run, [member.slide_id for member in kept])
    rows = [(member.slide_id, member.patient_id, fault) for member, fault in faults.items() if fault]
    excluded = pd.DataFrame(rows, columns=["slide_id", "patient_id", "reason"])
    return Patients.of(kept), excluded, tileless_note(set(excluded.patient_id), kept)


def _is_new(model: FinalModel, run: Run, patients: Patients) -> np.ndarray:
    ids, contents = {patient.casefold() for patient in model.patient_ids}, set(model.contents)
    return np.array(
        [
            patient.casefold() not in ids and contents.isdisjoint(fingerprints_of(run, own))
            for patient, own in zip(patients.ids, patients.slides, strict=True)
        ]
    )


def _judged(
    draft: Draft, patients: Patients, in_days: Outcomes, scores: pd.DataFrame, cox: CoxSettings, notes: list[str]
) -> dict[str, Any]:
    """As one fold, whose own follow-up weights the Brier score."""
    everyone = np.ones((1, len(in_days)), bool)
    judge = Judge(binned(in_days, cox.bin_days), Folds(everyone, ~everyone, everyone), cox.horizon_bin)
    evaluation = Evaluation(patients, in_days, judge, cox)
    prediction = Prediction(scores.risk.to_numpy()[None], scores.survival.to_numpy()[None])
    return evaluation.write(draft, {CLUSTERS: evaluation.entry(TITLES[CLUSTERS], prediction)}, None, notes)
