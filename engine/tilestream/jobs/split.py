"""`split`: folds by patient and site, in one file."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from ..cohorts.cohort import Cohort
from ..cohorts.join import Exclusion
from ..cohorts.settings import CohortSettings, SplitSettings
from ..cohorts.split_files import encode_splits, load_splits
from ..cohorts.splits import Design, make_splits
from ..cohorts.tables import to_csv
from ..errors import InputError
from ..safe_files import replace_file
from ..slides.files import StrPath
from .cohort import cohort_of


def split(
    tables: list[Path],
    out: Path,
    slides: Sequence[StrPath] | None,
    cohort_settings: CohortSettings,
    settings: SplitSettings,
) -> tuple[Cohort, Design]:
    if out.suffix.lower() not in (".json", ".csv"):
        raise InputError(f"--out must end in .json or .csv, not {out.name!r}")
    if out.exists():
        try:
            load_splits(out)
        except InputError as error:
            raise InputError(f"{out} exists and is not a split file; choose another --out") from error
    cohort = cohort_of(tables, slides, cohort_settings)
    design = make_splits(cohort, settings)
    out.parent.mkdir(parents=True, exist_ok=True)
    header = [field.name for field in fields(Exclusion)]
    replace_file(exclusions_path(out), to_csv([header, *map(astuple, cohort.exclusions)]))
    replace_file(out, encode_splits(design.splits, as_csv=out.suffix.lower() == ".csv"))
    return cohort, design


def exclusions_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.excluded.csv")
