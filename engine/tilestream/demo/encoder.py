"""An encoder that needs no download: seeded random filters, which are enough to tell synthetic tissues apart."""

from typing import Any

import torch
from torch import nn


def small() -> tuple[nn.Module, dict[str, Any]]:
    """For `--encoder tilestream.demo.encoder:small`. It gives 64 features."""
    layers: list[nn.Module] = []
    generator = torch.Generator().manual_seed(0)
    for inputs, outputs, side in ((3, 16, 4), (16, 32, 3), (32, 64, 3)):
        layer = nn.Conv2d(inputs, outputs, side, stride=2, bias=False)
        nn.init.kaiming_normal_(layer.weight, generator=generator)
        layers += [layer, nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model, {"mean": (0.7, 0.45, 0.65), "std": (0.15, 0.15, 0.15)}
