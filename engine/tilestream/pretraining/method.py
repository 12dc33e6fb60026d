"""What a pretraining method gives to the job."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import normalize

from ..stream.views import View
from ..training.loop import Schedule, StepInputs
from ..training.ranks import Ranks
from ..training.stepper import Stepper
from .initial_weights import InitialModel, Normalisation
from .settings import PretrainConfig

# This gives rows of zeros a direction, so that they count as equal.
_TINY = 1e-10


class FeatureModel(nn.Module, ABC):
    @abstractmethod
    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Return the backbone's features for uint8 tiles [N, 3, H, W]."""


class Method(ABC):
    metrics: ClassVar[tuple[str, ...]]
    """The scalars of a step that metrics.csv holds. A step also returns `cosine`, which detects a collapse."""
    backbone_prefix: ClassVar[str]
    """The place in `model` of the backbone that becomes the encoder."""
    starts_collapsed: ClassVar[bool] = False
    """Whether an untrained model may give all tiles the same output."""

    model: nn.Module
    encoder: FeatureModel
    views: list[View]

    def __init__(self, config: PretrainConfig, initial: InitialModel, ranks: Ranks) -> None:
        self.config, self.initial, self.ranks = config, initial, ranks

    @abstractmethod
    def stepper(self) -> Stepper: ...

    @abstractmethod
    def schedule(self, steps: int) -> Schedule: ...

    def inputs(self, views: StepInputs, batch_number: int) -> StepInputs:
        """Return the model's inputs. This runs in the thread that reads the batches."""
        return views

    def before_step(self, step: int, steps: int) -> None:  # noqa: B027
        """Set the scheduled values other than the learning rate."""


class Normalise(nn.Module):
    """Converts uint8 tiles [N, 3, H, W] to the input of a backbone."""

    def __init__(self, normalisation: Normalisation | None) -> None:
        super().__init__()
        values = normalisation or {"mean": [0.0] * 3, "std": [1.0] * 3}
        self.mean = nn.Buffer(torch.tensor(values["mean"]).float().view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(values["std"]).float().view(3, 1, 1), persistent=False)
        self._is_needed = normalisation is not None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scaled = (images / 255 - self.mean) / self.std if self._is_needed else images / 255
        return scaled.contiguous(memory_format=torch.channels_last)


def mean_cosine(rows: torch.Tensor) -> torch.Tensor:
    """Return the mean over all pairs of different rows, computed from the length of the sum of their unit vectors."""
    unit = normalize(rows.float() + _TINY)
    return (unit.sum(dim=0).square().sum() - len(rows)) / (len(rows) * (len(rows) - 1))
