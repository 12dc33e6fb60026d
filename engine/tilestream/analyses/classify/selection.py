"""Which of a run's tiles make each slide's bag."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import BoolArray
from ...core.errors import InputError, SlideError, one_line
from ...runs.run import Run
from ...runs.signature import region_rule, signature
from ...tiling.settings import RegionSettings

_MPP_AT_1X = 10
_EXPONENT = 0x7C00


@dataclass
class BagSource:
    run: Run
    kept: dict[str, BoolArray]
    """For each slide that has a bag, which of its stored tiles are in it."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why other slides have none."""
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, regions: RegionSettings, slide_ids: Iterable[str]) -> Self:
        view, found = run.select(**asdict(regions)), cls(run, {})
        for slide_id in slide_ids:
            try:
                rows, tiles = view.selection(slide_id)
            except InputError as error:
                found.faults[slide_id] = one_line(error)
                continue
            if not len(rows):
                found.faults[slide_id] = tiles.emptied_by or f"it has no tiles in {run.path}"
                continue
            found.kept[slide_id] = np.bincount(rows, minlength=run.usable_record(slide_id)["tiles"]) > 0
            found.notes[slide_id] = "; ".join(tiles.notes)
        if not found.kept:
            reasons = [f"{slide_id}: {fault}" for slide_id, fault in found.faults.items()] or ["embed some slides"]
            raise InputError(f"no slide of {run.path} has a tile to use; {reasons[0]}")
        return found

    def count(self, slide_id: str) -> int:
        return int(self.kept[slide_id].sum())

    def features(self, slide_id: str) -> NDArray[np.float16]:
        kept, stored = self.kept[slide_id], self.run.features(slide_id)
        if len(stored) != len(kept):
            raise SlideError(f"{slide_id} was embedded again meanwhile; start again once the run is complete")
        features = stored if kept.all() else stored[kept]
        # By the bits: NumPy tests float16 one value at a time.
        if max(features.view(np.int16).max(), features.view(np.uint16).max() - np.int32(0x8000)) >= _EXPONENT:
            raise SlideError(f"{slide_id} has features that are not finite; embed it again, or leave it out")
        return features


def describe_bags(run: Run, regions: RegionSettings) -> dict[str, Any]:
    """The facts by which a result names its tiles, and by which another run is held to them."""
    meaning, rule = signature(run), region_rule(run, regions)
    return {
        "run": run.path.resolve(),
        "signature": meaning,
        "region_rule": rule,
        "magnification": f"{_MPP_AT_1X / meaning['mpp']:.3g}x" if meaning.get("mpp") else "unknown",
        "tissue": "annotated" if "annotations" in rule else "selected" if rule else "whole",
    }
