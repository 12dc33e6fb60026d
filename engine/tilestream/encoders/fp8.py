"""A transformer's linear layers in 8-bit floating point, and the check that its features survive that.

Each layer has one fixed scale for its input, so the compiler folds the cast into the kernel before. The scales
come from generated tiles, not from a run's first ones, so that a tile's features are the same on every worker and
after a resume. e4m3 is equally precise over 15 powers of two, so a rough scale is as good as an exact one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..core.devices import Device
from ..core.errors import InputError
from .half_precision import CHECKED_TILES

LEAST_COSINE = 0.99

_E4M3, _LARGEST = torch.float8_e4m3fn, 448.0
_HEADROOM = 8
_ALIGNMENT = 16
_GLASS, _STAINS = (242, 240, 244), ((70, 35, 125), (215, 95, 160))


def require_support(device: Device) -> None:
    if not device.is_cuda:
        raise InputError("fp8 needs a GPU of compute capability 8.9 or later, not the CPU; leave out --precision")
    if (capability := torch.cuda.get_device_capability(device.memory)) < (8, 9):
        found = "{}.{}".format(*capability)
        raise InputError(f"fp8 needs a GPU of compute capability 8.9 or later, not {found}; leave out --precision")


def probe_tiles(size: int) -> torch.Tensor:
    """uint8 [N, size, size, 3]: blots of haematoxylin and eosin on glass, from one flat colour to fine grain."""
    generator, glass = torch.Generator().manual_seed(0), torch.tensor(_GLASS)
    tiles = []
    for cells in (1, 2, 4, 8, 16, 32, 64, 128):
        blots = nn.functional.interpolate(torch.rand(1, 2, cells, cells, generator=generator), size, mode="bicubic")
        absorbed = blots[0].permute(1, 2, 0).clamp(0, 1) ** 2 @ (torch.tensor(_STAINS) / glass).log()
        tiles.append(glass * absorbed.exp())
    return torch.stack(tiles).byte()


def convert(blocks: list[nn.Module], probe: Callable[[], object], dtype: torch.dtype) -> None:
    """Replace the blocks' linear layers that `probe` runs. They return `dtype`."""
    peaks: dict[nn.Module, torch.Tensor] = {}

    def note_peak(layer: nn.Module, inputs: Any) -> None:
        peaks[layer] = inputs[0].abs().max().float()

    places = [
        (parent, name, layer)
        for block in blocks
        for parent in block.modules()
        for name, layer in parent.named_children()
        if type(layer) is nn.Linear and layer.out_features % _ALIGNMENT == 0
    ]
    hooks = [layer.register_forward_pre_hook(note_peak) for *_, layer in places]
    probe()
    for hook in hooks:
        hook.remove()
    if not peaks:
        raise InputError("fp8 is for a transformer's linear layers, and this encoder has none; leave out --precision")
    for parent, name, layer in places:
        if layer in peaks:
            setattr(parent, name, _Fp8Linear(layer, peaks[layer], dtype))


class Check:
    """Compares the first real tiles' features with those in half precision."""

    def __init__(self, name: str, reference: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.cosine: float | None = None
        """The mean so far."""
        self._name, self._cosines = name, list[float]()
        self._reference: Callable[[torch.Tensor], torch.Tensor] | None = reference

    def add(self, images: torch.Tensor, features: torch.Tensor) -> None:
        if self._reference is None or not images.any():  # zeros only warm up
            return
        expected = self._reference(images[:CHECKED_TILES]).float()
        self._cosines += torch.cosine_similarity(features[:CHECKED_TILES].float(), expected).tolist()
        self.cosine = sum(self._cosines) / len(self._cosines)
        if not self.cosine >= LEAST_COSINE:
            raise InputError(
                f"fp8 is too coarse for {self._name}: its features of the first {len(self._cosines)} tiles have "
                f"cosine {self.cosine:.4f} to half precision, below {LEAST_COSINE}; leave out --precision"
            )
        if len(self._cosines) >= CHECKED_TILES:
            self._reference = None  # which frees its weights


class _Fp8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, input_peak: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        self.dtype, self.padding = dtype, -layer.in_features % _ALIGNMENT
        # Tensors, since the compiler would specialise on numbers, and then compile every block.
        self.input_scale = nn.Buffer(_scale(_HEADROOM * input_peak))
        self.weight_scale = nn.Buffer(_scale(weight.abs().max()))
        self.weight = nn.Buffer(self._cast(weight, self.weight_scale))
        self.bias = None if layer.bias is None else nn.Buffer(layer.bias.detach().to(dtype))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product = torch._scaled_mm(
            self._cast(x.flatten(0, -2), self.input_scale),
            self.weight.t(),
            scale_a=self.input_scale,
            scale_b=self.weight_scale,
            bias=self.bias,
            out_dtype=self.dtype,
            use_fast_accum=True,
        )
        return product.unflatten(0, x.shape[:-1])

    def _cast(self, rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        scaled = (rows.float() * scale.reciprocal()).clamp(-_LARGEST, _LARGEST)
        return (nn.functional.pad(scaled, (0, self.padding)) if self.padding else scaled).to(_E4M3).contiguous()


def _scale(peak: torch.Tensor) -> torch.Tensor:
    """A power of two, which rounding on another card is unlikely to move."""
    return (peak.clamp(min=1e-12) / _LARGEST).log2().ceil().exp2()
