"""The options of `morphometry`."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import SlideInputs, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, option
from ..common.nuclei import UNIT_HELP, Unit
from ..common.settings import MOVED_SLIDES_HELP, OUT_HELP, RUN_HELP

Blanks = Literal["auto", "no", "unrated"]


@dataclass(frozen=True, kw_only=True)
class MorphometrySettings:
    heatmaps: StrPath | None = option(None, "A result of `heatmap` on this run. The default is RUN/heatmaps.")
    translation: StrPath | None = option(None, "A result of `translate`. The default is RUN/translate, if it exists.")
    ratings: Tables | None = option(None, "A filled-in rating sheet. Repeat it for several raters.")
    blanks: Blanks = option(
        "auto", "What a blank rating means. With auto, it means no on a sheet with only ticks, and otherwise unrated."
    )
    readers: Tables | None = option(None, "A table of readers' predictions for patients, to compare with the model.")
    by: Unit = option("patient", UNIT_HELP)


@dataclass(frozen=True)
class MorphometryConfig(JobConfig, MorphometrySettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    out: StrPath | None = option(None, OUT_HELP)
    slides: SlideInputs | None = option(None, MOVED_SLIDES_HELP)
    reads = ("classify", "heatmap", "translate")
