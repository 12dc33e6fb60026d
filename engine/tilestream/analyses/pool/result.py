"""The result of `pool`."""

from typing import Any, TypedDict, cast

import pandas as pd

from ...core.errors import InputError
from ...runs.slide_vectors import as_frame
from ...runs.stored_vectors import VECTORS, StoredVectors
from ..common.blocks import (
    Section,
    cautions,
)
from ..common.result import AnalysisResult


class PoolFacts(TypedDict):
    """What `pool` adds to the manifest."""

    method: str
    tile_encoder: str
    slide_encoder: dict[str, Any]
    slides: int
    patients: int
    tiles: int
    width: int
    failed_slides: int
    cohort_notes: list[str]
    notes: list[str]


class PoolResult(AnalysisResult):
    """One vector for each slide."""

    @property
    def slide_features(self) -> pd.DataFrame:
        """One row of float32 features for each slide, indexed by `slide_id`."""
        stored = StoredVectors.read(self.path / VECTORS)
        return as_frame(stored.slide_ids, stored.vectors)

    @property
    def patient_features(self) -> pd.DataFrame:
        """The mean of each patient's slide vectors, indexed by `patient_id`. It needs `by_patient=True`."""
        stored = StoredVectors.read(self.path / VECTORS)
        if not stored.patient_ids:
            raise InputError(f"{self.path} has no patient vectors; run `pool` with `by_patient=True`")
        return as_frame(stored.patient_ids, stored.patient_vectors, "patient_id")

    @property
    def slides(self) -> pd.DataFrame:
        """Each slide's `patient_id`, the number of `tiles` that were pooled, and the `reason` if it has no vector."""
        return self.table("slides.csv", text=["reason"])

    @property
    def failure(self) -> str:
        failed = self._facts["failed_slides"]
        return f"{failed} of the slides could not be pooled; see {self.path / 'slides.csv'}" if failed else ""

    @property
    def _facts(self) -> PoolFacts:
        return cast(PoolFacts, self.facts)

    def summary(self) -> str:
        notes = [*self._facts["cohort_notes"], *(f"note: {note}" for note in self._facts["notes"])]
        return "\n".join([*notes, f"{self._description()}; see {self.path}"])

    def section(self) -> Section:
        return Section("Slide vectors", f"There are {self._description()}.", cautions(self._facts["notes"]))

    def _description(self) -> str:
        facts = self._facts
        patients = f" and {facts['patients']:,} patients" if facts["patients"] else ""
        return (
            f"vectors of {facts['width']:,} features for {facts['slides']:,} slides{patients}, "
            f"pooled by {facts['method']} from {facts['tiles']:,} tiles of {facts['tile_encoder']}"
        )
