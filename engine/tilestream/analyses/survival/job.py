"""Runs `survival`: tests the cluster model and the baselines on the same splits, and then fits one final model."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from ...cohorts.settings import CohortSettings
from ...cohorts.split_files import encode_splits
from ...core.arrays import BoolArray, Floats
from ...core.atomic_writes import write_synced
from ...core.devices import resolve_device
from ...core.errors import InputError, one_line
from ...core.settings import as_list
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from ...runs.slide_vectors import mean_vectors
from ...tiling.settings import RegionSettings
from ..common.atlas import BEST_TILES, sample_tiles
from ..common.bags import BagSource, describe_bags
from ..common.clustering.model import draw_atlas
from ..common.cohort import cohort_of, pretrained_on, pretraining_note, splits_of
from ..common.confounders import association_note
from ..common.mil.checkpoints import Checkpoints, checkpoints_for
from ..common.run_tiles import tile_table
from ..common.stored_models import write_training_slides
from .attention import AttentionPredictions, TestedModel, train_attention, write_attention_models
from .baselines import Covariates, batch_table, linear_baseline, possible_baselines, quick_baseline
from .cluster_model import ClusterSweep, FinalModel, hazard_ratios, sweep_clusters
from .cox import predictions_of
from .evaluation import EvaluatedModel, FoldPredictions, ModelComparison
from .neural import LabelledPatients, NeuralFold, baseline_network, neural_scores
from .outcomes import describe_events, read_outcomes, require_enough
from .patients import PatientSlides, exclude_normal_tissue, exclude_slides_without_tiles, fold_masks
from .ratio_chart import PREFIX, draw_ratios
from .result import (
    TILE_SAMPLE,
    CoxSplitMetrics,
    FinalModelChoice,
    SplitScores,
    SurvivalFacts,
    SurvivalMetrics,
    SurvivalResult,
    SweepMetrics,
)
from .scoring import score_run
from .settings import (
    ATTENTION,
    BATCH,
    CLUSTERS,
    LINEAR,
    QUICK,
    STAGE,
    TITLES,
    BaselineSettings,
    ClusterSearchSettings,
    CoxSettings,
    NeuralSettings,
    OutcomeSettings,
    SurvivalConfig,
    SurvivalSplitSettings,
)
from .statistics import concordance

_FEW_EVENTS_PER_SPLIT = 5
_STORED_SETTINGS = (
    OutcomeSettings,
    CoxSettings,
    ClusterSearchSettings,
    SurvivalSplitSettings,
    BaselineSettings,
    NeuralSettings,
    RegionSettings,
    CohortSettings,
)


def run(config: SurvivalConfig) -> SurvivalResult:
    regions = config.part(RegionSettings)
    runs = [Run(Path(path)).select(**asdict(regions)) for path in as_list(config.runs)]
    out = Path(config.out or default_output(runs[0].path, "survival"))
    if config.model:
        score_run(config, runs[0], out)
        return SurvivalResult(out)
    job = _SurvivalJob(config, runs)
    question = {"tables": as_list(config.table), "splits": config.splits, "against": as_list(config.against)}
    with (
        checkpoints_for(out) as checkpoints,
        write_result(out, "survival", *map(config.part, _STORED_SETTINGS), runs=runs, question=question) as draft,
    ):
        draft.used_slides(job.patients.slide_ids)
        facts: SurvivalFacts = {
            "table_notes": job.cohort.notes,
            "label_notes": [describe_events(job.cohort, config, job.outcome_of)],
        }
        draft.facts.update(describe_bags(runs[0], regions), **facts)
        job.write(draft, checkpoints)
    return SurvivalResult(out)


class _SurvivalJob:
    def __init__(self, config: SurvivalConfig, runs: list[Run]) -> None:
        """Reads the patients, outcomes and splits, so that bad input is refused before anything is fitted."""
        self.config, self.device, self.log = config, resolve_device(config.device), plain_console(quiet=False).print
        for each in runs:
            _ = each.encoder  # This refuses a run without features.
        self.cohort = cohort = cohort_of(as_list(config.table), runs[:1], config.part(CohortSettings))
        exclude_normal_tissue(cohort, runs[0], config)
        self.outcome_of = read_outcomes(cohort, config)
        self.notes = exclude_slides_without_tiles(cohort, runs)
        for each in runs[1:]:
            require_one_tile_size(each, [member.slide_id for member in cohort.members])

        require_enough(cohort, self.outcome_of, config, config.horizon_days)
        splitting = replace(config.part(SurvivalSplitSettings), label=config.label or config.event)
        self.splits, self.split_notes = splits_of(cohort, Path(config.splits) if config.splits else None, splitting)
        require_enough(cohort, self.outcome_of, config, config.horizon_days)  # A split file may leave patients out.
        count = len(self.splits)
        if len(runs) not in (1, count):
            raise InputError(f"there are {len(runs)} runs for {count} splits; give one run, or one for each split")
        self.runs = runs * count if len(runs) == 1 else runs
        self.pixels = [RunPixels(each, config.slides) for each in self.runs]

        self.patients = PatientSlides.of(cohort.members)
        in_days = self.patients.outcomes(self.outcome_of)
        self.folds = fold_masks(self.splits, self.patients, in_days.binned(config.bin_days))
        self.comparison = ModelComparison(self.patients.ids, in_days, self.folds, config, config.seed)
        self.evaluator = self.comparison.evaluator
        self.candidates = config.part(ClusterSearchSettings).candidates()
        self._require_runs_in_order()
        self._require_validation()

    def _require_runs_in_order(self) -> None:
        """Refuses a run whose encoder saw its own split's test patients, but none of another split's."""
        if len({run.path for run in self.runs}) == 1:
            return
        for number, run in enumerate(self.runs):
            seen = [len(pretrained_on(run, self.patients[test].members)) for test in self.folds.test]
            if seen[number] and 0 in seen:
                raise InputError(
                    f"{run.path} is given for split {number}, but was pretrained on {seen[number]} of its test "
                    f"patients and on none of split {seen.index(0)}'s; give the runs in the order of --splits"
                )

    def _require_validation(self) -> None:
        lacking = np.flatnonzero(~self.folds.val.any(axis=1))
        if len(lacking) and len(self.candidates) * len(self.config.alphas) > 1:
            raise InputError(
                f"split {lacking[0]} has no validation patients; add some, or give one --alpha, --k and --method"
            )

    def write(self, draft: Draft, checkpoints: Checkpoints) -> None:
        config, comparison = self.config, self.comparison
        covariates = Covariates.read(self.cohort, self.patients, self.runs[0], config)
        baselines = possible_baselines(config, covariates, self.notes)
        if any(name.endswith("-tiles") for name in baselines):
            baseline_network(self.runs[0], config, torch.zeros(1))  # This refuses a wrong name or weights file early.
        earlier = {
            f"against-{number}": comparison.evaluate_earlier(SurvivalResult(Path(path), "survival"))
            for number, path in enumerate(as_list(config.against), 1)
        }

        sweep = sweep_clusters(
            self.runs, self.patients, self.evaluator, self.candidates, config.alphas, self.device, self.log
        )
        best_fits = [sweep.fits[sweep.best_in(fold)][fold] for fold in range(len(self.folds))]
        models = {CLUSTERS: comparison.evaluate(TITLES[CLUSTERS], predictions_of(best_fits))}
        vectors = write_training_slides(draft, self.runs[0], self.patients.slide_ids).astype(float)
        models |= self._baselines(baselines, covariates, vectors, draft, checkpoints) | earlier
        metrics = comparison.write(draft, models, covariates.stage if STAGE in models else None, self.notes)
        metrics["slides"] = len(self.patients.slide_ids)
        metrics["splits"] = self._split_metrics(sweep, metrics["models"][CLUSTERS]["splits"])
        metrics["sweep"] = self._sweep_metrics(sweep)
        metrics["final"] = self._write_final_model(draft, sweep)
        metrics["columns"] = covariates.columns
        metrics["left_out"] = self.cohort.reasons()
        metrics["time_unit"] = config.unit_of(config.time)
        if covariates.batches:
            batches = batch_table(covariates.batches, comparison.in_days)
            draft.table("batches.csv", batches)
            metrics["batch_p"] = dict(zip(batches.factor, batches.p, strict=True))
        metrics["split_notes"] = self.split_notes
        metrics["notes"] = self.notes + self._strata_notes() + self._leak_notes() + _metric_notes(metrics)
        draft.json("metrics.json", metrics)
        draft.table("excluded.csv", self.cohort.excluded)
        write_synced(draft.file("splits.json"), encode_splits(self.splits, as_csv=False))

    def _baselines(
        self, names: list[str], covariates: Covariates, vectors: Floats, draft: Draft, checkpoints: Checkpoints
    ) -> dict[str, EvaluatedModel]:
        """A baseline that fails is left out with a note, so that the other results are not lost."""
        models = {}
        for name in names:
            try:
                if name in QUICK:
                    predictions = quick_baseline(name, covariates, self.evaluator, self.config.alphas)
                elif name == LINEAR:
                    predictions = self._linear_baseline(vectors)
                elif name in ATTENTION:
                    predictions = self._attention_baseline(name, draft, checkpoints)
                else:
                    predictions = self._neural_baseline(name)
            except InputError as error:
                self.notes.append(f"The baseline {name} is left out: {one_line(error)}.")
            except torch.OutOfMemoryError:
                self.notes.append(f"The baseline {name} is left out: the GPU is out of memory; lower --baseline-batch.")
            else:
                models[name] = self.comparison.evaluate(covariates.title(name), predictions)
        return models

    def _linear_baseline(self, first_vectors: Floats) -> FoldPredictions:
        """`first_vectors` are the mean slide vectors of the first run."""
        patients, by_run = self.patients, {self.runs[0].path: first_vectors}
        for run in self.runs:
            if run.path not in by_run:
                by_run[run.path] = mean_vectors(run, patients.slide_ids).astype(float)
        slides = np.array(list(map(len, patients.slides)))[:, None]
        vectors = [patients.sum_by_patient(by_run[run.path]) / slides for run in self.runs]
        return linear_baseline(vectors, self.evaluator, self.config.alphas)

    def _attention_baseline(self, name: str, draft: Draft, checkpoints: Checkpoints) -> FoldPredictions:
        """The models of the first run are saved. Those of other runs take the features of another encoder."""
        config, patients, folds = self.config, self.patients, self.folds
        regions, predictions, saved = config.part(RegionSettings), FoldPredictions.empty(folds), {}
        runs = {run.path: run.with_all_tiles() for run in self.runs}
        sources = {path: BagSource.of(run, regions, patients.slide_ids) for path, run in runs.items()}
        for fold, (run, val, test) in enumerate(zip(self.runs, folds.val, folds.test, strict=True)):
            self.log(f"split {fold}: training the baseline {name}")
            source, parts = sources[run.path], (self._labelled(folds.train[fold]), self._labelled(val))
            seed = config.seed + fold
            model = train_attention(name, source, *parts, config.horizon_bin, config, self.device, seed, checkpoints)
            tested = AttentionPredictions.of(model, source, patients[test].slides)
            predictions.risks[fold, test], predictions.survival[fold, test] = tested.values.T
            if run.path == self.runs[0].path:
                risks = AttentionPredictions.of(model, source, patients[val].slides).values[:, 0]
                c_index = float(concordance(risks, self.evaluator.outcomes[val]))
                saved[fold] = TestedModel(model, c_index, patients[test], self.comparison.in_days[test], tested)
        write_attention_models(draft, name, sources[self.runs[0].path], patients, saved)
        return predictions

    def _labelled(self, rows: BoolArray) -> LabelledPatients:
        outcomes = self.evaluator.outcomes
        return LabelledPatients(self.patients[rows].slides, outcomes.times[rows], outcomes.events[rows])

    def _neural_baseline(self, name: str) -> FoldPredictions:
        config, predictions = self.config, FoldPredictions.empty(self.folds)
        for fold, test in enumerate(self.folds.test):
            self.log(f"split {fold}: training the baseline {name}")
            train, val = self._labelled(self.folds.train[fold]), self._labelled(self.folds.val[fold])
            slides, seed = self.patients[test].slides, config.seed + fold
            inputs = NeuralFold(self.pixels[fold], train, val, slides, config.horizon_bin, config, self.device, seed)
            predictions.risks[fold, test], predictions.survival[fold, test] = neural_scores(name, inputs)
        return predictions

    def _split_metrics(self, sweep: ClusterSweep, scores: list[SplitScores]) -> list[CoxSplitMetrics]:
        rows: list[CoxSplitMetrics] = []
        for fold, run in enumerate(self.runs):
            clustering = sweep.best_in(fold)
            fit = sweep.fits[clustering][fold]
            rows.append(
                {
                    "split": fold,
                    "run": str(run.path),
                    "encoder": run.encoder["name"],
                    "train": int(self.folds.train[fold].sum()),
                    "val": int(self.folds.val[fold].sum()),
                    "test": int(self.folds.test[fold].sum()),
                    "test_events": int(self.evaluator.outcomes.events[self.folds.test[fold]].sum()),
                    "k": clustering.k,
                    "method": clustering.method,
                    "alpha": fit.alpha,
                    "val_c_index": fit.val_c_index,
                    **scores[fold],
                }
            )
        return rows

    def _sweep_metrics(self, sweep: ClusterSweep) -> list[SweepMetrics]:
        return [
            {
                "k": clustering.k,
                "method": clustering.method,
                "val_c_index": sweep.val_c_index(clustering),
                **self.evaluator.scores(predictions_of(fits)).summary(),
            }
            for clustering, fits in sweep.fits.items()
        ]

    def _write_final_model(self, draft: Draft, sweep: ClusterSweep) -> FinalModelChoice:
        patients, outcomes, run = self.patients, self.evaluator.outcomes, self.runs[0]
        self.log(f"final model: clustering the tiles of all {len(outcomes)} patients")
        clustering, best_alpha = sweep.best_overall()
        alphas = [alpha for alpha in self.config.alphas if alpha >= best_alpha]
        model, assignment = FinalModel.fit(run, patients, self.evaluator, clustering, alphas, self.device)
        model.save(draft)
        draft.table("scores.csv", model.scores(patients, assignment, outcomes.strata))
        ratios = hazard_ratios(model.cox, patients.proportions(assignment.proportions, assignment.tiles), outcomes)
        draft.table("hazard_ratios.csv", ratios)
        draw_ratios(draft.file("hazard_ratios.png"), ratios)
        draft.facts["cluster_prefix"] = PREFIX
        best, labels = assignment.best, dict(zip(assignment.slide_ids, assignment.labels_by_slide(), strict=True))
        self.notes += draw_atlas(draft, self.pixels[0], best)
        draft.table(BEST_TILES, tile_table(best.slide_ids, best.coords, cluster=best.clusters))
        draft.table(TILE_SAMPLE, sample_tiles(assignment.slide_ids, lambda slide: (run.coords(slide), labels[slide])))
        return {"k": clustering.k, "method": clustering.method, "alpha": model.cox.alpha, "run": str(run.path)}

    def _strata_notes(self) -> list[str]:
        strata, unseen = self.evaluator.outcomes.strata, set[str]()
        for train, test in zip(self.folds.train, self.folds.test, strict=True):
            unseen.update(np.setdiff1d(strata[test], strata[train]).tolist())
        if not unseen:
            return []
        return [
            f"Some splits test {self.config.strata} {', '.join(sorted(unseen)[:5])} without training on it, "
            "so their Brier score uses the baseline hazard and follow-up of the other strata."
        ]

    def _leak_notes(self) -> list[str]:
        """Says which runs have an encoder or a tile filter that saw the patients whom they test."""
        runs, notes = {run.path: run for run in self.runs}, []
        for path, run in runs.items():
            is_tested = self.folds.test[[each.path == path for each in self.runs]].sum(axis=0) > 0
            if note := pretraining_note(run, self.patients[is_tested].members):
                notes.append(f"{path}: {note}" if len(runs) > 1 else note)
        return notes


def _metric_notes(metrics: SurvivalMetrics) -> list[str]:
    """Warns of too few events, and of outcomes that depend on how the slides were made."""
    notes, k = [], metrics["final"]["k"]
    events = np.mean([split["test_events"] for split in metrics["splits"]])
    if events < _FEW_EVENTS_PER_SPLIT:
        notes.append(f"A split tests only {events:.1f} events on average, so the intervals are only approximate.")
    if k > metrics["events"]:
        notes.append(
            f"{metrics['events']} events are too few to estimate the effects of {k} clusters. Try a lower --k."
        )
    if BATCH in metrics["models"] and (metrics["models"][BATCH]["c_index_interval"][0] or 0) > 0.5:
        notes.append("Site, scanner and tile count alone predict the outcome, so the clusters may reflect those too.")
    return notes + association_note("outcome", metrics.get("batch_p", {}))
