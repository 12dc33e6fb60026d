"""The settings of `pretrain`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from ..cohorts.settings import SLIDES_HELP, SlideInputs
from ..core.errors import InputError
from ..core.jobs import JobConfig
from ..core.settings import StrPath, argument, option, require, required_option
from ..stream.settings import CacheSettings, FocusSettings
from ..tiling.settings import Stain, TileSettings
from ..training.settings import LoopSettings

RANDOM = "random"
EPOCHS = 200

_CROP, _EXTENDED_CONTEXT_SIZE = 224, 392
_DINOV2_STEPS, _DINOV2_RATE_FROM_WEIGHTS, _DINOV2_EXTRA_MPPS = 125_000, 2e-4, [1.0, 2.0]
_DINOV2_DEFAULTS = {
    "size": 256,
    "mpp": 0.5,
    "overlap": 0.0,
    "stain": "none",
    "arch": "vit_small_patch14_reg4_dinov2",
    "batch": 64,
    "slides_per_batch": RANDOM,
    "learning_rate": 4e-3,
    "weight_decay": 0.04,
}


def _by_method(name: str, moco: Any, help: str) -> Any:
    """An option whose default depends on the method."""
    return option(moco, f"{help} For DINOv2 the default is {_DINOV2_DEFAULTS[name]}.")


@dataclass(frozen=True, kw_only=True)
class PretrainingTileSettings(TileSettings):
    """The defaults are the tiles of Zhu et al. 2022, which are 1024 px at 10x before resizing."""

    size: int = _by_method("size", 299, "The side of each tile, in pixels.")
    mpp: float = _by_method("mpp", 3.425, "The pixel size of each tile, in micrometres.")
    overlap: float = _by_method("overlap", 0.25, "The fraction of a tile's side that overlaps its neighbour.")
    stain: Stain = _by_method("stain", "vahadane", "Stain normalisation, fitted once for each slide or for each tile.")


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """The model, the method and the training patients. The defaults are those of Zhu et al. 2022."""

    method: Literal["moco", "dinov2"] = option("moco", "The training method: conditional MoCo, or DINOv2.")
    arch: str = _by_method(
        "arch",
        "inception_v4",
        "Any timm model name. With a tag, as in resnet18.a1_in1k, training starts from those weights.",
    )
    init: str | Path | None = option(
        None,
        "Start from a model that `embed` can load, from an earlier job's folder, or from a weights file of --arch.",
    )
    batch: int = _by_method("batch", 128, "The number of tiles in each step, on each rank.")
    total_batch: int | None = option(None, "The number of tiles in each step on all ranks, instead of --batch.")
    slides_per_batch: str | int = _by_method(
        "slides_per_batch", "4", "The number of slides in each batch, or `random` to draw tiles from all slides."
    )
    epochs: float | None = option(
        None, f"The number of epochs, each with one batch for every slide. For MoCo the default is {EPOCHS}."
    )
    steps: int | None = option(
        None, f"The total number of steps, instead of --epochs. For DINOv2 the default is {_DINOV2_STEPS:,}."
    )
    learning_rate: float = option(
        0.03,
        "The peak learning rate. MoCo multiplies it by the number of ranks, and DINOv2 by sqrt(total batch / 1024). "
        f"For DINOv2 the default is {_DINOV2_DEFAULTS['learning_rate']}, "
        f"or {_DINOV2_RATE_FROM_WEIGHTS} from trained weights.",
    )
    weight_decay: float = _by_method("weight_decay", 1e-4, "The weight decay. DINOv2 starts with it and raises it.")
    extra_mpp: list[float] | None = option(
        None, "Also sample tiles at this pixel size. Without --mpp, the default for DINOv2 is 1 and 2."
    )
    jitter: bool = option(False, "Shift tiles randomly off the grid.")
    pool: int | None = option(None, "For slow storage, let each rank sample from only this many slides at a time.")
    pool_steps: int = option(16, "Replace the pool's oldest slide after this many steps.")
    splits: StrPath | None = option(None, "A file from `tilestream split`. Only its training patients are used.")
    split: int | None = option(None, "The number of the split in that file. The default is 0.")
    listed_only: bool = option(
        False, "Leave out training patients' slides that the split did not use, such as normal tissue."
    )
    seed: int = option(0, "The seed for the initial weights, the batches and the augmentation.")

    def __post_init__(self) -> None:
        is_count = str(self.slides_per_batch).isdecimal() and int(self.slides_per_batch) > 0
        require(self, "slides_per_batch", is_count or str(self.slides_per_batch).lower() == RANDOM, "a count or random")
        require(self, "batch", self.batch >= 4, "at least 4")
        require(self, "epochs", self.epochs is None or 0 < self.epochs < 1e9, "above 0")
        require(self, "steps", self.steps is None or self.steps > 0, "above 0")
        require(self, "total_batch", self.total_batch is None or self.total_batch >= 4, "at least 4")
        require(self, "learning_rate", 0 < self.learning_rate < float("inf"), "above 0")
        require(self, "weight_decay", 0 <= self.weight_decay < 1, "from 0 to below 1")
        if self.epochs and self.steps:
            raise InputError("--epochs and --steps both set the length; give one")
        if (self.split is not None or self.listed_only) and not self.splits:
            raise InputError("--split and --listed-only refer to a file's splits; give --splits too")

    @property
    def slide_count(self) -> int | None:
        """`slides_per_batch` as a number, or None for uniform sampling."""
        return int(self.slides_per_batch) if str(self.slides_per_batch).isdecimal() else None

    @property
    def has_weights_tag(self) -> bool:
        """timm names pretrained weights as ARCHITECTURE.TAG."""
        return "." in self.arch and not self.init


@dataclass(frozen=True, kw_only=True)
class MocoSettings:
    temperature: float = option(0.07, "The temperature of the contrastive loss.")
    key_momentum: float = option(0.999, "The momentum of the key encoder's moving average.")
    queue: int = option(65_536, "With --slides-per-batch random, the number of past keys used as negatives.")

    def __post_init__(self) -> None:
        require(self, "temperature", 0 < self.temperature < float("inf"), "above 0")
        require(self, "key_momentum", 0 <= self.key_momentum < 1, "from 0 to below 1")
        require(self, "queue", 0 < self.queue <= 1 << 22, f"from 1 to {1 << 22}")


@dataclass(frozen=True, kw_only=True)
class DinoSettings:
    crop: int | None = option(
        None, f"The side of the two global crops, in pixels. The default is {_CROP}, or --size if that is smaller."
    )
    local_crop: int | None = option(
        None, "The side of the local crops, in pixels. The default is 3/7 of --crop, rounded to whole patches."
    )
    local_crops: int = option(8, "The number of local crops of each tile.")
    extended_context: bool = option(
        False, f"Move the crops within a larger tile ({_EXTENDED_CONTEXT_SIZE} px by default) instead of zooming them."
    )
    hed: float = option(0.05, "The strength of the stain augmentation. 0.2 is strong, and 0 turns it off.")
    registers: int | None = option(
        None, "The number of register tokens of a model with random weights. The default is that of --arch."
    )
    drop_path: float = option(0.3, "The fraction of crops that skip each attention layer and MLP (stochastic depth).")
    prototypes: int = option(65_536, "The number of outputs of each head.")
    head_width: int = option(2048, "The width of each head's hidden layers.")
    bottleneck: int = option(256, "The width of each head before its prototypes.")
    shared_head: bool = option(False, "Use one head for both class tokens and patches.")
    targets: Literal["sinkhorn", "centring"] = option("sinkhorn", "How the teacher's outputs are balanced.")
    spread: Literal["kde", "koleo"] = option("kde", "The loss that spreads the class tokens of a batch.")
    spread_weight: float | None = option(
        None, "The weight of that loss. The default is 0.05 for kde and 0.1 for koleo."
    )
    teacher_temperature: float = option(0.07, "The teacher's final temperature. It starts at 0.04.")
    teacher_momentum: float = option(0.994, "The first momentum of the teacher's moving average. It rises to 1.")
    warm_up: float = option(0.1, "The fraction of the steps in which the learning rate rises from 0.")
    layer_decay: float = option(0.9, "Each block's learning rate is this fraction of the next block's.")
    final_weight_decay: float = option(0.2, "The weight decay at the last step.")
    accumulate: int = option(1, "Split each rank's batch into this many passes, to save memory.")
    checkpoint_activations: bool = option(False, "Compute activations again in the backward pass, to save memory.")

    def __post_init__(self) -> None:
        counts = {"local_crops": (0, 64), "registers": (0, 64), "accumulate": (1, 4096), "prototypes": (2, 1 << 20)}
        counts |= dict.fromkeys(("crop", "local_crop"), (1, 4096))
        counts |= dict.fromkeys(("head_width", "bottleneck"), (2, 16_384))
        numbers = {"hed": (0, 1), "spread_weight": (0, 100), "teacher_temperature": (0.01, 1), "layer_decay": (0.1, 1)}
        for name, (low, high) in (counts | numbers).items():
            value = getattr(self, name)
            require(self, name, value is None or low <= value <= high, f"from {low} to {high}")
        for name in ("drop_path", "teacher_momentum", "warm_up", "final_weight_decay"):
            require(self, name, 0 <= getattr(self, name) < 1, "from 0 to below 1")


@dataclass(frozen=True, kw_only=True)
class MonitoringSettings:
    """These do not change the training, so they may change when a job resumes."""

    keep_every: int | None = option(None, "Keep the encoder in OUT/checkpoints after every this many steps.")
    evaluate: StrPath | None = option(
        None, "Score each checkpoint on these labelled tiles, which are given as for `tilestream evaluate`."
    )
    evaluate_annotations: StrPath | None = option(None, "If --evaluate names slides, the folder of their annotations.")
    wandb: str | None = option(None, "Also log the metrics to this Weights & Biases project.")

    def __post_init__(self) -> None:
        require(self, "keep_every", self.keep_every is None or self.keep_every > 0, "above 0")
        if self.evaluate_annotations and self.evaluate is None:
            raise InputError("--evaluate-annotations labels the slides of --evaluate; give that too")


@dataclass(frozen=True)
class PretrainConfig(
    JobConfig,
    PretrainingTileSettings,
    FocusSettings,
    PretrainSettings,
    MocoSettings,
    DinoSettings,
    MonitoringSettings,
    LoopSettings,
    CacheSettings,
):
    slides: SlideInputs = argument(SLIDES_HELP)
    out: StrPath = required_option("The checkpoint folder. Running the job again resumes it.")

    @property
    def input_size(self) -> int:
        """The side of the encoder's input."""
        return self.crop or (min(_CROP, self.size) if self.method == "dinov2" else self.size)

    def validate(self) -> None:
        if self.method == "moco":
            self.refuse("this option is for --method dinov2", DinoSettings)
        else:
            self.refuse("this option is for --method moco", MocoSettings)
        if self.total_batch:
            self.refuse("--total-batch sets the batch", "batch")
        if self.init or self.has_weights_tag:
            self.refuse("trained weights keep their own registers", "registers")
        if self.init and Path(self.out).absolute() == Path(self.init).absolute():
            raise InputError("--init and --out are the same folder; continue the job into a new --out")
        own = self._with_method_defaults()
        if own.input_size > own.size:
            raise InputError(f"--crop {own.input_size} is larger than the tile's --size {own.size}; change either")
        if own.local_crop and own.local_crop > own.input_size:
            raise InputError(f"--local-crop {own.local_crop} is larger than --crop {own.input_size}; change either")
        if own.extended_context and own.size < 1.1 * own.input_size:
            raise InputError("--extended-context needs a --size that is at least 1.1 times --crop; raise --size")

    def resolved(self, ranks: int) -> Self:
        """Return a copy with the method's defaults, and with the batch of one rank."""
        own = self._with_method_defaults()
        if own.total_batch:
            if own.total_batch % ranks or own.total_batch < 4 * ranks:
                raise InputError(
                    f"{ranks} ranks cannot share --total-batch {own.total_batch}; "
                    f"use a multiple of {ranks} that gives each at least 4 tiles"
                )
            own = own._replaced(batch=own.total_batch // ranks, total_batch=None)
        if own.batch % own.accumulate or own.batch < 2 * own.accumulate:
            raise InputError(
                f"--accumulate {own.accumulate} does not divide a rank's batch of {own.batch} "
                "into equal passes of at least 2 tiles; change either"
            )
        return own

    def _with_method_defaults(self) -> Self:
        if self.method == "moco":
            return self
        defaults: dict[str, Any] = dict(_DINOV2_DEFAULTS)
        if self.extended_context:
            defaults["size"] = _EXTENDED_CONTEXT_SIZE
        if self.init or self.has_weights_tag:
            defaults["learning_rate"] = _DINOV2_RATE_FROM_WEIGHTS
        if not self.epochs:
            defaults["steps"] = _DINOV2_STEPS
        if "mpp" not in self.given:
            defaults["extra_mpp"] = _DINOV2_EXTRA_MPPS
        return self._replaced(**{name: value for name, value in defaults.items() if name not in self.given})

    def _replaced(self, **changes: Any) -> Self:
        config = replace(self, **changes)
        object.__setattr__(config, "given", self.given)
        return config
