from dataclasses import dataclass
from typing import Literal

from ..options import check_choices, option, require


@dataclass(frozen=True)
class ComputeSettings:
    """How a job runs. None of this changes which tiles it makes."""

    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    batch_size: int | None = option(None, "Tiles at a time. By default, what suits the device.")

    def __post_init__(self) -> None:
        require(self, "batch_size", self.batch_size is None or self.batch_size >= 1, "at least 1")


@dataclass(frozen=True)
class ImageSettings:
    images: bool = option(False, "Save every tile as an image, not only its position.")
    image_format: Literal["png", "jpg"] = option("png", "png is exact; jpg is at quality 95.")

    def __post_init__(self) -> None:
        check_choices(self)
