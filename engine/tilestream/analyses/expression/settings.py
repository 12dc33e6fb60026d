from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...cohorts.settings import CohortSettings, TableLike, Tables
from ...core.errors import InputError
from ...core.jobs import JobConfig
from ...core.settings import (
    StrPath,
    argument,
    as_list,
    check_choices,
    comma_separated,
    option,
    require,
    required_option,
)
from ..common.settings import OUT_HELP, RUN_HELP, TABLE_HELP

SampleIds = Literal["auto", "patient", "slide"]


@dataclass(frozen=True, kw_only=True)
class ExpressionSettings:
    """The defaults are those of Adachi et al. 2024."""

    label: str | None = option(None, "The column of --table to colour by. By default, the one that was classified.")
    class_names: str | None = comma_separated(
        None, "That column's classes, as A,B,C, if one could be a missing result."
    )
    sample_ids: SampleIds = option("auto", "Whether the samples are named by patient ids or by slide ids.")
    estimated: bool = option(False, "Round the counts, because they are estimates from RSEM or Salmon.")
    min_cpm: float = option(0.5, "Keep genes with this many counts per million in --min-samples samples.")
    min_samples: int = option(3, "The number of samples in which a gene must reach --min-cpm.")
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
    classification: StrPath | None = option(None, "A result of classify. By default, RUN/classify.")
    out: StrPath | None = option(None, OUT_HELP)
    reads = ("classify",)

    def validate(self) -> None:
        if self.where and not as_list(self.table):
            raise InputError("--where picks rows of a table; give --table too")
