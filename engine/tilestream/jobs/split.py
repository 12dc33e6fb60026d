"""`split`: folds by patient and site, in one file."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from itertools import count
from pathlib import Path

from ..cohorts.cohort import Cohort
from ..cohorts.join import Exclusion
from ..cohorts.settings import CohortSettings, SplitSettings
from ..cohorts.split_files import encode_splits, load_splits
from ..cohorts.splits import Design, make_splits
from ..cohorts.tables import read_table, to_csv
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
    if out.exists() and not _is_split_file(out):
        raise InputError(f"{out} exists and is not a file from `tilestream split`; choose another --out")
    listing, header = exclusions_path(out), [field.name for field in fields(Exclusion)]
    if listing.exists() and not listing.read_bytes().startswith(to_csv([header])):
        raise InputError(
            f"{listing} exists and is not a file from `tilestream split`; move it, or choose another --out"
        )
    cohort = cohort_of(tables, slides, cohort_settings, one_tile_size=False)
    design = make_splits(cohort, settings)
    out.parent.mkdir(parents=True, exist_ok=True)
    excluded = to_csv([header, *map(astuple, cohort.exclusions)])
    # The user may have added to an earlier list.
    if listing.exists() and listing.read_bytes() not in (excluded, to_csv([header])):
        backups = (listing.with_suffix(f".{number}.csv") for number in count(1))
        backup = listing.rename(next(path for path in backups if not path.exists()))
        design.notes.append(f"the earlier {listing.name} is kept as {backup.name}")
    replace_file(listing, excluded)
    replace_file(out, encode_splits(design.splits, as_csv=out.suffix.lower() == ".csv"))
    return cohort, design


def _is_split_file(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".csv":
            read_table(path, ["split_0"])  # `load_splits` also accepts any table with a `train` column
        load_splits(path)
    except InputError:
        return False
    return True


def exclusions_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.excluded.csv")
