"""Builds timm models that map images to pooled features. Their weights keep timm's names."""

import difflib
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError, one_line


def nearest_name(name: str, others: Collection[str] = ()) -> str | None:
    import timm

    return next(iter(difflib.get_close_matches(name, [*others, *timm.list_models()], 1)), None)


def create_backbone(arch: str, size: int, arguments: dict[str, Any] | None = None) -> tuple[nn.Module, int]:
    """Return an untrained model for `size`-pixel tiles, and the width of its features. `arguments` go to timm."""
    import timm

    if not timm.is_model(arch) or ("." in arch and arch not in timm.list_pretrained()):
        raise InputError(f"unknown model {arch!r}; use {nearest_name(arch) or 'inception_v4'} or another timm name")
    try:
        model = timm.create_model(arch, num_classes=0, **timm_arguments(arch, size, arguments or {}))
        with torch.no_grad():
            width = model.eval()(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{arch} cannot take {size} px tiles ({one_line(error)}); change --size or --arch") from error
    for module in model.modules():
        if _PoolAfterConvolution.fits(module):
            module.__class__ = _PoolAfterConvolution
    return model.train(), width


def timm_arguments(arch: str, size: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the input size to the arguments, if the model is built for one."""
    import timm

    config = timm.get_pretrained_cfg(arch)
    is_sized = "img_size" in arguments or (config and config.fixed_input_size)
    return arguments | ({"img_size": size} if is_sized else {})


def channels_last(model: nn.Module) -> nn.Module:
    """Convert the 4-D weights only. `Module.to` would refuse a model that has a 5-D weight."""
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return model


def compile_blocks(model: nn.Module) -> None:
    """Compile each block separately, so that blocks of the same shape are compiled only once."""
    blocks = [block for stage in model.children() if isinstance(stage, nn.Sequential) for block in stage]
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 4 * len(blocks))
    for block in blocks or [model]:
        block.compile(dynamic=False)


class _PoolAfterConvolution(nn.Sequential):
    """Inception's average pool and 1 x 1 convolution commute, and pooling second reads 4 to 8 times less data."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        from timm.layers import ConvNormAct

        if type(module) is not nn.Sequential or [type(child) for child in module] != [nn.AvgPool2d, ConvNormAct]:
            return False
        conv: Any = module.get_submodule("1.conv")
        is_plain = (conv.kernel_size, conv.stride, conv.padding, conv.bias) == ((1, 1), (1, 1), (0, 0), None)
        return is_plain and getattr(module[1], "aa", None) is None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pool, block = self
        return block.bn(pool(block.conv(input)))  # type: ignore[operator]
