"""The neural baselines of Zhu et al. (2022): DeepSurv and NN-Surv, each on tiles and on bags of embeddings.

Times are bin numbers from 1. A patient who is censored in a bin has survived it, as in a Kaplan-Meier curve.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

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
    BagNetwork,
    TileNetwork,
    default_learning_rate,
    fit,
    input_size,
    tile_network,
    tile_outputs,
)
from .settings import NeuralSettings

# A bin has few events, so its own output is scaled down and learns more slowly than the output that all bins share.
_BIN_OUTPUT_SCALE = 0.1
_BAGS_ON_DEVICE = 4
_MIN_STEPS_PER_EPOCH = 8
_TILES_FOR_STANDARDISING = 1 << 15


class SurvivalTargets(NamedTuple):
    """Each tensor has one entry for each patient or tile."""

    bins: torch.Tensor
    events: torch.Tensor
    weights: torch.Tensor

    def take(self, rows: torch.Tensor) -> "SurvivalTargets":
        return SurvivalTargets(self.bins[rows], self.events[rows], self.weights[rows])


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
    method, _, source = name.partition("-")
    train, val, settings = fold.train.targets, fold.val.targets, fold.settings
    head = ProportionalHazards() if method == "deepsurv" else DiscreteHazards(train, fold.horizon_bin)
    torch.manual_seed(fold.seed)
    learner = _TileLearner(fold, head.initial_outputs) if source == "tiles" else _BagLearner(fold, head.initial_outputs)

    def validation_loss() -> float:
        # Without a validation event, the loss would favour any model that predicts none.
        return float(head.loss(learner.val_outputs(), *val)) if val.events.any() else 0.0

    stopping = EarlyStopping(settings.baseline_epochs, settings.baseline_patience)
    rate = settings.baseline_learning_rate or default_learning_rate(source == "tiles" and settings.is_pretrained)
    on_device = SurvivalTargets(*(column.to(fold.device.memory) for column in train))
    try:
        fit(learner.network, head.loss, lambda: learner.epoch(on_device), validation_loss, rate, stopping, fold.device)
        outputs = learner.test_outputs().double()
    except DivergedError:
        outputs = torch.tensor(torch.nan)
    if not outputs.isfinite().all():
        raise InputError("its training diverged; lower --baseline-learning-rate")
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


class ProportionalHazards:
    """DeepSurv (Katzman et al. 2018): one output, trained on Cox's partial likelihood with Efron's ties."""

    initial_outputs = torch.zeros(1)

    def loss(self, outputs: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        """The mean over the events, or 0 if there is none. `columns` are those of `SurvivalTargets`."""
        targets = SurvivalTargets(*columns)
        weights = targets.weights * targets.events
        return (weights * (_log_risk_set(outputs, targets) - outputs[:, 0])).sum() / weights.sum().clamp(min=1e-9)

    def risk(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs[:, 0]

    def survival(
        self, outputs: torch.Tensor, horizon: int, train_outputs: torch.Tensor, train: SurvivalTargets
    ) -> torch.Tensor:
        """The baseline hazard is estimated from the training patients."""
        is_counted = train.events & (train.bins <= horizon)
        log_hazard = (train.weights.log() - _log_risk_set(train_outputs, train))[is_counted].logsumexp(0)
        return (-(log_hazard + outputs[:, 0]).exp()).exp()


def _log_risk_set(outputs: torch.Tensor, targets: SurvivalTargets) -> torch.Tensor:
    """The log of Efron's denominator for each row. The j-th of d tied events sees j / d of each of them removed."""
    tied = (targets.bins == targets.bins[:, None]) & targets.events
    removed = tied.tril(-1).sum(1, keepdim=True) / tied.sum(1, keepdim=True).clamp(min=1).to(outputs)
    weights = ((targets.bins >= targets.bins[:, None]).to(outputs) - tied * removed) * targets.weights
    return (outputs[:, 0] + weights.log()).logsumexp(1)


class DiscreteHazards:
    """NN-Surv (Gensheimer and Narasimhan 2019): the log odds of an event in each bin, given none before it.

    Each log odds is the sum of the first output, which all bins share, and an output for that bin.
    """

    def __init__(self, train: SurvivalTargets, horizon: int) -> None:
        at_risk, events = _by_bin(train, max(horizon, int(train.bins.max())))
        # Smoothing towards the overall hazard keeps the log odds finite in bins without events or patients.
        overall = (events.sum() + 0.5) / (at_risk.sum() + 1)
        hazards = (events.sum(0) + overall) / (at_risk.sum(0) + 1)
        self.initial_outputs = functional.pad(hazards.logit() / _BIN_OUTPUT_SCALE, (1, 0))

    def loss(self, outputs: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        targets, logits = SurvivalTargets(*columns), _log_odds(outputs)
        at_risk, events = _by_bin(targets, logits.shape[1])
        losses = functional.binary_cross_entropy_with_logits(logits, events.to(logits), reduction="none")
        return (targets.weights[:, None] * losses * at_risk).sum() / targets.weights.sum()

    def risk(self, outputs: torch.Tensor) -> torch.Tensor:
        """Minus the expected number of bins without an event."""
        return -self.curves(outputs).sum(1)

    def curves(self, outputs: torch.Tensor) -> torch.Tensor:
        """[N, bins] the probability of no event up to the end of each bin."""
        return functional.logsigmoid(-_log_odds(outputs)).cumsum(1).exp()


def _log_odds(outputs: torch.Tensor) -> torch.Tensor:
    return outputs[:, :1] + _BIN_OUTPUT_SCALE * outputs[:, 1:]


def _by_bin(targets: SurvivalTargets, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[N, count] whether each row is at risk in each bin, and whether its event is in that bin."""
    bins, last_bin = torch.arange(1, count + 1, device=targets.bins.device), targets.bins[:, None]
    return bins <= last_bin, (bins == last_bin) & targets.events[:, None]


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


class _BagLearner:
    """Multiple-instance learning, with attention over the embeddings of all of a patient's slides.

    Training and validation keep a sample of each patient's tiles on the device, and testing uses all tiles.
    """

    def __init__(self, fold: NeuralFold, initial_outputs: torch.Tensor) -> None:
        self._fold, self._device = fold, fold.device.memory
        rng, limit = np.random.default_rng(fold.seed), _BAGS_ON_DEVICE * fold.settings.baseline_bag

        def sampled_bag(slides: list[str]) -> torch.Tensor:
            bag = self._bag(slides)
            return bag[rng.choice(len(bag), limit, replace=False)] if len(bag) > limit else bag

        bags = [sampled_bag(slides) for slides in fold.train.slides]
        self._sizes, self._rows = [len(bag) for bag in bags], torch.cat(bags).to(self._device)
        self._val = [sampled_bag(slides).to(self._device) for slides in fold.val.slides]
        self.network = BagNetwork(self._rows[:: 1 + len(self._rows) // _TILES_FOR_STANDARDISING], initial_outputs)

    def epoch(self, targets: SurvivalTargets) -> Iterator[StepInputs]:
        """Tiles are drawn with replacement, so that every step has the same shape."""
        settings, count, sizes = self._fold.settings, len(self._sizes), torch.tensor(self._sizes, device=self._device)
        batch, starts = min(settings.baseline_batch, count), sizes.cumsum(0) - sizes
        shape = batch, min(settings.baseline_bag, max(self._sizes))
        for _ in range(max(_MIN_STEPS_PER_EPOCH, ceil(count / batch))):
            patients = torch.randperm(count, device=self._device)[:batch]
            tiles = torch.randint(1 << 62, shape, device=self._device) % sizes[patients, None]
            yield self._rows[starts[patients, None] + tiles], *targets.take(patients)

    def train_outputs(self) -> torch.Tensor:
        return self._outputs(self._rows.split(self._sizes))

    def val_outputs(self) -> torch.Tensor:
        return self._outputs(self._val)

    def test_outputs(self) -> torch.Tensor:
        return self._outputs(self._bag(slides).to(self._device) for slides in self._fold.test)

    @torch.no_grad()
    def _outputs(self, bags: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([self.network(bag[None]) for bag in bags]).cpu()

    def _bag(self, slides: list[str]) -> torch.Tensor:
        bag = torch.cat([torch.from_numpy(self._fold.pixels.run.features(slide)) for slide in slides])
        if not bag.isfinite().all():
            raise InputError(f"{', '.join(slides)} has features that are not finite; embed it again")
        return bag
