"""Tests several encoders on the same tiles and folds, and writes the result folder."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from ...cohorts.settings import CohortSettings
from ...core.devices import resolve_device
from ...encoders.settings import EncoderOptions, EncoderSettings
from ...runs.results.writer import write_result
from ...tiling.settings import TileSettings
from .folds import Folds
from .metrics import Predictions, measure
from .result import KIND, EvaluationResult
from .settings import EvaluateConfig, EvaluationSettings
from .tile_set import TileSet, load_encoder, open_source


def run(config: EvaluateConfig) -> EvaluationResult:
    out, device = Path(config.out).expanduser(), resolve_device(config.device)
    source = open_source(config, device)
    settings = [config.part(group) for group in (EvaluationSettings, EncoderOptions, CohortSettings, TileSettings)]
    with write_result(out, KIND, *settings, question={"tables": config.table}) as draft, device.selected():
        given = config.encoders()
        names = _distinct_names(given)
        encoders = [load_encoder(each, name, config, device) for each, name in zip(given, names, strict=True)]
        descriptions = [each.encoder.describe() for each in encoders]
        tiles = TileSet(source, encoders[0].tile_settings, config, device)
        predictions = tiles.predict(encoders)
        measured, differences = measure(predictions, tiles.folds, config.seed)

        facts = tiles.facts()
        facts["notes"] += filter(None, map(tiles.pretraining_note, encoders, descriptions))
        if config.annotations and len({(each.tile_settings.size, each.tile_settings.mpp) for each in encoders}) > 1:
            facts["notes"].append(f"The encoders' usual tiles differ, and all were given those of {names[0]}.")
        models = [{key: each[key] for key in each.keys() - {"probe", "pretrained_on"}} for each in descriptions]
        rows = zip(names, measured, models, strict=True)
        listed = [{"name": name} | metrics | {"model": dict(sorted(model.items()))} for name, metrics, model in rows]
        pairs = [each | {key: names[each[key]] for key in ("encoder", "baseline")} for each in differences]
        draft.json("metrics.json", {"encoders": listed, "differences": pairs} | facts)
        draft.table("predictions.csv", _prediction_table(tiles.folds, predictions))
        left_out = [each[:3] for each in tiles.folds.left_out]
        draft.table("left-out.csv", pd.DataFrame(left_out, columns=["name", "reason", "detail"]))

        # A checkpoint or a folder of images may have changed under the same path, which makes another question.
        contents = [(tile.digest, tile.label, tile.patient_id, tile.slide_id, tile.site) for tile in tiles.folds.tiles]
        draft.ask(encoder=names, tiles=_digest(contents), weights=_digest([each["model"] for each in listed]))
    return EvaluationResult(out)


def _distinct_names(encoders: list[EncoderSettings]) -> list[str]:
    names = [f"{each.encoder} ({each.weights})" if each.weights else each.encoder for each in encoders]
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _prediction_table(folds: Folds, predictions: list[Predictions]) -> pd.DataFrame:
    tiles, classes = folds.tiles, np.array(folds.classes, object)
    if tiles[0].position:
        table = pd.DataFrame([tile.position for tile in tiles], columns=["x", "y"])
    else:
        table = pd.DataFrame({"path": [tile.name for tile in tiles]})
    for column in ("slide_id", "patient_id", "site", "label"):
        table[column] = [getattr(tile, column) for tile in tiles]
    predicted = {
        f"{probe}_{number}": classes[values]
        for number, each in enumerate(predictions)
        for probe, values in each.classes.items()
    }
    return pd.concat([table, pd.DataFrame({"group": folds.groups, "fold": folds.folds} | predicted)], axis=1)
