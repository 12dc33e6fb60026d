"""`cluster`: fits clusters or takes stored ones, assigns every tile, and draws what it found."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ...cohorts.settings import CohortSettings
from ...core.devices import resolve_device
from ...runs.progress import plain_console
from ...runs.results.reader import Result, default_output
from ...runs.results.writer import write_result
from ...tiling.settings import RegionSettings
from .assignment import ClusterAssignment, assign
from .atlas import draw_atlas
from .model import ClusterModel, fit_cluster_model
from .pictures import draw_maps, draw_shares, draw_umap
from .result import ClusterResult
from .settings import ClusterConfig, ClusterSettings, PictureSettings
from .slides import ClusterInputs
from .tables import TileFiles, write_tables
from .tiles import TileRows

MODEL = "model.safetensors"


def _cluster(
    inputs: ClusterInputs,
    out: Path | None,
    source: ClusterSettings | Path,
    split: tuple[Path, int] | None,
    pictures: PictureSettings,
    device_name: str,
    tell: Callable[[str], object],
) -> Result:
    """`source` says how to fit, or is an earlier result whose model to apply."""
    device, out = resolve_device(device_name), out or default_output(inputs.run, "cluster")
    pixels, choice = inputs.open()
    run, slide_ids = pixels.run, choice.slide_ids
    question = {
        "tables": inputs.tables,
        "splits": split and split[0],
        "model": source if isinstance(source, Path) else None,
    }
    with write_result(out, "cluster", inputs.cohort, inputs.regions, pictures, runs=[run], question=question) as draft:
        draft.used_slides(slide_ids)
        if isinstance(source, Path):
            model, tiles = ClusterModel.load(Result(source, "cluster", as_model=True).path / MODEL, device), None
        else:
            tell("reading the features")
            tiles = TileRows.for_fitting(run, choice.training(*split) if split else slide_ids, source.pca, device)
            model = fit_cluster_model(tiles, source, tell)
        model.save(draft.file(MODEL))
        tell("assigning the tiles")
        if not tiles or tiles.slide_ids != slide_ids:
            tiles = model.tiles_of(run, slide_ids)
            tiles.rows.keep()
        found = assign(tiles, model.clusters, TileFiles(draft, tiles))
        write_tables(draft, found, choice, set(model.fit["slides"]))
        tell("drawing")
        notes = _notes(model, found) + choice.notes() + draw_atlas(draft, pixels, found.best)
        draw_shares(draft, found)
        draw_umap(draft, tiles, found, pictures.umap, model.settings.seed)
        draft.facts["settings"] |= asdict(model.settings) | ({"splits": split[0], "split": split[1]} if split else {})
        draft.facts |= {
            "tiles": len(tiles.rows),
            "slides": len(slide_ids),
            "failed_slides": choice.failed,
            "dimensions": tiles.rows.width,
            "explained_variance": model.projection and model.projection.explained,
            "fit": model.fit | {"slides": len(model.fit["slides"])},
            "maps": draw_maps(draft, pixels, found, pictures.maps),
            "notes": notes,
            "cohort_notes": choice.cohort_notes,
        }
    return Result(out)


def _notes(model: ClusterModel, found: ClusterAssignment) -> list[str]:
    notes, k = [], model.settings.k
    if not model.fit["converged"]:
        notes.append(f"The fit had not settled after {model.fit['steps']} passes; --iterations allows more.")
    if empty := int((np.bincount(found.labels, minlength=k) == 0).sum()):
        notes.append(f"{empty} of the {k} clusters have no tile: these tiles are too few or too alike for so many.")
    return notes


def run(config: ClusterConfig) -> ClusterResult:
    inputs = ClusterInputs(
        config.run, config.table, config.part(CohortSettings), config.part(RegionSettings), config.slides
    )
    split, source = (
        (config.splits, config.split or 0) if config.splits else None,
        config.model or config.part(ClusterSettings),
    )
    with plain_console(quiet=False).status("starting", refresh_per_second=2) as status:
        return ClusterResult(
            _cluster(inputs, config.out, source, split, config.part(PictureSettings), config.device, status.update).path
        )
