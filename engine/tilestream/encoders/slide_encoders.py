"""Loads the slide encoders. Feather and CHIEF are built here, and TITAN and PRISM run their authors' code."""

import json
import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ..core.arrays import Indices
from ..core.devices import Device
from ..core.errors import InputError, SlideError
from ..core.tensor_files import Tensors
from ..training.stepper import strip_prefix
from .catalogue import NAMED_ENCODERS
from .slide_catalogue import NamedSlideEncoder
from .weights import explain_load_errors, load_strictly, read_weights, weights_hash

_ROWS_AT_ONCE = 1 << 15
_AUTO_CLASSES = "AutoModel", "AutoConfig"
_TITAN_HEADS = 12
# Coordinates are rounded to whole pixels, so a tile may lie this far before the start of its grid cell.
_ROUNDING_PIXELS = 2
_MOST_TILES_SHARING_A_CELL = 0.01


class GatedAttentionPooling(nn.Module):
    """CLAM's gated attention. It averages the projected features, or with `pools_input` the features themselves."""

    def __init__(self, width: int, attention_width: int, pools_input: bool) -> None:
        super().__init__()
        self.pools_input = pools_input
        self.projection = nn.Linear(width, 512)
        self.attention_a = nn.Sequential(nn.Linear(512, attention_width), nn.Tanh())
        self.attention_b = nn.Sequential(nn.Linear(512, attention_width), nn.Sigmoid())
        self.attention_c = nn.Linear(attention_width, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        parts = [self.projection(part).relu_() for part in features.split(_ROWS_AT_ONCE)]
        scores = torch.cat([self.attention_c(self.attention_a(part) * self.attention_b(part)) for part in parts])
        return scores[:, 0].softmax(0) @ (features if self.pools_input else torch.cat(parts))


@dataclass(frozen=True)
class SlideEncoder:
    """A loaded slide encoder. Call it with a slide's features, coordinates and tile spacing."""

    named: NamedSlideEncoder
    model: Any
    device: Device
    origin: dict[str, Any]
    """What a result records about the model."""

    @torch.inference_mode()
    def __call__(self, features: NDArray[np.float32], coords: Indices, spacing: float) -> torch.Tensor:
        x = torch.from_numpy(features).to(self.device.memory)
        if not self.named.has_remote_code:
            return self.model(x)
        # The features stay in float32, because TITAN cannot place float16 on its grid.
        with self.device.selected(), self.device.autocast(self.device.automatic_precision("float16")):
            if self.named.name == "prism":
                return self.model.slide_representations(x[None])["image_embedding"]
            self._require_memory_for_titan(len(x))
            corners, step = _on_whole_pixel_grid(coords, spacing)
            return self.model.encode_slide_from_patch_features(
                x[None], torch.from_numpy(corners).to(x.device)[None], np.int64(step)
            )

    def _require_memory_for_titan(self, tiles: int) -> None:
        """TITAN holds a bias for every head and pair of tiles. Without this check, the system would end the job."""
        needed = _TITAN_HEADS * tiles**2 * self.device.choose(gpu=2, cpu=4)
        available = self.device.free_bytes(on_cpu=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if needed > available:
            raise SlideError(
                f"TITAN needs at least {needed / 1e9:,.0f} GB for {tiles:,} tiles, and {self.device.memory} has "
                f"{available / 1e9:,.0f} GB; select fewer tiles, or use another --device"
            )


def load_slide_encoder(
    named: NamedSlideEncoder, weights: Path | None, revision: str | None, trust_remote_code: bool, device: Device
) -> SlideEncoder:
    if weights and not weights.exists():
        raise InputError(f"there is no weights file {weights}; check the path")
    if not (weights or named.hub_id):
        raise InputError(f"the weights of {named.name} are not on Hugging Face; {named.download_hint}")
    revision = None if weights else revision or named.revision
    if named.has_remote_code:
        _require_consent(named, weights, revision, trust_remote_code)
    with explain_load_errors(named.name, bool(weights), named.hub_id, gated=True):
        source = weights or _download(named, revision)
        model = _from_own_code(named, source) if named.has_remote_code else _attention_model(named, source)
    origin = {"source": named.hub_id, "revision": revision, "licence": named.licence}
    return SlideEncoder(named, model.eval().to(device.memory), device, origin | {"weights_sha256": weights_hash(model)})


def _require_consent(named: NamedSlideEncoder, weights: Path | None, revision: str | None, is_trusted: bool) -> None:
    page = f"https://huggingface.co/{named.hub_id}"
    if not (weights or revision):
        raise InputError(
            f"{named.name} runs Python code from its repository, which may change; choose a commit at "
            f"{page}/commits/main, read its code, and give its full hash as --revision, with --trust-remote-code"
        )
    if not is_trusted:
        place = weights or f"{page}/tree/{revision}"
        raise InputError(f"{named.name} runs the Python code in {place}; read it, and then give --trust-remote-code")


def _download(named: NamedSlideEncoder, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["model.safetensors", *(["*.py", "*.json"] if named.has_remote_code else [])]
    return Path(snapshot_download(named.hub_id, revision=revision, allow_patterns=patterns))


def _attention_model(named: NamedSlideEncoder, source: Path) -> nn.Module:
    width, tensors = NAMED_ENCODERS[named.tile_encoder].width, read_weights(source)
    if named.name == "chief":
        model = GatedAttentionPooling(width, 256, pools_input=True)
        scope, projection, attention = "attention_net.", "0.", "3."
    else:
        model = GatedAttentionPooling(width, 384, pools_input=False)
        scope, projection, attention = "model.", "patch_embed.0.", "global_attn."
    own: Tensors = {}
    for key, value in strip_prefix(tensors, scope).items():
        name = key.replace(projection, "projection.", 1) if key.startswith(projection) else key.removeprefix(attention)
        own[name] = value
    load_strictly(model, own, heads=("classifier.",))
    return model


def _from_own_code(named: NamedSlideEncoder, folder: Path) -> nn.Module:
    """Build the model and load its weights ourselves, since `from_pretrained` of transformers 5 fails on TITAN."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json; give --weights the folder with the model's code and weights")
    classes = json.loads((folder / "config.json").read_bytes())["auto_map"]
    if elsewhere := next((classes[name] for name in _AUTO_CLASSES if "--" in classes[name]), None):
        raise InputError(
            f"the config.json of {named.name} takes its code from the repository {elsewhere.partition('--')[0]}, "
            "at no fixed revision; give --weights a download of the model's own repository"
        )

    try:
        model_class, config_class = (get_class_from_dynamic_module(classes[name], folder) for name in _AUTO_CLASSES)
        if named.name == "prism":
            # transformers copies the code for each class, so this must be the copy that the model's class imports.
            decoder = import_module("..biogpt_hf", model_class.__module__).BioGptForCausalLM
            if isinstance(tied := decoder._tied_weights_keys, list):  # transformers 5 needs a dict.
                decoder._tied_weights_keys = dict.fromkeys(tied, "biogpt.embed_tokens.weight")
        model = model_class(cast(Any, config_class).from_pretrained(folder))
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"the code of {named.name} needs a package that cannot be imported ({cause})") from error
    if named.name == "prism":
        model.text_decoder = None  # It only writes reports.
    load_strictly(model, read_weights(folder), heads=("text_decoder.",))
    return model.float()


def _on_whole_pixel_grid(coords: Indices, spacing: float) -> tuple[Indices, int]:
    """TITAN divides coordinates by a whole number. With a fractional spacing, that would merge or skip grid cells."""
    origin, step = coords.min(axis=0), round(spacing)
    cells = np.floor((coords - origin + _ROUNDING_PIXELS) / spacing).astype(np.int64)
    if (shared := len(cells) - len(np.unique(cells, axis=0))) > _MOST_TILES_SHARING_A_CELL * len(cells):
        raise SlideError(
            f"TITAN needs tiles on a grid, but {shared:,} tiles share their cell with another; "
            "embed the slide again without --coords-from"
        )
    return origin + cells * step, step
