"""Runs a timm ViT as DINOv2 trains it: with masked patches, on crops of two sizes, and with stochastic depth."""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import interpolate
from torch.utils.checkpoint import checkpoint

_SMALLEST_BLOCK, _BLOCK_TRIES, _LOG_ASPECT = 4, 10, math.log(1 / 0.3)


def is_plain_vit(model: Any) -> bool:
    """Return whether `MaskedViT` computes the same as this model's own forward pass."""
    from timm.layers import PatchEmbed
    from timm.models.vision_transformer import Block, VisionTransformer

    return (
        type(model) is VisionTransformer
        and type(model.patch_embed) is PatchEmbed
        and all(type(block) is Block for block in model.blocks)
        and model.pos_embed is not None
        and model.global_pool == "token"
        and isinstance(model.fc_norm, nn.Identity)
    )


class MaskedViT(nn.Module):
    """`backbone` must be built for the global crops. It stays an ordinary timm model, with timm's names."""

    def __init__(self, backbone: Any, local_crop: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.mask_token = nn.Parameter(torch.zeros(backbone.embed_dim))
        self.drop_path, self.checkpoints_activations = 0.0, False
        self.run_block: Callable[..., torch.Tensor] = run_block
        # Resampling is linear. As a matrix, it has a fast and deterministic backward pass on a GPU.
        side, local_side = backbone.patch_embed.grid_size[0], local_crop // backbone.patch_embed.patch_size[0]
        basis = torch.eye(side**2).view(1, -1, side, side)
        resampled = interpolate(basis, (local_side, local_side), mode="bicubic", antialias=True)
        self.to_local_grid = nn.Buffer(resampled[0].flatten(1).T.contiguous(), persistent=False)

    def forward(self, images: torch.Tensor, patches: torch.Tensor | None = None, mask: bool = False) -> torch.Tensor:
        """Return the class token of each image, followed by the tokens of `patches`, as [N + M, width].

        `patches` numbers the patches of all images consecutively. With `mask`, the model does not see them.
        """
        x = self._embed(images, patches if mask else None)
        count, length, prefix = len(x), x.shape[1], self.backbone.num_prefix_tokens
        rows = torch.arange(count, device=x.device) * length
        if patches is not None:
            rows = torch.cat([rows, patches + prefix * (patches // (length - prefix) + 1)])
        *blocks, last = self.backbone.blocks
        kept = self._draw_kept(count, x.device)
        for block, (for_attention, for_mlp) in zip(blocks, kept, strict=False):
            if self.checkpoints_activations and torch.is_grad_enabled():
                arguments = block, x, for_attention, for_mlp
                x = checkpoint(self.run_block, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = self.run_block(block, x, for_attention, for_mlp)

        # After the last attention, only the returned tokens matter.
        for_attention, for_mlp = kept[-1]
        x = _add_branch(x, last.norm1, last.attn, last.ls1, for_attention).flatten(0, 1).index_select(0, rows)
        change = last.ls2(last.mlp(last.norm2(x)))
        if for_mlp is not None:
            change = change * x.new_zeros(count).index_fill_(0, for_mlp, count / len(for_mlp))[rows // length, None]
        return self.backbone.norm(x + change)

    def _embed(self, images: torch.Tensor, masked: torch.Tensor | None) -> torch.Tensor:
        vit = self.backbone
        x = vit.patch_embed.norm(vit.patch_embed.proj(images).flatten(2).transpose(1, 2))
        if masked is not None:
            is_masked = x.new_zeros(x.shape[:2].numel(), dtype=torch.bool).index_fill_(0, masked, True)
            x = torch.where(is_masked.view(len(x), -1, 1), self.mask_token, x)
        prefix = vit.cls_token if vit.reg_token is None else torch.cat([vit.cls_token, vit.reg_token], dim=1)
        positions = vit.pos_embed
        if not vit.no_embed_class:
            prefix, positions = prefix + positions[:, : prefix.shape[1]], positions[:, prefix.shape[1] :]
        if x.shape[1] != positions.shape[1]:
            with torch.autocast(x.device.type, enabled=False):
                positions = self.to_local_grid @ positions
        return vit.norm_pre(torch.cat([prefix.expand(len(x), -1, -1), x + positions], dim=1))

    def _draw_kept(self, count: int, device: torch.device) -> Any:
        """Choose the images that each block's attention and MLP see. Their number is the same in every step."""
        depth, kept = len(self.backbone.blocks), max(1, round(count * (1 - self.drop_path)))
        if kept == count:
            return [(None, None)] * depth
        order = torch.rand(depth, 2, count, device=device).argsort(dim=2)
        return [(for_attention[:kept].clone(), for_mlp[:kept].clone()) for for_attention, for_mlp in order]


def run_block(
    block: Any, x: torch.Tensor, for_attention: torch.Tensor | None, for_mlp: torch.Tensor | None
) -> torch.Tensor:
    x = _add_branch(x, block.norm1, block.attn, block.ls1, for_attention)
    return _add_branch(x, block.norm2, block.mlp, block.ls2, for_mlp)


def _add_branch(
    x: torch.Tensor, norm: nn.Module, layer: nn.Module, scale: nn.Module, kept: torch.Tensor | None
) -> torch.Tensor:
    """The branch is computed only for the kept images, and is scaled up so that its mean stays the same."""
    if kept is None:
        return x + scale(layer(norm(x)))
    change = scale(layer(norm(x.index_select(0, kept))))
    return x.index_add(0, kept, change.to(x.dtype), alpha=len(x) / len(kept))


def draw_masks(
    crops: int, side: int, ratios: tuple[float, float], rng: random.Random
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Mask half of the crops, which have `side` x `side` patches. Return the masked patches and their loss weights.

    The crops' ratios are spread evenly over the range. They are the same in every step, so the shapes are too.
    """
    masks, (low, high) = np.zeros((crops, side, side), bool), ratios
    chosen = rng.sample(range(crops), crops // 2)
    for number, crop in enumerate(chosen):
        ratio = low + (high - low) * (number + 0.5) / len(chosen)
        _fill_mask(masks[crop], max(1, round(ratio * side**2)), rng)
    patches = np.flatnonzero(masks)
    return patches, (1 / (crops * masks.sum(axis=(1, 2))[patches // side**2])).astype(np.float32)


def _fill_mask(mask: NDArray[np.bool_], count: int, rng: random.Random) -> None:
    """Add rectangles while they fit into the count, and then single patches."""
    side, failures = len(mask), 0
    while count >= _SMALLEST_BLOCK and failures < _BLOCK_TRIES:
        area, aspect = rng.uniform(_SMALLEST_BLOCK, count), math.exp(rng.uniform(-_LOG_ASPECT, _LOG_ASPECT))
        height, width = min(side, round(math.sqrt(area * aspect))), min(side, round(math.sqrt(area / aspect)))
        top, left = rng.randint(0, side - height), rng.randint(0, side - width)
        block = mask[top : top + height, left : left + width]
        added = block.size - int(np.count_nonzero(block))
        if 0 < added <= count:
            block[:] = True
            count, failures = count - added, 0
        else:
            failures += 1
    mask.flat[rng.sample(np.flatnonzero(~mask).tolist(), count)] = True
