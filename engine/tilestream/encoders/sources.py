"""From what `--encoder` says to a model with its weights."""

import json
from dataclasses import replace
from pathlib import Path

from ..core.errors import InputError
from .catalogue import RESNET50, NamedEncoder, find_named
from .checkpoint import Checkpoint
from .from_code import code_network, is_code
from .from_timm import create_named_vit, create_timm, timm_network
from .from_transformers import transformers_network
from .network import Network
from .preprocessing import Preprocessing
from .settings import EncoderSettings
from .weights import config_folder, explain_load_errors


def load_network(settings: EncoderSettings, checkpoint: Checkpoint | None, pretrained: bool) -> Network:
    name, weights, size = settings.encoder, settings.weights, settings.input_size
    if weights and not weights.exists():
        raise InputError(f"there is no weights file {weights}; check the path")
    if checkpoint:
        return _pretrained_here(checkpoint)
    if named := find_named(settings):
        with explain_load_errors(named.name, bool(weights), named.hub_id, named.gated):
            return _named(named, weights, pretrained, size)
    folder = Path(name).expanduser()
    is_folder = folder.is_dir() and bool(config_folder(folder))
    with explain_load_errors(name, bool(weights) or is_folder, hub_id=name.rpartition(":")[2]):
        if is_code(settings):
            return code_network(settings)
        if is_folder:
            return _configured(folder.resolve().name, str(folder), weights or folder, pretrained, size)
        if "/" in name and ":" not in name:
            return _configured(name, name, weights, pretrained, size)
        return timm_network(name, create_timm(name, weights, pretrained, size, size_from_weights=True))


def _pretrained_here(checkpoint: Checkpoint) -> Network:
    if checkpoint.collapsed:
        raise InputError(f"{checkpoint.file} collapsed in training and gives all tiles the same output; train it again")
    return replace(
        timm_network(f"{checkpoint.arch} from pretrain", checkpoint.backbone()),
        preprocessing=Preprocessing(checkpoint.tiles["size"], mean=tuple(checkpoint.mean), std=tuple(checkpoint.std)),
        # A model trained in bfloat16 has had no reason to stay within float16's range.
        half="bfloat16" if checkpoint.precision == "bfloat16" else "float16",
        facts={"pretrained_on": checkpoint.seen},
    )


def _named(named: NamedEncoder, weights: Path | None, pretrained: bool, size: int | None) -> Network:
    if named is RESNET50:
        model = create_timm(named.architecture, weights, pretrained)
        return Network(named.name, model, named.preprocessing, stored_in=("float16", "bfloat16"))
    if named.library == "timm":
        network = timm_network(named.name, create_named_vit(named, weights, pretrained, size))
    else:
        network = transformers_network(named.name, named.hub_id, weights, pretrained, named)
    return replace(
        network,
        preprocessing=named.preprocessing,
        pooling=named.pooling,
        half="bfloat16" if named.precision == "bfloat16" else "float16",
        stored_in=("float16",) if named.precision == "float16" else (),
        facts={"source": named.hub_id, "licence": named.licence, "trained_on": list(named.trained_on)},
    )


def _configured(name: str, source: str, weights: Path | None, pretrained: bool, size: int | None) -> Network:
    """A hub repository or a folder, whose config.json tells which library it is for."""
    from huggingface_hub import hf_hub_download

    folder = config_folder(weights) or (Path(source) if Path(source).is_dir() else None)
    config = folder / "config.json" if folder else Path(hf_hub_download(source, "config.json"))
    if "architecture" not in json.loads(config.read_bytes()):
        return transformers_network(name, source, weights, pretrained)
    timm_name = f"local-dir:{folder}" if folder else f"hf-hub:{source}"
    return timm_network(name, create_timm(timm_name, weights, pretrained, size, size_from_weights=True))
