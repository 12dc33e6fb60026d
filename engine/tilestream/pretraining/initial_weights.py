"""The model that pretraining starts from: random weights, or any weights that `embed` can load."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.errors import InputError
from ..core.tensor_files import Tensors, read_facts
from ..core.user_code import is_reference
from ..encoders.catalogue import find_named
from ..encoders.checkpoint import Architecture, EncoderCheckpoint, find_checkpoint
from ..encoders.from_timm import create_timm
from ..encoders.settings import EncoderSettings
from ..encoders.sources import TIMM_PREFIXES, load_model
from ..encoders.weights import explain_load_errors, flatten, read_weights
from .settings import PretrainConfig
from .transformers_to_timm import SWIGLU_VIT, can_convert, convert

Normalisation = dict[str, list[float]]
"""The `mean` and `std` of RGB from 0 to 1."""

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass(frozen=True)
class InitialModel:
    architecture: Architecture
    backbone: nn.Module
    """It maps normalised images to features."""
    width: int
    normalisation: Normalisation | None
    mask_token: torch.Tensor | None = None
    earlier: EncoderCheckpoint | None = None
    """The checkpoint of `pretrain` that this job continues."""


def untrained_model(
    config: PretrainConfig, architecture: Architecture, normalisation: Normalisation | None
) -> InitialModel:
    torch.manual_seed(config.seed)
    try:
        return InitialModel(architecture, *architecture.create_backbone(config.input_size), normalisation)
    except InputError as error:
        size_flag = "--crop" if config.method == "dinov2" else "--size"
        message = str(error).replace("--size", size_flag)
        raise InputError(message.removesuffix(" or --arch") if config.init else message) from error


def initial_model(config: PretrainConfig) -> InitialModel:
    """Return the model of a job that has no checkpoint yet."""
    import timm

    if config.init:
        try:
            return _from_init(config, os.fspath(config.init))
        except InputError as error:  # The messages of `embed` name its own flags.
            raise InputError(str(error).replace("--weights", "--init").replace("--encoder", "--init")) from error
    arguments = {}
    if config.registers is not None:
        if timm.is_model(config.arch) and config.arch not in timm.list_models(module="vision_transformer"):
            raise InputError(f"{config.arch} is not a plain ViT, so it has no registers; leave out --registers")
        arguments["reg_tokens"] = config.registers
    normalisation = IMAGENET if config.method == "dinov2" else None
    initial = untrained_model(config, Architecture(config.arch, arguments), normalisation)
    if not config.has_weights_tag:
        return initial
    with explain_load_errors(config.arch, is_local=False, alternative="leave out the tag to start from scratch"):
        pretrained = create_timm(config.arch, None, pretrained=True, size=config.input_size)
        initial.backbone.load_state_dict(pretrained.state_dict())
    return replace(initial, normalisation={name: list(pretrained.pretrained_cfg[name]) for name in ("mean", "std")})


def _from_init(config: PretrainConfig, init: str) -> InitialModel:
    settings = _encoder_settings(config, init)
    earlier = find_checkpoint(settings)
    if earlier and "arch" in config.given and config.arch != earlier.arch:
        raise InputError(f"{init} holds a {earlier.arch}, not a {config.arch}; leave out --arch")
    loaded = load_model(settings, earlier, pretrained=True)
    weights, mask_token = loaded.model.state_dict(), None
    if earlier:
        architecture = earlier.architecture
    elif loaded.configuration is None:
        architecture = _timm_architecture(settings, loaded.model)
        mask_token = _stored_mask_token(read_weights(Path(settings.weights))) if settings.weights else None
    elif can_convert(loaded.model):
        mask_token = _stored_mask_token(weights)
        architecture, weights = convert(loaded.model, config.input_size)
    else:
        architecture = Architecture(loaded.configuration["model_type"], loaded.configuration, "transformers")
    normalisation = {"mean": list(loaded.preprocessing.mean), "std": list(loaded.preprocessing.std)}
    # `embed` will build the model from the architecture alone, so the weights are loaded into such a model now.
    initial = untrained_model(config, architecture, normalisation)
    with explain_load_errors(init, is_local=True):
        initial.backbone.get_submodule(architecture.weights_place).load_state_dict(weights)
    return replace(initial, mask_token=mask_token, earlier=earlier)


def _encoder_settings(config: PretrainConfig, init: str) -> EncoderSettings:
    """A file or folder that holds only weights needs --arch. Anything else is what `embed` takes as --encoder."""
    path, has_arch = Path(init).expanduser(), "arch" in config.given
    is_checkpoint = _is_checkpoint(path)
    is_only_weights = path.exists() and not is_checkpoint and (has_arch or path.is_file())
    if is_only_weights and not has_arch:
        raise InputError(f"{init} holds weights without their architecture; name that with --arch")
    if has_arch and not path.exists():
        raise InputError(f"there is no file {init}; check the path, or leave out --arch if it is a model's name")
    name = config.arch if is_only_weights else init
    if is_reference(name) and not name.startswith(TIMM_PREFIXES):
        raise InputError(f"a checkpoint cannot hold the code of {name}; give a weights file with a timm name as --arch")
    if (named := find_named(EncoderSettings(name))) and named.custom_model:
        raise InputError(f"{named.name} has layers that timm lacks, so it cannot be trained further; use another model")
    return EncoderSettings(name, path if is_only_weights else None, input_size=config.input_size)


def _is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return (path / "encoder.json").is_file()
    try:
        return bool(read_facts(path, "encoder"))
    except InputError:
        return False


def _timm_architecture(settings: EncoderSettings, model: Any) -> Architecture:
    from huggingface_hub import hf_hub_download

    stated = model.pretrained_cfg
    if named := find_named(settings):
        arguments = dict(named.arguments)
        if arguments.pop("mlp_layer", None):  # A configuration file cannot name this layer, but a model can have it.
            arguments |= {"embed_dim": model.embed_dim, "depth": len(model.blocks)}
            arguments |= {"num_heads": model.blocks[0].attn.num_heads, "patch_size": model.patch_embed.patch_size[0]}
            return Architecture(SWIGLU_VIT, arguments)
        return Architecture(named.architecture, arguments)
    if stated.get("source") == "hf-hub":
        file = Path(hf_hub_download(stated["hf_hub_id"], "config.json"))
    elif stated.get("source") == "local-dir":
        file = Path(stated["file"], "config.json")
    else:
        return Architecture(stated["architecture"])
    configuration = json.loads(file.read_bytes())
    arguments = {name: value for name, value in configuration.get("model_args", {}).items() if name != "num_classes"}
    return Architecture(configuration["architecture"], arguments)


def _stored_mask_token(weights: Tensors) -> torch.Tensor | None:
    """timm's ViT has no mask token, so loading DINOv2's weights into it drops theirs."""
    tokens = [value for name, value in flatten(weights) if name.rpartition(".")[2] == "mask_token"]
    return tokens[0].flatten() if len(tokens) == 1 else None
