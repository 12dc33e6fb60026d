"""Attention for tiles that lie between a bag's own. They are embedded and scored a batch at a time."""

import math
from dataclasses import replace

import numpy as np
import torch

from ...core.arrays import Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...encoders.encoder import Encoder
from ...encoders.settings import EncoderSettings
from ...runs.pixels import RunPixels
from ...runs.results.reader import Result
from ...stain.transform import StainTarget
from ...stream.tile_stream import TileStream
from ...tiling.regions.keep_list import is_listed
from ..classify.models import read_models
from ..classify.scores import Scores
from .attention import Attention
from .settings import HeatmapSettings

_PROBES, _LEAST_BATCH = 8, 64
# Of the features' length. Half precision stays far below it.
_LARGEST_DIFFERENCE = 0.1
_REMEDY = "give the run's own --encoder and --weights, or leave out --overlap"


class Finer:
    def __init__(self, classifier: Result, pixels: RunPixels, settings: HeatmapSettings, device: Device) -> None:
        self._pixels, self._steps = pixels, math.ceil(round(1 / (1 - settings.overlap), 1))
        self._models = {fold: model.to(device.memory) for fold, model in read_models(classifier).items()}
        self._classes, own = classifier.facts["classes"], pixels.run.encoder
        model = EncoderSettings.from_description(own, settings.encoder or own["name"], settings.weights)
        try:
            self._encoder = Encoder(model, device)
        except InputError as error:
            raise InputError(f"cannot load the encoder ({str(error).split(';')[0]}); {_REMEDY}") from error
        found = self._encoder.describe()["weights_sha256"]
        if own.get("weights_sha256", found) != found:
            raise InputError(f"{model.encoder} has other weights than those that made the run; {_REMEDY}")

    def scores(self, slide_id: str, attention: Attention) -> tuple[Indices, Scores]:
        """Of the bag's tiles and those between, which are centred in one of the bag's."""
        record = self._pixels.run.usable_record(slide_id)
        model, stored = (
            self._models[attention.prediction["fold"]],
            self._pixels.run.features(slide_id, attention.rows[:_PROBES]),
        )
        branch = self._classes.index(attention.prediction["predicted"]) % model.branches
        side, probes = record["tile_side"], attention.coords[:_PROBES]
        shifts = np.rint((np.arange(self._steps) - self._steps // 2) * side / self._steps).astype(np.int64)
        offsets = np.array([(x, y) for x in shifts for y in shifts if x or y], np.int64).reshape(-1, 2)
        between = (attention.coords[:, None] + offsets).reshape(-1, 2)
        fits = (between >= 0) & (between + side <= (record["width"] or math.inf, record["height"] or math.inf))
        wanted = np.unique(np.concatenate([probes, between[fits.all(axis=1)]]), axis=0)

        coords, scores = [attention.coords[_PROBES:]], [torch.from_numpy(attention.scores[_PROBES:])]
        batch_size = self._encoder.batch_size(self._pixels.run.info["settings"]["size"])
        for batch in self._stream(slide_id, wanted[np.lexsort(wanted.T)], side, max(_LEAST_BATCH, batch_size)):
            features, places = self._encoder(batch.images, pad_to=batch_size), batch.coords.numpy()
            for row in np.flatnonzero(is_listed(places, probes)):
                before = torch.from_numpy(stored[(probes == places[row]).all(axis=1).argmax()]).float()
                again = features[row].cpu().float()
                if again.shape != before.shape or (again - before).norm() > _LARGEST_DIFFERENCE * before.norm():
                    raise InputError(f"embedding {slide_id} again gives other features than the run's; {_REMEDY}")
            coords.append(places)
            scores.append(model.attend(features[None])[1][0, branch])
        return np.concatenate(coords), torch.cat([each.cpu() for each in scores]).numpy()

    def _stream(self, slide_id: str, coords: Indices, side: float, batch_size: int) -> TileStream:
        settings, wanted = self._pixels.run.info["settings"], self._encoder.preprocessing
        stream = TileStream(
            [self._pixels.source(slide_id)],
            settings["size"],
            stain=settings.get("stain"),
            batch_size=batch_size,
            device=self._encoder.device,
            resize_to=wanted.size,
            filter=wanted.filter,
            tiles_of=lambda _: (coords, side),
            max_background=1.0,
            upsample=True,
            icc=bool(settings.get("icc")),
        )
        stream.config = replace(stream.config, target=StainTarget(**settings.get("stain_target", {})))
        return stream
