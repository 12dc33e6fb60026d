"""Converts the ViT and DINOv2 models of transformers to timm's ViT, which pretraining can mask and compile."""

import re
from typing import Any

import torch

from ..core.tensor_files import Tensors
from ..encoders.checkpoint import Architecture

SWIGLU_VIT = "vit_giant_patch14_dinov2"

_SIZES = {384: "small", 1024: "large"}
# The names differ between the versions of transformers.
_RENAMED = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"attention\.(attention\.query|q_proj)": "attn.q",
    r"attention\.(attention\.key|k_proj)": "attn.k",
    r"attention\.(attention\.value|v_proj)": "attn.v",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out|mlp\.down_proj": "mlp.fc2",
}
_JOINED = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj")}


def can_convert(model: Any) -> bool:
    config = getattr(model, "config", None)
    return config is not None and (
        config.model_type in ("vit", "dinov2", "dinov2_with_registers") and config.hidden_act == "gelu"
    )


def convert(model: Any, size: int) -> tuple[Architecture, Tensors]:
    """Return a timm model that gives the same tokens as `model` for images of `size` pixels."""
    config, embeddings = model.config, model.embeddings
    weights = {_timm_name(name): value for name, value in model.state_dict().items()}
    weights = {name: value for name, value in weights.items() if not name.startswith("embeddings.")}
    for joined, parts in _JOINED.items():
        for name in [name for name in weights if f".{parts[0]}." in name]:
            own = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], joined)] = torch.cat(own)

    with torch.no_grad():
        # Each of these models resamples its position embedding in a slightly different way.
        tokens = torch.empty(1, 1 + (size // config.patch_size) ** 2, config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, size, size)
        if registers := getattr(config, "num_register_tokens", 0):
            weights["reg_token"] = embeddings.register_tokens
            weights["cls_token"], weights["pos_embed"] = embeddings.cls_token + positions[:, :1], positions[:, 1:]
        else:
            weights["cls_token"], weights["pos_embed"] = embeddings.cls_token, positions

    arguments = {
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        # timm rounds the MLP's width down.
        "mlp_ratio": round((len(weights["blocks.0.mlp.fc1.weight"]) + 0.1) / config.hidden_size, 6),
        "qkv_bias": config.qkv_bias,
        "reg_tokens": registers,
        "no_embed_class": bool(registers),
    }
    family = "patch16_224" if config.model_type == "vit" else "patch14_dinov2"
    name = f"vit_{_SIZES.get(config.hidden_size, 'base')}_{family}"
    return Architecture(SWIGLU_VIT if getattr(config, "use_swiglu_ffn", False) else name, arguments), weights


def _timm_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
