"""Which encoder to use, how it runs, and how its input is prepared."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..core.settings import StrPath, check_choices, option, require
from ..training.settings import Precision

if TYPE_CHECKING:
    from torch import nn

    from tilestream_kernels.crop import Filter

Pooling = Literal["auto", "cls", "mean", "cls+mean"]

EncoderPrecision = Literal[Precision, "fp8"]


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """How an encoder runs. These apply to every encoder of a job."""

    precision: EncoderPrecision = option(
        "auto", "auto means half precision on a GPU and float32 on the CPU. fp8 is faster but less exact."
    )
    pooling: Pooling = option("auto", "For a transformer, use its class token, the mean of its patch tokens, or both.")
    no_compile: bool = option(False, "Do not compile a transformer's blocks. The job starts sooner but runs slower.")
    input_size: int | None = option(
        None,
        "Resize tiles to this many pixels for the model, or not at all with 0. The default is its own size.",
    )
    no_crop: bool = option(False, "Give the model the whole tile even if its preprocessing crops the centre.")
    token_pooling: Pooling = "auto"
    """What `auto` means for a model with a class token. Presets set it."""
    crop_from: int | None = None
    """Tiles are resized to this size, and the model sees the central `input_size` pixels. Presets set it."""
    mean: tuple[float, ...] | None = None
    """`mean` and `std` replace the model's own normalisation of RGB values from 0 to 1."""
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
    weights: StrPath | None = option(None, "A weights file or folder to load instead of downloading one.")
    module: "nn.Module | None" = field(default=None, repr=False)
    """The model itself, from [N, 3, H, W] to [N, width]. `encoder` is then only its name in the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.module is not None and self.encoder == EncoderSettings.encoder:
            object.__setattr__(self, "encoder", type(self.module).__name__)

    @classmethod
    def from_description(cls, description: dict[str, Any], encoder: str, weights: Path | None) -> "EncoderSettings":
        """Return settings that repeat the pooling and preprocessing in a run's description of its encoder."""
        if "size" not in description:  # The run was imported.
            return cls(encoder, weights)
        size, crop = description["size"], description.get("crop")
        stored = {name: description[name] for name in ("pooling", "mean", "std")}
        return cls(encoder, weights, input_size=crop or size or 0, crop_from=size if crop else None, **stored)


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects of its input."""

    size: int | None
    """Tiles are resized to this size. With None they keep their own."""
    filter: "Filter" = "bilinear"
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    crop: int | None = None
    """The side of the central square that the model sees, if that is not the whole tile."""

    def overridden(self, settings: EncoderSettings) -> "Preprocessing":
        size, crop = self.size, self.crop
        if settings.input_size and settings.crop_from:
            size, crop = settings.crop_from, settings.input_size
        elif settings.input_size is not None:
            size, crop = settings.input_size or None, None
        if settings.no_crop and crop:
            size, crop = crop, None
        mean, std = tuple(settings.mean or self.mean), tuple(settings.std or self.std)
        return replace(self, size=size, crop=crop, mean=mean, std=std)
