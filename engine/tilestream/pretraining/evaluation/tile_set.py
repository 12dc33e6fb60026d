"""A checked set of labelled tiles, with its folds, on which any number of encoders can be tested."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ...cohorts.ids import normalise_name, read_barcode
from ...core.devices import Device
from ...core.errors import InputError, one_line
from ...embedding.presets import resolve_tile_settings
from ...encoders.encoder import Encoder
from ...encoders.settings import EncoderSettings
from ...slides.files import without_scene
from ...tiling.settings import TileSettings
from .folds import Folds, describe
from .images import ImageSource
from .metrics import Predictions, has_robustness, predict, usable_neighbours
from .settings import EvaluateConfig
from .slides import SlideTileSource
from .sources import LoadedEncoder, ReadBatches, TileSource


def open_source(config: EvaluateConfig, device: Device) -> TileSource:
    return SlideTileSource(config, device) if config.annotations else ImageSource(config)


def load_encoder(settings: EncoderSettings, name: str, config: EvaluateConfig, device: Device) -> LoadedEncoder:
    tile_settings = resolve_tile_settings(config.part(TileSettings), config.given, model=settings)
    return LoadedEncoder(name, Encoder(settings, device), tile_settings)


class TileSet:
    def __init__(self, source: TileSource, settings: TileSettings, config: EvaluateConfig, device: Device) -> None:
        """`settings` say which tiles a slide gives. They are the same for all encoders, so that tests are paired."""
        self._source, self._config, self._device = source, config, device
        tiles = source.read(settings)
        self.folds = Folds(tiles, config.folds, config.seed, source.left_out)
        self.neighbours = usable_neighbours(self.folds, config.neighbours)

    def predict(self, encoders: Sequence[LoadedEncoder], read: ReadBatches = iter) -> list[Predictions]:
        return [predict(features, self.folds, self.neighbours) for features in self.features(encoders, read)]

    def features(self, encoders: Sequence[LoadedEncoder], read: ReadBatches = iter) -> list[torch.Tensor]:
        tiles, side = self.folds.tiles, self._source.largest_side
        size = self._config.batch_size or min(each.encoder.batch_size(side) for each in encoders)
        rows, parts = [list[int]() for _ in encoders], [list[torch.Tensor]() for _ in encoders]
        for batch in read(self._source.batches(tiles, encoders, size)):
            images = batch.images.to(self._device.memory)
            for number in batch.encoders:
                each = encoders[number]
                try:
                    # Only an encoder that has an input size is sure to get batches of one shape.
                    parts[number].append(each.encoder(images, size if each.encoder.preprocessing.size else 0))
                except RuntimeError as error:
                    tile = f"{tiles[batch.rows[0]]}, which is {images.shape[2]} x {images.shape[1]} px"
                    raise InputError(
                        f"{each.name} cannot embed {tile} ({one_line(error)}); give --input-size"
                    ) from error
                rows[number] += batch.rows
        found = []
        for each, own_rows, own_parts in zip(encoders, rows, parts, strict=True):
            if len({part.shape[1] for part in own_parts}) > 1:
                raise InputError(
                    f"the number of features of {each.name} depends on the image's size; give --input-size"
                )
            found.append(torch.cat(own_parts)[torch.tensor(own_rows).argsort()])
            own_parts.clear()
            if not found[-1].isfinite().all():
                raise InputError(f"{each.name} gives features that are not finite in float16; check its weights")
        return found

    def facts(self) -> dict[str, Any]:
        """The part of metrics.json that describes the tiles."""
        folds = self.folds
        return {
            "tiles": len(folds.tiles),
            "classes": dict(sorted(Counter(tile.label for tile in folds.tiles).items())),
            "split_by": folds.unit,
            "groups": int(folds.groups.max()) + 1,
            "sites": int(folds.sites.max()) + 1,
            "folds": int(folds.folds.max()) + 1,
            "neighbours": self.neighbours,
            "left_out": len(folds.left_out),
            "failed": sum(each.is_failure for each in folds.left_out),
            "notes": self._notes(),
        }

    def pretraining_note(self, loaded: LoadedEncoder, description: dict[str, Any]) -> str:
        """A sentence if the encoder is known to have been trained on some of these patients."""
        seen, folds = description.get("pretrained_on") or {}, self.folds
        slides = {without_scene(normalise_name(name)) for name in seen.get("slides", ())}
        patients = set(map(normalise_name, seen.get("patients", ())))
        known = {
            group
            for tile, group in zip(folds.tiles, folds.groups.tolist(), strict=True)
            if without_scene(normalise_name(tile.slide_id)) in slides or normalise_name(tile.patient_id) in patients
        }
        if known:
            return f"{loaded.name} was pretrained on {len(known):,} of these {folds.unit}s, so it may score too high."
        is_tcga = (read_barcode(tile.patient_id).patient_id.startswith("TCGA") for tile in folds.tiles)
        if "TCGA" in description.get("trained_on", ()) and any(is_tcga):
            return f"{loaded.name} was pretrained on TCGA, which these patients come from, so it may score too high."
        return ""

    def _notes(self) -> list[str]:
        folds, notes = self.folds, list(self._source.notes)
        examples = {each.reason: each for each in reversed(folds.left_out)}
        counts = Counter(each.reason for each in folds.left_out)
        notes += [f"{describe(examples[reason], count)}." for reason, count in counts.most_common()]
        if folds.unit == "image":
            notes.append(
                "Patients and slides are unknown, so images of one patient may be used both to train and to test, and "
                "scores may be too high. To prevent that, give a table with a patient_id or slide_id column."
            )
        elif alone := sum(not tile.patient_id and not tile.slide_id for tile in folds.tiles):
            notes.append(f"Images whose name gives no patient each count as a patient of their own: {alone:,}.")
        named = {normalise_name(tile.patient_id or tile.slide_id) or tile.digest for tile in folds.tiles}
        if (groups := int(folds.groups.max()) + 1) < len(named):
            notes.append(
                f"The {len(named):,} {folds.unit}s count as {groups:,}, because some share a slide or an image."
            )
        if self.neighbours < self._config.neighbours:
            notes.append(f"The number of neighbours is {self.neighbours}, the size of the smallest training class.")
        if (folds.sites >= 0).any() and not has_robustness(folds):
            notes.append(
                "There is no robustness index, because it needs a class that is at two sites, and a site that has two "
                "classes on different slides."
            )
        elif (folds.sites >= 0).any() and (unknown := int((folds.sites < 0).sum())):
            notes.append(f"The robustness index leaves out the tiles whose site is unknown: {unknown:,}.")
        return notes
