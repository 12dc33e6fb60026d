"""Runs a transformer's linear layers in 8-bit floating point.

Each layer has one fixed scale for its input, so the compiler fuses the cast into the preceding kernel. The scales
come from generated tiles, so a tile's features are the same on every worker and after resuming. The e4m3 format
is equally precise over 15 powers of two, so an approximate scale is as good as an exact one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core.devices import Device
from ..core.errors import InputError

_E4M3, _LARGEST = torch.float8_e4m3fn, 448.0
_HEADROOM = 8
_ALIGNMENT = 16
_BACKGROUND, _STAINS = (242, 240, 244), ((70, 35, 125), (215, 95, 160))


def require_support(device: Device) -> None:
    if device.capability < (8, 9):
        found = device.choose(gpu="{}.{}".format(*device.capability), cpu="the CPU")
        raise InputError(f"fp8 needs a GPU of compute capability 8.9 or later, not {found}; leave out --precision")


def calibration_tiles(size: int) -> torch.Tensor:
    """Return uint8 [N, size, size, 3] in the colours of haematoxylin and eosin, from flat to finely textured."""
    generator, background = torch.Generator().manual_seed(0), torch.tensor(_BACKGROUND)
    tiles = []
    for cells in (1, 2, 4, 8, 16, 32, 64, 128):
        amounts = nn.functional.interpolate(torch.rand(1, 2, cells, cells, generator=generator), size, mode="bicubic")
        absorbed = amounts[0].permute(1, 2, 0).clamp(0, 1) ** 2 @ (torch.tensor(_STAINS) / background).log()
        tiles.append(background * absorbed.exp())
    return torch.stack(tiles).byte()


def convert(blocks: list[nn.Module], calibrate: Callable[[], object], dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers that `calibrate` runs with fp8 layers that return `dtype`."""
    peaks: dict[nn.Module, torch.Tensor] = {}

    def record_peak(layer: nn.Module, inputs: Any) -> None:
        peaks[layer] = inputs[0].abs().max().float()

    places = [
        (parent, name, layer)
        for block in blocks
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and layer.out_features % _ALIGNMENT == 0
    ]
    hooks = [layer.register_forward_pre_hook(record_peak) for *_, layer in places]
    calibrate()
    for hook in hooks:
        hook.remove()
    if not peaks:
        raise InputError("fp8 is for a transformer's linear layers, and this encoder has none; leave out --precision")
    for parent, name, layer in places:
        if layer in peaks:
            setattr(parent, name, _Fp8Linear(layer, peaks[layer], dtype))


class _Fp8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, input_peak: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        self.dtype, self.padding = dtype, -layer.in_features % _ALIGNMENT
        # The scales are tensors, because the compiler would specialise on numbers and then compile every block.
        self.input_scale = nn.Buffer(_scale(_HEADROOM * input_peak))
        self.weight_scale = nn.Buffer(_scale(weight.abs().max()))
        self.weight = nn.Buffer(self._cast(weight, self.weight_scale))
        self.bias = None if layer.bias is None else nn.Buffer(layer.bias.detach().to(dtype))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = self._cast(x.flatten(0, -2), self.input_scale)
        product = _scaled_linear(rows, self.input_scale, self.weight, self.weight_scale, self.bias, self.dtype)
        return product.unflatten(0, x.shape[:-1])

    def _cast(self, rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        scaled = (rows.float() * scale.reciprocal()).clamp(-_LARGEST, _LARGEST)
        return (nn.functional.pad(scaled, (0, self.padding)) if self.padding else scaled).to(_E4M3).contiguous()


# This is a custom operator, because older versions of the compiler cannot trace `scaled_mm`.
@torch.library.custom_op("tilestream::scaled_linear", mutates_args=())
def _scaled_linear(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    whole = nn.functional.ScalingType.TensorWise
    return nn.functional.scaled_mm(
        x, weight.t(), x_scale, whole, weight_scale, whole, bias=bias, output_dtype=dtype, use_fast_accum=True
    )


@_scaled_linear.register_fake
def _scaled_linear_shape(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _scale(peak: torch.Tensor) -> torch.Tensor:
    """Return a power of two, because different rounding on another GPU is unlikely to change that."""
    return (peak.clamp(min=1e-12) / _LARGEST).log2().ceil().exp2()
