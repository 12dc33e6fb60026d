"""Supervised training, as the tumour filter and the survival baselines share it."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from ...core.arrays import Indices
from ...core.devices import Device
from ...core.errors import InputError, SlideError
from ...encoders.from_timm import create_timm
from ...encoders.weights import explain_load_errors
from ...runs.run import Run
from ...stream.batches import Batch
from ...training.backbones import create_backbone
from ...training.early_stopping import EarlyStopping, train_until_stopped
from ...training.loop import StepInputs
from ...training.ranks import Ranks
from ...training.settings import LoopSettings
from ...training.stepper import Stepper, adam, best_precision
from .networks import Loss, TileNetwork, WithLoss

_WEIGHT_DECAY = 1e-4
_RATE, _FINE_TUNING_RATE = 1e-3, 1e-4


@dataclass(frozen=True)
class TileOutputs:
    slide: Indices
    coords: Indices
    values: torch.Tensor
    """[N, outputs] on the CPU."""


def input_size(arch: str, run: Run) -> int:
    """The run's, unless the model takes only its own."""
    import timm

    config = timm.get_pretrained_cfg(arch) if "." not in arch or arch in timm.list_pretrained() else None
    return config.input_size[-1] if config and config.fixed_input_size else run.info["settings"]["size"]


def tile_network(
    arch: str, size: int, start: torch.Tensor, pretrained: bool = False, weights: Path | None = None
) -> TileNetwork:
    if weights and not weights.exists():
        raise InputError(f"there is no weights file {weights}; check the path")
    backbone, width = create_backbone(arch, size)
    if pretrained or weights:
        with explain_load_errors(arch, is_local=bool(weights)):
            backbone.load_state_dict(create_timm(arch, weights, pretrained=True, size=size).state_dict())
    config = getattr(backbone, "pretrained_cfg", {})
    return TileNetwork(backbone, width, start, config.get("mean", (0.5,) * 3), config.get("std", (0.25,) * 3))


def default_learning_rate(is_pretrained: bool) -> float:
    return _FINE_TUNING_RATE if is_pretrained else _RATE


def fit(
    network: nn.Module,
    loss: Loss,
    epoch: Callable[[], Iterable[StepInputs]],
    validation_loss: Callable[[], float],
    rate: float,
    stopping: EarlyStopping,
    device: Device,
) -> None:
    """Leaves the network on the device, with its best weights."""
    with torch.cuda.device(device.memory) if device.is_cuda else nullcontext():
        stepper = Stepper(WithLoss(network, loss), adam(_WEIGHT_DECAY), Ranks(0, 1, device), LoopSettings())
        train_until_stopped(stepper, epoch, validation_loss, rate, stopping)


def on_device(values: torch.Tensor, device: Device) -> torch.Tensor:
    """Without waiting for the steps that are queued."""
    return values.pin_memory().to(device.memory, non_blocking=True) if device.is_cuda else values


@torch.no_grad()
def tile_outputs(network: nn.Module, batches: Iterable[Batch], device: Device) -> TileOutputs:
    with torch.autocast("cuda", getattr(torch, best_precision(device.memory))) if device.is_cuda else nullcontext():
        parts = [(batch.slide, batch.coords, network(batch.images)) for batch in batches]
    if not parts:
        raise SlideError("no slide's tiles can be read; check their storage")
    slide, coords, values = map(torch.cat, zip(*parts, strict=True))
    return TileOutputs(slide.numpy(), coords.numpy(), values.cpu())
