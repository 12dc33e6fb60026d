"""Trains, applies and saves the attention baselines. A bag holds the tiles of all of a patient's slides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
import torch

from ...core.arrays import Floats, Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...runs.results.writer import Draft
from ...training.loop import DivergedError
from ..common.bags import BagSource
from ..common.mil.checkpoints import Checkpoints
from ..common.mil.folds import make_folds
from ..common.mil.loader import SampledBagLoader
from ..common.mil.output import slide_table, write_attention
from ..common.mil.settings import MilTrainingSettings
from ..common.mil.stored import AttentionScores, attention_file, model_file
from ..common.mil.trainer import MilTrainer
from ..common.supervised import WEIGHT_DECAY, default_learning_rate
from .networks import NETWORKS, SurvivalMil
from .neural import DIVERGED, LabelledPatients
from .patients import PatientSlides
from .settings import NeuralSettings
from .statistics import Outcomes

_MIN_STEPS_PER_EPOCH = 8


def train_attention(
    name: str,
    source: BagSource,
    train: LabelledPatients,
    val: LabelledPatients,
    horizon_bin: int,
    settings: NeuralSettings,
    device: Device,
    seed: int,
    checkpoints: Checkpoints,
) -> SurvivalMil:
    """Trains the model of one split. It is trained alone, because each of its steps already takes many bags."""
    targets = np.vstack([np.column_stack([part.bins, part.events]) for part in (train, val)]).astype(np.int64)
    training = MilTrainingSettings(
        epochs=settings.baseline_epochs,
        min_epochs=0,
        patience=settings.baseline_patience,
        learning_rate=settings.baseline_learning_rate or default_learning_rate(is_pretrained=False),
        weight_decay=WEIGHT_DECAY,
    )
    train_bags, val_bags = np.split(np.arange(len(targets)), [len(train.slides)])
    batch = min(settings.baseline_batch, len(train_bags))

    def draw_epoch(bags: Indices, rng: np.random.Generator) -> Indices:
        steps = max(_MIN_STEPS_PER_EPOCH, ceil(len(bags) / batch))
        return np.array([rng.choice(bags, batch, replace=False) for _ in range(steps)])

    def make_model(_: Indices) -> SurvivalMil:
        return NETWORKS[name].for_patients(source.run.encoder["width"], train.targets, horizon_bin)

    # Without a validation event, the loss would favour any model that predicts none.
    parts = [(train_bags, val_bags if val.events.any() else val_bags[:0])]
    with device.selected():
        bags = SampledBagLoader(source, [*train.slides, *val.slides], targets, device, settings.baseline_bag, seed)
        (fold,) = make_folds(bags, parts, make_model, draw_epoch, training, seed)
        trainer = MilTrainer(bags, training, stack_size=1, padded_length=settings.baseline_bag)
        try:
            trainer.train([fold], checkpoints)
        except DivergedError as error:
            raise InputError(DIVERGED) from error
        fold.model.calibrate(trainer.outputs(fold.model, train_bags)[0].double().cpu(), train.targets, horizon_bin)
    return fold.model


@dataclass(frozen=True)
class AttentionPredictions:
    """What one model predicts for some patients, from all their tiles."""

    values: Floats
    """[patients, 2] the risk and the survival."""
    attention: dict[str, AttentionScores]
    """By slide id."""

    @classmethod
    def of(cls, model: SurvivalMil, source: BagSource, patients: Sequence[Sequence[str]]) -> Self:
        values, attention = np.empty((len(patients), 2)), dict[str, AttentionScores]()
        for row, slides in enumerate(patients):
            own, scores = model.predict_bag(torch.from_numpy(source.joined_features(slides)).to(model.scale.device))
            values[row] = own.cpu().numpy()
            parts = scores.cpu().split(list(map(source.count, slides)))
            attention |= {slide: part.numpy() for slide, part in zip(slides, parts, strict=True)}
        if not np.isfinite(values).all():
            raise InputError(DIVERGED)
        return cls(values, attention)


@dataclass(frozen=True)
class TestedModel:
    """The model of one split, with its test patients."""

    model: SurvivalMil
    val_c_index: float
    patients: PatientSlides
    in_days: Outcomes
    predictions: AttentionPredictions


def write_attention_models(
    draft: Draft, name: str, source: BagSource, patients: PatientSlides, by_fold: dict[int, TestedModel]
) -> None:
    """Writes the files that `FoldModels` reads. A slide's `predicted` is the risk of its patient."""
    rows, attention = [], defaultdict[str, dict[int, AttentionScores]](dict)
    for fold, tested in by_fold.items():
        tested.model.save(draft.file(f"{name}/{model_file(fold)}"))
        for row, (patient, slides) in enumerate(zip(tested.patients.ids, tested.patients.slides, strict=True)):
            outcome = f"{'event' if tested.in_days.events[row] else 'censored'} on day {tested.in_days.times[row]:.0f}"
            rows += [(slide, patient, fold, "test", outcome, tested.predictions.values[row, 0]) for slide in slides]
        for slide, scores in tested.predictions.attention.items():
            attention[slide][fold] = scores
    for slide, scores_by_fold in attention.items():
        write_attention(draft.file(f"{name}/{attention_file(slide)}"), source, slide, scores_by_fold)
    columns = ["slide_id", "patient_id", "fold", "part", "label", "predicted"]
    draft.table(f"{name}/predictions.csv", pd.DataFrame(rows, columns=columns))
    members = pd.DataFrame([(each.slide_id, each.patient_id) for each in patients.members], columns=columns[:2])
    draft.table(f"{name}/slides.csv", slide_table(members, source))
    ranking = sorted(by_fold, key=lambda fold: -np.nan_to_num(by_fold[fold].val_c_index))
    draft.facts.setdefault("attention_models", {})[name] = ranking
