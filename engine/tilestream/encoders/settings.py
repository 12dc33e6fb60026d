"""Which encoder, and how it runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..core.settings import StrPath, check_choices, option, require
from ..training.settings import Precision

if TYPE_CHECKING:
    from torch import nn

Pooling = Literal["auto", "cls", "mean", "cls+mean"]

EncoderPrecision = Literal[Precision, "fp8"]


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """How an encoder runs. These apply to every encoder of a job."""

    precision: EncoderPrecision = option(
        "auto", "auto is half precision on a GPU and float32 on the CPU. fp8 is faster and less exact."
    )
    pooling: Pooling = option("auto", "For a transformer: its class token, the mean of its patch tokens, or both.")
    no_compile: bool = option(False, "Do not compile a transformer's blocks: a quicker start, and a slower run.")
    input_size: int | None = option(
        None, "Resize whole tiles to this many pixels for the model; 0 does not resize. By default the model's own."
    )
    no_crop: bool = option(False, "Give the model the whole tile where its preprocessing would crop the centre.")
    token_pooling: Pooling = "auto"
    """What `auto` means for a model with a class token. Presets set it."""
    crop_from: int | None = None
    """With `input_size`: tiles are resized to this, and the model sees their centre. Presets set it."""
    mean: tuple[float, ...] | None = None
    """With `std`: normalisation of RGB from 0 to 1, in place of the model's own."""
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "input_size", self.input_size is None or 0 <= self.input_size <= 4096, "from 0 to 4096")
        require(self, "mean", self.mean is None or len(self.mean) == 3, "three numbers")
        require(self, "std", self.std is None or (len(self.std) == 3 and min(self.std) > 0), "three positive numbers")


@dataclass(frozen=True)
class EncoderSettings(EncoderOptions):
    encoder: str = option(
        "resnet50",
        "A name from `tilestream encoders`, a timm name, a Hugging Face id, a model's folder, or FILE.py:FUNCTION.",
    )
    weights: StrPath | None = option(None, "A weights file or folder to load in place of a download.")
    module: "nn.Module | None" = field(default=None, repr=False)
    """The model itself, from [N, 3, H, W] to [N, width]. `encoder` is then only its name in the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.module is not None and self.encoder == EncoderSettings.encoder:
            object.__setattr__(self, "encoder", type(self.module).__name__)

    @classmethod
    def from_description(cls, description: dict[str, Any], encoder: str, weights: Path | None) -> "EncoderSettings":
        """Settings that repeat the pooling and preprocessing in a run's description of its encoder."""
        if "size" not in description:  # an imported run
            return cls(encoder, weights)
        size, crop = description["size"], description.get("crop")
        stored = {name: description[name] for name in ("pooling", "mean", "std")}
        return cls(encoder, weights, input_size=crop or size or 0, crop_from=size if crop else None, **stored)
