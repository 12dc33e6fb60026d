"""The slides of a run that an analysis without labels can use, and the features and pixels of their tiles."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...cohorts.ids import read_barcode
from ...cohorts.settings import CohortSettings, SplitSettings, Tables
from ...cohorts.split_files import load_splits, numbered_split
from ...core.arrays import Indices, Pixels, all_finite
from ...core.errors import InputError, SlideError, one_line
from ...core.prefetch import prefetch
from ...core.settings import as_list
from ...runs.copies import comparable_fingerprints, find_copies
from ...runs.decisions import REJECTED
from ...runs.pixels import RunPixels
from ...runs.run import Run
from ...runs.signature import require_one_tile_size
from .cohort import cohort_of, splits_of

SLIDES_AT_ONCE = 4


class UsableSlides:
    """The slides of a run that have tiles. With `tables`, they must also be in the cohort."""

    def __init__(self, run: Run, tables: Tables | None, settings: CohortSettings) -> None:
        tables = as_list(tables)
        if not tables and settings != CohortSettings():
            raise InputError("--where and the other cohort options apply to a table; give --table too")
        self._run = run
        self._records = {record["slide_id"]: record for record in run.records()}
        self._cohort = cohort_of(tables, [run], settings) if tables else None
        self.left_out = self._exclusions() | dict.fromkeys(run.to_leave_out(), REJECTED)
        """The reason for each slide that is not used."""
        self.failed = 0
        for slide_id in sorted(self._records.keys() - self.left_out.keys()):
            try:
                if not run.count_tiles(slide_id):
                    self.left_out[slide_id] = "none of its tiles is selected"
            except SlideError as error:
                self.left_out[slide_id] = one_line(error)
                self.failed += 1
        self.slide_ids = [slide_id for slide_id in self._records if slide_id not in self.left_out]
        if not self.slide_ids:
            reasons = self._reasons() or "the run has no slides"
            raise InputError(f"no slide of {run.path} has tiles to use ({reasons}); check the run and the options")
        require_one_tile_size(run, self.slide_ids)

    @property
    def cohort_notes(self) -> list[str]:
        """Sentences on how the tables were read, such as which columns gave the ids."""
        return list(self._cohort.notes) if self._cohort else []

    def notes(self) -> list[str]:
        return [f"Left out: {len(self.left_out)} of the slides ({self._reasons()})."] if self.left_out else []

    def patient_of(self, slide_id: str) -> str:
        """Returns the patient from the cohort or from a TCGA barcode, or "" if it is unknown."""
        return (self._cohort.patient_of.get(slide_id) if self._cohort else "") or read_barcode(slide_id).patient_id

    def training_slides(self, split_file: Path, number: int) -> list[str]:
        """Returns the slides of a split's training patients, except for copies of held-out slides."""
        splits = splits_of(self._cohort, split_file, SplitSettings())[0] if self._cohort else load_splits(split_file)
        split = numbered_split(splits, number, split_file)
        parts = {slide_id: split.part_of(slide_id) for slide_id in self._records}
        done = [(self._run, record) for record in self._records.values() if record["status"] == "done"]
        originals = find_copies(comparable_fingerprints(done))
        held_out = {originals.get(slide_id, slide_id) for slide_id, part in parts.items() if part in ("val", "test")}
        chosen = [
            each for each in self.slide_ids if parts[each] == "train" and originals.get(each, each) not in held_out
        ]
        if not chosen:
            raise InputError(f"no slide belongs to a training patient in {split_file}; check the ids, or give --table")
        return chosen

    def _exclusions(self) -> dict[str, str]:
        if not self._cohort:
            statuses = {slide_id: record["status"] for slide_id, record in self._records.items()}
            return {slide_id: f"{status} in the run" for slide_id, status in statuses.items() if status != "done"}
        reasons = {each.slide_id: each.reason for each in self._cohort.exclusions}
        outside = self._records.keys() - {member.slide_id for member in self._cohort.members}
        return {slide_id: reasons.get(slide_id, "not in the cohort") for slide_id in sorted(outside)}

    def _reasons(self) -> str:
        return "; ".join(f"{reason}: {count}" for reason, count in Counter(self.left_out.values()).most_common(4))


class TileNumbering:
    """Numbers the tiles of some slides consecutively, one slide after another."""

    def __init__(self, run: Run, slide_ids: Sequence[str]) -> None:
        self.run, self.slide_ids = run, list(slide_ids)
        self.counts = np.array([run.count_tiles(slide_id) for slide_id in slide_ids], np.int64)
        self._starts = np.cumsum(self.counts) - self.counts

    def slides_of(self, indices: Indices) -> Indices:
        """Returns the position in `slide_ids` of each tile's slide."""
        return np.searchsorted(self._starts, indices, "right") - 1

    def locate(self, indices: Indices) -> tuple[list[str], Indices]:
        """Returns the slide id and the coordinates of each tile."""
        slides, coords = self.slides_of(indices), np.empty((len(indices), 2), np.int64)
        for slide in np.unique(slides):
            on_slide = slides == slide
            coords[on_slide] = self.run.coords(self.slide_ids[slide])[indices[on_slide] - self._starts[slide]]
        return [self.slide_ids[slide] for slide in slides], coords


def without_rejected(rows: pd.DataFrame, run: Run) -> pd.DataFrame:
    """Drops the rows of rejected slides from a table of an earlier result, which may be older than the decisions."""
    kept = rows[~rows.slide_id.isin(run.to_leave_out())]
    if kept.empty and not rows.empty:
        raise InputError(f"all the slides that this step would use are rejected in {run.path}; accept some of them")
    return kept.reset_index(drop=True)


def finite_features(run: Run, slide_id: str, expected_count: int, rows: slice = slice(None)) -> NDArray[np.float16]:
    """Reads features, and refuses NaN, infinity and a slide whose number of tiles has changed."""
    features = run.features(slide_id, rows)
    if len(features) != expected_count:
        raise InputError(f"{slide_id} changed while it was being read; try again when `embed` has ended")
    if not all_finite(features):
        x, y = run.coords(slide_id)[rows][~np.isfinite(features).all(axis=1)][0]
        raise InputError(
            f"{slide_id} has features that are not finite, first at x={x}, y={y}; embed or import it again"
        )
    return features


def read_available_tiles(
    pixels: RunPixels, slide_ids: Sequence[str], coords: Indices, size: int
) -> tuple[dict[int, Pixels], list[str]]:
    """Returns the tiles that can be read, by their position in the arguments, and a note if any cannot."""
    ids = np.array(slide_ids, object)

    def read(_: int, slide_id: str) -> dict[int, Pixels] | str:
        positions = np.flatnonzero(ids == slide_id).tolist()
        try:
            return dict(zip(positions, pixels.tiles([slide_id] * len(positions), coords[positions], size), strict=True))
        except SlideError as error:
            return one_line(error)

    images: dict[int, Pixels] = {}
    errors = []
    for outcome in prefetch(read, dict.fromkeys(slide_ids), SLIDES_AT_ONCE):
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            images |= outcome
    return images, [f"Tiles of {len(errors)} of the slides are not shown: {errors[0]}."] if errors else []


def tile_table(slide_ids: list[str], coords: Indices, **columns: object) -> pd.DataFrame:
    """Returns a table of tiles in the form that --keep accepts."""
    return pd.DataFrame({"slide_id": slide_ids, "x": coords[:, 0], "y": coords[:, 1]} | columns)
