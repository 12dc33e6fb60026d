"""Finds out what `--encoder` names, and loads that model with its weights."""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from ..core.errors import InputError, one_line
from ..core.user_code import is_reference, load_function
from .catalogue import RESNET50, NamedEncoder, find_named
from .checkpoint import EncoderCheckpoint
from .from_timm import create_named_timm, create_timm, from_module
from .from_transformers import load_transformers, untrained_transformers
from .network import LoadedModel
from .settings import EncoderSettings, Preprocessing
from .weights import config_folder, explain_load_errors, has_parameters, load_strictly, read_weights, select_weights

# These names of timm's have the same form as MODULE:FUNCTION.
TIMM_PREFIXES = ("timm:", "hf_hub:")


def load_model(settings: EncoderSettings, checkpoint: EncoderCheckpoint | None, pretrained: bool) -> LoadedModel:
    name, size = settings.encoder, settings.input_size
    weights = Path(settings.weights) if settings.weights else None
    if weights and not weights.exists():
        raise InputError(f"there is no weights file {weights}; check the path")
    if checkpoint:
        return _from_checkpoint(checkpoint, size)
    if named := find_named(settings):
        with explain_load_errors(named.name, bool(weights), named.hub_id, named.gated):
            return _from_catalogue(named, weights, pretrained, size)
    folder = Path(name).expanduser()
    is_folder = folder.is_dir() and bool(config_folder(folder))
    with explain_load_errors(name, bool(weights) or is_folder, hub_id=name.rpartition(":")[2]):
        if settings.module is not None or (is_reference(name) and not name.startswith(TIMM_PREFIXES)):
            return _from_user_code(settings)
        if is_folder:
            return _from_config(folder.resolve().name, str(folder), weights or folder, pretrained, size)
        if "/" in name and ":" not in name:
            return _from_config(name, name, weights, pretrained, size)
        return from_module(name, create_timm(name, weights, pretrained, size, size_from_weights=True))


def _from_checkpoint(checkpoint: EncoderCheckpoint, size: int | None) -> LoadedModel:
    if checkpoint.collapsed:
        raise InputError(f"{checkpoint.file} collapsed in training and gives all tiles the same output; train it again")
    name = f"{checkpoint.arch} from pretrain"
    if checkpoint.library == "transformers":
        loaded = untrained_transformers(name, checkpoint.arguments)
        checkpoint.load_into(loaded.model)
    elif size in (None, checkpoint.tiles["size"]):
        loaded = from_module(name, checkpoint.backbone())
    else:
        arguments = {key: value for key, value in checkpoint.arguments.items() if key != "img_size"}
        loaded = from_module(name, create_timm(checkpoint.arch, checkpoint.file, True, size, True, arguments))
    return replace(
        loaded,
        preprocessing=Preprocessing(checkpoint.tiles["size"], mean=tuple(checkpoint.mean), std=tuple(checkpoint.std)),
        # A model trained in bfloat16 may exceed the range of float16.
        preferred_precision="bfloat16" if checkpoint.precision == "bfloat16" else "float16",
        origin={"pretrained_on": checkpoint.seen},
    )


def _from_catalogue(named: NamedEncoder, weights: Path | None, pretrained: bool, size: int | None) -> LoadedModel:
    if named is RESNET50:
        model = create_timm(named.architecture, weights, pretrained)
        return LoadedModel(
            named.name,
            model,
            named.preprocessing,
            precisions_without_autocast=("float16", "bfloat16"),
            is_truncated_resnet=True,
        )
    if named.library == "timm":
        loaded = from_module(named.name, create_named_timm(named, weights, pretrained, size))
    else:
        loaded = load_transformers(named.name, named.hub_id, weights, pretrained, named)
    return replace(
        loaded,
        preprocessing=named.preprocessing,
        pooling=named.pooling,
        preferred_precision="bfloat16" if named.precision == "bfloat16" else "float16",
        precisions_without_autocast=("float16",) if named.precision == "float16" else (),
        origin={"source": named.hub_id, "licence": named.licence, "trained_on": list(named.trained_on)},
    )


def _from_config(name: str, source: str, weights: Path | None, pretrained: bool, size: int | None) -> LoadedModel:
    """Load a hub repository or a folder. Its config.json shows which library it is for."""
    from huggingface_hub import hf_hub_download

    folder = config_folder(weights) or (Path(source) if Path(source).is_dir() else None)
    config = folder / "config.json" if folder else Path(hf_hub_download(source, "config.json"))
    if "architecture" not in json.loads(config.read_bytes()):
        return load_transformers(name, source, weights, pretrained)
    timm_name = f"local-dir:{folder}" if folder else f"hf-hub:{source}"
    return from_module(name, create_timm(timm_name, weights, pretrained, size, size_from_weights=True))


def _from_user_code(settings: EncoderSettings) -> LoadedModel:
    if settings.module is None:
        own = replace(_call_user_function(settings.encoder), encoder=Path(settings.encoder).name)
    else:
        own = replace(settings, module=copy.deepcopy(settings.module))  # The caller's module must not change.
    loaded = from_module(own.encoder, own.module)
    if settings.weights:
        tensors = select_weights(read_weights(Path(settings.weights)), partial(has_parameters, loaded.model))
        load_strictly(loaded.model, tensors)
    return replace(loaded, preprocessing=loaded.preprocessing.overridden(own))


def _call_user_function(reference: str) -> EncoderSettings:
    function = load_function(reference)
    try:
        made = function()
        module, preprocessing = made if isinstance(made, tuple) else (made, {})
        own = EncoderSettings(module=module, **preprocessing)
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise InputError(f"cannot make a model with {reference} ({cause}); check the name and the code") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}; make it return a torch.nn.Module")
    return own
