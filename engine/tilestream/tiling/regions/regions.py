"""Selects tiles by the user's masks, annotations, and keep list or filter.

Selection needs only coordinates, so a stream and a finished run use the same code.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from ...cohorts.tables import is_frame
from ...core.arrays import BoolArray, Indices
from ...core.errors import SlideError
from ...slides.reader import Bounds
from ...storage.urls import Location
from ..settings import RegionSettings
from .annotations import ANNOTATION_EXTENSIONS, Annotations, Area, read_annotations
from .mask_images import IMAGE_EXTENSIONS, inside_image
from .slide_files import SlideFiles
from .tile_lists import KeepList, StoredTileScores, is_listed

Points = NDArray[np.float64]

# CAMELYON's and QuPath's names for what is cut out of an annotation.
EXCLUDED_BY_DEFAULT = {"exclusion", "ignore*"}
# Tiles at the edge of the tissue differ from grid to grid.
_USUAL_UNSCORED_FRACTION = 0.25


@dataclass
class SlideTiles:
    """A slide's tiles, and the notes that were made while selecting among them."""

    slide_id: str
    coords: Indices
    side: float
    slide_size: tuple[int, int] | None
    bounds: Bounds | None
    """The scanned area, where it is less than the slide."""
    slide_path: Location | None = None
    """The slide's file. It gives the names of scenes, after which QuPath names its exports."""
    notes: list[str] = field(default_factory=list)
    emptied_by: str = ""
    """The reason, if the selection left no tile."""

    @property
    def centres(self) -> Points:
        return self.coords.astype(np.float64) + self.side / 2

    def keep(self, kept: BoolArray, reason_if_none: str) -> BoolArray:
        """Return `kept`, and record the reason if it keeps no tile."""
        if len(kept) and not kept.any():
            self.emptied_by = self.emptied_by or reason_if_none
        return kept


class RegionSelector:
    """Applies one `RegionSettings` to the tiles of any slide."""

    def __init__(self, settings: RegionSettings) -> None:
        self._settings = settings
        masks, annotations = (Path(each) if each else None for each in (settings.masks, settings.annotations))
        self._masks = SlideFiles(masks, IMAGE_EXTENSIONS + ANNOTATION_EXTENSIONS, "mask") if masks else None
        self._annotations = SlideFiles(annotations, ANNOTATION_EXTENSIONS, "annotation") if annotations else None
        self._filter: StoredTileScores | None = None
        self._keep: KeepList | None = None
        if is_frame(settings.keep):
            self._keep = KeepList(settings.keep)
        elif settings.keep and Path(settings.keep).is_dir():
            self._filter = StoredTileScores(Path(settings.keep))
        elif settings.keep:
            self._keep = KeepList(settings.keep)
        self._wanted, self._unwanted = (
            settings.class_names(settings.classes),
            settings.class_names(settings.exclude_classes),
        )

    @property
    def has_outlines(self) -> bool:
        return bool(self._masks or self._annotations)

    def fingerprint(self, slide_id: str) -> str:
        """Changes when any of this slide's files does. Raises `SlideError` if one is missing."""
        digest = hashlib.sha256()
        for files in filter(None, (self._masks, self._annotations)):
            for path in files.candidates(slide_id):
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
        if self._keep:
            digest.update(self._keep.coords(slide_id).tobytes())
        if self._filter:
            digest.update(self._filter.of(slide_id).to_bytes())
        return digest.hexdigest()[:32]

    def file_names(self, slide_id: str) -> list[str]:
        """The names of this slide's mask and annotation files. A name can say which scene the file is for."""
        folders = filter(None, (self._masks, self._annotations))
        return [path.name for files in folders for path in files.candidates(slide_id)]

    def seen_by_filter(self, slide_id: str) -> bool:
        """Whether the tiles are chosen by a filter that learnt from this slide's patient."""
        return bool(self._filter and self._filter.of(slide_id).was_fitted_on)

    def in_mask(self, tiles: SlideTiles) -> BoolArray:
        """Which tiles have their centre in the user's mask. All do, if there is none."""
        if not self._masks:
            return np.ones(len(tiles.coords), bool)
        path = self._masks.find(tiles.slide_id, tiles.slide_path)
        if path.suffix.lower() in ANNOTATION_EXTENSIONS:
            outlines = self._read(path, tiles)
            holes = [area for area in outlines.areas if is_cut_out(area.classes)]
            centres = self._in_frame(outlines, tiles)
            inside = _inside(outlines.areas, centres)[0] & ~_inside(holes, centres)[0]
        elif tiles.slide_size is None:
            raise SlideError("a mask image needs the slide's size; import the run again with --slides")
        else:
            frames: dict[str, Bounds | None] = {"slide": (0, 0, *tiles.slide_size)}
            frames["bounds"] = tiles.bounds or frames["slide"]
            fitting = [frame for name, frame in frames.items() if frame and self._settings.frame in ("auto", name)]
            inside = inside_image(path, tiles.centres, fitting)
        return tiles.keep(inside, f"{path.name} covers no tile's centre; check the mask")

    def restrict(self, tiles: SlideTiles) -> BoolArray:
        """Which tiles the annotations and `keep` allow."""
        kept = np.ones(len(tiles.coords), bool)
        if self._annotations:
            kept &= self._in_annotations(self._annotations.find(tiles.slide_id, tiles.slide_path), tiles)
        if self._keep:
            listed = self._keep.coords(tiles.slide_id)
            if strays := int((~is_listed(listed, tiles.coords)).sum()):
                tiles.notes.append(f"{strays} of its {len(listed)} rows in {self._keep.path.name} match no tile")
            kept = tiles.keep(kept & is_listed(tiles.coords, listed), f"{self._keep.path.name} keeps none of its tiles")
        if self._filter:
            kept = tiles.keep(kept & _kept_by_filter(self._filter, tiles), "the filter keeps none of its tiles")
        return kept

    def _in_annotations(self, path: Path, tiles: SlideTiles) -> BoolArray:
        annotations = self._read(path, tiles)
        present = {name.casefold(): name for area in annotations.areas for name in area.classes}
        has = f"it has {', '.join(sorted(present.values())[:12]) or 'no classes'}"
        holes = [area for area in annotations.areas if is_cut_out(area.classes, self._wanted, self._unwanted)]
        chosen = [area for area in annotations.areas if not is_cut_out(area.classes, self._wanted, self._unwanted)]
        if self._wanted:
            if unclassified := sum(not area.classes for area in chosen):
                tiles.notes.append(f"{unclassified} unclassified polygons left out")
            chosen = [area for area in chosen if _has_class(area, self._wanted)]
        named = self._wanted | self._unwanted
        if absent := [name for key, name in named.items() if key not in present]:
            if self._wanted and not chosen and self._classes_in_any_file.isdisjoint(self._wanted):
                unclassified_too = "".join(f", and {note}" for note in tiles.notes if "unclassified" in note)
                raise SlideError(
                    f"unknown class {', '.join(self._wanted.values())} ({has}{unclassified_too}); correct --classes"
                )
            tiles.notes.append(f"{path.name} has no class {', '.join(absent)} ({has})")

        centres = self._in_frame(annotations, tiles)
        inside, missed = _inside(chosen, centres)
        if missed:
            tiles.notes.append(f"{missed} of {len(chosen)} polygons miss the tissue or hold no tile's centre")
        hint = "check --frame" if tiles.bounds else "check that it was drawn on this slide"
        why = (
            f"the polygons in {path.name} miss the tissue; {hint}"
            if chosen
            else f"{path.name} has no polygon to use ({has})"
        )
        return tiles.keep(inside & ~_inside(holes, centres)[0], why)

    @cached_property
    def _classes_in_any_file(self) -> set[str]:
        """One slide may lack a class, but a class that every slide lacks is misspelt."""
        found = set()
        for path in self._annotations.files if self._annotations else ():
            try:
                found |= {name.casefold() for area in read_annotations(path).areas for name in area.classes}
            except SlideError:  # The error is reported with its own slide.
                continue
            if not found.isdisjoint(self._wanted):
                break
        return found

    def _read(self, path: Path, tiles: SlideTiles) -> Annotations:
        annotations = read_annotations(path)
        for remark, count in (+annotations.remarks).items():
            tiles.notes.append(
                f"{count} {remark}" + (f" ({annotations.area_gained:+,.0f} px²)" if "repaired" in remark else "")
            )
        return annotations

    def _in_frame(self, annotations: Annotations, tiles: SlideTiles) -> Points:
        if not (origin := annotations.origin(self._settings.frame, tiles.bounds)):
            return tiles.centres
        tiles.notes.append(f"outlines are counted from the scanned area's corner, {origin}")
        return tiles.centres - origin


def _kept_by_filter(scores: StoredTileScores, tiles: SlideTiles) -> BoolArray:
    if (own := scores.of(tiles.slide_id)).was_rejected:
        return tiles.keep(np.zeros(len(tiles.coords), bool), "the filter left it out, because it was rejected")
    kept, known = own.apply_to(tiles.coords, tiles.side, tiles.slide_size)
    tiles.keep(known, "the filter scored no tile where its tiles are; apply it to a run of these")
    if (unscored := int((~known).sum())) > _USUAL_UNSCORED_FRACTION * len(known):
        tiles.notes.append(f"{unscored} of {len(known)} tiles lie where the filter scored none, and are left out")
    return kept


def is_cut_out(classes: Sequence[str], wanted: Collection[str] = (), unwanted: Collection[str] = ()) -> bool:
    """Whether an area of these classes is cut out of the others. `wanted` and `unwanted` are in lower case.

    A class that the user asked for is not cut out by default, but an `Exclusion` group inside it still is.
    """
    names = [name.casefold() for name in classes]
    if any(name in unwanted for name in names):
        return True
    most_specific = next((name for name in names if name in wanted or name in EXCLUDED_BY_DEFAULT), None)
    return most_specific is not None and most_specific not in wanted


def _has_class(area: Area, names: Collection[str]) -> bool:
    return any(name.casefold() in names for name in area.classes)


def _inside(areas: list[Area], points: Points) -> tuple[BoolArray, int]:
    """Which points lie in any area, and how many areas hold none."""
    inside, missed = np.zeros(len(points), bool), 0
    order = np.argsort(points[:, 1], kind="stable")
    xs, ys = np.ascontiguousarray(points[order].T)
    for area, (left, top, right, bottom) in zip(areas, shapely.bounds([area.shape for area in areas]), strict=True):
        first, stop = np.searchsorted(ys, top), np.searchsorted(ys, bottom, "right")
        near = first + np.flatnonzero((xs[first:stop] >= left) & (xs[first:stop] <= right))
        hits = near[shapely.intersects_xy(area.shape, xs[near], ys[near])]
        inside[order[hits]] = True
        missed += not len(hits)
    return inside, missed
