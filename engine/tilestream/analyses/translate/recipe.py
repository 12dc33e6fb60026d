"""A preset, made definite for the tiles at hand."""

import math
from dataclasses import dataclass, replace

from ...core.errors import InputError
from .cyclegan import Design
from .settings import MOST_STEPS, TranslateSettings

_EPOCHS, _PAPERS_CROP, _PAPERS_ENLARGEMENT = 50, 256, 286 / 256
_SMALLEST_CROP = 32

# Nuclei change size and number only where the cycle is loose, and quickly only where they are a few pixels across.
_SMALL_MPP, _SMALL_STEPS = 1.0, 1500
_SMALL = Design(
    width=12,
    blocks=2,
    outer_kernel=3,
    adds_to_input=True,
    judge_width=32,
    judge_halvings=2,
    judges_cells=True,
    cycle_weight=1.0,
    identity_weight=0.0,
)


@dataclass(frozen=True)
class Recipe:
    design: Design
    side: int
    """Of a whole tile, as the networks see it."""
    crop: int
    batch: int
    steps: int
    learning_rate: float
    decaying_share: float
    """Of the steps, at the end."""
    seed: int


def recipe_for(settings: TranslateSettings, size: int, mpp: float, tiles: int) -> Recipe:
    """`tiles` counts the larger class's."""
    if settings.preset == "paper":
        design, side, crop = Design(), size * _PAPERS_ENLARGEMENT, min(size, _PAPERS_CROP)
        batch, steps, rate, decaying = 1, None, 2e-4, 0.0
    else:
        design, side, crop = _SMALL, size * min(1, mpp / _SMALL_MPP), _SMALLEST_CROP
        batch, steps, rate, decaying = 4, _SMALL_STEPS, 1e-3, 0.5
    batch, crop = settings.batch or batch, max(crop, _SMALLEST_CROP)
    if settings.epochs or not steps:
        steps = math.ceil((settings.epochs or _EPOCHS) * tiles / batch)
    if (steps := settings.steps or steps) * batch > MOST_STEPS:
        raise InputError(f"{steps:,} steps of {batch} are over {MOST_STEPS:,} tiles; lower --epochs or --steps")
    weights = {
        name: value for name in ("cycle_weight", "identity_weight") if (value := getattr(settings, name)) is not None
    }
    rate = settings.learning_rate or rate
    return Recipe(replace(design, **weights), max(round(side), crop), crop, batch, steps, rate, decaying, settings.seed)
