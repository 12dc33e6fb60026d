"""A filter on pixels: a timm model, fine-tuned on tiles that stream from the slides."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from ...cohorts.stratify import stratify_groups
from ...core.arrays import BoolArray, Indices
from ...core.devices import Device
from ...core.errors import InputError
from ...core.tensor_files import Tensors
from ...runs.feed import TileAppearance, TileFeed
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...training.backbones import channels_last
from ...training.early_stopping import EarlyStopping
from ...training.loop import StepInputs
from ..common.supervised import default_learning_rate, fit, input_size, on_device, tile_network, tile_outputs
from .examples import Examples, Scores
from .settings import TuningSettings

_MOST_OF_A_CLASS = 2000
_VALIDATION_SHARE = 0.15
# Each of two runs may be 5% off what it was asked for.
_SLACK = 0.11
_SLIDES_APART = 1e10
_CALIBRATION_PENALTY = 1e-3


@dataclass(frozen=True)
class Tuned:
    tensors: Tensors
    facts: dict[str, Any]

    @classmethod
    def fitted(
        cls,
        pixels: RunPixels,
        labels: Mapping[str, BoolArray],
        patient_of: Mapping[str, str],
        settings: TuningSettings,
        device: Device,
        seed: int,
    ) -> Self:
        """Some of these patients decide when to stop."""
        assert settings.arch
        look = TileAppearance.of(pixels.run, settings.size or input_size(settings.arch, pixels.run))
        train, val = (
            _Labelled(pixels, Examples.drawn(own, patient_of, _MOST_OF_A_CLASS, seed), look, device) if own else None
            for own in _parted(labels, patient_of, seed)
        )
        assert train
        torch.manual_seed(seed)
        network = tile_network(settings.arch, look.size, torch.zeros(1), not settings.from_scratch, settings.weights)
        epochs, sample = (
            train.feed.epochs(settings.tiles, settings.batch, seed),
            val and val.feed.sample(settings.tiles),
        )

        def epoch() -> Iterator[StepInputs]:
            for batch in epochs:
                targets = train.targets(batch.slide.numpy(), batch.coords.numpy())
                yield batch.images, on_device(targets, device)

        def validation_loss() -> float:
            if not (val and sample):
                return 0.0
            found = tile_outputs(network, sample, device)
            return float(_loss(found.values, val.targets(found.slide, found.coords)))

        rate = settings.learning_rate or default_learning_rate(not settings.from_scratch)
        stopping = EarlyStopping(settings.epochs, settings.patience)
        fit(network, _loss, epoch, validation_loss, rate, stopping, device)
        facts = {"arch": settings.arch, "look": asdict(look), "microns": _tile_microns(pixels.run)}
        facts |= {"validation_losses": stopping.losses if val else [], "epoch": stopping.best_epoch}
        examples = Examples.drawn(labels, patient_of, -(-settings.tiles // 2), seed)
        facts["calibration"] = _calibration(network, _Labelled(pixels, examples, look, device), device)
        return cls({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, facts)

    def scores(self, pixels: RunPixels, slides: list[str], device: Device) -> Iterator[Scores]:
        look, was, now = TileAppearance(**self.facts["look"]), self.facts["microns"], _tile_microns(pixels.run)
        if abs(now / was - 1) > _SLACK:
            raise InputError(f"{pixels.run.path} has tiles of {now:.4g} µm, and the filter's are {was:.4g}; tile alike")
        network = tile_network(self.facts["arch"], look.size, torch.zeros(1))
        network.load_state_dict(self.tensors)
        faults = pixels.faults(slides)
        if len(faults) == len(slides):
            raise InputError(faults[slides[0]])
        feed = TileFeed(pixels, dict.fromkeys(slide for slide in slides if slide not in faults), look, device)
        found = tile_outputs(channels_last(network.to(device.memory)).eval(), feed.every(), device)
        slope, offset = self.facts.get("calibration", (1.0, 0.0))  # filters of version 0.3.0 have none
        order = np.argsort(found.slide, kind="stable")
        rows = dict(
            zip(
                feed.slides,
                np.split(order, np.bincount(found.slide, None, len(feed.slides)).cumsum()[:-1]),
                strict=True,
            )
        )
        for slide in slides:
            own = rows.get(slide, order[:0])
            logits = found.values.numpy()[own, 0] * slope + offset
            odd = "" if np.isfinite(logits).all() else "its scores are not finite; lower --learning-rate"
            yield Scores(slide, found.coords[own], logits, faults.get(slide) or feed.faults.get(slide) or odd)


class _Labelled:
    def __init__(self, pixels: RunPixels, examples: Examples, look: TileAppearance, device: Device) -> None:
        from scipy.spatial import KDTree

        coords = {slide: pixels.run.coords(slide)[rows] for slide, rows in examples.rows.items()}
        self.feed, counts = TileFeed(pixels, coords, look, device), np.array([len(own) for own in coords.values()])
        slides, self.counts = np.arange(len(counts)).repeat(counts), counts
        # A drawn tile's place is rounded to the level that it was read from.
        self._places = KDTree(np.column_stack([slides * _SLIDES_APART, np.concatenate(list(coords.values()))]))
        # Slides are drawn evenly, however many tiles they have.
        weights = examples.weights * counts[slides] * len(counts)
        self._targets = torch.from_numpy(np.column_stack([examples.is_tumour, weights])).float()

    def targets(self, slides: Indices, coords: Indices) -> torch.Tensor:
        """[N, 2] each tile's label and weight."""
        return self._targets[self._places.query(np.column_stack([slides * _SLIDES_APART, coords]))[1]]


def _calibration(network: torch.nn.Module, labelled: _Labelled, device: Device) -> tuple[float, float]:
    """The slope and offset of Platt scaling, which puts the boundary between the classes at a score of 0.5.

    After brief training the batch norm statistics lag behind the weights, which shifts every logit.
    """
    from sklearn.linear_model import LogisticRegression

    found = tile_outputs(network.eval(), labelled.feed.every(), device)
    logits, targets = found.values.double().numpy(), labelled.targets(found.slide, found.coords).double().numpy()
    if not np.isfinite(logits).all():
        raise InputError("the fine-tuned model's scores are not finite; lower --learning-rate")
    # Every example is scored once here, so the correction for drawing slides evenly is undone.
    weights, mean, spread = targets[:, 1] / labelled.counts[found.slide], logits.mean(), logits.std() or 1.0
    model = LogisticRegression(C=1 / _CALIBRATION_PENALTY)
    model.fit((logits - mean) / spread, targets[:, 0], weights / weights.sum())
    slope = float(model.coef_[0, 0] / spread)
    return slope, float(model.intercept_[0] - slope * mean)


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(logits[:, 0], targets[:, 0], targets[:, 1])


def _parted(labels: Mapping[str, BoolArray], patient_of: Mapping[str, str], seed: int) -> list[dict[str, BoolArray]]:
    """For training and for validation. The second is empty unless both can have both classes."""
    patients = np.unique([patient_of[slide] for slide in labels], return_inverse=True)[1]
    classes = np.zeros(patients.max() + 1, np.int64)
    np.bitwise_or.at(classes, patients, [own.any() + 2 * (not own.all()) for own in labels.values()])
    shares = [1 - _VALIDATION_SHARE, _VALIDATION_SHARE]
    parts = stratify_groups(np.arange(len(classes)), classes, shares, np.random.default_rng(seed))
    if any(np.bitwise_or.reduce(classes[parts == part]) != 3 for part in (0, 1)):
        parts[:] = 0
    return [{s: labels[s] for s, own in zip(labels, parts[patients], strict=True) if own == part} for part in (0, 1)]


def _tile_microns(run: Run) -> float:
    return float(
        np.median([each["tile_side"] * each["slide_mpp"] for each in run.each_record() if each["status"] == "done"])
    )
