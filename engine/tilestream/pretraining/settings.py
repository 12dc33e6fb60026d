"""The settings of `pretrain`."""

from dataclasses import dataclass

from ..cohorts.settings import SLIDES_HELP, SlideInputs
from ..core.errors import InputError
from ..core.jobs import JobConfig
from ..core.settings import StrPath, argument, option, override_default, require, required_option
from ..stream.settings import CacheSettings, FocusSettings
from ..tiling.settings import Stain, TileSettings
from ..training.settings import LoopSettings

RANDOM = "random"
EPOCHS = 200


@dataclass(frozen=True, kw_only=True)
class PretrainingTileSettings(TileSettings):
    """The defaults are the tiles of Zhu et al. 2022, which are 1024 px at 10x before resizing."""

    size: int = override_default(TileSettings, "size", 299)
    mpp: float = override_default(TileSettings, "mpp", 3.425)
    overlap: float = override_default(TileSettings, "overlap", 0.25)
    stain: Stain = override_default(TileSettings, "stain", "vahadane")


@dataclass(frozen=True, kw_only=True)
class PretrainSettings:
    """The model, the method and the training patients. The defaults are those of Zhu et al. 2022."""

    arch: str = option(
        "inception_v4", "Any timm model name. With a tag, as in resnet18.a1_in1k, training starts from those weights."
    )
    batch: int = option(128, "The number of tiles in each step, on each rank.")
    slides_per_batch: str | int = option(
        "4", "The number of slides in each batch, or `random` for classic MoCo with a queue."
    )
    epochs: float | None = option(
        None, f"The number of epochs, each with one batch for every slide. The default is {EPOCHS}."
    )
    steps: int | None = option(None, "The total number of steps, instead of --epochs.")
    learning_rate: float = option(0.03, "The peak learning rate. It is multiplied by the number of ranks.")
    weight_decay: float = option(1e-4, "The weight decay, which applies to every weight.")
    temperature: float = option(0.07, "The temperature of the contrastive loss.")
    key_momentum: float = option(0.999, "The momentum of the key encoder's moving average.")
    queue: int = option(65_536, "With --slides-per-batch random, the number of past keys used as negatives.")
    extra_mpp: list[float] | None = option(None, "Also sample tiles at this pixel size.")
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
        for name in ("learning_rate", "temperature"):
            require(self, name, 0 < getattr(self, name) < float("inf"), "above 0")
        for name in ("weight_decay", "key_momentum"):
            require(self, name, 0 <= getattr(self, name) < 1, "from 0 to below 1")
        require(self, "queue", 0 < self.queue <= 1 << 22, f"from 1 to {1 << 22}")
        if self.epochs and self.steps:
            raise InputError("--epochs and --steps both set the length; give one")
        if (self.split is not None or self.listed_only) and not self.splits:
            raise InputError("--split and --listed-only refer to a file's splits; give --splits too")

    @property
    def slide_count(self) -> int | None:
        """`slides_per_batch` as a number, or None for uniform sampling."""
        return int(self.slides_per_batch) if str(self.slides_per_batch).isdecimal() else None


@dataclass(frozen=True)
class PretrainConfig(JobConfig, PretrainingTileSettings, FocusSettings, PretrainSettings, LoopSettings, CacheSettings):
    slides: SlideInputs = argument(SLIDES_HELP)
    out: StrPath = required_option("The checkpoint folder. Running the job again resumes it.")
