"""Which slides of a run are used, and which of them may be fitted on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...cohorts.barcodes import read_barcode
from ...cohorts.settings import CohortSettings, SplitSettings
from ...cohorts.split_files import load_splits, numbered_split
from ...core.errors import InputError, SlideError, one_line
from ...runs.copies import comparable_fingerprints, find_copies
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from ...tiling.settings import RegionSettings
from ..common.cohort import cohort_of
from ..common.folds import splits_of


class SlideChoice:
    """Those with tiles; and with `tables`, only the cohort's."""

    def __init__(self, run: Run, tables: Sequence[Path] | None, settings: CohortSettings) -> None:
        if not tables and settings != CohortSettings():
            raise InputError("--where and the other cohort flags apply to a table; give --table too")
        self._run = run
        self._records = {record["slide_id"]: record for record in run.records()}
        self._cohort = cohort_of(list(tables), [run.path], settings) if tables else None
        self.left_out = {
            name: f"{record['status']} in the run"
            for name, record in self._records.items()
            if record["status"] != "done"
        }
        """Why, by slide."""
        if self._cohort:
            reasons = {each.slide_id: each.reason for each in self._cohort.exclusions}
            outside = self._records.keys() - {member.slide_id for member in self._cohort.members}
            self.left_out = {name: reasons.get(name, "not in the cohort") for name in sorted(outside)}
        self.failed = 0
        for slide_id in sorted(self._records.keys() - self.left_out.keys()):
            try:
                if not len(run.coords(slide_id)):
                    self.left_out[slide_id] = "none of its tiles is selected"
            except SlideError as error:
                self.left_out[slide_id], self.failed = one_line(error), self.failed + 1
        self.slide_ids = [slide_id for slide_id in self._records if slide_id not in self.left_out]
        if not self.slide_ids:
            raise InputError(
                f"no slide of {run.path} has tiles to use ({self._reasons() or 'it has none'}); check the flags"
            )
        require_one_tile_size(run, self.slide_ids)

    @property
    def cohort_notes(self) -> list[str]:
        """Sentences on how the tables were read, such as which columns gave the ids."""
        return list(self._cohort.notes) if self._cohort else []

    def notes(self) -> list[str]:
        return [f"Left out: {len(self.left_out)} of the slides ({self._reasons()})."] * bool(self.left_out)

    def _reasons(self) -> str:
        return "; ".join(f"{reason}: {count}" for reason, count in Counter(self.left_out.values()).most_common(4))

    def patient_of(self, slide_id: str) -> str:
        """Empty if unknown."""
        return (self._cohort.patient_of.get(slide_id) if self._cohort else "") or read_barcode(slide_id).patient_id

    def training(self, file: Path, number: int) -> list[str]:
        """The slides of a split's training patients, less copies of those that it holds out."""
        splits = splits_of(self._cohort, file, SplitSettings())[0] if self._cohort else load_splits(file)
        split = numbered_split(splits, number, file)
        parts = {slide_id: split.part_of(slide_id) for slide_id in self._records}
        done = [(self._run, record) for record in self._records.values() if record["status"] == "done"]
        originals = find_copies(comparable_fingerprints(done))
        held_out = {originals.get(slide_id, slide_id) for slide_id, part in parts.items() if part in ("val", "test")}
        chosen = [
            each for each in self.slide_ids if parts[each] == "train" and originals.get(each, each) not in held_out
        ]
        if not chosen:
            raise InputError(f"none of these slides is a training patient's in {file}; check the ids, or give --table")
        return chosen


@dataclass(frozen=True)
class ClusterInputs:
    run: Path
    tables: Sequence[Path] | None
    cohort: CohortSettings
    regions: RegionSettings
    slides: Sequence[str] | None
    """Where the files are, if they moved."""

    def open(self) -> tuple[RunPixels, SlideChoice]:
        run = Run(self.run).select(**asdict(self.regions))
        return RunPixels(run, self.slides), SlideChoice(run, self.tables, self.cohort)
