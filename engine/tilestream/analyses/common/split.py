"""The `split` job, which writes folds by patient and site to one file."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import astuple, dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from ...cohorts.cohort import Cohort
from ...cohorts.join import Exclusion
from ...cohorts.settings import CohortSettings, SplitSettings
from ...cohorts.split_files import encode_splits, load_splits
from ...cohorts.splits import Split, make_splits
from ...cohorts.tables import read_table, to_csv
from ...core.atomic_writes import replace_file
from ...core.errors import InputError
from .cohort import cohort_of
from .settings import SplitConfig

if TYPE_CHECKING:
    import pandas as pd

_EXCLUSION_HEADER = [each.name for each in fields(Exclusion)]
_MOST_CLASSES_SHOWN, _MOST_REASONS_SHOWN = 8, 12


@dataclass(frozen=True)
class SplitResult:
    """The result of `split`. It can be passed wherever the path of a split file is expected."""

    path: Path
    """The split file."""
    splits: list[Split] = field(repr=False)
    cohort: Cohort = field(repr=False)
    """The patients and slides that were split."""
    label: str | None
    """The column that is balanced across the parts."""
    class_of: dict[str, str] = field(repr=False)
    """The class of each patient, as it was balanced."""
    notes: list[str] = field(repr=False)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def excluded(self) -> pd.DataFrame:
        """The file, row, slide_id, patient_id and reason of each row or slide that was left out."""
        return self.cohort.excluded

    @property
    def failure(self) -> str:
        return ""

    def summary(self) -> str:
        """The text that the command prints."""
        slides = sum(bool(member.slide_id) for member in self.cohort.members)
        lines = [f"{len(self.class_of):,} patients" + (f", {slides:,} slides" if slides else "")]
        lines.append("split   train     val    test")
        for number, split in enumerate(self.splits):
            line = f"{number:5}" + "".join(f"{len(patients):8,}" for patients in split.patients.values())
            if self.label:
                classes = sorted(Counter(self.class_of[patient] for patient in split.patients["test"]).items())
                counts = ", ".join(f"{name} {size}" for name, size in classes[:_MOST_CLASSES_SHOWN])
                line += f"   test {self.label}: {counts}"
            lines.append(line)
        lines += [f"note: {note}" for note in self.notes]
        reasons = list(self.cohort.reasons().items())
        lines += [f"left out {size:,}: {reason}" for reason, size in reasons[:_MOST_REASONS_SHOWN]]
        if reasons:
            lines.append(f"Everything that was left out is listed in {_exclusions_path(self.path)}.")
        return "\n".join(lines)


def run(config: SplitConfig) -> SplitResult:
    out = Path(config.out)
    _check_output(out)
    cohort = cohort_of(config.tables, config.slides, config.part(CohortSettings), one_tile_size=False)
    split_set = make_splits(cohort, config.part(SplitSettings))
    out.parent.mkdir(parents=True, exist_ok=True)
    notes = cohort.notes + split_set.notes + _write_exclusions(_exclusions_path(out), cohort.exclusions)
    replace_file(out, encode_splits(split_set.splits, as_csv=out.suffix.lower() == ".csv"))
    return SplitResult(out, split_set.splits, cohort, split_set.label, split_set.classes, notes)


def _exclusions_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.excluded.csv")


def _check_output(out: Path) -> None:
    """Refuse to replace any file that `split` did not write."""
    if out.suffix.lower() not in (".json", ".csv"):
        raise InputError(f"--out must end in .json or .csv, not {out.name!r}")
    if out.exists() and not _is_split_file(out):
        raise InputError(f"{out} exists and is not a file from `tilestream split`; choose another --out")
    listing = _exclusions_path(out)
    if listing.exists() and not listing.read_bytes().startswith(to_csv([_EXCLUSION_HEADER])):
        raise InputError(
            f"{listing} exists and is not a file from `tilestream split`; move it, or choose another --out"
        )


def _is_split_file(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".csv":
            read_table(path, ["split_0"])  # `load_splits` also accepts any table with a `train` column.
        load_splits(path)
    except InputError:
        return False
    return True


def _write_exclusions(path: Path, exclusions: list[Exclusion]) -> list[str]:
    """An earlier list that differs is kept, because the user may have edited it. Returns a note if so."""
    notes, content = [], to_csv([_EXCLUSION_HEADER, *map(astuple, exclusions)])
    if path.exists() and path.read_bytes() not in (content, to_csv([_EXCLUSION_HEADER])):
        backups = (path.with_suffix(f".{number}.csv") for number in count(1))
        backup = path.rename(next(each for each in backups if not each.exists()))
        notes.append(f"The earlier {path.name} is kept as {backup.name}.")
    replace_file(path, content)
    return notes
