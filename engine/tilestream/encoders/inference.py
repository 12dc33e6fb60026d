"""Runs an encoder quickly: in a chosen precision, with compiled transformer blocks and faster forms of some layers."""

import warnings
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.devices import Device, cudnn_benchmark
from ..core.errors import one_line
from .tile_encoder import TileEncoder

_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Encoders of one class use the same cache of compiled code, with an entry for each width, precision and batch size.
_RECOMPILE_LIMIT = 64


class InferenceModel:
    """An encoder on its device. With `autocast` its weights stay in float32, and otherwise they are in `precision`."""

    def __init__(self, model: TileEncoder, device: Device, precision: str, autocast: bool) -> None:
        dtype = torch.float32 if autocast else getattr(torch, precision)
        self.model: TileEncoder = model.to(device.memory, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = transformer_blocks(self.model)
        self._device, self._autocast_to = device, precision if autocast else "float32"
        self._has_compiled_blocks = self._can_compile = False

    def compile(self) -> None:
        """All blocks run the same code with different weights, so the compiler works once for each batch shape."""
        for block in self.blocks:
            block.forward = torch.compile(block.forward, dynamic=False)
        self._has_compiled_blocks = self._can_compile = bool(self.blocks)

    def use_faster_layers(self) -> None:
        """Replace parts of a ViT with forms that give the same features, and are faster in half precision on a GPU."""
        for layer in self.model.modules():
            is_stem = type(layer) is nn.Conv2d and layer.in_channels == 3
            if is_stem and layer.kernel_size == layer.stride and layer.padding == (0, 0):
                layer.__class__ = _LinearPatchEmbedding
        if self.model.pooling == "cls" and hasattr(last := self.blocks[-1], "ls1"):
            last.forward = MethodType(_class_token_forward, last)

    @torch.inference_mode()
    def __call__(self, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """Return float16 features. Compiled blocks run only with `pad_to`, which gives every batch the same shape."""
        count = len(images)
        if count < pad_to:
            images = torch.cat([images, images.new_zeros((pad_to - count, *images.shape[1:]))])
        x = self.model.normalise(images)
        with cudnn_benchmark(), self._device.autocast(self._autocast_to):
            output = self._run(x, is_fixed_shape=pad_to > 0)
        # This is a copy, because a view of the class tokens would keep all the other tokens in memory.
        return output[:count].to(torch.float16, copy=True)

    @torch.inference_mode()
    def without_autocast(self, images: torch.Tensor) -> torch.Tensor:
        """Return the features in the precision of the weights."""
        return self._run(self.model.normalise(images), is_fixed_shape=False)

    def _run(self, x: torch.Tensor, is_fixed_shape: bool) -> torch.Tensor:
        if self._has_compiled_blocks:
            with sdpa_kernel(_ATTENTION, set_priority=True):
                output = self._run_compiled(x) if self._can_compile and is_fixed_shape else self._run_eagerly(x)
        else:
            output = self.model.backbone(x)
        if not torch.is_tensor(output) or output.ndim != 2:
            found = list(output.shape) if torch.is_tensor(output) else type(output).__name__
            raise TypeError(f"it returns {found}, not one row for each tile")
        return output

    def _run_compiled(self, x: torch.Tensor) -> Any:
        try:
            with torch.compiler.config.patch(recompile_limit=_RECOMPILE_LIMIT):  # type: ignore[attr-defined]
                return self.model.backbone(x)
        except RuntimeError as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            reason = one_line(cause)
        # If the model itself is at fault, and not the compiler, this raises the error again.
        output = self._run_eagerly(x)
        self._can_compile = False
        remedy = "install a C compiler, Python's headers and Triton, or give --no-compile"
        warnings.warn(f"the encoder runs uncompiled, which is slower ({reason}); {remedy}", stacklevel=1)
        return output

    def _run_eagerly(self, x: torch.Tensor) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return self.model.backbone(x)


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the longest sequence of identical blocks with attention. It is empty for a convolutional network."""

    def are_transformer_blocks(blocks: list[nn.Module]) -> bool:
        kinds = {(type(block), tuple(weight.shape for weight in block.parameters())) for block in blocks}
        return len(kinds) == 1 and any("attn" in name or "attention" in name for name, _ in blocks[0].named_children())

    sequences = (list(part.children()) for part in model.modules() if isinstance(part, nn.Sequential | nn.ModuleList))
    return max(filter(are_transformer_blocks, sequences), key=len, default=[])


def _class_token_forward(block: Any, x: torch.Tensor) -> torch.Tensor:
    """If only the class token is read, the last of timm's blocks can drop the other tokens before its MLP."""
    token = x[:, :1] + block.ls1(block.attn(block.norm1(x))[:, :1])
    return token + block.ls2(block.mlp(block.norm2(token)))


class _LinearPatchEmbedding(nn.Conv2d):
    """cuDNN is slow on three channels, and a convolution whose windows do not overlap is a matrix product."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        height, width = self.kernel_size
        patches = input.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 4, 5, 1).flatten(3)
        return nn.functional.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)
