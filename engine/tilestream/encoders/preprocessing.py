"""What a model expects of its input."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .settings import EncoderSettings

if TYPE_CHECKING:
    from tilestream_kernels.resample import Filter


@dataclass(frozen=True)
class Preprocessing:
    size: int | None
    """The stream resizes tiles to this. None takes them at the size they have."""
    filter: "Filter" = "bilinear"
    mean: tuple[float, ...] = (0, 0, 0)
    std: tuple[float, ...] = (1, 1, 1)
    crop: int | None = None
    """The side of the central square that the model sees, where it is not the whole tile."""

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
