"""The paper's model: in each split, clusters of the training patients' tiles, then Cox on everyone's shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Floats
from ...core.devices import Device
from ...runs.run import Run
from ..clusters.assignment import assign
from ..clusters.model import fit_cluster_model
from ..clusters.settings import ClusterSettings
from ..clusters.tiles import TileRows
from ..common.classification_metrics import nan_mean
from .fold_metrics import Judge
from .patients import Patients
from .ridge import FoldFit, best_alpha, fit_fold


@dataclass(frozen=True)
class Sweep:
    """Every candidate's fit in every split. All choices go by validation, and of equals the first wins."""

    fits: dict[ClusterSettings, list[FoldFit]]

    def chosen_in(self, fold: int) -> ClusterSettings:
        return max(self.fits, key=lambda each: np.nan_to_num(self.fits[each][fold].val_c_index))

    def val_c_index(self, candidate: ClusterSettings) -> float:
        return float(nan_mean(np.array([fit.val_c_index for fit in self.fits[candidate]])))

    def chosen_overall(self) -> tuple[ClusterSettings, float]:
        """With its alpha."""
        best = max(self.fits, key=lambda each: np.nan_to_num(self.val_c_index(each)))
        return best, best_alpha([fit.losses for fit in self.fits[best]])


def sweep_clusters(
    runs: Sequence[Run],
    patients: Patients,
    judge: Judge,
    candidates: Sequence[ClusterSettings],
    alphas: Sequence[float],
    device: Device,
    tell: Callable[[str], object],
) -> Sweep:
    """`runs` has one for each split."""
    sweep = Sweep({candidate: [] for candidate in candidates})
    for fold, (run, train) in enumerate(zip(runs, judge.folds.train, strict=True)):
        tell(f"split {fold}: clustering the tiles of {train.sum()} training patients")
        for candidate, shares in zip(candidates, _shares(run, patients, train, candidates, device), strict=True):
            sweep.fits[candidate].append(fit_fold(shares, judge, fold, alphas))
    return sweep


def _shares(
    run: Run, patients: Patients, train: np.ndarray, candidates: Sequence[ClusterSettings], device: Device
) -> list[Floats]:
    """All candidates share one reading and projection of the tiles."""
    fitted = TileRows.for_fitting(run, patients[train].slide_ids, candidates[0].pca, device)
    held_out = TileRows(run, patients[~train].slide_ids, device, fitted.projection)
    if len(candidates) > 1:
        held_out.rows.keep()
    found = []
    for candidate in candidates:
        clusters, shares = fit_cluster_model(fitted, candidate).clusters, np.empty((len(train), candidate.k))
        for rows, tiles in ((train, fitted), (~train, held_out)):
            shares[rows] = patients[rows].pooled(assign(tiles, clusters).shares, tiles.counts)
        found.append(shares)
    return found
