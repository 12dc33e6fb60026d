"""One pass of a model on its device, in its precision."""

import torch
from torch import nn

from ..core.devices import Device, cudnn_benchmark
from .blocks import CompiledBlocks, transformer_blocks
from .preprocessing import Preprocessing


class Forward:
    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, device: Device, dtype: torch.dtype, stored: torch.dtype
    ) -> None:
        """Where the weights are `stored` in more than `dtype`, autocast chooses operation by operation."""
        self.model = model.to(device.memory, stored, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = transformer_blocks(self.model)
        self._dtype, self._autocast, self._crop = dtype, stored != dtype, preprocessing.crop
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        self._scale, self._shift = (value.to(device.memory, stored) for value in (1 / (255 * std), -mean / std))
        self._compiled: CompiledBlocks | None = None

    def compile(self) -> None:
        self._compiled = CompiledBlocks(self.blocks) if self.blocks else None

    @torch.inference_mode()
    def __call__(self, images: torch.Tensor, pad_to: int = 0) -> torch.Tensor:
        """Padding a short batch spares cuDNN a new search and the compiler new work. Without it nothing compiles."""
        count = len(images)
        if count < pad_to:
            images = torch.cat([images, images.new_zeros((pad_to - count, *images.shape[1:]))])
        x = self._normalise(images)
        with cudnn_benchmark(), torch.autocast(x.device.type, self._dtype, enabled=self._autocast):
            output = self._run(x, is_fixed_shape=pad_to > 0)
        # A copy, since a view of the class tokens would keep all the tokens alive.
        return output[:count].to(torch.float16, copy=True)

    @torch.inference_mode()
    def without_autocast(self, images: torch.Tensor) -> torch.Tensor:
        """The output in the precision of the stored weights."""
        return self._run(self._normalise(images), is_fixed_shape=False)

    def _normalise(self, images: torch.Tensor) -> torch.Tensor:
        if self._crop:
            start = (images.shape[1] - self._crop) // 2
            images = images[:, start : start + self._crop, start : start + self._crop]
        return torch.addcmul(self._shift, images, self._scale).permute(0, 3, 1, 2)

    def _run(self, x: torch.Tensor, is_fixed_shape: bool) -> torch.Tensor:
        output = self._compiled.run(lambda: self.model(x), is_fixed_shape) if self._compiled else self.model(x)
        if not torch.is_tensor(output) or output.ndim != 2:
            found = list(output.shape) if torch.is_tensor(output) else type(output).__name__
            raise TypeError(f"it returns {found}, not one row a tile")
        return output
