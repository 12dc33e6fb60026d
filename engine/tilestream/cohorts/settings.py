from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Union

from ..core.settings import StrPath, option, require

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..slides.slide import Slide

TableLike = Union[StrPath, "DataFrame"]
Tables = TableLike | Iterable[TableLike]
SlideInputs = Union[TableLike, "Slide", Iterable[Union[StrPath, "Slide"]]]

SLIDES_HELP = "Slide files, folders, s3:// or gs:// URLs, or a table with a path column."


@dataclass(frozen=True, kw_only=True)
class CohortSettings:
    """How tables become a list of patients and their slides."""

    where: str | list[str] | None = option(None, "Keep rows such as 'stage=I|II' or 'age>=50'.")
    include_normal: bool = option(False, "Keep slides whose TCGA barcode (or, for survival, sample_type) says normal.")
    slide_column: str | None = option(None, "The column of slide ids, if not slide_id or the like.")
    patient_column: str | None = option(None, "The column of patient ids, if not patient_id, case_id or the like.")
    site_column: str | None = option(None, "The column of hospitals or labs, if not site; or `barcode`.")


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    label: str | None = option(None, "Balance this column across the parts. By default `label`, if there is one.")
    folds: int = option(5, "How many splits.")
    validation: float = option(0.1, "The share of all patients that validates each split.")
    monte_carlo: bool = option(False, "Draw each split afresh, so that test sets overlap.")
    test: float | None = option(None, "With --monte-carlo, the share that tests each split. By default 1 / folds.")
    ignore_site: bool = option(False, "Let a site's patients fall on both sides of a split.")
    seed: int = option(0, "Another seed gives other splits.")

    def __post_init__(self) -> None:
        require(self, "folds", 2 <= self.folds <= 1000, "from 2 to 1000")
        require(
            self, "test", self.test is None or (self.monte_carlo and 0 < self.test < 1), "a share, with --monte-carlo"
        )
        require(
            self, "validation", 0 <= self.validation < 1 - self.test_share, f"a share below {1 - self.test_share:.2f}"
        )
        require(self, "seed", self.seed >= 0, "0 or more")

    @property
    def test_share(self) -> float:
        return self.test or 1 / self.folds
