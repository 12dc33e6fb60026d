"""A model as it was loaded, and the pooling that gives one row of features for each tile."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ..core.errors import InputError
from .custom_models import ModelWithHead
from .settings import EncoderSettings, Pooling, Preprocessing

ModelCall = Callable[[Any, torch.Tensor], torch.Tensor]


def _forward(model: Any, x: torch.Tensor) -> torch.Tensor:
    return model(x)


def _forward_features(model: Any, x: torch.Tensor) -> torch.Tensor:
    return model.forward_features(x)


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: nn.Module
    preprocessing: Preprocessing
    prefix_tokens: int = 0
    """The number of class and register tokens before the patch tokens. It is 0 without a class token."""
    tokens: ModelCall = _forward_features
    pooled: ModelCall = _forward
    """Runs the model with its own pooling."""
    pooling: Pooling = "auto"
    preferred_precision: str = "float16"
    """What `--precision auto` means on a GPU."""
    precisions_without_autocast: tuple[str, ...] = ()
    """The half precisions that the whole model can be converted to. In any other it runs under autocast."""
    is_truncated_resnet: bool = False
    origin: dict[str, Any] = field(default_factory=dict)
    """What a run records about where the model comes from."""
    configuration: dict[str, Any] | None = None
    """The configuration of a transformers model."""

    def choose_pooling(self, settings: EncoderSettings) -> Pooling:
        if self.prefix_tokens:
            choices = settings.pooling, settings.token_pooling
            return next((choice for choice in choices if choice != "auto"), self.pooling)
        if isinstance(self.model, ModelWithHead) and settings.pooling != "auto":
            raise InputError(f"{self.name} pools its tokens with layers of its own; leave out --pooling")
        if "cls" in settings.pooling:
            raise InputError(f"{self.name} has no class token; leave out --pooling")
        return "auto"

    def with_pooling(self, pooling: Pooling) -> nn.Module:
        """Return a module from normalised images [N, 3, H, W] to features [N, width]."""
        return _TruncatedResNet(self.model.eval()) if self.is_truncated_resnet else _PooledModel(self, pooling)


class _PooledModel(nn.Module):
    def __init__(self, loaded: LoadedModel, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling, self.prefix_tokens = loaded.model, pooling, loaded.prefix_tokens
        self.run = loaded.pooled if pooling == "auto" else loaded.tokens

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output = self.run(self.model, x)
        if self.pooling == "auto":
            return output
        parts = []
        if "cls" in self.pooling:
            parts.append(output[:, 0])
        if "mean" in self.pooling:
            parts.append(output[:, self.prefix_tokens :].mean(1))
        return torch.cat(parts, 1)


class _TruncatedResNet(nn.Module):
    """ResNet-50 up to its third stage, as CLAM uses it, with batch norm folded into the convolutions."""

    def __init__(self, resnet: nn.Module) -> None:
        super().__init__()
        self.stem, self.pool = _fold(resnet, "conv1", "bn1"), resnet.get_submodule("maxpool")
        stages = (resnet.get_submodule(f"layer{number}") for number in (1, 2, 3))
        self.blocks = nn.Sequential(*(_Bottleneck(block) for stage in stages for block in stage.children()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.pool(_conv_relu(self.stem, x))).mean((2, 3), dtype=torch.float32)


class _Bottleneck(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (_fold(block, f"conv{n}", f"bn{n}") for n in (1, 2, 3))
        self.skip = nn.Identity() if block.downsample is None else _fold(block, "downsample.0", "downsample.1")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _conv_relu(self.conv3, _conv_relu(self.conv2, _conv_relu(self.conv1, x)), self.skip(x))


def _fold(parent: nn.Module, conv: str, norm: str) -> nn.Conv2d:
    layers = dict(parent.named_modules())
    return fuse_conv_bn_eval(layers[conv], layers[norm])


def _conv_relu(conv: nn.Conv2d, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
    """For inference in float16 on a GPU, the convolution, the addition and the ReLU are one cuDNN call."""
    if not (x.is_cuda and conv.weight.dtype == torch.float16 and torch.is_inference_mode_enabled()):
        return (conv(x) if skip is None else conv(x).add_(skip)).relu_()
    assert not isinstance(conv.padding, str)
    layout = conv.stride, conv.padding, conv.dilation, 1
    if skip is None:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *layout)
    return torch.cudnn_convolution_add_relu(x, conv.weight, skip, 1.0, conv.bias, *layout)
