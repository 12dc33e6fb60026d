"""The jobs that stream slides into run folders."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.jobs import job
from ..tiling.settings import TileSettings
from .presets import resolve_encoder_settings, resolve_tile_settings
from .settings import ComputeSettings, EmbedConfig, TileConfig, WorkerSettings

if TYPE_CHECKING:
    from ..runs.written import WrittenRun
    from .workers.messages import Target


@job(EmbedConfig)
def embed(config: EmbedConfig) -> WrittenRun:
    """Compute a feature vector for each tissue tile of each slide.

    In Python, the encoder may also be a module that maps [N, 3, H, W] to [N, width]. It runs in the calling process,
    with the preprocessing that `input_size`, `mean` and `std` describe.
    """
    from .extract import targets_for

    tiles, encoders = config.part(TileSettings), config.encoders()
    pairs = [
        (
            resolve_tile_settings(tiles, config.given, config.preset, config.coords_from, each),
            resolve_encoder_settings(each, config.preset),
        )
        for each in encoders
    ]
    in_process = any(each.module is not None for each in encoders)
    return _extract(config, targets_for(Path(config.out), pairs), in_process)


@job(TileConfig)
def tile(config: TileConfig) -> WrittenRun:
    """Find the tissue tiles of each slide, and save their positions or their images."""
    from .workers.messages import Target

    tiles = resolve_tile_settings(config.part(TileSettings), config.given, config.preset, config.coords_from)
    return _extract(config, [Target(Path(config.out), tiles, images=config.image_format if config.images else None)])


def _extract(config: EmbedConfig | TileConfig, targets: list[Target], in_process: bool = False) -> WrittenRun:
    from ..runs.written import WrittenRun
    from .extract import extract

    workers = replace(config.part(WorkerSettings), workers=0) if in_process else config.part(WorkerSettings)
    compute = config.part(ComputeSettings)
    summaries = extract(config.slides, targets, compute, workers, config.coords_from, config.quiet, config.redo)
    return WrittenRun({target.out: summary for target, summary in zip(targets, summaries, strict=True)})
