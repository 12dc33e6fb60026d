"""The encoder file that `pretrain` writes. It holds timm's weights, the preprocessing and the training slides."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ..core.atomic_writes import replace_file, to_json
from ..core.errors import InputError, one_line
from ..core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ..stain.vahadane import StainTarget
from ..training.backbones import create_backbone, timm_arguments
from .catalogue import find_named
from .from_transformers import untrained_transformers
from .settings import EncoderSettings

WEIGHTS = "model.safetensors"

TILE_SETTINGS = ("size", "mpp", "overlap", "stain", "max_background", "icc", "upsample")


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model again without a download."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of timm's `create_model`, or the configuration of a transformers model."""
    library: Literal["timm", "transformers"] = "timm"

    @property
    def weights_place(self) -> str:
        """The submodule of the backbone whose weights a checkpoint holds."""
        return "" if self.library == "timm" else "model"

    def create_backbone(self, size: int) -> tuple[nn.Module, int]:
        """Return an untrained model from normalised images of `size` pixels to features, and their width."""
        if self.library == "timm":
            return create_backbone(self.name, size, self.arguments)
        loaded = untrained_transformers(self.name, self.arguments)
        model = loaded.with_pooling(loaded.choose_pooling(EncoderSettings()))
        try:
            with torch.no_grad():
                width = model.eval()(torch.zeros(1, 3, size, size)).shape[1]
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self.name} cannot take {size} px tiles ({one_line(error)}); change --size") from error
        return model.train(), width


@dataclass(frozen=True)
class EncoderCheckpoint:
    arch: str
    step: int
    precision: str
    tiles: dict[str, Any]
    """The values of `TILE_SETTINGS`."""
    stain_target: dict[str, Any]
    seen: dict[str, list[str]]
    """The ids of the `slides` and `patients` that it may have been trained on."""
    file: Path = field(compare=False)
    mean: tuple[float, ...] = (0, 0, 0)
    """`mean` and `std` normalise RGB values from 0 to 1 for the model."""
    std: tuple[float, ...] = (1, 1, 1)
    collapsed: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    library: Literal["timm", "transformers"] = "timm"
    method: str = "moco"
    init: str | None = None
    """The weights that the job started from."""
    earlier_steps: int = 0
    """The number of steps of the jobs that this one continued."""

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.arch, self.arguments, self.library)

    @property
    def target(self) -> StainTarget:
        return StainTarget(tuple(map(tuple, self.stain_target["stains"])), tuple(self.stain_target["peaks"]))

    def save(self, weights: Tensors) -> None:
        facts = {name: value for name, value in asdict(self).items() if name != "file"}
        write_tensors(self.file, weights, {"encoder": facts})
        replace_file(self.file.with_name("encoder.json"), to_json(facts))

    def save_configuration(self) -> None:
        """Write config.json, with which timm and transformers can load the folder themselves."""
        configuration, size = self.arguments, self.tiles["size"]
        if self.library == "timm":
            preprocessing = {"input_size": [3, size, size], "mean": self.mean, "std": self.std, "crop_pct": 1.0}
            configuration = {
                "architecture": self.arch.partition(".")[0],
                "num_classes": 0,
                "model_args": timm_arguments(self.arch, size, self.arguments),
                "pretrained_cfg": preprocessing | {"interpolation": "bilinear", "num_classes": 0},
            }
        replace_file(self.file.with_name("config.json"), to_json(configuration))

    def backbone(self) -> nn.Module:
        model, _ = self.architecture.create_backbone(self.tiles["size"])
        self.load_into(model.get_submodule(self.architecture.weights_place))
        return model

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(read_tensors(self.file))
        except RuntimeError as error:
            cause = one_line(Exception(" ".join(str(error).split())))[:300]
            raise InputError(f"{self.file} does not fit {self.arch} ({cause}); copy the checkpoint again") from error


def find_checkpoint(settings: EncoderSettings) -> EncoderCheckpoint | None:
    """Return None if the encoder is not from `pretrain`. An unrelated folder with a model's name is ignored."""
    path, is_named = Path(settings.encoder).expanduser(), find_named(settings) is not None
    if settings.module is not None or (is_named and settings.weights):
        return None
    file = path / WEIGHTS if path.is_dir() else path
    if (path / "config.json").is_file() and not (path / "encoder.json").is_file():
        return None  # timm or transformers saved this folder.
    if not file.is_file():
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", settings.encoder) and not path.parent.is_dir()
        if ":" not in settings.encoder and "/" in settings.encoder and not (is_hub_id or is_named):
            raise InputError(f"there is no checkpoint at {path}; give the --out of `pretrain`, once it has saved")
        return None
    if settings.weights:
        raise InputError(f"{path} has its own weights; leave out --weights")
    return EncoderCheckpoint(**read_facts(file, "encoder"), file=file)
