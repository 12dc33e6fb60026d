"""Networks that learn from labels: on a tile's pixels, or on a bag of embeddings."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from .attention import GatedAttention

Loss = Callable[..., torch.Tensor]
"""Of the outputs and then the targets."""

_TINT = 0.1
_BAG_WIDTH, _ATTENTION_WIDTH, _DROPOUT = 128, 64, 0.25


class TileNetwork(nn.Module):
    """From uint8 [N, H, W, 3]. In training each tile is turned, flipped and tinted at random."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, backbone: nn.Module, width: int, start: torch.Tensor, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, _last_layer(width, start)
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = _augmented(images) if self.training else images
        return _in_float32(self.head, self.backbone(((pixels - self.mean) / self.std).permute(0, 3, 1, 2)))


class BagNetwork(nn.Module):
    """From embeddings [bags, N, width], pooled by gated attention. It standardises them as `examples` suggest."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, examples: torch.Tensor, start: torch.Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(examples.float(), dim=0, correction=0)
        self.register_buffer("mean", mean)
        self.register_buffer("std", clamped_std(std))
        self.embed = nn.Sequential(nn.Linear(len(mean), _BAG_WIDTH), nn.ReLU(), nn.Dropout(_DROPOUT))
        self.attention, self.head = GatedAttention(_BAG_WIDTH, _ATTENTION_WIDTH), _last_layer(_BAG_WIDTH, start)

    def forward(self, bags: torch.Tensor) -> torch.Tensor:
        return _in_float32(self.head, self.attention(self.embed((bags - self.mean) / self.std))[0][:, 0])


class WithLoss(nn.Module):
    """As a `Stepper` takes it."""

    def __init__(self, network: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, inputs: torch.Tensor, *targets: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.loss(self.network(inputs), *targets)}


def clamped_std(std: torch.Tensor) -> torch.Tensor:
    """A feature that hardly varied in training must not swamp the others when it does."""
    return std.clamp(min=max(float(std.mean()) / 10, 1e-6))


def _last_layer(width: int, start: torch.Tensor) -> nn.Linear:
    """It gives `start` whatever its input, so the first steps unlearn no noise."""
    layer = nn.Linear(width, len(start))
    layer.load_state_dict({"weight": torch.zeros(len(start), width), "bias": start})
    return layer


def _in_float32(layer: nn.Module, values: torch.Tensor) -> torch.Tensor:
    """Half precision would tie scores."""
    with torch.autocast(values.device.type, enabled=False):
        return layer(values.float())


def _augmented(images: torch.Tensor) -> torch.Tensor:
    coins = torch.rand(3, len(images), 1, 1, 1, device=images.device) < 0.5
    images = torch.where(coins[0], images.flip(1), images)
    images = torch.where(coins[1], images.flip(2), images)
    images = torch.where(coins[2], images.transpose(1, 2), images).contiguous()
    return images * (1 + _TINT * (2 * torch.rand(len(images), 1, 1, 3, device=images.device) - 1))
