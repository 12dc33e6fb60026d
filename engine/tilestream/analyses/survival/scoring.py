"""`survival --model`: a stored model scores the patients of another run, and is tested if they have outcomes."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ...cohorts.columns import Member
from ...cohorts.ids import normalise_name, patient_from_name, read_barcode
from ...cohorts.settings import CohortSettings
from ...core.arrays import BoolArray
from ...core.devices import resolve_device
from ...core.errors import InputError
from ...core.settings import as_list
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import require_one_tile_size, require_same_features
from ...tiling.settings import RegionSettings
from ..common.cohort import cohort_of, pretraining_note
from ..common.fold_masks import FoldMasks
from ..common.stored_models import open_model, require_same_regions
from .cluster_model import FinalModel, slide_fingerprints
from .evaluation import FoldPredictions, ModelComparison
from .outcomes import PatientOutcome, describe_events, read_outcomes, read_strata
from .patients import (
    PatientSlides,
    exclude_normal_tissue,
    exclude_slides_without_tiles,
    lost_patients_note,
    missing_tiles_reason,
    normal_tissue_reasons,
)
from .result import SurvivalFacts, SurvivalMetrics
from .settings import CLUSTERS, TITLES, CoxSettings, OutcomeSettings, SurvivalConfig
from .statistics import Outcomes


@dataclass(frozen=True)
class _PatientsToScore:
    patients: PatientSlides
    excluded: pd.DataFrame
    notes: list[str]
    outcome_settings: OutcomeSettings
    outcome_of: dict[str, PatientOutcome] = field(default_factory=dict)
    stratum_of: dict[str, str] = field(default_factory=dict)
    table_notes: list[str] = field(default_factory=list)
    label_notes: list[str] = field(default_factory=list)


def score_run(config: SurvivalConfig, run: Run, out: Path) -> None:
    assert config.model
    source, regions = open_model(Path(config.model), "survival"), config.part(RegionSettings)
    if (out / "model.json").exists():
        raise InputError(f"the scores would replace the model in {out}; give another --out")
    model, stored = FinalModel.load(source, resolve_device(config.device)), source.facts["settings"]
    require_same_features(model.clusters.signature, run)
    require_same_regions(source, run, regions)
    cox = CoxSettings(bin_days=stored["bin_days"], horizon_years=stored["horizon_years"])

    tables = as_list(config.table)
    given = _from_tables(config, run, stored["strata"], cox.horizon_days) if tables else _from_slide_ids(config, run)
    patients, notes = given.patients, given.notes
    strata = np.array([given.stratum_of.get(patient, "") for patient in patients.ids])
    unseen = sum(stratum not in model.baseline.of_strata for stratum in strata)
    if stored["strata"] and unseen:
        notes.append(f"{unseen} patients are in none of the model's --strata, so they get the overall baseline hazard.")

    settings = given.outcome_settings, cox, regions, config.part(CohortSettings)
    question = {"tables": tables, "model": source.path}
    with write_result(out, "survival", *settings, runs=[run], question=question) as draft:
        draft.used_slides(patients.slide_ids)
        facts: SurvivalFacts = {
            "run": str(run.path.resolve()),
            "trained_in": str(source.path.resolve()),
            "table_notes": given.table_notes,
            "label_notes": given.label_notes,
        }
        draft.facts.update(facts)
        scores = model.scores(patients, model.clusters.assign(run, patients.slide_ids), strata)
        in_training = _was_in_training(model, run, patients)
        scores.insert(1, "in_training", in_training)
        if in_training.any():
            notes.append(
                f"The model was fitted on {in_training.sum()} of these patients, who have the same id or the same "
                "slide. They are scored, but are left out of the metrics."
            )
        metrics: SurvivalMetrics = {"horizon_days": cox.horizon_days}
        if given.outcome_of and not in_training.all():
            new = patients[~in_training]
            metrics = _evaluate(draft, new, new.outcomes(given.outcome_of), scores[~in_training], cox, notes)
            metrics["slides"] = len(new.slide_ids)
            metrics["time_unit"] = config.unit_of(config.time)
            if note := pretraining_note(run, new.members):
                notes.append(note)
        metrics["scored"] = len(scores)
        metrics["left_out"] = given.excluded.reason.value_counts().to_dict()
        metrics["notes"] = notes
        draft.json("metrics.json", metrics)
        draft.table("scores.csv", scores)
        draft.table("excluded.csv", given.excluded)


def _from_tables(config: SurvivalConfig, run: Run, model_strata: str | None, horizon_days: float) -> _PatientsToScore:
    cohort = cohort_of(as_list(config.table), [run], config.part(CohortSettings))
    exclude_normal_tissue(cohort, run, config)
    settings = config.part(OutcomeSettings)
    if not settings.strata and model_strata and cohort.has(model_strata):
        settings = replace(settings, strata=model_strata)
    outcome_of = read_outcomes(cohort, settings) if settings.time else {}
    notes = exclude_slides_without_tiles(cohort, [run])
    label_notes = []
    if outcome_of:
        _require_known_unit(outcome_of, settings, horizon_days)
        label_notes.append(describe_events(cohort, settings, outcome_of))
    patients, stratum_of = PatientSlides.of(cohort.members), read_strata(cohort, settings.strata)
    return _PatientsToScore(
        patients, cohort.excluded, notes, settings, outcome_of, stratum_of, cohort.notes, label_notes
    )


def _require_known_unit(outcome_of: dict[str, PatientOutcome], settings: OutcomeSettings, horizon_days: float) -> None:
    """Times in months that are read as days would all fall into the first bin."""
    longest = max(outcome.days for outcome in outcome_of.values())
    if not settings.stated_unit(settings.time) and longest < horizon_days:
        raise InputError(
            f"the longest {settings.time} is {longest:g}, which in days is before the model's horizon of "
            f"{horizon_days:g}; say which unit it has with --time-unit"
        )


def _from_slide_ids(config: SurvivalConfig, run: Run) -> _PatientsToScore:
    """Without a table, barcodes give the patients and sample types. Any other slide is a patient of its own."""
    members = [Member(record["slide_id"], patient_from_name(record["slide_id"])) for record in run.records()]
    reasons = {member: missing_tiles_reason(run, member.slide_id) for member in members}
    kept = [member for member in members if not reasons[member]]
    notes = lost_patients_note({member.patient_id for member in members}, kept)
    if not config.include_normal:
        sample_types = {member.slide_id: read_barcode(member.slide_id).sample_type for member in kept}
        reasons.update(zip(kept, normal_tissue_reasons(sample_types, run, config), strict=True))
        kept = [member for member in kept if not reasons[member]]
    if not kept:
        raise InputError(
            f"no slide of {run.path} has a tile to use, or all are of normal tissue; "
            "see its slides.csv, check the regions, or give --include-normal"
        )
    require_one_tile_size(run, [member.slide_id for member in kept])
    rows = [(member.slide_id, member.patient_id, reason) for member, reason in reasons.items() if reason]
    excluded = pd.DataFrame(rows, columns=["slide_id", "patient_id", "reason"])
    return _PatientsToScore(PatientSlides.of(kept), excluded, notes, config.part(OutcomeSettings))


def _was_in_training(model: FinalModel, run: Run, patients: PatientSlides) -> BoolArray:
    ids, fingerprints = set(map(normalise_name, model.patient_ids)), set(model.fingerprints)
    return np.array(
        [
            normalise_name(patient) in ids or bool(fingerprints & slide_fingerprints(run, slides))
            for patient, slides in zip(patients.ids, patients.slides, strict=True)
        ]
    )


def _evaluate(
    draft: Draft, patients: PatientSlides, in_days: Outcomes, scores: pd.DataFrame, cox: CoxSettings, notes: list[str]
) -> SurvivalMetrics:
    """Treats the patients as one fold. Their own follow-up gives the censoring weights of the Brier score."""
    everyone = np.ones((1, len(in_days)), bool)
    comparison = ModelComparison(patients.ids, in_days, FoldMasks(everyone, ~everyone, everyone), cox)
    predictions = FoldPredictions(scores.risk.to_numpy()[None], scores.survival.to_numpy()[None])
    return comparison.write(draft, {CLUSTERS: comparison.evaluate(TITLES[CLUSTERS], predictions)}, None, notes)
