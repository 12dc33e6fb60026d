"""Loads timm's models, by their timm name or from an entry of the catalogue."""

import math
import re
import sys
from contextlib import nullcontext
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..core.errors import InputError
from ..core.tensor_files import Tensors
from ..training.stepper import strip_prefix
from .catalogue import NamedEncoder, similar_names
from .custom_models import CUSTOM_MODELS, ModelWithHead
from .network import LoadedModel
from .settings import Preprocessing
from .slide_catalogue import SLIDE_ENCODERS
from .weights import config_folder, has_parameters, load_strictly, read_weights, select_weights

_PATCH_WEIGHTS = "patch_embed.proj.weight"
# timm then resamples the position embedding for each input, and pads the input to a whole number of patches.
_ANY_SIZE: dict[str, Any] = {"dynamic_img_size": True, "dynamic_img_pad": True}


def from_module(name: str, model: Any) -> LoadedModel:
    """Read a timm model's preprocessing and tokens. Any other module gets unchanged tiles and does its own pooling."""
    preprocessing = Preprocessing(None)
    if config := getattr(model, "pretrained_cfg", None):
        mean, std = tuple(config["mean"]), tuple(config["std"])
        # The configuration keeps its default size when the model is built for another one.
        built_for = config.get("fixed_input_size") and getattr(getattr(model, "patch_embed", None), "img_size", None)
        size = (built_for if isinstance(built_for, tuple) else config["input_size"])[-1]
        preprocessing = Preprocessing(size, config["interpolation"], mean, std)
    has_class_token = getattr(model, "cls_token", None) is not None
    return LoadedModel(name, model, preprocessing, getattr(model, "num_prefix_tokens", 0) if has_class_token else 0)


def create_timm(
    name: str,
    weights: Path | None,
    pretrained: bool,
    size: int | None = None,
    size_from_weights: bool = False,
    arguments: dict[str, Any] | None = None,
) -> Any:
    """Build a model with a fixed input size for `size`, or else for the size of its weights or for its default.

    With a `size` of 0, a ViT accepts any size.
    """
    import timm

    if ":" not in name and not timm.is_model(name):
        raise _unknown_encoder(name, timm.list_models())
    if ":" in name and (folder := config_folder(weights)):
        name = f"local-dir:{folder}"
    create = partial(timm.create_model, name, pretrained=pretrained and not weights, num_classes=0, **arguments or {})
    model = create()
    tensors = select_weights(read_weights(weights), partial(_fits, model)) if pretrained and weights else None
    options = _ANY_SIZE if size == 0 and hasattr(model, "dynamic_img_size") else {}
    if tensors and size_from_weights:
        size = size or _trained_size(model, tensors)
    config = model.pretrained_cfg
    if size and config.get("fixed_input_size") and size != config["input_size"][-1]:
        options = options | {"img_size": size}
    if options:
        model = create(**options)
    if tensors is not None:
        _load(model, tensors)
    return model


def _unknown_encoder(name: str, timm_names: list[str]) -> InputError:
    if variants := SLIDE_ENCODERS.get(name.casefold()):
        return InputError(
            f"{name} is a slide encoder; embed with --encoder {variants[0].tile_encoder}, "
            f"and then run `tilestream pool RUN --method {variants[0].name}`"
        )
    if similar := similar_names(name) or get_close_matches(name, timm_names, 3, cutoff=0.75):
        return InputError(f"unknown encoder {name!r}; use {' or '.join(similar)}, or see `tilestream encoders`")
    return InputError(
        f"unknown encoder {name!r}; give a name from `tilestream encoders`, a timm name, a Hugging Face id, "
        "a model's folder, or FILE.py:FUNCTION"
    )


def create_named_timm(named: NamedEncoder, weights: Path | None, pretrained: bool, size: int | None) -> Any:
    import timm

    arguments: dict[str, Any] = named.arguments | {
        "img_size": size or named.preprocessing.crop or named.preprocessing.size
    }
    is_vit = named.architecture.startswith("vit")
    if size == 0:
        arguments |= _ANY_SIZE if is_vit else {"strict_img_size": False}
    if "mlp_layer" in arguments:
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    # Drawing a billion random weights only to replace them takes longer than reading the real ones.
    # A Swin model has buffers that are in no weights file, so it needs real memory from the start.
    with torch.device("meta") if pretrained and is_vit else nullcontext():
        model = timm.create_model(named.architecture, num_classes=0, **arguments)
        if named.custom_model:
            model = CUSTOM_MODELS[named.custom_model](model, named.width)
    if not pretrained:
        return model
    tensors = read_weights(weights) if weights else _download(named)
    _load(model, select_weights(tensors, partial(_fits, model)), assign=True)
    return model.float()


def _download(named: NamedEncoder) -> Tensors:
    from huggingface_hub import hf_hub_download
    from timm.models import load_state_dict_from_hf

    if not named.hub_id:
        raise InputError(f"the weights of {named.name} are not on Hugging Face; {named.download_hint}")
    if named.is_in_dataset:
        return read_weights(Path(hf_hub_download(named.hub_id, named.weights_file, repo_type="dataset")))
    return load_state_dict_from_hf(named.hub_id, named.weights_file, weights_only=True)


def _trained_size(model: Any, tensors: Tensors) -> int | None:
    """Return the input size that a ViT's position embedding was trained for, if it is not the size of `model`."""
    positions, patches = tensors.get("pos_embed"), getattr(model, "patch_embed", None)
    if positions is None or positions.ndim != 3 or patches is None or not getattr(patches, "grid_size", None):
        return None
    side = math.isqrt(positions.shape[1])  # Rounding down leaves out the class token and the registers.
    if positions.shape[1] == model.pos_embed.shape[1] or side == patches.grid_size[0]:
        return None
    return side * (patches.img_size[0] // patches.grid_size[0])


def _to_timm_layout(model: Any, tensors: Tensors) -> Tensors:
    if isinstance(model, ModelWithHead):
        own = model.from_published(tensors)
        trunk = _to_timm_layout(model.trunk, strip_prefix(own, "trunk."))
        return own | {f"trunk.{key}": value for key, value in trunk.items()}
    if "mask_token" in tensors:  # DINOv2's training code numbers its blocks as blocks.CHUNK.BLOCK
        tensors = {re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", key): value for key, value in tensors.items()}
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    return convert(dict(tensors), model) if convert else tensors


def _fits(model: Any, tensors: Tensors) -> bool:
    try:
        return has_parameters(model, _to_timm_layout(model, tensors))
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError):  # timm cannot convert them
        return False


def _load(model: Any, tensors: Tensors, assign: bool = False) -> None:
    """Load strictly. timm's own loader allows any key to be missing once the classifier is dropped."""
    has_head = isinstance(model, ModelWithHead)
    trunk = model.trunk if has_head else model
    # timm would resample the patch embedding, and so accept the weights of a model with another patch size.
    given = (strip_prefix(model.from_published(tensors), "trunk.") if has_head else tensors).get(_PATCH_WEIGHTS)
    own = trunk.state_dict().get(_PATCH_WEIGHTS)
    if given is not None and own is not None and given.numel() != own.numel():
        raise ValueError(f"{_PATCH_WEIGHTS} has the shape {list(given.shape)}, not {list(own.shape)}")
    tensors = _to_timm_layout(model, tensors)
    classifier = trunk.pretrained_cfg.get("classifier") or ()
    heads = (classifier,) if isinstance(classifier, str) else classifier
    unused = (("trunk." if has_head else "") + head.partition(".")[0] + "." for head in (*heads, "AuxLogits"))
    load_strictly(model, tensors, tuple(unused), assign)
