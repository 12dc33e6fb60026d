"""The named encoders that add layers of their own to a timm model, and the key layouts of their published weights."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import interpolate, normalize, scaled_dot_product_attention

from ..core.tensor_files import Tensors
from ..training.stepper import strip_prefix

_POOLING_HEADS = 8


class ModelWithHead(nn.Module):
    """A timm ViT, `trunk`, and a head that makes one vector from its tokens."""

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        self.trunk = trunk

    def from_published(self, tensors: Tensors) -> Tensors:
        """Rename the published weights to this module's names, and leave out the parts that it does not have."""
        raise NotImplementedError


class Conch(ModelWithHead):
    """CONCH's image tower, up to the projection for text prompts."""

    def __init__(self, trunk: Any, width: int) -> None:
        super().__init__(trunk)
        self.attn_pool_contrast = _MultiheadPooling(trunk.num_features, width)
        self.ln_contrast = nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(x)))

    def from_published(self, tensors: Tensors) -> Tensors:
        for_text = ("attn_pool_caption.", "ln_caption.", "proj_contrast")
        return {key: value for key, value in strip_prefix(tensors, "visual.").items() if not key.startswith(for_text)}


class ConchV15(ModelWithHead):
    _TRAINED_GRID = 14

    def __init__(self, trunk: Any, width: int) -> None:
        super().__init__(trunk)
        self.attn_pool_contrast = _UnbiasedPooling(trunk.num_features, width)
        self.ln_contrast = nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(x)))

    def from_published(self, tensors: Tensors) -> Tensors:
        if (positions := tensors.get("trunk.pos_embed")) is None:
            return tensors
        return tensors | {"trunk.pos_embed": self._resampled(positions.float())}

    def _resampled(self, positions: torch.Tensor) -> torch.Tensor:
        """Resample the position embedding as its authors do at each call. timm's method gives other values."""
        side, wanted = math.isqrt(positions.shape[1] - 1), self.trunk.patch_embed.grid_size[0]
        grid = positions[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        if side != self._TRAINED_GRID:
            grid = interpolate(grid, self._TRAINED_GRID, mode="bilinear")
        if wanted != self._TRAINED_GRID:
            grid = interpolate(grid, scale_factor=(wanted + 0.1) / self._TRAINED_GRID, mode="bicubic")
        return torch.cat([positions[:, :1], grid.flatten(2).mT], 1)


class Keep(ModelWithHead):
    def __init__(self, trunk: Any, width: int) -> None:
        super().__init__(trunk)
        self.visual_head = nn.Sequential(nn.Linear(trunk.num_features, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return normalize(self.visual_head(self.trunk(x)), dim=-1)

    def from_published(self, tensors: Tensors) -> Tensors:
        trunk = strip_prefix(tensors, "visual.").items()
        renamed = {"trunk." + re.sub(r"(\.ls[12])\.weight$", r"\1.gamma", key): value for key, value in trunk}
        return renamed | {key: value for key, value in tensors.items() if key.startswith("visual_head.")}


class _AttentionPooling(nn.Module):
    """One learned query attends to all tokens."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, width))
        self.ln_q, self.ln_k = nn.LayerNorm(width), nn.LayerNorm(token_width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.attend(self.ln_q(self.query).expand(len(tokens), 1, -1), self.ln_k(tokens))[:, 0]

    def attend(self, query: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _MultiheadPooling(_AttentionPooling):
    def __init__(self, token_width: int, width: int) -> None:
        super().__init__(token_width, width)
        self.attn = nn.MultiheadAttention(width, _POOLING_HEADS, kdim=token_width, vdim=token_width, batch_first=True)

    def attend(self, query: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.attn(query, tokens, tokens, need_weights=False)[0]


class _UnbiasedPooling(_AttentionPooling):
    def __init__(self, token_width: int, width: int) -> None:
        super().__init__(token_width, width)
        self.to_q, self.to_out = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.to_kv = nn.Linear(token_width, 2 * width, bias=False)

    def attend(self, query: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        parts = self.to_q(query), *self.to_kv(tokens).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (_POOLING_HEADS, -1)).transpose(1, 2) for part in parts)
        return self.to_out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _with_convolutional_stem(swin: Any, _: int) -> nn.Module:
    """CTransPath embeds its patches with three convolutions in place of one."""
    width = swin.embed_dim
    layers: list[nn.Module] = []
    for inputs, outputs in (3, width // 8), (width // 8, width // 4):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    swin.patch_embed.proj = nn.Sequential(*layers, nn.Conv2d(width // 4, width, 1))
    return swin


CUSTOM_MODELS: dict[str, Callable[[Any, int], nn.Module]] = {
    "conch": Conch,
    "conch-v1.5": ConchV15,
    "keep": Keep,
    "ctranspath": _with_convolutional_stem,
}
"""Each makes the whole model from timm's model and the width of the features."""
