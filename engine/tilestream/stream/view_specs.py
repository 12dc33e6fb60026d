"""Augmented views as data, and the random numbers for each. They are drawn here, so that a step's views can recur."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import InputError

LUMA = np.array([0.299, 0.587, 0.114])
_CROP_TRIES = 10
_NEVER = 256


@dataclass(frozen=True)
class View:
    """The steps in their order. The defaults are those of Zhu et al. 2022, with their code's crop and blur range."""

    size: int = 299
    area: tuple[float, float] = (0.2, 1.0)
    """The share of the tile that the crop covers."""
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    flip_chance: float = 0.5
    """For each axis."""
    jitter_chance: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1
    """In turns."""
    grey_chance: float = 0.2
    blur_chance: float = 0.5
    blur: tuple[float, float] = (0.1, 2.0)
    """Sigma, in pixels."""
    solarise_chance: float = 0.0

    def __post_init__(self) -> None:
        limits = {"size": (1, 4096), "area": (1e-4, 1), "aspect": (0.1, 10), "blur": (0.01, 40), "hue": (0, 0.5)}
        for name, value in vars(self).items():
            low, high = limits.get(name, (0, 1))
            if np.shape(value) != np.shape(getattr(View, name)):
                raise InputError(f"a view's {name} must be like {getattr(View, name)}, not {value}")
            if not (np.diff([low, *np.ravel(value), high]) >= 0).all():
                raise InputError(f"a view's {name} must be from {low} to {high}, in rising order, not {value}")

    def draw(self, count: int, side: int, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        """The arguments of its operations, for `count` tiles of `side` pixels."""

        def sometimes(chance: float, shape: tuple[int, ...] = ()) -> NDArray[np.bool_]:
            return rng.random((count, *shape)) < chance

        start, end = self._crops(count, side, rng)
        flipped = sometimes(self.flip_chance, (2,))
        strengths = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        brightness, contrast, saturation, hue = (rng.uniform(-1, 1, (count, 4)) * strengths).T * sometimes(
            self.jitter_chance
        )
        colour = _turn_hue(hue) @ _saturate(1 + saturation)
        numbers = {
            # A region that ends before it starts is flipped.
            "start": np.where(flipped, end, start),
            "end": np.where(flipped, start, end),
            "brightness": 1 + brightness,
            "contrast": 1 + contrast,
            "colour": _saturate(1.0 - sometimes(self.grey_chance)) @ colour,
            "sigma": rng.uniform(*self.blur, count),
        }
        if self.solarise_chance:
            numbers["threshold"] = np.where(sometimes(self.solarise_chance), 128, _NEVER)
        as_floats = {name: values.astype(np.float32) for name, values in numbers.items()}
        return as_floats | {"is_blurred": sometimes(self.blur_chance)}

    def _crops(self, count: int, side: int, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        """As torchvision's RandomResizedCrop: the first of ten tries that fits, else the whole tile."""
        area = rng.uniform(*self.area, (count, _CROP_TRIES, 1)) * side**2
        aspect = np.exp(
            rng.uniform(math.log(self.aspect[0]), math.log(self.aspect[1]), (count, _CROP_TRIES, 1)) * (-1, 1)
        )
        tries = np.maximum(np.rint(np.sqrt(area * aspect)), 1)
        tries = np.concatenate([tries, np.full((count, 1, 2), side)], axis=1)
        sides = tries[np.arange(count), (tries <= side).all(axis=2).argmax(axis=1)]
        start = np.floor(rng.random((count, 2)) * (side - sides + 1))
        return start, start + sides


def moco_views(size: int = 299) -> list[View]:
    return [View(size), View(size)]


def multi_crop_views(size: int = 224, local_size: int = 96, local_crops: int = 8) -> list[View]:
    """DINO's two global and several local crops (Caron et al. 2021), with vertical flips too."""
    whole = View(size, area=(0.4, 1.0), saturation=0.2, blur_chance=1.0)
    solarised = View(size, area=(0.4, 1.0), saturation=0.2, blur_chance=0.1, solarise_chance=0.2)
    return [whole, solarised, *[View(local_size, area=(0.05, 0.4), saturation=0.2)] * local_crops]


def _saturate(factors: NDArray[Any]) -> NDArray[np.float64]:
    return LUMA + factors[:, None, None] * (np.eye(3) - LUMA)


def _turn_hue(turns: NDArray[Any]) -> NDArray[np.float64]:
    """A rotation about the grey axis, the linear map nearest to a shift of HSV's hue."""
    angles = 2 * math.pi * turns[:, None, None]
    across = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return 1 / 3 + np.cos(angles) * (np.eye(3) - 1 / 3) + np.sin(angles) * across
