"""Loads vision models of the transformers library. Code in a model's repository is never run."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tilestream_kernels.crop import Filter

from ..core.errors import InputError
from .catalogue import NamedEncoder
from .network import LoadedModel
from .settings import Pooling, Preprocessing
from .weights import config_folder, read_weights, require_fit, select_weights

_PILLOW_FILTERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CLASS_TOKENS = ("cls_token", "class_embedding", "distillation_token")


def load_transformers(
    name: str, source: str, weights: Path | None, pretrained: bool, named: NamedEncoder | None = None
) -> LoadedModel:
    """`source` is a hub id or a folder. A configuration beside `weights` takes its place."""
    import transformers

    folder = config_folder(weights)
    source = str(folder or source)
    with _quietly(transformers.logging):
        if named and not folder and (weights or not pretrained):
            config = transformers.AutoConfig.for_model(named.architecture, **named.arguments)
        else:
            config = _read_config(name, source)
        model = _create(config, source, weights, pretrained)
        preprocessing = named.preprocessing if named else _read_preprocessing(name, source)
    return _from_model(name, model, preprocessing)


def untrained_transformers(name: str, configuration: dict[str, Any]) -> LoadedModel:
    from transformers import AutoConfig

    return _from_model(name, _create(AutoConfig.for_model(**configuration), "", None, False), Preprocessing(None))


def _from_model(name: str, model: Any, preprocessing: Preprocessing) -> LoadedModel:
    config = model.config
    if has_text_tower := hasattr(model, "vision_model"):
        model = _VisionTower(model)
    elif model.main_input_name != "pixel_values":
        raise InputError(f"{name} does not take images; choose a vision model")
    prefix_tokens = sum(key.rpartition(".")[2] in _CLASS_TOKENS for key, _ in model.named_parameters())
    prefix_tokens += getattr(config, "num_register_tokens", 0)
    pooled = _VisionTower.embed if has_text_tower else _own_pooling
    pooling: Pooling = "auto" if has_text_tower else "cls"
    configuration = json.loads(config.to_json_string()) | {"model_type": config.model_type}
    return LoadedModel(name, model, preprocessing, prefix_tokens, _tokens, pooled, pooling, configuration=configuration)


class _VisionTower(torch.nn.Module):
    """The image half of a model such as CLIP."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower, self.projection = model.vision_model, getattr(model, "visual_projection", torch.nn.Identity())

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return _run(self.tower, pixel_values)

    def embed(self, x: torch.Tensor) -> torch.Tensor:
        return self.projection(_own_pooling(self, x))


def _run(model: Any, x: torch.Tensor) -> Any:
    """Most of transformers' ViTs accept another size than their own only if they are told to interpolate."""
    own_size = getattr(getattr(model, "config", None), "image_size", None)
    if x.shape[-1] != own_size and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        return model(pixel_values=x, interpolate_pos_encoding=True)
    return model(pixel_values=x)


def _tokens(model: Any, x: torch.Tensor) -> torch.Tensor:
    return _run(model, x).last_hidden_state


def _own_pooling(model: Any, x: torch.Tensor) -> torch.Tensor:
    output = _run(model, x)
    if (pooled := getattr(output, "pooler_output", None)) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state
    return states.mean((2, 3) if states.ndim == 4 else 1)


def _read_config(name: str, source: str) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    stated, _ = PreTrainedConfig.get_config_dict(source)
    if stated.get("model_type") not in CONFIG_MAPPING or "AutoModel" in stated.get("auto_map", ()):
        raise InputError(
            f"{name} needs code that transformers lacks, and downloaded code is never run; "
            "build it in a function of your own, and give --encoder FILE.py:FUNCTION"
        )
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if hasattr(config, "mask_ratio"):  # A masked autoencoder would hide patches at random.
        config.mask_ratio = 0.0
    return config


def _create(config: Any, source: str, weights: Path | None, pretrained: bool) -> Any:
    from transformers import MODEL_MAPPING

    model_class: Any = MODEL_MAPPING[type(config)]
    # Most checkpoints lack the pooling layer, which would be left random.
    options = (
        {"add_pooling_layer": False}
        if "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
        else {}
    )
    if not pretrained:
        return model_class(config, **options)
    tensors = read_weights(weights) if weights and weights != config_folder(weights) else None
    if tensors is not None:
        # Only the top-level names are compared, because transformers renames the others as it loads them.
        with torch.device("meta"):
            parts = {key.partition(".")[0] for key, _ in model_class(config, **options).named_parameters()}
        tensors = select_weights(tensors, lambda found: parts <= {key.partition(".")[0] for key in found})
    model, report = model_class.from_pretrained(
        source if tensors is None else None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        **options,
    )
    own_parts = tuple(f"{part}." for part, _ in model.named_children())
    unexpected = (key.removeprefix(f"{model.base_model_prefix}.") for key in report["unexpected_keys"])
    require_fit(report["missing_keys"], [k for k in unexpected if k.startswith(own_parts) and "mask_token" not in k])
    return model


def _read_preprocessing(name: str, source: str) -> Preprocessing:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
    except OSError as error:
        raise InputError(f"{name} has no image processor; put its preprocessor_config.json beside it") from error
    size = _side(processor["size"]) if processor.get("do_resize") else None
    crop = _side(processor["crop_size"]) if processor.get("do_center_crop") else None
    if size and size < 384 and processor.get("crop_pct"):  # ConvNeXt's processor, which ResNets use too
        size, crop = int(size / processor["crop_pct"]), size
    unit = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)
    mean, std = (
        (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else ((0,) * 3, (1,) * 3)
    )
    return Preprocessing(
        size,
        _PILLOW_FILTERS.get(processor.get("resample"), "bilinear"),
        tuple(round(value / unit, 8) for value in mean),
        tuple(round(value / unit, 8) for value in std),
        None if crop == size else crop,
    )


def _side(size: dict[str, int]) -> int:
    return size.get("shortest_edge") or size["height"]


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """Hide transformers' progress bars, and its report of the heads that are left out on purpose."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
