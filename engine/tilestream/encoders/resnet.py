"""ResNet-50 through stage 3, as CLAM uses it, with batch norm folded away."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class ResNetToStage3(nn.Module):
    """In float16 on a GPU, each convolution with its addition and ReLU is one cuDNN call: no compile step."""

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
        self.narrow, self.middle, self.widen = (_fold(block, f"conv{n}", f"bn{n}") for n in (1, 2, 3))
        self.skip = nn.Identity() if block.downsample is None else _fold(block, "downsample.0", "downsample.1")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _conv_relu(self.widen, _conv_relu(self.middle, _conv_relu(self.narrow, x)), self.skip(x))


def _fold(parent: nn.Module, conv: str, norm: str) -> nn.Conv2d:
    layers = dict(parent.named_modules())
    return fuse_conv_bn_eval(layers[conv], layers[norm])


def _conv_relu(conv: nn.Conv2d, x: torch.Tensor, skip: torch.Tensor | None = None) -> torch.Tensor:
    if not (x.is_cuda and x.dtype == torch.float16):
        return (conv(x) if skip is None else conv(x).add_(skip)).relu_()
    assert not isinstance(conv.padding, str)
    layout = conv.stride, conv.padding, conv.dilation, 1
    if skip is None:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *layout)
    return torch.cudnn_convolution_add_relu(x, conv.weight, skip, 1.0, conv.bias, *layout)
