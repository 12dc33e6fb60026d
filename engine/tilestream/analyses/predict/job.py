"""Predicts each slide, flags those whose prediction needs a second look, and writes the result."""

from collections.abc import Iterable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...cohorts.slide_list import SlideSource, list_slides
from ...core.arrays import Floats
from ...core.devices import resolve_device
from ...core.errors import InputError, SlideError, one_line
from ...core.prefetch import prefetch
from ...runs.flags import find_flags
from ...runs.pixels import RunPixels
from ...runs.related import connect_runs
from ...runs.results.provenance import describe_run, find_run, place_of
from ...runs.results.reader import Result, kind_of, rejected_in
from ...runs.results.writer import Draft, write_result
from ...runs.run import Record, Run, join_notes
from ...runs.slide_vectors import Vectors, mean_vector
from ..common.figures import save_picture
from ..common.maps.scales import ATTENTION_RANKS, ColourScale, percentiles
from ..common.maps.text_files import format_rows
from ..common.maps.tile_map import TileMap
from ..common.neighbours import NeighbourSearch
from ..common.run_tiles import SLIDES_AT_ONCE
from ..common.stored_models import SavedModel, SlidePrediction
from ..models import load_model
from .features import ModelFeatures
from .result import FAILED, PREDICTIONS, PredictFacts, PredictResult, describe_answer
from .settings import PredictConfig

FEWEST_SLIDES = 10

_MAPS_IN_MEMORY = 64
_NEIGHBOURS, _MOST_REFERENCES = 5, 1000
_DEVIATIONS, _MAD_TO_DEVIATION, _SMALLEST_LIMIT = 4.0, 1.4826, 1.5

Row = dict[str, Any]

# A GPU and a CPU give slightly different numbers for the same slide and model.
_SAME_NUMBER = 1e-4


class TrainingDistance:
    """A slide's mean distance to its nearest training slides, relative to that of a typical training slide.

    Nearest neighbours are used because a cohort has groups, such as sites, and its centre may lie between them.
    """

    def __init__(self, vectors: Vectors) -> None:
        """`vectors` are the different mean feature vectors of at least `FEWEST_SLIDES` training slides."""
        # Without centring, a large common offset would hide the distances in the rounding of float32.
        self._centre = vectors.mean(axis=0)
        self._vectors = vectors - self._centre
        references = self._vectors[:: -(-len(vectors) // _MOST_REFERENCES)]
        own = self._distances(references, skipped=1)
        self._typical = float(np.median(own))
        # The logarithm is used because the distances have a long upper tail.
        spread = _MAD_TO_DEVIATION * np.median(np.abs(np.log(own / self._typical)))
        self.limit = max(_SMALLEST_LIMIT, float(np.exp(_DEVIATIONS * spread)))
        """A slide with a larger distance is unlike the training slides."""

    def __call__(self, vector: Vectors) -> float:
        return float(self._distances((vector - self._centre)[None], skipped=0)[0]) / self._typical

    def _distances(self, queries: Vectors, skipped: int) -> Floats:
        squares, _ = NeighbourSearch(_NEIGHBOURS + skipped, allow_gpu=False)(queries, self._vectors)
        return np.sqrt(squares[:, skipped:], dtype=float).mean(axis=1)


def run(config: PredictConfig) -> PredictResult:
    out, sources = Path(config.out), list_slides(config.slides)
    model = load_model(Path(config.model), resolve_device(config.device), config.model_name)
    features = ModelFeatures(config, model)
    with write_result(out, "predict", question={"label": model.target}) as draft:
        predictor = _Predictor(model, features.embed(sources).select(**vars(features.regions)))
        connect_runs([predictor.run.path], config.slides, config.keep)
        draft.facts["runs"] = _describe_runs(draft, predictor.run, model.result, [source.id for source in sources])
        rejected = rejected_in(draft.facts)
        if not (sources := [source for source in sources if source.id not in rejected]):
            raise InputError(f"every slide is rejected, such as {min(rejected)}; accept some in `tilestream view`")
        draft.applies(model.result)
        predictions = predictor.write(draft, sources, with_maps=not config.no_maps)
        draft.facts |= PredictFacts(
            model=str(model.result.path.resolve()),
            title=model.title,
            target=model.target,
            horizon_days=model.horizon_days if "survival" in predictions else None,
            tile_value=model.tile_value_name,
            distance_limit=predictor.distance.limit if predictor.distance else None,
            notes=features.notes + predictor.notes,
        )
        # A result replaces only one that was made at the same time, so any other is kept beside it.
        draft.ask(made=_time_of_repeated_result(out, draft, predictions) or f"{datetime.now():%Y-%m-%d-%H%M%S.%f}"[:-3])
    return PredictResult(out)


def _describe_runs(draft: Draft, run: Run, model: Result, slide_ids: list[str]) -> list[Record]:
    """The run of the features, and then the model's run if it has some of the slides. Either may reject a slide."""

    def fingerprints(holder: Run, slide_id: str) -> set[str]:
        record = holder.record(slide_id)
        return holder.fingerprints(record, may_read_features=False) if record else set()

    def rejected(holder: Run, among: list[str]) -> dict[str, str]:
        comments = holder.rejected()
        return {slide_id: comments[slide_id] for slide_id in among if slide_id in comments}

    described = [describe_run(run, draft.folder) | {"rejected": rejected(run, slide_ids)}]
    place = model.facts.get("runs", [{"path": model.facts["run"]}])[0]  # Version 0.3.0 stored only `run`.
    if training := find_run(place, model.path):
        # An equal id alone may be that of a slide in another cohort.
        shared = [each for each in slide_ids if fingerprints(run, each) & fingerprints(training, each)]
        if shared:
            facts = {"slides": dict.fromkeys(shared, ""), "rejected": rejected(training, shared)}
            described.append(place_of(training.path, draft.folder) | facts)
    return described


class _Predictor:
    def __init__(self, model: SavedModel, run: Run) -> None:
        self.model, self.run = model, run
        vectors = None if model.training.vectors is None else np.unique(model.training.vectors, axis=0)
        self.distance = TrainingDistance(vectors) if vectors is not None and len(vectors) >= FEWEST_SLIDES else None
        self.notes = []
        if not self.distance:
            why = "version 0.3.0 made the model" if vectors is None else f"there are fewer than {FEWEST_SLIDES} of them"
            self.notes.append(f"The slides were not compared with the training slides, because {why}.")

    def write(self, draft: Draft, sources: list[SlideSource], with_maps: bool) -> pd.DataFrame:
        """Returns the table of predictions."""
        rows, failures, pixels = list[Row](), [], RunPixels(self.run)
        for start in range(0, len(sources), _MAPS_IN_MEMORY):
            maps = []
            for source in sources[start : start + _MAPS_IN_MEMORY]:
                try:
                    prediction = self._predict(source)
                    rows.append({"slide_id": source.id} | prediction.values | self._checks(source))
                except SlideError as error:
                    failures.append((source.id, one_line(error), str(source.path)))
                    continue
                if with_maps:
                    maps.append((rows[-1], prediction.tile_values))
            _write_maps(draft, (self._map(pixels, *each) for each in maps))
        if not rows:
            raise InputError(f"no slide could be predicted; {failures[0][0]}: {failures[0][1]}")
        predictions = pd.DataFrame(rows)
        draft.used_slides(predictions.slide_id)
        draft.table(PREDICTIONS, predictions)
        draft.table(FAILED, pd.DataFrame(failures, columns=["slide_id", "reason", "path"]))
        return predictions

    def _predict(self, source: SlideSource) -> SlidePrediction:
        record = self.run.record(source.id) or {"status": "failed", "reason": "it was not embedded"}
        # After a failure, the run may still hold the features of another file that had this name.
        if fault := source.refusal or record.get("last_failure") or (record["status"] != "done" and record["reason"]):
            raise SlideError(fault)
        if not self.run.count_tiles(source.id):
            raise SlideError(self.run.selection(source.id)[1].emptied_by or "it has no tile to use")
        return self.model.predict(self.run, source.id)

    def _checks(self, source: SlideSource) -> Row:
        run, training, record = self.run, self.model.training, self.run.usable_record(source.id)
        flags = []
        if trained_on := training.includes(run, source.id, source.patient_id):
            is_copy = not training.fingerprints.isdisjoint(run.fingerprints(record))
            flags.append("the model was trained on " + ("this slide" if is_copy else "a slide or patient with this id"))
        distance = is_unlike = None
        if self.distance:
            distance = self.distance(mean_vector(run, source.id))
            if is_unlike := distance > self.distance.limit:
                flags.append(f"unlike the training slides ({distance:.1f} times the usual distance)")
        flags += find_flags([record], {}).get(source.id, [])
        return {
            "tiles": run.count_tiles(source.id),
            "trained_on": trained_on,
            "unlike_training": is_unlike,
            "distance": distance,
            "flags": join_notes(*flags),
        }

    def _map(self, pixels: RunPixels, row: Row, values: Any) -> TileMap:
        slide_id, model = row["slide_id"], self.model
        caption = [slide_id, describe_answer(row, model.target, model.horizon_days if "survival" in row else None)]
        if model.tile_value_name == "attention":
            scale, shown = ATTENTION_RANKS, percentiles(values, values)
            measurements = {"attention share": values, "attention percentile": shown}
            caption.append("Attention: a rank within this slide, not a probability")
        else:
            largest = float(np.abs(values).max())
            scale, shown, measurements = ColourScale(-largest, largest), values, {model.tile_value_name: values}
            caption.append("Each tile's log hazard ratio: red tiles raise the risk")
        caption += [f"Flagged: {row['flags']}"] if row["flags"] else []
        return TileMap(pixels, slide_id, self.run.coords(slide_id), shown, scale, caption, measurements)


def _write_maps(draft: Draft, maps: Iterable[TileMap]) -> None:
    with closing(prefetch(lambda _, each: (each, each.picture()), maps, SLIDES_AT_ONCE)) as drawn:
        for slide_map, picture in drawn:
            save_picture(draft.file(f"maps/{slide_map.slide_id}.jpg"), picture)
            _write_values(draft, slide_map)


def _write_values(draft: Draft, slide_map: TileMap) -> None:
    measurements, stem = slide_map.measurements, f"maps/{slide_map.slide_id}"
    with draft.file(f"{stem}.csv").open("w") as file:
        file.write(",".join(["x", "y", *(name.removeprefix("attention ") for name in measurements)]) + "\n")
        template = "%d,%d" + ",%.7g" * len(measurements) + "\n"
        file.writelines(format_rows(template, "", (slide_map.coords, *measurements.values())))
    with draft.file(f"{stem}.geojson").open("w") as file:
        file.writelines(slide_map.geojson())


def _time_of_repeated_result(out: Path, draft: Draft, predictions: pd.DataFrame) -> str:
    """When the result in `out` was first made, if the new one repeats all of its predictions. Otherwise ""."""
    if not kind_of(out):
        return ""
    earlier = PredictResult(out)
    is_same_model = all(earlier.facts[name] == draft.facts[name] for name in ("model", "title"))
    if not is_same_model or earlier.is_users(PREDICTIONS) or not (out / PREDICTIONS).exists():
        return ""
    old, new = earlier.predictions.set_index("slide_id"), predictions.set_index("slide_id")
    if list(old.columns) != list(new.columns) or not old.index.isin(new.index).all():
        return ""
    numbers = old.loc[:, :"tiles"].select_dtypes("number")
    is_repeated = np.allclose(numbers, new.loc[old.index, numbers.columns], _SAME_NUMBER, _SAME_NUMBER)
    return earlier.facts["question"]["made"] if is_repeated else ""
