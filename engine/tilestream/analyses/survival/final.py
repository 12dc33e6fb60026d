"""The one model of all patients, which is read and which scores new runs. It has no test score of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import pandas as pd

from ...core.arrays import Floats
from ...core.devices import Device
from ...runs.results.reader import Result
from ...runs.results.writer import Draft
from ...runs.run import Run
from ..clusters.assignment import ClusterAssignment, assign
from ..clusters.model import ClusterModel, fit_cluster_model
from ..clusters.settings import ClusterSettings
from ..clusters.tiles import TileRows
from .cox import BaselineHazard, Cox
from .patients import Patients
from .ridge import converged
from .statistics import Outcomes

POINTS = 0.1
"""The change of share that a hazard ratio is for."""

_Z_95 = 1.96
# As a prior, it holds only that 95% of ratios lie between 1/7 and 7.
_LIGHT_ALPHA = 0.01


@dataclass(frozen=True)
class FinalModel:
    clusters: ClusterModel
    cox: Cox
    baseline: BaselineHazard
    fitted_risks: Floats
    """Sorted."""
    patient_ids: list[str]
    contents: list[str]
    """The fingerprints of their slides, by which a renamed slide is known."""

    @classmethod
    def fit(
        cls,
        run: Run,
        patients: Patients,
        outcomes: Outcomes,
        horizon: int,
        settings: ClusterSettings,
        alphas: Sequence[float],
        device: Device,
    ) -> tuple[Self, ClusterAssignment]:
        """At the smallest of `alphas`. The others lead the fit there."""
        tiles = TileRows.for_fitting(run, patients.slide_ids, settings.pca, device)
        clusters = fit_cluster_model(tiles, settings)
        assignment = assign(tiles, clusters.clusters)
        shares = patients.pooled(assignment.shares, assignment.tiles)
        cox = converged(shares, outcomes, alphas)[-1]
        risks, contents = cox.risks(shares), fingerprints_of(run, patients.slide_ids)
        baseline = BaselineHazard.fit(risks, outcomes, horizon)
        return cls(clusters, cox, baseline, np.sort(risks), patients.ids, sorted(contents)), assignment

    def save(self, draft: Draft) -> None:
        self.clusters.save(draft.file("clusters.safetensors"))
        stored = {name: getattr(self.cox, name) for name in ("alpha", "centre", "coefficients")}
        stored |= {"log_baseline_hazard": asdict(self.baseline)}
        stored |= {name: getattr(self, name) for name in ("fitted_risks", "patient_ids", "contents")}
        draft.json("model.json", stored)

    @classmethod
    def load(cls, result: Result, device: Device) -> Self:
        stored = result.json("model.json")
        logs = stored["log_baseline_hazard"]

        def log(value: float | None) -> float:
            """JSON has no infinity, which is the log where no event comes before the horizon."""
            return -np.inf if value is None else value

        return cls(
            ClusterModel.load(result.path / "clusters.safetensors", device),
            Cox(stored["alpha"], np.array(stored["centre"]), np.array(stored["coefficients"])),
            BaselineHazard({name: log(value) for name, value in logs["of_strata"].items()}, log(logs["of_all"])),
            np.array(stored["fitted_risks"]),
            stored["patient_ids"],
            stored["contents"],
        )

    def scores(self, patients: Patients, assignment: ClusterAssignment, strata: np.ndarray) -> pd.DataFrame:
        """One row a patient."""
        shares = patients.pooled(assignment.shares, assignment.tiles)
        risks, fitted = self.cox.risks(shares), self.fitted_risks
        columns = {"patient_id": patients.ids, "tiles": patients.summed(assignment.tiles).astype(int), "risk": risks}
        columns["percentile"] = np.interp(risks, fitted, np.linspace(0, 100, len(fitted))).round(1)
        columns["survival"] = self.baseline.survival(risks, strata)
        return pd.DataFrame(columns | {f"cluster_{number}": own for number, own in enumerate(shares.T)})


def hazard_ratios(cox: Cox, shares: Floats, outcomes: Outcomes) -> pd.DataFrame:
    """The highest first. Each is for tissue that was an even mix of all clusters and becomes one of them.

    A penalty that predicts well is far too strong for intervals, which would close in on 1. So those are a lightly
    penalised fit's, around `light_ratio`, and stretched where they would miss the model's own ratio.
    """
    light = converged(shares, outcomes, [100, 10, 1, 0.1, min(cox.alpha, _LIGHT_ALPHA)])[-1]
    assert light.covariance is not None
    # Shares sum to one, so the data say nothing of the coefficients' mean. Its variance is left out.
    contrasts = np.eye(len(cox.centre)) - 1 / len(cox.centre)
    reach = _Z_95 * np.sqrt((contrasts @ light.covariance * contrasts).sum(axis=1))
    logs = {
        "hazard_ratio": cox.coefficients,
        "light_ratio": light.coefficients,
        "low": np.minimum(light.coefficients - reach, cox.coefficients),
        "high": np.maximum(light.coefficients + reach, cox.coefficients),
    }
    columns = {"cluster": np.arange(len(reach)), "coefficient": cox.coefficients}
    columns |= {name: np.exp(np.clip(POINTS * each, -100, 100)) for name, each in logs.items()}
    columns |= {"mean_share": cox.centre, "patients_over_10_points": (shares >= POINTS).sum(axis=0)}
    return pd.DataFrame(columns).sort_values("hazard_ratio", ascending=False, kind="stable")


def fingerprints_of(run: Run, slide_ids: Iterable[str]) -> set[str]:
    return {each for slide_id in slide_ids for each in run.fingerprints(run.usable_record(slide_id))}
