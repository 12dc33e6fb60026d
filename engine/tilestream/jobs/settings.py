import re
from dataclasses import dataclass
from typing import Literal

from ..options import check_choices, option, require
from ..slides.pixel_size import COARSEST, FINEST


@dataclass(frozen=True)
class ComputeSettings:
    """How a job runs. None of this changes which tiles it makes."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N. A job takes every GPU unless one is named.")
    batch_size: int | None = option(None, "Tiles at a time. By default, what suits the device.")

    def __post_init__(self) -> None:
        require(self, "batch_size", self.batch_size is None or self.batch_size >= 1, "at least 1")


@dataclass(frozen=True)
class CrewSettings:
    """Who does a job's work."""

    workers: int = option(1, "Processes for each device. 0 works in this one, where a crash ends the job.")
    shard: str | None = option(None, "I/N: do only part I of the slides, from 0 to N - 1. Shards may share --out.")
    ray: str | None = option(None, "The address of a Ray cluster to work on, or auto.")
    timeout: float = option(600.0, "Seconds without progress after which a worker is replaced.")

    def __post_init__(self) -> None:
        require(self, "workers", bool(self.ray) <= self.workers <= 64, "from 1 to 64, or 0 without --ray")
        require(self, "timeout", 0 < self.timeout <= 1e6, "above 0, and at most 1000000")
        is_pair = re.fullmatch(r"\s*\d{1,9}\s*/\s*\d{1,9}\s*", "0/1" if self.shard is None else self.shard)
        require(self, "shard", bool(is_pair) and self.shard_of[0] < self.shard_of[1], "I/N, with I from 0 to N - 1")

    @property
    def shard_of(self) -> tuple[int, int]:
        shard, shards = (self.shard or "0/1").split("/")
        return int(shard), int(shards)


@dataclass(frozen=True)
class ImportSettings:
    slide_mpp: float | None = option(None, "The slides' pixel size at level 0, where the files lack it.")
    mpp: float | None = option(None, "For CLAM's files, the tiles' pixel size, in place of --slide-mpp.")
    size: int = option(256, "For CLAM's files without their patches folder, pixels a side of each tile.")
    encoder: str | None = option(
        None, "The encoder's name. CLAM's files lack it, and it is needed to combine two imports."
    )

    def __post_init__(self) -> None:
        for name in ("slide_mpp", "mpp"):
            value = getattr(self, name)
            require(self, name, value is None or FINEST <= value <= COARSEST, f"from {FINEST} to {COARSEST:g} µm/px")
        require(self, "size", self.size >= 1, "at least 1")


@dataclass(frozen=True)
class ImageSettings:
    images: bool = option(False, "Save every tile as an image, not only its position.")
    image_format: Literal["png", "jpg"] = option("png", "png is exact; jpg is at quality 95.")

    def __post_init__(self) -> None:
        check_choices(self)
