"""`split`: folds by patient and site, in one file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from itertools import count
from pathlib import Path

from ...cohorts.cohort import Cohort
from ...cohorts.join import Exclusion
from ...cohorts.settings import CohortSettings, SplitSettings
from ...cohorts.split_files import encode_splits, load_splits
from ...cohorts.splits import SplitSet, make_splits
from ...cohorts.tables import read_table, to_csv
from ...core.atomic_writes import replace_file
from ...core.errors import InputError
from ...core.settings import StrPath, as_list
from .cohort import cohort_of
from .settings import SplitConfig


def _split(
    tables: list[Path],
    out: Path,
    slides: Sequence[StrPath] | None,
    cohort_settings: CohortSettings,
    settings: SplitSettings,
) -> tuple[Cohort, SplitSet]:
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


def split_lines(cohort: Cohort, design: SplitSet, exclusions: Path) -> str:
    slides = sum(bool(member.slide_id) for member in cohort.members)
    lines = [f"{len(design.classes):,} patients, {slides:,} slides", "split   train     val    test"]
    for number, split in enumerate(design.splits):
        classes = sorted(Counter(design.classes[patient] for patient in split.patients["test"]).items())
        balance = f"   test {design.label}: " + ", ".join(f"{name} {count}" for name, count in classes[:8])
        counts = "".join(f"{len(patients):8,}" for patients in split.patients.values())
        lines.append(f"{number:5}{counts}{balance if design.label else ''}")
    lines += [f"note: {note}" for note in (*cohort.notes, *design.notes)]
    lines += [f"left out {count:,}: {reason}" for reason, count in list(cohort.reasons().items())[:12]]
    return "\n".join([*lines, *([f"each is listed in {exclusions}"] if cohort.exclusions else [])])


@dataclass(frozen=True)
class SplitResult:
    path: Path
    cohort: Cohort
    design: SplitSet
    failure = ""

    def summary(self) -> str:
        return split_lines(self.cohort, self.design, exclusions_path(self.path))


def run(config: SplitConfig) -> SplitResult:
    out, settings = Path(config.out), (config.part(CohortSettings), config.part(SplitSettings))
    return SplitResult(out, *_split(as_list(config.tables), out, config.slides, *settings))
