"""Finds the model that --model names, says what it was trained on, and checks that it can be applied to a run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...cohorts.ids import normalise_name, patient_from_name
from ...core.arrays import all_finite
from ...core.errors import InputError, SlideError
from ...core.settings import flag
from ...core.tensor_files import read_facts, read_tensors, write_tensors
from ...runs.results.reader import MANIFEST, Result, default_output, kind_of, print_note
from ...runs.results.writer import Draft
from ...runs.run import Run
from ...runs.signature import Signature, region_rule, require_same_features, signature
from ...runs.slide_vectors import mean_vectors
from ...tiling.settings import RegionSettings

_TRAINING_FILE = "training.safetensors"


@dataclass(frozen=True)
class SlidePrediction:
    values: dict[str, str | float]
    """`prediction`, and then the probabilities or the risk."""
    tile_values: NDArray[np.float32]
    """A value for each tile, in the order of the run's `coords`."""


@dataclass(frozen=True)
class TrainingSlides:
    """The slides on which a model was trained or validated."""

    slide_ids: list[str]
    patient_ids: list[str]
    fingerprints: set[str]
    vectors: NDArray[np.float32] | None
    """[slides, width] the mean of each slide's features. Version 0.3.0 did not store them."""

    def includes(self, run: Run, slide_id: str, patient_id: str = "") -> bool:
        """Whether a slide or its patient is among these, by an id or by the slide's contents."""
        slides, patients = self._names
        return (
            normalise_name(slide_id) in slides
            or normalise_name(patient_id or patient_from_name(slide_id)) in patients
            or not self.fingerprints.isdisjoint(run.fingerprints(run.usable_record(slide_id)))
        )

    @cached_property
    def _names(self) -> tuple[set[str], set[str]]:
        return set(map(normalise_name, self.slide_ids)), set(map(normalise_name, self.patient_ids))


class SavedModel(ABC):
    """What every model that predicts a slide offers."""

    tile_value_name: str
    """The meaning of `SlidePrediction.tile_values`: "attention" or "risk"."""

    def __init__(
        self,
        result: Result,
        title: str,
        target: str | None,
        features: Signature,
        slide_ids: list[str],
        patient_ids: list[str],
        fingerprints: set[str],
    ) -> None:
        self.result, self.title, self.target, self.signature = result, title, target, features
        self.region_rule: dict[str, str] = result.facts["region_rule"]
        self.run_info: dict[str, Any] | None = None
        """The run.json of the training run. It is None for a result of version 0.3.0 whose run is gone."""
        vectors = None
        if _TRAINING_FILE in result.facts["files"]:
            stored = read_facts(result.path / _TRAINING_FILE, "training")
            rows = {slide_id: row for row, slide_id in enumerate(stored["slide_ids"])}
            vectors = read_tensors(result.path / _TRAINING_FILE)["vectors"].numpy()[[rows[each] for each in slide_ids]]
            self.run_info = stored["run"]
        elif (Path(result.facts["run"]) / "run.json").is_file():
            run = Run(Path(result.facts["run"]))
            if run.info["encoder"] and features.items() <= signature(run).items():
                self.run_info = run.info
        self.training = TrainingSlides(slide_ids, patient_ids, fingerprints, vectors)

    @abstractmethod
    def predict(self, run: Run, slide_id: str) -> SlidePrediction:
        """`run` may be a view that selects some tiles."""

    @property
    def horizon_days(self) -> float:
        """For a survival model, the day to which its `survival` refers."""
        return float(self.result.json("metrics.json")["horizon_days"])

    def require_applicable(self, run: Run, regions: RegionSettings) -> None:
        """Refuses a run whose features were made, or whose tiles are chosen, in another way than in training."""
        require_same_features(self.signature, run)
        require_same_regions(self.result, run, regions)


def write_training_slides(draft: Draft, run: Run, slide_ids: Sequence[str]) -> NDArray[np.float32]:
    """Stores the run's settings and the slides' mean vectors for `SavedModel`, and returns those vectors."""
    vectors, facts = mean_vectors(run, slide_ids), {"slide_ids": list(slide_ids), "run": run.info}
    write_tensors(draft.file(_TRAINING_FILE), {"vectors": torch.from_numpy(vectors)}, {"training": facts})
    return vectors


def features_to_predict(run: Run, slide_id: str) -> NDArray[np.float16]:
    features = run.features(slide_id)
    if not len(features):
        raise SlideError(f"{slide_id} has no tile to use")
    if not all_finite(features):
        raise SlideError(f"{slide_id} has features that are not finite; embed it again")
    return features


def find_model(path: Path, kind: str) -> Result | None:
    """The result of the command `kind` at `path`, which is its folder or its run. None if there is no result."""
    for folder in (path, default_output(path, kind)):
        if (folder / MANIFEST).is_file():
            if kind != "regress" and kind_of(folder) == "regress":
                raise InputError(
                    f"{folder} is a model of `regress`; "
                    f"apply it with `tilestream predict SLIDES --model {folder} --out FOLDER`"
                )
            model = Result(folder, kind, as_model=True)
            if trained_in := model.facts.get("trained_in"):
                raise InputError(f"{folder} holds predictions and no model; give --model {trained_in}, which made them")
            if changed := model.changed_decisions():
                print_note(f"{folder}: {changed}")
            return model
    return None


def open_model(path: Path, kind: str) -> Result:
    """As `find_model`, but a missing result is an error."""
    if not (model := find_model(path, kind)):
        raise InputError(
            f"{path} holds no model; give --model a result of `tilestream {kind}`, or the run that has one"
        )
    return model


def require_same_regions(model: Result, run: Run, regions: RegionSettings) -> None:
    """Refuses tiles that were chosen in another way than the tiles on which the model was trained."""
    trained_on, given = model.facts["region_rule"], region_rule(run, regions)
    if given != trained_on:
        raise InputError(
            f"the model was trained on {describe_region_rule(trained_on)}, but would be applied to "
            f"{describe_region_rule(given)}; choose the tiles in the same way as for the model"
        )


def describe_region_rule(rule: dict[str, str]) -> str:
    """For example "the whole tissue", or "tiles chosen by --annotations --classes tumor"."""
    if not rule:
        return "the whole tissue"
    flags = [flag(name) if value == "given" else f"{flag(name)} {value}" for name, value in rule.items()]
    return f"tiles chosen by {' '.join(flags)}"
