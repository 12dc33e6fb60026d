"""Fits clusters or loads stored ones, assigns every tile, and writes the result."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...cohorts.settings import CohortSettings
from ...core.devices import Device, resolve_device
from ...runs.pixels import RunPixels
from ...runs.progress import plain_console
from ...runs.results.reader import default_output
from ...runs.results.writer import Draft, write_result
from ...runs.run import Run, open_run
from ...tiling.settings import RegionSettings
from ..common.clustering.model import (
    ClusterAssignment,
    ClusterModel,
    TileFeatures,
    assign,
    draw_atlas,
    fit_cluster_model,
)
from ..common.clustering.settings import ClusterSettings
from ..common.run_tiles import UsableSlides, tile_table
from ..common.stored_models import open_model
from .pictures import draw_maps, draw_proportions, draw_umap
from .result import ClusterFacts, ClusterResult
from .settings import ClusterConfig, PictureSettings

MODEL = "model.safetensors"


def run(config: ClusterConfig) -> ClusterResult:
    device, cohort, regions = resolve_device(config.device), config.part(CohortSettings), config.part(RegionSettings)
    selected = open_run(config.run).select(**asdict(regions))
    pixels, slides = RunPixels(selected, config.slides), UsableSlides(selected, config.table, cohort)
    out = Path(config.out or default_output(selected.path, "cluster"))
    settings = cohort, regions, config.part(PictureSettings)
    question = {"tables": config.table, "splits": config.splits, "model": config.model}
    with (
        plain_console(quiet=False).status("reading the features", refresh_per_second=2) as status,
        write_result(
            out, "cluster", *settings, runs=[selected], question=question, not_in_question=("maps", "umap")
        ) as draft,
    ):
        draft.used_slides(slides.slide_ids)
        model, tiles = _model_and_tiles(config, selected, slides, device, status.update)
        model.save(draft.file(MODEL))

        status.update("assigning the tiles")
        assignment = assign(tiles, model.clusters, _PosteriorWriter(draft, tiles))
        _write_tables(draft, assignment, slides, set(model.fit["slides"]))

        status.update("drawing the pictures")
        notes = _notes(model, assignment) + slides.notes() + draw_atlas(draft, pixels, assignment.best)
        draw_proportions(draft, assignment)
        status.update("computing the UMAP, which takes over a minute the first time")
        draw_umap(draft, tiles, assignment, config.umap, model.settings.seed)
        status.update("drawing the maps")
        maps = draw_maps(draft, pixels, assignment, config.maps)

        draft.facts["settings"] |= asdict(model.settings)
        if config.splits:
            draft.facts["settings"] |= {"splits": config.splits, "split": config.split or 0}
        draft.facts |= ClusterFacts(
            tiles=len(tiles.rows),
            slides=len(slides.slide_ids),
            failed_slides=slides.failed,
            dimensions=tiles.rows.width,
            explained_variance=model.projection.explained if model.projection else None,
            fit={**model.fit, "slides": len(model.fit["slides"])},
            maps=maps,
            notes=notes,
            cohort_notes=slides.cohort_notes,
        )
    return ClusterResult(out)


def _model_and_tiles(
    config: ClusterConfig, run: Run, slides: UsableSlides, device: Device, show_status: Callable[[str], object]
) -> tuple[ClusterModel, TileFeatures]:
    """Returns the stored or newly fitted model, and the projected features of all the usable slides."""
    if config.model:
        model = ClusterModel.load(open_model(Path(config.model), "cluster").path / MODEL, device)
    else:
        training = slides.training_slides(Path(config.splits), config.split or 0) if config.splits else slides.slide_ids
        tiles = TileFeatures.for_fitting(run, training, config.pca, device)
        model = fit_cluster_model(tiles, config.part(ClusterSettings), show_status)
        if training == slides.slide_ids:
            return model, tiles
    tiles = model.tiles_of(run, slides.slide_ids)
    tiles.rows.keep()
    return model, tiles


class _PosteriorWriter:
    """Takes posteriors in chunks of any size, and writes a slide's file as soon as all its tiles have arrived."""

    def __init__(self, draft: Draft, tiles: TileFeatures) -> None:
        self._draft, self._run = draft, tiles.run
        self._remaining = deque(zip(tiles.slide_ids, tiles.counts, strict=True))
        self._posteriors: list[Tensor] = []
        self._labels: list[Tensor] = []

    def __call__(self, posteriors: Tensor, labels: Tensor) -> None:
        self._posteriors.append(posteriors.half().cpu())
        self._labels.append(labels.cpu())
        if not self._completes_a_slide(sum(map(len, self._labels))):
            return
        posteriors, labels = torch.cat(self._posteriors), torch.cat(self._labels)
        while self._completes_a_slide(len(labels)):
            slide_id, count = self._remaining.popleft()
            np.savez(
                self._draft.file(f"tiles/{slide_id}.npz"),
                coords=self._run.coords(slide_id),
                clusters=labels[:count].numpy(),
                posteriors=posteriors[:count].numpy(),
            )
            posteriors, labels = posteriors[count:], labels[count:]
        self._posteriors, self._labels = [posteriors], [labels]

    def _completes_a_slide(self, tiles: int) -> bool:
        return bool(self._remaining and tiles >= self._remaining[0][1])


def _write_tables(draft: Draft, assignment: ClusterAssignment, slides: UsableSlides, fitted: Collection[str]) -> None:
    slide_ids, k = assignment.slide_ids, assignment.proportions.shape[1]
    by_slide = {
        "slide_id": slide_ids,
        "patient_id": [slides.patient_of(slide_id) for slide_id in slide_ids],
        "fitted_on": ["yes" if slide_id in fitted else "no" for slide_id in slide_ids],
        "tiles": assignment.tiles,
    }
    proportions = {f"cluster_{number}": column.round(8) for number, column in enumerate(assignment.proportions.T)}
    draft.table("shares.csv", pd.DataFrame(by_slide | proportions))

    counts = np.array([np.bincount(labels, minlength=k) for labels in assignment.labels_by_slide()])
    sizes = counts.sum(axis=0)
    by_cluster = {
        "cluster": range(k),
        "tiles": sizes,
        "share": sizes / sizes.sum(),
        "slides": (counts > 0).sum(axis=0),
        "main_slide": np.where(sizes, np.array(slide_ids)[counts.argmax(axis=0)], ""),
        "main_slide_share": counts.max(axis=0) / np.where(sizes, sizes, np.nan),
    }
    draft.table("clusters.csv", pd.DataFrame(by_cluster))

    typical = assignment.best
    draft.table("best_tiles.csv", tile_table(typical.slide_ids, typical.coords, cluster=typical.clusters))
    draft.table("left_out.csv", pd.DataFrame(slides.left_out.items(), columns=["slide_id", "reason"]))


def _notes(model: ClusterModel, assignment: ClusterAssignment) -> list[str]:
    notes, k = [], model.settings.k
    if not model.fit["converged"]:
        notes.append(f"The fit did not converge in {model.fit['steps']} passes. Raise --iterations to allow more.")
    if empty := int((np.bincount(assignment.labels, minlength=k) == 0).sum()):
        notes.append(f"{empty} of the {k} clusters have no tile. The tiles are too few or too similar for this --k.")
    return notes
