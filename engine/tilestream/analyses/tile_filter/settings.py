"""The options of `filter`."""

from dataclasses import KW_ONLY, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, as_list, flag, option, require
from ...tiling.settings import MAX_SIZE, RegionSettings
from ..common.settings import DEVICE_HELP, MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP, SPLITS_HELP, TABLE_HELP

SAMPLE_TYPE = "sample_type"


@dataclass(frozen=True, kw_only=True)
class FilterRegionSettings(RegionSettings):
    """Here annotations label the tiles and select none. Masks and `keep` still select tiles."""

    annotations: StrPath | None = option(
        None, "A folder of tumour outlines. The tiles outside them are labelled normal."
    )


@dataclass(frozen=True, kw_only=True)
class FilterCohort(CohortSettings):
    include_normal: bool = True


@dataclass(frozen=True, kw_only=True)
class FilterSettings:
    label: str | None = option(None, "The column that says tumour or normal. By default, sample_type or the barcode.")
    tumour_value: list[str] | None = option(
        None, "The value of --label that means tumour. All others then mean normal."
    )
    threshold: float | None = option(None, "The lowest score of a kept tile. By default 0.5, or that of --model.")
    model: StrPath | None = option(None, "Apply the filter of this earlier result instead of fitting one.")
    split: int | None = option(None, "The split in --splits whose training patients are used. By default 0.")
    folds: int = option(5, "Without --splits, one in this many patients is held out.")
    ignore_site: bool = option(False, "Allow a site to have both training patients and held-out patients.")
    seed: int = option(0, "Another seed holds out other patients, and draws other tiles.")

    def __post_init__(self) -> None:
        require(self, "threshold", self.threshold is None or 0 < self.threshold < 1, "between 0 and 1")
        require(self, "folds", 2 <= self.folds <= 1000, "from 2 to 1000")
        require(self, "seed", self.seed >= 0, "0 or more")


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    arch: str | None = option(None, "Fine-tune this timm model, such as inception_v4, instead of using the features.")
    weights: StrPath | None = option(None, "A weights file or folder to start from instead of a download.")
    from_scratch: bool = option(False, "Start from random weights.")
    size: int | None = option(None, "The model's input size in pixels. By default, the run's tile size.")
    tiles: int = option(64, "The number of tiles to draw from each slide in an epoch.")
    batch: int = option(64, "The number of tiles in a batch.")
    epochs: int = option(20, "The maximum number of epochs.")
    patience: int = option(3, "Stop after this many epochs without a lower validation loss.")
    learning_rate: float | None = option(None, "Adam's learning rate. By default 0.0001, or 0.001 from scratch.")

    def __post_init__(self) -> None:
        for name in ("tiles", "epochs", "patience"):
            require(self, name, getattr(self, name) >= 1, "1 or more")
        require(self, "batch", self.batch >= 2, "2 or more")
        require(self, "size", self.size is None or 8 <= self.size <= MAX_SIZE, f"from 8 to {MAX_SIZE}")
        rate = self.learning_rate
        require(self, "learning_rate", rate is None or 0 < rate <= 1, "above 0, and 1 at most")
        if self.weights and self.from_scratch:
            raise InputError("--weights and --from-scratch contradict each other; give one")
        changed = [name for name, value in vars(self).items() if value != getattr(TuningSettings, name)]
        if changed and not self.arch:
            raise InputError(f"{flag(changed[0])} is for a fine-tuned model; give --arch too")


@dataclass(frozen=True)
class FilterConfig(JobConfig, FilterSettings, TuningSettings, FilterRegionSettings, FilterCohort):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    table: Tables | None = option(None, TABLE_HELP)
    splits: StrPath | None = option(None, SPLITS_HELP)
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    device: str = option("auto", DEVICE_HELP)

    def validate(self) -> None:
        from ...cohorts.tables import column_key  # At the top, it would make `--help` import NumPy.

        if self.model:
            self.refuse("--model applies a filter that is already fitted", "arch", "splits")
        if self.split is not None and not self.splits:
            raise InputError("--split chooses a split in a split file; give --splits too")
        if self.label and column_key(self.label) != SAMPLE_TYPE and not as_list(self.table):
            raise InputError(f"--label {self.label} is a column of a table; give --table too")
