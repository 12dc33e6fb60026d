from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import CohortSettings, TableLike, Tables
from ...core.jobs import JobConfig
from ...core.settings import StrPath, argument, check_choices, option, require, required_option
from ..common.settings import OUT_HELP, RUN_HELP, TABLE_HELP

SampleIds = Literal["auto", "patient", "slide"]


@dataclass(frozen=True, kw_only=True)
class ExpressionSettings:
    """The defaults are those of Adachi et al. 2024."""

    label: str | None = option(None, "The column of --table to colour by. By default the one that was classified.")
    sample_ids: SampleIds = option("auto", "Whose ids name the samples, where patients and slides share some.")
    estimated: bool = option(False, "The counts are estimates, as from RSEM or Salmon: round them.")
    min_cpm: float = option(0.5, "A gene needs this many counts per million...")
    min_samples: int = option(3, "...in this many samples.")
    genes: int = option(100, "How many of the most variable genes the heatmap shows.")

    def __post_init__(self) -> None:
        check_choices(self)
        require(self, "min_cpm", self.min_cpm >= 0, "0 or more")
        require(self, "min_samples", self.min_samples >= 1, "1 or more")
        require(self, "genes", 2 <= self.genes <= 5000, "from 2 to 5000")


@dataclass(frozen=True)
class ExpressionConfig(JobConfig, ExpressionSettings, CohortSettings):
    run: StrPath = argument(RUN_HELP)
    _: KW_ONLY
    counts: TableLike = required_option(
        "A table of raw RNA counts, with a row for each gene and a column for each sample."
    )
    table: Tables | None = option(None, TABLE_HELP)
    classification: StrPath | None = option(None, "A result of classify. By default RUN/classify.")
    out: StrPath | None = option(None, OUT_HELP)
    reads = ("classify",)
