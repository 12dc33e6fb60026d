"""Attention for --overlap: the tiles between a bag's own tiles are embedded and scored, one batch at a time."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ...core.arrays import Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...encoders.encoder import Encoder
from ...encoders.settings import EncoderSettings
from ...runs.feed import TileAppearance, TileFeed
from ...runs.pixels import RunPixels
from ...stain.vahadane import StainTarget
from ...stream.tile_stream import TileStream
from ...tiling.regions.tile_lists import is_listed
from ..common.mil.stored import AttentionScores, FoldModels
from .maps import SlideAttention
from .settings import HeatmapSettings

_CHECKED_TILES, _SMALLEST_BATCH = 8, 64
# This is relative to the norm of the features. The error of half precision is far smaller.
_LARGEST_DIFFERENCE = 0.1
_REMEDY = "give the run's own --encoder and --weights, or leave out --overlap"


class OverlapScorer:
    def __init__(self, settings: HeatmapSettings, models: FoldModels, pixels: RunPixels, device: Device) -> None:
        self._pixels, self._run, self._classes = pixels, pixels.run, models.classes
        self._steps = math.ceil(round(1 / (1 - settings.overlap), 1))
        self._models = {fold: model.to(device.memory) for fold, model in models.load().items()}
        self._appearance = TileAppearance.of(self._run, self._run.info["settings"]["size"])
        recorded, weights = self._run.encoder, Path(settings.weights) if settings.weights else None
        wanted = EncoderSettings.from_description(recorded, settings.encoder or recorded["name"], weights)
        try:
            self._encoder = Encoder(wanted, device)
        except InputError as error:
            raise InputError(f"cannot load the encoder ({str(error).split(';')[0]}); {_REMEDY}") from error
        checksum = self._encoder.describe()["weights_sha256"]
        if recorded.get("weights_sha256", checksum) != checksum:
            raise InputError(f"{wanted.encoder} has other weights than those that made the run; {_REMEDY}")

    def scores(self, slide_id: str, attention: SlideAttention) -> tuple[Indices, AttentionScores]:
        """Returns the coordinates and attention of the bag's tiles and of those between them."""
        model = self._models[attention.prediction["fold"]]
        branch = self._classes.index(attention.prediction["predicted"]) if model.branches > 1 else 0
        # The bag's first tiles are embedded again, to check that the encoder gives the stored features.
        checked = attention.coords[:_CHECKED_TILES]
        stored = torch.from_numpy(self._run.features(slide_id, attention.rows[:_CHECKED_TILES])).float()
        wanted = np.unique(np.concatenate([checked, self._tiles_between(slide_id, attention.coords)]), axis=0)

        coords, scores = [attention.coords[_CHECKED_TILES:]], [torch.from_numpy(attention.scores[_CHECKED_TILES:])]
        batch_size = self._encoder.batch_size(self._appearance.size)
        for batch in self._stream(slide_id, wanted[np.lexsort(wanted.T)], max(_SMALLEST_BATCH, batch_size)):
            features, batch_coords = self._encoder(batch.images, pad_to=batch_size), batch.coords.numpy()
            for row in np.flatnonzero(is_listed(batch_coords, checked)):
                before, again = stored[(checked == batch_coords[row]).all(axis=1).argmax()], features[row].cpu().float()
                if again.shape != before.shape or (again - before).norm() > _LARGEST_DIFFERENCE * before.norm():
                    raise InputError(f"embedding {slide_id} again gives other features than the run's; {_REMEDY}")
            coords.append(batch_coords)
            scores.append(model.predict(features[None])[1][0, branch])
        return np.concatenate(coords), torch.cat([each.cpu() for each in scores]).numpy()

    def _tiles_between(self, slide_id: str, coords: Indices) -> Indices:
        """The shifted tiles that are centred in one of the bag's tiles and lie inside the slide."""
        record = self._run.usable_record(slide_id)
        side, extent = record["tile_side"], (record["width"] or math.inf, record["height"] or math.inf)
        shifts = np.rint((np.arange(self._steps) - self._steps // 2) * side / self._steps).astype(np.int64)
        offsets = np.array([(x, y) for x in shifts for y in shifts if x or y], np.int64).reshape(-1, 2)
        shifted: Indices = (coords[:, None] + offsets).reshape(-1, 2)
        return shifted[np.all((shifted >= 0) & (shifted + side <= extent), axis=1)]

    def _stream(self, slide_id: str, coords: Indices, batch_size: int) -> TileStream:
        """Unlike a `TileFeed`'s own stream, this one resizes the tiles as the encoder requires."""
        appearance, preprocessing, device = self._appearance, self._encoder.preprocessing, self._encoder.device
        stream = TileStream(
            [self._pixels.source(slide_id)],
            appearance.size,
            stain=appearance.stain,
            batch_size=batch_size,
            device=device,
            resize_to=preprocessing.size,
            filter=preprocessing.filter,
            tiles_of=TileFeed(self._pixels, {slide_id: coords}, appearance, device),
            upsample=True,
            icc=appearance.icc,
        )
        stream.config = replace(stream.config, target=StainTarget(**appearance.stain_target or {}))
        return stream
