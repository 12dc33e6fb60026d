"""The baselines of Zhu et al. (2022) that learn from the tiles' pixels: DeepSurv and NN-Surv."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from ...core.arrays import BoolArray, Floats, Indices
from ...core.devices import Device
from ...core.errors import InputError, SlideError
from ...runs.feed import TileAppearance, TileFeed
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...stream.batches import Batch
from ...training.early_stopping import EarlyStopping
from ...training.loop import DivergedError, StepInputs
from ..common.supervised import (
    TileNetwork,
    default_learning_rate,
    fit,
    input_size,
    tile_network,
    tile_outputs,
)
from .networks import DiscreteHazards, ProportionalHazards, SurvivalTargets
from .settings import NeuralSettings

DIVERGED = "its training diverged; lower --baseline-learning-rate"


@dataclass(frozen=True)
class LabelledPatients:
    slides: list[list[str]]
    bins: Indices
    """The bin of each patient's event or censoring."""
    events: BoolArray

    @property
    def targets(self) -> SurvivalTargets:
        bins, events = torch.tensor(self.bins, dtype=torch.int64), torch.tensor(self.events, dtype=torch.bool)
        return SurvivalTargets(bins, events, torch.ones(len(bins)))


@dataclass(frozen=True)
class NeuralFold:
    """All that a neural baseline gets in one split."""

    pixels: RunPixels
    train: LabelledPatients
    val: LabelledPatients
    test: list[list[str]]
    """The slides of each test patient. Their outcomes are not included."""
    horizon_bin: int
    settings: NeuralSettings
    device: Device
    seed: int


def neural_scores(name: str, fold: NeuralFold) -> tuple[Floats, Floats]:
    """Trains one baseline. Returns each test patient's risk and their probability of no event up to the horizon."""
    train, val, settings = fold.train.targets, fold.val.targets, fold.settings
    head = ProportionalHazards() if name == "deepsurv-tiles" else DiscreteHazards(train, fold.horizon_bin)
    torch.manual_seed(fold.seed)
    learner = _TileLearner(fold, head.initial_outputs)

    def validation_loss() -> float:
        # Without a validation event, the loss would favour any model that predicts none.
        return float(head.loss(learner.val_outputs(), *val)) if val.events.any() else 0.0

    stopping = EarlyStopping(settings.baseline_epochs, settings.baseline_patience)
    rate = settings.baseline_learning_rate or default_learning_rate(settings.is_pretrained)
    on_device = SurvivalTargets(*(column.to(fold.device.memory) for column in train))
    try:
        fit(learner.network, head.loss, lambda: learner.epoch(on_device), validation_loss, rate, stopping, fold.device)
        outputs = learner.test_outputs().double()
    except DivergedError:
        outputs = torch.tensor(torch.nan)
    if not outputs.isfinite().all():
        raise InputError(DIVERGED)
    if isinstance(head, DiscreteHazards):
        survival = head.curves(outputs)[:, fold.horizon_bin - 1]
    else:
        survival = head.survival(outputs, fold.horizon_bin, learner.train_outputs().double(), train)
    return head.risk(outputs).numpy(), survival.numpy()


def baseline_network(
    run: Run, settings: NeuralSettings, initial_outputs: torch.Tensor
) -> tuple[TileNetwork, TileAppearance]:
    arch, weights = settings.baseline_arch, settings.baseline_weights
    appearance = TileAppearance.of(run, settings.baseline_size or input_size(arch, run))
    return tile_network(arch, appearance.size, initial_outputs, settings.is_pretrained, weights), appearance


class _PatientTiles:
    """Streams the tiles of some patients."""

    def __init__(self, fold: NeuralFold, patients: list[list[str]], appearance: TileAppearance) -> None:
        slide_ids = dict.fromkeys(slide for slides in patients for slide in slides)
        self.feed = TileFeed(fold.pixels, slide_ids, appearance, fold.device)
        self.slide_counts = torch.tensor([len(slides) for slides in patients], dtype=torch.int64)
        self.patient_of_slide = torch.arange(len(patients)).repeat_interleave(self.slide_counts)


class _TileLearner:
    """End-to-end learning. Each tile has its patient's outcome, and a patient's output is the mean over their tiles.

    Validation uses a fixed sample of each slide's tiles, and testing uses all tiles.
    """

    def __init__(self, fold: NeuralFold, initial_outputs: torch.Tensor) -> None:
        self._tiles_per_slide, self._device = fold.settings.baseline_tiles, fold.device
        self.network, appearance = baseline_network(fold.pixels.run, fold.settings, initial_outputs)
        self._train = _PatientTiles(fold, fold.train.slides, appearance)
        self._val = _PatientTiles(fold, fold.val.slides, appearance)
        self._test = _PatientTiles(fold, fold.test, appearance)
        self._epochs = self._train.feed.epochs(self._tiles_per_slide, fold.settings.baseline_batch, fold.seed)
        self._val_sample = self._val.feed.sample(self._tiles_per_slide) if fold.val.slides else ()

    def epoch(self, targets: SurvivalTargets) -> Iterator[StepInputs]:
        # Slides are drawn equally often, so these weights make every patient count equally.
        targets = targets._replace(weights=1 / self._train.slide_counts.to(self._device.memory))
        for batch in self._epochs:
            yield batch.images, *targets.take(self._device.upload(self._train.patient_of_slide[batch.slide]))

    def train_outputs(self) -> torch.Tensor:
        return self._patient_means(self._train, self._train.feed.sample(self._tiles_per_slide))

    def val_outputs(self) -> torch.Tensor:
        return self._patient_means(self._val, self._val_sample)

    def test_outputs(self) -> torch.Tensor:
        return self._patient_means(self._test, self._test.feed.every())

    def _patient_means(self, tiles: _PatientTiles, batches: Iterable[Batch]) -> torch.Tensor:
        outputs = tile_outputs(self.network, batches, self._device)
        if tiles.feed.faults:
            slide_id, reason = next(iter(tiles.feed.faults.items()))
            raise SlideError(f"{slide_id}: {reason}")
        patients, count = tiles.patient_of_slide[outputs.slide], len(tiles.slide_counts)
        totals = torch.zeros(count, outputs.values.shape[1], dtype=torch.float64)
        return totals.index_add(0, patients, outputs.values.double()) / patients.bincount(minlength=count)[:, None]
