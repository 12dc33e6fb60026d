"""The encoder file that `pretrain` writes. It holds timm's weights, the preprocessing and the training slides."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ..core.atomic_writes import replace_file, to_json
from ..core.errors import InputError, one_line
from ..core.tensor_files import Tensors, read_facts, read_tensors, write_tensors
from ..stain.vahadane import StainTarget
from ..training.backbones import create_backbone
from .catalogue import find_named
from .settings import EncoderSettings

WEIGHTS = "model.safetensors"

TILE_SETTINGS = ("size", "mpp", "overlap", "stain", "max_background", "icc", "upsample")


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

    @property
    def target(self) -> StainTarget:
        return StainTarget(tuple(map(tuple, self.stain_target["stains"])), tuple(self.stain_target["peaks"]))

    def save(self, weights: Tensors) -> None:
        facts = {name: value for name, value in asdict(self).items() if name != "file"}
        write_tensors(self.file, weights, {"encoder": facts})
        replace_file(self.file.with_name("encoder.json"), to_json(facts))

    def backbone(self) -> nn.Module:
        model, _ = create_backbone(self.arch, self.tiles["size"])
        try:
            model.load_state_dict(read_tensors(self.file))
        except RuntimeError as error:
            cause = one_line(Exception(" ".join(str(error).split())))[:300]
            raise InputError(f"{self.file} does not fit {self.arch} ({cause}); copy the checkpoint again") from error
        return model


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
