"""Rules out, in low precision, the components that cannot have made a row."""

import math

import torch
from torch import Tensor

_VALUES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 28}


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Screen:
    """Its margins hold however the roundings line up, so that it never drops a component that matters."""

    def __init__(self, weights: Tensor, means: Tensor, whitening: Tensor, log_peaks: Tensor) -> None:
        dtype = torch.bfloat16 if has_fast_bfloat16(means.device) else torch.float32
        self._origin, self._log_peaks = (weights @ means).float(), log_peaks.float()
        offsets = ((self._origin - means)[:, None] @ whitening)[:, 0]
        rounded, self._rounding = whitening.to(dtype), torch.finfo(dtype).eps / 2
        # The whitening is triangular, so the first half of a product needs only the first half of a row.
        self._dtype, width = dtype, means.shape[1]
        self._halves = [
            (end, rounded[:, :end, start:end].mT.flatten(0, 1), offsets[:, start:end].flatten().to(dtype))
            for start, end in ((0, width // 2), (width // 2, width))
            if end
        ]
        self._offset_lengths = offsets.norm(dim=1).float()
        # With a row's values scaled by their gains, its length bounds what rounding does to its product:
        # that of the row, that of the whitening, and that of the float32 sums.
        gains = whitening.norm(dim=2, keepdim=True)
        of_row = self._rounding * _most_stretch(rounded, gains)
        of_sums = (width + 2) ** 1.5 * torch.finfo(torch.float32).eps
        margins = of_row + _most_stretch(whitening - rounded, gains) + of_sums
        self._squared_margins = (gains[:, :, 0].T * margins).square().float()

    def candidates(self, rows: Tensor) -> Tensor:
        """[N, k] False where the posterior is surely below the epsilon of the rows' type."""
        centred = (rows - self._origin).float()
        step = max(256, _VALUES_AT_ONCE[rows.device.type] // self._squared_margins.numel())
        distances = torch.cat([self._distances(part) for part in centred.to(self._dtype).split(step)])
        # The offset, the product, their sum and its length may each be rounded once more.
        errors = (centred.square_() @ self._squared_margins).sqrt_()
        errors.add_(self._offset_lengths, alpha=2.1 * self._rounding).add_(distances, alpha=3.1 * self._rounding)
        at_least = (self._log_peaks - (distances + errors).square_() / 2).amax(1, keepdim=True)
        at_most = self._log_peaks - (distances - errors).clamp_(min=0).square_() / 2
        # So put that an overflow rules nothing out.
        return ~(at_most < at_least + math.log(torch.finfo(rows.dtype).eps))

    def _distances(self, rows: Tensor) -> Tensor:
        distances = rows.new_zeros(len(rows), len(self._log_peaks), dtype=torch.float32)
        for end, whitening, offsets in self._halves:
            whitened = torch.nn.functional.linear(rows[:, :end].contiguous(), whitening, offsets)
            distances.hypot_(torch.linalg.vector_norm(whitened.view(*distances.shape, -1), dim=2).float())
        return distances


def _most_stretch(matrices: Tensor, gains: Tensor) -> Tensor:
    """Gershgorin's bound on the spectral norm of each matrix, its rows divided by their gains."""
    scaled = matrices.float() / gains.float()
    return (scaled @ scaled.mT).abs_().sum(2).amax(1).sqrt()
