"""`survival`: cluster shares and the baselines on the same splits, then one final model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...cohorts.settings import CohortSettings
from ...cohorts.slide_list import Slides
from ...cohorts.split_files import encode_splits
from ...core.atomic_writes import write_synced
from ...core.devices import Device, resolve_device
from ...core.errors import InputError, one_line
from ...core.settings import as_list
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import region_rule
from ...tiling.settings import RegionSettings
from ..clusters.atlas import draw_atlas
from .baselines import neural_baseline, possible_baselines, quick_baseline, require_tile_model
from .cautions import batch_table, cautions
from .charts import draw_ratios
from .covariates import Covariates
from .evaluation import Entry, summary
from .events import describe_events
from .final import FinalModel, hazard_ratios
from .proportions import Sweep, sweep_clusters
from .result import SurvivalResult
from .ridge import prediction_of
from .scoring import score_run
from .settings import (
    CLUSTERS,
    QUICK,
    STAGE,
    TITLES,
    BaselineSettings,
    ClusterChoices,
    CoxSettings,
    EventSplits,
    NeuralSettings,
    OutcomeSettings,
    SurvivalConfig,
)
from .study import Study


@dataclass(frozen=True)
class SurvivalSettings:
    outcome: OutcomeSettings
    cox: CoxSettings = field(default_factory=CoxSettings)
    clusters: ClusterChoices = field(default_factory=ClusterChoices)
    splitting: EventSplits = field(default_factory=EventSplits)
    baselines: BaselineSettings = field(default_factory=BaselineSettings)
    neural: NeuralSettings = field(default_factory=NeuralSettings)
    regions: RegionSettings = field(default_factory=RegionSettings)
    cohort: CohortSettings = field(default_factory=CohortSettings)


def _survival(
    paths: Sequence[Path],
    tables: list[Path],
    settings: SurvivalSettings,
    splits_file: Path | None,
    against: Sequence[Path],
    slides: Slides | None,
    out: Path | None,
    device_name: str,
) -> Result:
    runs, device = [Run(path).select(**asdict(settings.regions)) for path in paths], resolve_device(device_name)
    study = Study.design(runs, tables, splits_file, settings.outcome, settings.cox, settings.splitting, settings.cohort)
    out, pixels = out or default_output(paths[0], "survival"), [RunPixels(run, slides) for run in study.runs]
    question = {"tables": tables, "splits": splits_file, "against": list(against)}
    with write_result(out, "survival", *vars(settings).values(), runs=runs, question=question) as draft:
        draft.used_slides(study.evaluation.patients.slide_ids)
        draft.facts |= {"run": paths[0].resolve(), "region_rule": region_rule(runs[0], settings.regions)}
        _Job(study, settings, pixels, device, draft, plain_console(quiet=False).print).write(against)
    return Result(out)


@dataclass(frozen=True)
class _Job:
    study: Study
    settings: SurvivalSettings
    pixels: list[RunPixels]
    device: Device
    draft: Draft
    tell: Callable[[str], object]

    def write(self, against: Sequence[Path]) -> None:
        study, settings, draft, evaluation = self.study, self.settings, self.draft, self.study.evaluation
        patients, judge, alphas = evaluation.patients, evaluation.judge, settings.cox.alphas
        candidates = settings.clusters.candidates(settings.splitting.seed)
        if len(candidates) * len(alphas) > 1:
            study.require_validation()
        covariates = Covariates.read(study.cohort, patients, study.runs[0], settings.baselines)
        baselines = possible_baselines(settings.baselines, covariates, study.notes)
        require_tile_model(baselines, study.runs[0], settings.neural)
        earlier = {f"against-{n}": evaluation.earlier(Result(path, "survival")) for n, path in enumerate(against, 1)}

        sweep = sweep_clusters(study.runs, patients, judge, candidates, alphas, self.device, self.tell)
        chosen = prediction_of([sweep.fits[sweep.chosen_in(fold)][fold] for fold in range(len(judge.folds))])
        entries = {CLUSTERS: evaluation.entry(TITLES[CLUSTERS], chosen)} | self._baselines(baselines, covariates)
        stages = covariates.stage if STAGE in entries else None
        metrics = evaluation.write(draft, entries | earlier, stages, study.notes)
        metrics |= {"splits": self._splits(sweep, metrics["models"][CLUSTERS]["splits"]), "sweep": self._swept(sweep)}
        metrics |= {"final": self._final(sweep), "columns": covariates.columns, "left_out": study.cohort.reasons()}
        metrics["time_unit"] = settings.outcome.unit_of(settings.outcome.time)

        if covariates.batches:
            draft.table("batches.csv", batches := batch_table(covariates.batches, evaluation.in_days))
            metrics["batch_p"] = dict(zip(batches.factor, batches.p, strict=True))
        events = dict(zip(patients.ids, evaluation.in_days.events.tolist(), strict=True))
        draft.facts["table_notes"] = study.cohort.notes
        draft.facts["label_notes"] = [describe_events(study.cohort, settings.outcome, events)]
        notes = study.notes + cautions(study, metrics)
        draft.json("metrics.json", metrics | {"split_notes": study.split_notes, "notes": notes})
        draft.table("excluded.csv", study.cohort.excluded)
        write_synced(draft.file("splits.json"), encode_splits(study.splits, as_csv=False))

    def _baselines(self, names: list[str], covariates: Covariates) -> dict[str, Entry]:
        """One that fails costs only its own row."""
        evaluation, settings, entries = self.study.evaluation, self.settings, {}
        for name in names:
            try:
                if name in QUICK:
                    prediction = quick_baseline(name, covariates, evaluation.judge, settings.cox.alphas)
                else:
                    how = settings.neural, self.device, settings.splitting.seed, self.tell
                    prediction = neural_baseline(name, self.pixels, evaluation.patients, evaluation.judge, *how)
            except (InputError, torch.OutOfMemoryError) as error:
                why = one_line(error) if isinstance(error, InputError) else "the GPU is full; lower --baseline-batch"
                self.study.notes.append(f"The baseline {name} is left out: {why}.")
            else:
                entries[name] = evaluation.entry(covariates.title(name), prediction)
        return entries

    def _splits(self, sweep: Sweep, scores: list[dict[str, float]]) -> list[dict[str, Any]]:
        judge, rows = self.study.evaluation.judge, []
        for fold, (run, split) in enumerate(zip(self.study.runs, self.study.splits, strict=True)):
            fit = sweep.fits[chosen := sweep.chosen_in(fold)][fold]
            row = {"split": fold, "run": run.path, "encoder": run.encoder["name"]}
            row |= {part: len(patients) for part, patients in split.patients.items()}
            row["test_events"] = judge.outcomes.events[judge.folds.test[fold]].sum()
            row |= {"k": chosen.k, "method": chosen.method, "alpha": fit.alpha, "val_c_index": fit.val_c_index}
            rows.append(row | scores[fold])
        return rows

    def _swept(self, sweep: Sweep) -> list[dict[str, Any]]:
        return [
            {"k": each.k, "method": each.method, "val_c_index": sweep.val_c_index(each)}
            | summary(self.study.evaluation.judge.scores(prediction_of(fits)))
            for each, fits in sweep.fits.items()
        ]

    def _final(self, sweep: Sweep) -> dict[str, Any]:
        (chosen, alpha), evaluation, run = sweep.chosen_overall(), self.study.evaluation, self.study.runs[0]
        patients, outcomes = evaluation.patients, evaluation.judge.outcomes
        self.tell(f"final model: clustering the tiles of all {len(outcomes)} patients")
        path = [each for each in self.settings.cox.alphas if each >= alpha]
        horizon = self.settings.cox.horizon_bin
        model, assignment = FinalModel.fit(run, patients, outcomes, horizon, chosen, path, self.device)
        model.save(self.draft)
        self.draft.table("scores.csv", model.scores(patients, assignment, outcomes.strata))
        ratios = hazard_ratios(model.cox, patients.pooled(assignment.shares, assignment.tiles), outcomes)
        self.draft.table("hazard_ratios.csv", ratios)
        draw_ratios(self.draft.file("hazard_ratios.png"), ratios)
        self.study.notes.extend(draw_atlas(self.draft, self.pixels[0], assignment.best))
        return {"k": chosen.k, "method": chosen.method, "alpha": model.cox.alpha, "run": run.path}


def run(config: SurvivalConfig) -> SurvivalResult:
    runs, tables, outcome = as_list(config.runs), as_list(config.table), config.part(OutcomeSettings)
    regions, cohort = config.part(RegionSettings), config.part(CohortSettings)
    if config.model:
        return SurvivalResult(
            score_run(runs[0], config.model, tables, outcome, regions, cohort, config.out, config.device).path
        )
    groups = CoxSettings, ClusterChoices, EventSplits, BaselineSettings, NeuralSettings
    settings = SurvivalSettings(outcome, *map(config.part, groups), regions, cohort)
    return SurvivalResult(
        _survival(
            runs, tables, settings, config.splits, as_list(config.against), config.slides, config.out, config.device
        ).path
    )
