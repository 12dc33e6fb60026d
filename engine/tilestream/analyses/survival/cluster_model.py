"""The model of Zhu et al. (2022): Cox regression on each patient's cluster proportions.

It is fitted in every split to be tested. It is then fitted once on all patients, to be interpreted and stored.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from ...core.arrays import BoolArray, Floats
from ...core.devices import Device
from ...runs.results.reader import Result
from ...runs.results.writer import Draft
from ...runs.run import Run
from ..common.classification_metrics import nan_mean
from ..common.clustering.model import ClusterAssignment, ClusterModel, TileFeatures, assign, fit_cluster_model
from ..common.clustering.settings import ClusterSettings
from ..common.confounders import Strings
from ..common.stored_models import SavedModel, SlidePrediction, features_to_predict
from .cox import BaselineHazard, CoxFoldFit, CoxModel, best_alpha, fit_cox, fit_fold
from .evaluation import FoldEvaluator
from .patients import PatientSlides
from .result import StoredCoxModel
from .settings import CLUSTERS, TITLES
from .statistics import Outcomes

# A hazard ratio is for this change of a proportion.
_PROPORTION_STEP = 0.1
_Z_95 = 1.96
# Read as a prior, this penalty says only that 95% of the hazard ratios lie between 1/7 and 7.
_LIGHT_ALPHA = 0.01


@dataclass(frozen=True)
class ClusterSweep:
    """The fit of every candidate clustering in every split. Validation chooses, and in a tie the first one wins."""

    fits: dict[ClusterSettings, list[CoxFoldFit]]

    def best_in(self, fold: int) -> ClusterSettings:
        return max(self.fits, key=lambda candidate: np.nan_to_num(self.fits[candidate][fold].val_c_index))

    def val_c_index(self, candidate: ClusterSettings) -> float:
        return float(nan_mean([fit.val_c_index for fit in self.fits[candidate]]))

    def best_overall(self) -> tuple[ClusterSettings, float]:
        """The best clustering over all splits, and its best alpha."""
        best = max(self.fits, key=lambda candidate: np.nan_to_num(self.val_c_index(candidate)))
        return best, best_alpha([fit.losses for fit in self.fits[best]])


def sweep_clusters(
    runs: Sequence[Run],
    patients: PatientSlides,
    evaluator: FoldEvaluator,
    candidates: Sequence[ClusterSettings],
    alphas: Sequence[float],
    device: Device,
    log: Callable[[str], object],
) -> ClusterSweep:
    """`runs` has one run for each split."""
    sweep = ClusterSweep({candidate: [] for candidate in candidates})
    for fold, (run, train) in enumerate(zip(runs, evaluator.folds.train, strict=True)):
        log(f"split {fold}: clustering the tiles of {train.sum()} training patients")
        for candidate, proportions in cluster_proportions(run, patients, train, candidates, device).items():
            sweep.fits[candidate].append(fit_fold(proportions, evaluator, fold, alphas))
    return sweep


def cluster_proportions(
    run: Run, patients: PatientSlides, train: BoolArray, candidates: Sequence[ClusterSettings], device: Device
) -> dict[ClusterSettings, Floats]:
    """Fits each candidate on the training patients' tiles, and returns the proportions of all patients.

    The tiles are read and projected only once for all the candidates.
    """
    train_tiles = TileFeatures.for_fitting(run, patients[train].slide_ids, candidates[0].pca, device)
    other_tiles = TileFeatures(run, patients[~train].slide_ids, device, train_tiles.projection)
    if len(candidates) > 1:
        other_tiles.rows.keep()
    found = {}
    for candidate in candidates:
        clusters = fit_cluster_model(train_tiles, candidate).clusters
        found[candidate] = np.empty((len(train), candidate.k))
        for rows, tiles in ((train, train_tiles), (~train, other_tiles)):
            found[candidate][rows] = patients[rows].proportions(assign(tiles, clusters).proportions, tiles.counts)
    return found


@dataclass(frozen=True)
class FinalModel:
    """The model of all patients. It has no test score of its own."""

    clusters: ClusterModel
    cox: CoxModel
    baseline: BaselineHazard
    training_risks: Floats
    """In ascending order."""
    patient_ids: list[str]
    fingerprints: list[str]
    """The fingerprints of the training slides, which identify a slide after it was renamed."""

    @classmethod
    def fit(
        cls,
        run: Run,
        patients: PatientSlides,
        evaluator: FoldEvaluator,
        settings: ClusterSettings,
        alphas: Sequence[float],
        device: Device,
    ) -> tuple[Self, ClusterAssignment]:
        """Uses the smallest of `alphas` at which the fit converges."""
        tiles = TileFeatures.for_fitting(run, patients.slide_ids, settings.pca, device)
        clusters = fit_cluster_model(tiles, settings)
        assignment = assign(tiles, clusters.clusters)
        proportions = patients.proportions(assignment.proportions, assignment.tiles)
        cox = fit_cox(proportions, evaluator.outcomes, alphas)[-1]
        risks, fingerprints = cox.risks(proportions), slide_fingerprints(run, patients.slide_ids)
        baseline = BaselineHazard.fit(risks, evaluator.outcomes, evaluator.horizon)
        return cls(clusters, cox, baseline, np.sort(risks), patients.ids, sorted(fingerprints)), assignment

    def save(self, draft: Draft) -> None:
        self.clusters.save(draft.file("clusters.safetensors"))
        stored: StoredCoxModel = {
            "alpha": self.cox.alpha,
            "centre": self.cox.centre.tolist(),
            "coefficients": self.cox.coefficients.tolist(),
            "log_baseline_hazard": {"of_strata": dict(self.baseline.of_strata), "of_all": self.baseline.of_all},
            "fitted_risks": self.training_risks.tolist(),
            "patient_ids": self.patient_ids,
            "contents": self.fingerprints,
        }
        draft.json("model.json", stored)

    @classmethod
    def load(cls, result: Result, device: Device) -> Self:
        stored: StoredCoxModel = result.json("model.json")
        hazard = stored["log_baseline_hazard"]
        of_strata = {stratum: _log_hazard(value) for stratum, value in hazard["of_strata"].items()}
        return cls(
            ClusterModel.load(result.path / "clusters.safetensors", device),
            CoxModel(stored["alpha"], np.array(stored["centre"]), np.array(stored["coefficients"])),
            BaselineHazard(of_strata, _log_hazard(hazard["of_all"])),
            np.array(stored["fitted_risks"]),
            stored["patient_ids"],
            stored["contents"],
        )

    def scores(self, patients: PatientSlides, assignment: ClusterAssignment, strata: Strings) -> pd.DataFrame:
        """The table scores.csv, with one row for each patient."""
        proportions = patients.proportions(assignment.proportions, assignment.tiles)
        risks, percentiles = self.cox.risks(proportions), np.linspace(0, 100, len(self.training_risks))
        columns = {
            "patient_id": patients.ids,
            "tiles": patients.sum_by_patient(assignment.tiles).astype(int),
            "risk": risks,
            "percentile": np.interp(risks, self.training_risks, percentiles).round(1),
            "survival": self.baseline.survival(risks, strata),
        }
        return pd.DataFrame(columns | {f"cluster_{number}": column for number, column in enumerate(proportions.T)})


class SavedClusterModel(SavedModel):
    """The final model, applied to one slide at a time. Its `survival` uses the baseline hazard of all strata."""

    tile_value_name = "risk"

    def __init__(self, result: Result, device: Device) -> None:
        self._model = model = FinalModel.load(result, device)
        training = model.clusters.fit["slides"], model.patient_ids, set(model.fingerprints)
        event = result.facts["settings"]["event"]
        super().__init__(result, TITLES[CLUSTERS], event, model.clusters.signature, *training)

    def predict(self, run: Run, slide_id: str) -> SlidePrediction:
        features_to_predict(run, slide_id)  # This refuses a slide that cannot be used.
        model, tile_risks = self._model, list[Floats]()

        def add_risks(posteriors: torch.Tensor, _: torch.Tensor) -> None:
            tile_risks.append(model.cox.risks(posteriors.double().cpu().numpy()))

        tiles = TileFeatures(run, [slide_id], model.clusters.device, model.clusters.projection)
        assignment = assign(tiles, model.clusters.clusters, add_risks)
        row = model.scores(PatientSlides([slide_id], [[slide_id]]), assignment, np.array([""])).iloc[0]
        values: dict[str, str | float] = {"prediction": float(row.risk)}
        values |= {name: float(row[name]) for name in ("risk", "survival", "percentile")}
        return SlidePrediction(values, np.concatenate(tile_risks).astype(np.float32))


def _log_hazard(stored: float | None) -> float:
    """Without an event before the horizon, the log hazard is minus infinity, which JSON stores as null."""
    return -np.inf if stored is None else stored


def hazard_ratios(cox: CoxModel, proportions: Floats, outcomes: Outcomes) -> pd.DataFrame:
    """The ratio for replacing 10% of the tissue, an even mix of all clusters, by one cluster. The highest comes first.

    The penalty that predicts best would make the intervals far too narrow. So they come from a fit with a small
    penalty, whose ratio is `light_ratio`. An interval is widened if it does not contain the model's own ratio.
    """
    light = fit_cox(proportions, outcomes, [100, 10, 1, 0.1, min(cox.alpha, _LIGHT_ALPHA)])[-1]
    assert light.covariance is not None
    # Proportions sum to one, so the data say nothing about the mean of the coefficients. Its variance is left out.
    contrasts = np.eye(len(cox.centre)) - 1 / len(cox.centre)
    margin = _Z_95 * np.sqrt((contrasts @ light.covariance * contrasts).sum(axis=1))

    def ratios(coefficients: Floats) -> Floats:
        return np.exp(np.clip(_PROPORTION_STEP * coefficients, -100, 100))

    columns = {
        "cluster": np.arange(len(margin)),
        "coefficient": cox.coefficients,
        "hazard_ratio": ratios(cox.coefficients),
        "light_ratio": ratios(light.coefficients),
        "low": ratios(np.minimum(light.coefficients - margin, cox.coefficients)),
        "high": ratios(np.maximum(light.coefficients + margin, cox.coefficients)),
        "mean_share": cox.centre,
        "patients_over_10_points": (proportions >= _PROPORTION_STEP).sum(axis=0),
    }
    return pd.DataFrame(columns).sort_values("hazard_ratio", ascending=False, kind="stable")


def slide_fingerprints(run: Run, slide_ids: Iterable[str]) -> set[str]:
    return {each for slide_id in slide_ids for each in run.fingerprints(run.usable_record(slide_id))}
