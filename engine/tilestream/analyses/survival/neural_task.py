"""What a neural baseline is given in one split."""

from dataclasses import dataclass

import torch

from ...core.arrays import BoolArray, Indices
from ...core.devices import Device
from ...runs.pixels import RunPixels
from .neural_heads import Outcomes
from .settings import NeuralSettings


@dataclass(frozen=True)
class Labelled:
    """One entry a patient."""

    slides: list[list[str]]
    bins: Indices
    """From 1: that of the event or the censoring."""
    events: BoolArray

    @property
    def outcomes(self) -> Outcomes:
        bins, events = torch.tensor(self.bins, dtype=torch.int64), torch.tensor(self.events, dtype=torch.bool)
        return Outcomes(bins, events, torch.ones(len(bins)))


@dataclass(frozen=True)
class Task:
    pixels: RunPixels
    train: Labelled
    val: Labelled
    test: list[list[str]]
    """Each patient's slides, and no outcome."""
    horizon_bin: int
    settings: NeuralSettings
    device: Device
    seed: int
