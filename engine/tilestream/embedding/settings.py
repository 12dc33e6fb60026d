"""Settings of `embed` and `tile`."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Union

from ..cohorts.settings import SLIDES_HELP, SlideInputs, TableLike
from ..core.errors import InputError
from ..core.jobs import JobConfig
from ..core.settings import (
    StrPath,
    argument,
    as_list,
    check_choices,
    option,
    override_default,
    require,
    required_option,
)
from ..encoders.settings import EncoderOptions, EncoderSettings
from ..runs.settings import Tool
from ..stream.settings import FocusSettings
from ..tiling.settings import TileSettings

if TYPE_CHECKING:
    from torch.nn import Module

Encoders = Union[str, Path, "Module", Sequence[str | Path]]

OUT_HELP = "The run folder. Running the job again resumes it."


@dataclass(frozen=True, kw_only=True)
class ComputeSettings:
    """How a job runs. None of this changes which tiles it makes."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N. A job takes every GPU unless one is named.")
    batch_size: int | None = option(None, "The number of tiles in a batch. By default it suits the device.")

    def __post_init__(self) -> None:
        require(self, "batch_size", self.batch_size is None or self.batch_size >= 1, "at least 1")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """How a job's slides are spread over processes and machines."""

    workers: int = option(1, "Worker processes for each device. With 0 there is none, and a crash ends the job.")
    shard: str | None = option(None, "I/N processes only part I of N, counted from 0. Shards may share --out.")
    ray: str | None = option(None, "The address of a Ray cluster to work on, or auto.")
    timeout: float = option(600.0, "Seconds without progress after which a worker is replaced.")

    def __post_init__(self) -> None:
        fewest_workers = 1 if self.ray else 0
        require(self, "workers", fewest_workers <= self.workers <= 64, "from 1 to 64, or 0 without --ray")
        require(self, "timeout", 0 < self.timeout <= 1e6, "above 0, and at most 1000000")
        is_pair = re.fullmatch(r"\s*\d{1,9}\s*/\s*\d{1,9}\s*", "0/1" if self.shard is None else self.shard)
        require(self, "shard", bool(is_pair) and self.shard_of[0] < self.shard_of[1], "I/N, with I from 0 to N - 1")

    @property
    def shard_of(self) -> tuple[int, int]:
        shard, shards = (self.shard or "0/1").split("/")
        return int(shard), int(shards)


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    images: bool = option(False, "Save every tile as an image, not only its position.")
    image_format: Literal["png", "jpg"] = option("png", "png is lossless, and jpg has quality 95.")

    def __post_init__(self) -> None:
        check_choices(self)


@dataclass(frozen=True, kw_only=True)
class ExtractionSettings:
    """The options that `embed` and `tile` share."""

    preset: Tool | None = option(None, "Use the tile geometry, resizing and pooling of this tool.")
    coords_from: TableLike | None = option(
        None, "Read exactly these tiles: those of a run, of another tool's output, or of a table of slide_id, x and y."
    )
    redo: bool = option(False, "Process finished slides again, even if the encoder or the settings changed.")
    quiet: bool = option(False, "Print no progress.")


@dataclass(frozen=True)
class TileConfig(
    JobConfig, ExtractionSettings, TileSettings, FocusSettings, ImageSettings, ComputeSettings, WorkerSettings
):
    slides: SlideInputs = argument(SLIDES_HELP)
    out: StrPath = required_option(OUT_HELP)


@dataclass(frozen=True)
class EmbedConfig(
    JobConfig, ExtractionSettings, TileSettings, FocusSettings, EncoderOptions, ComputeSettings, WorkerSettings
):
    slides: SlideInputs = argument(SLIDES_HELP)
    out: StrPath = required_option(OUT_HELP)
    encoder: Encoders = override_default(EncoderSettings, "encoder", EncoderSettings.encoder)
    _: KW_ONLY
    weights: StrPath | Sequence[StrPath] | None = override_default(EncoderSettings, "weights", None)
    dry_run: bool = option(False, "Write nothing, and estimate the job's tiles, hours and disk space.")

    def validate(self) -> None:
        self.encoders()

    def encoders(self) -> list[EncoderSettings]:
        encoders, weights = as_list(self.encoder), as_list(self.weights)
        if weights and len(weights) != len(encoders):
            raise InputError(
                f"--weights has {len(weights)} values and --encoder has {len(encoders)}; give one for each encoder"
            )
        shared = asdict(self.part(EncoderOptions))
        return [
            EncoderSettings(weights=file, module=encoder, **shared)
            if callable(encoder)
            else EncoderSettings(str(encoder), file, **shared)
            for encoder, file in zip(encoders, weights or [None] * len(encoders), strict=True)
        ]
