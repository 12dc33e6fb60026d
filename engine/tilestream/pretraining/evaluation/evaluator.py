"""Scores the checkpoints of a training job, all on the same tiles and folds."""

import math
import os
from dataclasses import replace
from typing import Any

import torch

from ...cohorts.settings import SlideInputs
from ...core.devices import Device
from ...core.jobs import jobs_among
from ...core.settings import StrPath
from ...encoders.settings import EncoderSettings
from ...tiling.settings import TileSettings
from .api import evaluate
from .metrics import PROBES, measure
from .result import KIND, describe_tiles
from .settings import EvaluateConfig
from .sources import ReadBatches
from .tile_set import TileSet, load_encoder, open_source


class CheckpointEvaluator:
    def __init__(self, tiles: SlideInputs, device: Device, **options: Any) -> None:
        """Read and check the tiles. `options` are those of `evaluate`."""
        self._config: EvaluateConfig = jobs_among(evaluate)[KIND].configure(tiles, out=".", **options)
        self._device, source = device, open_source(self._config, device)
        self._tiles = TileSet(source, self._config.part(TileSettings), self._config, device)

    def summary(self) -> str:
        """Say what the tiles are, and what was left out."""
        return f"evaluation: {describe_tiles(self._tiles.facts())}"

    def score(self, encoder: StrPath | EncoderSettings, read: ReadBatches = iter) -> dict[str, float]:
        """Return `linear`, `knn` and perhaps `robustness`, each with the ends of its interval as `_low` and `_high`."""
        settings = encoder if isinstance(encoder, EncoderSettings) else EncoderSettings(os.fspath(encoder))
        memory = self._device.memory
        # Building a model draws random numbers, which must not change the training that follows.
        with torch.random.fork_rng(self._device.choose(gpu=[memory], cpu=[])):
            loaded = load_encoder(replace(settings, no_compile=True), settings.encoder, self._config, self._device)
            (metrics,), _ = measure(self._tiles.predict([loaded], read), self._tiles.folds, self._config.seed)
        del loaded
        self._device.release_cached_memory()
        flat = {}
        for name in (*PROBES, "robustness"):
            if math.isfinite(metrics.get(name, math.nan)):
                flat[name] = metrics[name]
                flat[f"{name}_low"], flat[f"{name}_high"] = metrics[f"{name}_interval"]
        return flat
