"""A bag is the features of one slide's tiles. This chooses which of a run's tiles are in each bag."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from ...cohorts.cohort import Cohort
from ...core.arrays import BoolArray, all_finite
from ...core.errors import InputError, SlideError, one_line
from ...runs.decisions import REJECTED
from ...runs.run import Run, digest_of
from ...runs.signature import Signature, region_rule, signature
from ...tiling.settings import RegionSettings

_MPP_AT_1X = 10


class BagFacts(TypedDict):
    """What a result records about its bags. A run to which its models are applied must agree with these."""

    run: str
    signature: Signature
    region_rule: dict[str, str]
    magnification: str
    """Such as "20x", or "unknown"."""
    tissue: str
    """One of whole, annotated and selected."""


@dataclass
class BagSource:
    run: Run
    view: Run
    """The run with only the bags' tiles."""
    kept: dict[str, BoolArray]
    """For each slide that has a bag, which of its stored tiles are in it."""
    faults: dict[str, str] = field(default_factory=dict)
    """For each other slide, why it has no bag."""
    notes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, regions: RegionSettings, slide_ids: Iterable[str]) -> Self:
        view = run.select(**asdict(regions))
        source = cls(run, view, {})
        for slide_id in slide_ids:
            if slide_id in run.to_leave_out():
                source.faults[slide_id] = REJECTED
                continue
            try:
                rows, tiles = view.selection(slide_id)
            except InputError as error:
                source.faults[slide_id] = one_line(error)
                continue
            if not len(rows):
                source.faults[slide_id] = tiles.emptied_by or f"it has no tiles in {run.path}"
                continue
            source.kept[slide_id] = np.bincount(rows, minlength=run.usable_record(slide_id)["tiles"]) > 0
            source.notes[slide_id] = "; ".join(tiles.notes)
        if not source.kept:
            reasons = [f"{slide_id}: {fault}" for slide_id, fault in source.faults.items()] or ["embed some slides"]
            raise InputError(f"no slide of {run.path} has a tile to use; {reasons[0]}")
        return source

    def count(self, slide_id: str) -> int:
        return int(self.kept[slide_id].sum())

    def features(self, slide_id: str) -> NDArray[np.float16]:
        kept, stored = self.kept[slide_id], self.run.features(slide_id)
        if len(stored) != len(kept):
            raise SlideError(f"{slide_id} was embedded again during this job; start again once the run is complete")
        features = stored if kept.all() else stored[kept]
        if not all_finite(features):
            raise SlideError(f"{slide_id} has features that are not finite; embed it again, or leave it out")
        return features

    def joined_features(self, slide_ids: Sequence[str]) -> NDArray[np.float16]:
        """The tiles of several slides as one bag."""
        parts = list(map(self.features, slide_ids))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def digest(self, slide_id: str) -> str:
        """A hash that changes whenever the slide's bag does."""
        return f"{digest_of(self.run.usable_record(slide_id))}-{zlib.crc32(self.kept[slide_id].tobytes())}"

    def fingerprints(self, slide_id: str) -> set[str]:
        """The hashes of the slide's file, pixels and features, by which it is recognised under another id."""
        return set(self.run.fingerprints(self.run.usable_record(slide_id)))


def describe_bags(run: Run, regions: RegionSettings) -> BagFacts:
    features, rule = signature(run), region_rule(run, regions)
    tissue = "selected" if rule else "whole"
    return {
        "run": str(run.path.resolve()),
        "signature": features,
        "region_rule": rule,
        "magnification": f"{_MPP_AT_1X / features['mpp']:.3g}x" if features.get("mpp") else "unknown",
        "tissue": "annotated" if "annotations" in rule else tissue,
    }


def exclude_slides_without_bags(cohort: Cohort, sources: Sequence[BagSource]) -> None:
    """A slide that has no bag in one source is excluded from all, so that they can be compared."""
    faults: dict[str, str] = {}
    for source in reversed(sources):
        faults |= source.faults
    cohort.exclude([faults.get(member.slide_id, "") for member in cohort.members])
