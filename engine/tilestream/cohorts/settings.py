"""The options that say how tables are read and how patients are split."""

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

SLIDES_HELP = "Slide files, folders, URLs, a GDC or IDC manifest, or a table with a path column."


@dataclass(frozen=True, kw_only=True)
class CohortSettings:
    """How tables become a list of patients and their slides."""

    where: str | list[str] | None = option(
        None, "Keep only the rows that meet a condition, such as 'stage=I|II' or 'age>=50'."
    )
    include_normal: bool = option(
        False, "Keep slides of normal tissue. A TCGA barcode marks them, and for survival so does a sample_type column."
    )
    slide_column: str | None = option(None, "The column of slide ids. By default, slide_id or a similar name.")
    patient_column: str | None = option(None, "The column of patient ids. By default, patient_id or a similar name.")
    site_column: str | None = option(
        None, "The column of hospitals or labs, or `barcode` for TCGA's sites. By default, site or a similar name."
    )
    ignore_column: str | list[str] | None = option(
        None, "A column whose name suggests patients or sites, but which must not be used to identify them."
    )


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    label: str | None = option(None, "The column to stratify by. By default, `label` if there is such a column.")
    folds: int = option(5, "The number of splits.")
    validation: float = option(0.1, "The fraction of all patients in each validation set.")
    monte_carlo: bool = option(False, "Draw each split independently, so that test sets may overlap.")
    test: float | None = option(
        None, "With --monte-carlo, the fraction of patients in each test set. By default, 1 / folds."
    )
    ignore_site: bool = option(False, "Allow patients of one site to be in both the training set and the test set.")
    seed: int = option(0, "The random seed. A different seed gives different splits.")

    def __post_init__(self) -> None:
        require(self, "folds", 2 <= self.folds <= 1000, "from 2 to 1000")
        require(
            self,
            "test",
            self.test is None or (self.monte_carlo and 0 < self.test < 1),
            "a fraction, and given with --monte-carlo",
        )
        require(
            self,
            "validation",
            0 <= self.validation < 1 - self.test_fraction,
            f"a fraction below {1 - self.test_fraction:.2f}",
        )
        require(self, "seed", self.seed >= 0, "0 or more")

    @property
    def test_fraction(self) -> float:
        return self.test or 1 / self.folds
