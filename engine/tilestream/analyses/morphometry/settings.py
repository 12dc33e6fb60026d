from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import SlideInputs
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, check_choices, option
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP

Unit = Literal["patient", "tile"]
Blanks = Literal["auto", "no", "unrated"]

FEATURES = ("intercellular_bridges", "perinuclear_halos", "distinct_nucleoli", "keratin_pearls", "necrosis")
"""What a pathologist must judge."""

TITLES = {
    "count": "Nuclei in a tile",
    "area": "Nuclear area, µm²",
    "perimeter": "Nuclear perimeter, µm",
    "circularity": "Circularity",
    "max_caliper": "Largest caliper, µm",
    "min_caliper": "Smallest caliper, µm",
}


@dataclass(frozen=True, kw_only=True)
class MorphometrySettings:
    heatmaps: StrPath | None = option(None, "A result of heatmap on this run. By default RUN/heatmaps.")
    translation: StrPath | None = option(None, "A result of translate. By default RUN/translate, if it exists.")
    ratings: StrPath | Sequence[StrPath] | None = option(
        None, "A filled-in rating sheet. May be repeated, for several raters."
    )
    blanks: Blanks = option("auto", "What a blank rating means; auto is no on a sheet with only ticks, else unrated.")
    readers: StrPath | Sequence[StrPath] | None = option(None, "Readers' calls of patients, to set against the model.")
    by: Unit = option("patient", "What the tests count. The paper counted tiles, which overstates the evidence.")

    def __post_init__(self) -> None:
        check_choices(self)


@dataclass(frozen=True)
class MorphometryConfig(JobConfig, MorphometrySettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    reads = ("classify", "heatmap", "translate")
