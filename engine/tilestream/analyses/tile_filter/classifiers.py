"""The two kinds of filter: logistic regression on a run's features, and a timm model that is fine-tuned on pixels."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any, Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch.nn import functional

from ...cohorts.stratify import stratify_groups
from ...core.arrays import BoolArray, Floats, Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...core.prefetch import prefetch
from ...core.tensor_files import Tensors
from ...core.threads import core_count
from ...runs.feed import TileAppearance, TileFeed
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...runs.signature import Signature, require_same_features, signature
from ...training.backbones import channels_last
from ...training.early_stopping import EarlyStopping
from ...training.loop import StepInputs
from ..common.supervised import clamped_std, default_learning_rate, fit, input_size, tile_network, tile_outputs
from .settings import TuningSettings

_MAX_LINEAR_TILES = 50_000
_LINEAR_PENALTY, _CALIBRATION_PENALTY = 0.01, 1e-3
# This many values still fit into a core's cache after they are converted to float32.
_VALUES_PER_CHUNK = 1 << 17
_MAX_TUNING_TILES_PER_CLASS = 2000
_VALIDATION_FRACTION = 0.15
# The tiles of each of two runs may differ by 5% from the size that was asked for.
_TILE_SIZE_TOLERANCE = 0.11
# In the search for the nearest tile, this distance separates the tiles of different slides.
_SLIDE_DISTANCE = 1e10
_HAS_TUMOUR, _HAS_NORMAL = 1, 2


class ClassifierFacts(TypedDict, total=False):
    """What model.safetensors stores about a classifier, beside its tensors."""

    arch: str | None
    # A linear classifier has this key.
    signature: Signature
    # A fine-tuned classifier has these keys.
    look: dict[str, Any]
    microns: float
    validation_losses: list[float]
    epoch: int
    calibration: tuple[float, float]


@dataclass(frozen=True)
class SlideLogits:
    slide_id: str
    coords: Indices
    logits: NDArray[np.float32]
    """The log odds that each tile is tumour."""
    failure: str = ""


@dataclass(frozen=True)
class TrainingSample:
    rows: dict[str, Indices]
    """The chosen rows of each slide. The two arrays follow this order."""
    is_tumour: BoolArray
    weights: Floats
    """They sum to 1. They give every patient the same weight, and are then scaled to balance the two classes."""

    @classmethod
    def draw(cls, labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], limit: int, seed: int) -> Self:
        """Draws up to `limit` tiles of each class from each slide, so that a small tumour is well represented."""
        rng, rows = np.random.default_rng(seed), {}
        for slide, is_tumour in labels.items():
            of_classes = [rng.permutation(np.flatnonzero(mask))[:limit] for mask in (is_tumour, ~is_tumour)]
            rows[slide] = np.sort(np.concatenate(of_classes))
        is_tumour = np.concatenate([labels[slide][chosen] for slide, chosen in rows.items()])
        slide_counts = Counter(patient_of[slide] for slide in rows)
        slide_weights = [1 / len(chosen) / slide_counts[patient_of[slide]] for slide, chosen in rows.items()]
        weights = np.repeat(slide_weights, [len(chosen) for chosen in rows.values()])
        weights /= np.bincount(is_tumour, weights)[is_tumour.astype(int)]
        return cls(rows, is_tumour, weights / weights.sum())


@dataclass(frozen=True)
class LinearClassifier:
    tensors: Tensors
    facts: ClassifierFacts

    @classmethod
    def fit(cls, run: Run, labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], seed: int) -> Self:
        groups = sum(len(np.unique(is_tumour)) for is_tumour in labels.values())
        sample, parts = TrainingSample.draw(labels, patient_of, max(1, _MAX_LINEAR_TILES // groups), seed), []
        for slide, rows in sample.rows.items():
            parts.append(torch.from_numpy(run.features(slide, rows)))
            if not parts[-1].isfinite().all():
                raise InputError(f"{slide} has features that are not finite; embed it again")
        features = torch.cat(parts).float()
        std, mean = torch.std_mean(features, dim=0)
        std = clamped_std(std)
        standardised = features.sub_(mean).div_(std).numpy()
        slopes, intercept = _logistic_regression(standardised, sample.is_tumour, sample.weights, _LINEAR_PENALTY, 1e-3)
        weight = torch.from_numpy(slopes).float() / std
        bias = intercept - weight.double() @ mean.double()
        return cls({"weight": weight, "bias": bias.float()}, {"arch": None, "signature": signature(run)})

    def logits(self, pixels: RunPixels, slides: list[str], device: Device) -> Iterator[SlideLogits]:
        """Always works on the CPU, because reading the features takes longer than multiplying them."""
        run, weight = pixels.run, self.tensors["weight"]
        require_same_features(self.facts["signature"], run)

        def score(_: int, slide: str) -> SlideLogits:
            chunks = torch.from_numpy(run.features(slide)).split(max(1, _VALUES_PER_CHUNK // len(weight)))
            logits = (torch.cat([chunk.float() @ weight for chunk in chunks]) + self.tensors["bias"]).numpy()
            failure = "" if np.isfinite(logits).all() else "its features are not finite; embed it again"
            return SlideLogits(slide, run.coords(slide), logits, failure)

        with closing(prefetch(score, slides, min(8, core_count()))) as scored:
            yield from scored


def _logistic_regression(
    inputs: NDArray[np.floating], labels: NDArray[Any], weights: Floats, penalty: float, tolerance: float = 1e-4
) -> tuple[Floats, float]:
    """Returns the coefficients and the intercept. The ridge penalty applies to the weighted mean of the loss."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=1 / penalty, max_iter=1000, tol=tolerance).fit(inputs, labels, weights / weights.sum())
    return model.coef_[0], float(model.intercept_[0])


@dataclass(frozen=True)
class FineTunedClassifier:
    tensors: Tensors
    facts: ClassifierFacts

    @classmethod
    def fit(
        cls,
        pixels: RunPixels,
        labels: Mapping[str, BoolArray],
        patient_of: Mapping[str, str],
        settings: TuningSettings,
        device: Device,
        seed: int,
    ) -> Self:
        """Some of the labelled patients are used only to decide when to stop."""
        assert settings.arch
        appearance = TileAppearance.of(pixels.run, settings.size or input_size(settings.arch, pixels.run))

        def tiles_of(chosen: Mapping[str, BoolArray], limit: int) -> _LabelledFeed:
            return _LabelledFeed(pixels, TrainingSample.draw(chosen, patient_of, limit, seed), appearance, device)

        train_labels, val_labels = _split_for_validation(labels, patient_of, seed)
        train = tiles_of(train_labels, _MAX_TUNING_TILES_PER_CLASS)
        val = tiles_of(val_labels, _MAX_TUNING_TILES_PER_CLASS) if val_labels else None
        torch.manual_seed(seed)
        is_pretrained = not settings.from_scratch
        network = tile_network(settings.arch, appearance.size, torch.zeros(1), is_pretrained, settings.weights)
        train_batches = train.feed.epochs(settings.tiles, settings.batch, seed)
        val_batches = val.feed.sample(settings.tiles) if val else ()

        def epoch() -> Iterator[StepInputs]:
            for batch in train_batches:
                yield batch.images, device.upload(train.targets(batch.slide.numpy(), batch.coords.numpy()))

        def validation_loss() -> float:
            if not val:
                return 0.0
            outputs = tile_outputs(network, val_batches, device)
            return float(_loss(outputs.values, val.targets(outputs.slide, outputs.coords)))

        rate = settings.learning_rate or default_learning_rate(is_pretrained)
        stopping = EarlyStopping(settings.epochs, settings.patience)
        fit(network, _loss, epoch, validation_loss, rate, stopping, device)
        facts: ClassifierFacts = {
            "arch": settings.arch,
            "look": asdict(appearance),
            "microns": _tile_microns(pixels.run),
            "validation_losses": stopping.losses if val else [],
            "epoch": stopping.best_epoch,
            "calibration": _platt_scaling(network, tiles_of(labels, ceil(settings.tiles / 2)), device),
        }
        return cls({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, facts)

    def logits(self, pixels: RunPixels, slides: list[str], device: Device) -> Iterator[SlideLogits]:
        assert self.facts["arch"]
        trained_on, microns = self.facts["microns"], _tile_microns(pixels.run)
        if abs(microns / trained_on - 1) > _TILE_SIZE_TOLERANCE:
            raise InputError(
                f"{pixels.run.path} has tiles of {microns:.4g} µm, and the filter's are {trained_on:.4g} µm; "
                "tile the slides at the filter's size"
            )
        appearance = TileAppearance(**self.facts["look"])
        network = tile_network(self.facts["arch"], appearance.size, torch.zeros(1))
        network.load_state_dict(self.tensors)
        failures = pixels.faults(slides)
        if len(failures) == len(slides):
            raise InputError(failures[slides[0]])
        feed = TileFeed(pixels, dict.fromkeys(slide for slide in slides if slide not in failures), appearance, device)
        outputs = tile_outputs(channels_last(network.to(device.memory)).eval(), feed.every(), device)
        failures |= feed.faults
        slope, offset = self.facts.get("calibration", (1.0, 0.0))  # Filters of version 0.3.0 are not calibrated.
        order = np.argsort(outputs.slide, kind="stable")
        ends = np.bincount(outputs.slide, minlength=len(feed.slides)).cumsum()
        rows_of = dict(zip(feed.slides, np.split(order, ends[:-1]), strict=True))
        for slide in slides:
            rows = rows_of.get(slide, order[:0])
            logits = outputs.values.numpy()[rows, 0] * slope + offset
            if not np.isfinite(logits).all():
                failures.setdefault(slide, "its scores are not finite; lower --learning-rate")
            yield SlideLogits(slide, outputs.coords[rows], logits, failures.get(slide, ""))


class _LabelledFeed:
    """Streams the tiles of a sample, and looks up the label and weight of each tile that arrives."""

    def __init__(self, pixels: RunPixels, sample: TrainingSample, appearance: TileAppearance, device: Device) -> None:
        coords = {slide: pixels.run.coords(slide)[rows] for slide, rows in sample.rows.items()}
        self.feed = TileFeed(pixels, coords, appearance, device)
        self.tile_counts = np.array([len(each) for each in coords.values()])
        slides = np.arange(len(coords)).repeat(self.tile_counts)
        # A streamed tile's position is rounded to the level that it was read from, so the nearest one is looked up.
        self._positions = KDTree(np.column_stack([slides * _SLIDE_DISTANCE, np.concatenate(list(coords.values()))]))
        # The sampler draws all slides equally often, however many tiles they have. This corrects for that.
        weights = sample.weights * self.tile_counts[slides] * len(coords)
        self._targets = torch.from_numpy(np.column_stack([sample.is_tumour, weights])).float()

    def targets(self, slides: Indices, coords: Indices) -> torch.Tensor:
        """[N, 2] the label and the weight of each tile."""
        return self._targets[self._positions.query(np.column_stack([slides * _SLIDE_DISTANCE, coords]))[1]]


def _platt_scaling(network: torch.nn.Module, tiles: _LabelledFeed, device: Device) -> tuple[float, float]:
    """The slope and offset that put the boundary between the classes at a score of 0.5.

    After brief training, the batch norm statistics lag behind the weights, which shifts every logit.
    """
    outputs = tile_outputs(network.eval(), tiles.feed.every(), device)
    logits = outputs.values.double().numpy()
    if not np.isfinite(logits).all():
        raise InputError("the fine-tuned model's scores are not finite; lower --learning-rate")
    labels, weights = tiles.targets(outputs.slide, outputs.coords).double().numpy().T
    # Every tile is scored once here, so the correction for the sampler is undone.
    weights = weights / tiles.tile_counts[outputs.slide]
    mean, std = logits.mean(), logits.std() or 1.0
    (slope,), intercept = _logistic_regression((logits - mean) / std, labels, weights, _CALIBRATION_PENALTY)
    return float(slope / std), float(intercept - slope / std * mean)


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(logits[:, 0], targets[:, 0], targets[:, 1])


def _split_for_validation(
    labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], seed: int
) -> tuple[dict[str, BoolArray], dict[str, BoolArray]]:
    """Splits by patient. Nothing is used for validation unless both parts can have both classes."""
    patients = np.unique([patient_of[slide] for slide in labels], return_inverse=True)[1]
    classes = np.zeros(patients.max() + 1, np.int64)
    for patient, is_tumour in zip(patients, labels.values(), strict=True):
        classes[patient] |= (_HAS_TUMOUR if is_tumour.any() else 0) | (0 if is_tumour.all() else _HAS_NORMAL)
    fractions = [1 - _VALIDATION_FRACTION, _VALIDATION_FRACTION]
    is_val = stratify_groups(np.arange(len(classes)), classes, fractions, np.random.default_rng(seed)) == 1
    if any(np.bitwise_or.reduce(classes[part]) != _HAS_TUMOUR | _HAS_NORMAL for part in (is_val, ~is_val)):
        return dict(labels), {}
    val = {slide: labels[slide] for slide, patient in zip(labels, patients, strict=True) if is_val[patient]}
    return {slide: labels[slide] for slide in labels if slide not in val}, val


def _tile_microns(run: Run) -> float:
    done = (record for record in run.each_record() if record["status"] == "done")
    sides = [each["tile_side"] * each["slide_mpp"] for each in done if each["slide_id"] not in run.to_leave_out()]
    return float(np.median(sides))
