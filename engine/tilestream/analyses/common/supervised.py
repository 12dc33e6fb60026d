"""Networks that learn from labels, and their training. The tumour filter and the survival baselines use them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ...core.arrays import Indices
from ...core.devices import Device
from ...core.errors import InputError, SlideError
from ...core.settings import StrPath
from ...encoders.from_timm import create_timm
from ...encoders.weights import explain_load_errors
from ...runs.run import Run
from ...stream.batches import Batch
from ...training.backbones import create_backbone
from ...training.early_stopping import EarlyStopping, train_until_stopped
from ...training.loop import StepInputs
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam

LossFunction = Callable[..., torch.Tensor]
"""It takes the network's outputs, and then the targets."""

WEIGHT_DECAY = 1e-4
_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 1e-3, 1e-4
_COLOUR_JITTER = 0.1


class TileNetwork(nn.Module):
    """Takes uint8 tiles [N, H, W, 3]. In training it rotates, flips and colour-jitters each tile at random."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        backbone: nn.Module,
        width: int,
        initial_outputs: torch.Tensor,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, _output_layer(width, initial_outputs)
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = _augmented(images) if self.training else images
        return _in_float32(self.head, self.backbone(((pixels - self.mean) / self.std).permute(0, 3, 1, 2)))


def clamped_std(std: torch.Tensor) -> torch.Tensor:
    """Raises small deviations, so that a feature which hardly varied in training cannot dominate when it does vary."""
    return std.clamp(min=max(float(std.mean()) / 10, 1e-6))


def _output_layer(width: int, initial_outputs: torch.Tensor) -> nn.Linear:
    """It starts with zero weights, so that training does not first have to undo random outputs."""
    layer = nn.Linear(width, len(initial_outputs))
    layer.load_state_dict({"weight": torch.zeros(len(initial_outputs), width), "bias": initial_outputs})
    return layer


def _in_float32(layer: nn.Module, values: torch.Tensor) -> torch.Tensor:
    """In half precision, many scores would be tied."""
    with torch.autocast(values.device.type, enabled=False):
        return layer(values.float())


def _augmented(images: torch.Tensor) -> torch.Tensor:
    vertical, horizontal, diagonal = torch.rand(3, len(images), 1, 1, 1, device=images.device) < 0.5
    images = torch.where(vertical, images.flip(1), images)
    images = torch.where(horizontal, images.flip(2), images)
    images = torch.where(diagonal, images.transpose(1, 2), images).contiguous()
    return images * (1 + _COLOUR_JITTER * (2 * torch.rand(len(images), 1, 1, 3, device=images.device) - 1))


def input_size(arch: str, run: Run) -> int:
    """The run's tile size, unless the model has a fixed input size."""
    import timm

    config = timm.get_pretrained_cfg(arch) if "." not in arch or arch in timm.list_pretrained() else None
    return config.input_size[-1] if config and config.fixed_input_size else run.info["settings"]["size"]


def tile_network(
    arch: str, size: int, initial_outputs: torch.Tensor, pretrained: bool = False, weights: StrPath | None = None
) -> TileNetwork:
    file = Path(weights) if weights else None
    if file and not file.exists():
        raise InputError(f"there is no weights file {file}; check the path")
    backbone, width = create_backbone(arch, size)
    if pretrained or file:
        with explain_load_errors(arch, is_local=bool(file)):
            backbone.load_state_dict(create_timm(arch, file, pretrained=True, size=size).state_dict())
    config = getattr(backbone, "pretrained_cfg", {})
    mean, std = config.get("mean", (0.5, 0.5, 0.5)), config.get("std", (0.25, 0.25, 0.25))
    return TileNetwork(backbone, width, initial_outputs, mean, std)


def default_learning_rate(is_pretrained: bool) -> float:
    return _FINE_TUNING_LEARNING_RATE if is_pretrained else _LEARNING_RATE


class _NetworkWithLoss(nn.Module):
    """The form in which the training loop takes a model."""

    def __init__(self, network: nn.Module, loss: LossFunction) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, inputs: torch.Tensor, *targets: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.loss(self.network(inputs), *targets)}


def fit(
    network: nn.Module,
    loss: LossFunction,
    epoch: Callable[[], Iterable[StepInputs]],
    validation_loss: Callable[[], float],
    learning_rate: float,
    stopping: EarlyStopping,
    device: Device,
) -> None:
    """Trains the network, and leaves it on the device with the weights of its best epoch."""
    with device.selected():
        stepper = Stepper(_NetworkWithLoss(network, loss), adam(WEIGHT_DECAY), Ranks(0, 1, device), LoopSettings())
        train_until_stopped(stepper, epoch, validation_loss, learning_rate, stopping)


@dataclass(frozen=True)
class TileOutputs:
    slide: Indices
    coords: Indices
    values: torch.Tensor
    """[N, outputs] on the CPU."""


@torch.no_grad()
def tile_outputs(network: nn.Module, batches: Iterable[Batch], device: Device) -> TileOutputs:
    with device.autocast(device.automatic_precision()):
        parts = [(batch.slide, batch.coords, network(batch.images)) for batch in batches]
    if not parts:
        raise SlideError("the tiles of no slide could be read; check that the slide files are available")
    slide, coords, values = map(torch.cat, zip(*parts, strict=True))
    return TileOutputs(slide.numpy(), coords.numpy(), values.cpu())
