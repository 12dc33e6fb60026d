"""The options of `evaluate`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass

from ...cohorts.settings import CohortSettings, SlideInputs, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option, override_default, require, required_option
from ...embedding.settings import EmbedConfig, Encoders
from ...encoders.settings import EncoderOptions, EncoderSettings
from ...tiling.settings import TileSettings


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    label: str | None = option(None, "The column of classes in a table of images. By default, label or class.")
    folds: int = option(5, "The number of cross-validation folds.")
    neighbours: int = option(20, "The number of neighbours for kNN and for the robustness index.")
    tiles_per_class: int = option(50, "With --annotations, the most tiles to take of each class on each slide.")
    outside: str | None = option(None, "With --annotations, a name for the class of tissue outside all annotations.")
    seed: int = option(0, "The seed for the choice of tiles, the folds and the bootstrap.")

    def __post_init__(self) -> None:
        require(self, "folds", 2 <= self.folds <= 100, "from 2 to 100")
        require(self, "neighbours", 1 <= self.neighbours <= 1000, "from 1 to 1000")
        require(self, "tiles_per_class", self.tiles_per_class >= 1, "at least 1")
        require(self, "outside", self.outside is None or bool(self.outside.strip()), "a name")
        require(self, "seed", self.seed >= 0, "0 or more")


@dataclass(frozen=True)
class EvaluateConfig(JobConfig, EvaluationSettings, EncoderOptions, CohortSettings, TileSettings):
    tiles: SlideInputs = argument(
        "A folder of images with a subfolder for each class, a table with path and label columns, "
        "or slides with --annotations."
    )
    out: StrPath = required_option("The folder to write the result to.")
    encoder: Encoders = override_default(EncoderSettings, "encoder", EncoderSettings.encoder)
    _: KW_ONLY
    weights: StrPath | Sequence[StrPath] | None = override_default(EncoderSettings, "weights", None)
    table: Tables | None = option(None, "With --annotations, a table that gives the patients and sites of the slides.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    batch_size: int | None = override_default(EmbedConfig, "batch_size", None)

    def validate(self) -> None:
        require(self, "batch_size", self.batch_size is None or self.batch_size >= 1, "at least 1")
        require(self, "encoder", bool(self.encoders()), "at least one encoder")
        if self.annotations:
            self.refuse("the classes of slides come from their annotations", "label")
        else:
            for_slides = TileSettings, "tiles_per_class", "outside", "table", "where", "include_normal"
            reason = "without --annotations the tiles are images, which are used as they are"
            self.refuse(reason, *for_slides, allow=("stain", "stain_target"))

    def encoders(self) -> list[EncoderSettings]:
        """The encoders, as `embed` reads the same options."""
        options = asdict(self.part(EncoderOptions))
        return EmbedConfig([], self.out, self.encoder, weights=self.weights, **options).encoders()
