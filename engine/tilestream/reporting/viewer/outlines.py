"""Finds and reads a slide's tissue outline and annotations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import shapely

from ...analyses.common.figures import palette
from ...core.arrays import Pixels
from ...runs.results.reader import Result
from ...runs.run import Record, Run, require_level0
from ...storage.urls import locate
from ...tiling.regions.annotations import ANNOTATION_EXTENSIONS, read_annotations
from ...tiling.regions.slide_files import SlideFiles
from .overlays import OutlineOverlay
from .settings import ViewConfig
from .text import printable

Frame = Literal["auto", "bounds", "slide"]

_TISSUE_GREEN = (0, 150, 0)
# These stand out from the stain, from the tissue's outline and from the colours of the first clusters.
_LINE_COLOURS = np.array([(255, 221, 0), (0, 0, 0), (0, 229, 255), (0, 0, 230), (230, 0, 0), (128, 255, 0)], np.uint8)
_MANY_CLASSES = 64


@dataclass(frozen=True)
class AnnotationFolder:
    files: SlideFiles
    frame: Frame
    _numbers: dict[str, int] = field(default_factory=dict)
    """Each class is numbered when it is first seen, so that it has one colour on all slides."""

    def overlay(self, record: Record) -> OutlineOverlay | None:
        if not self.files.has(record["slide_id"]):
            return None
        path = self.files.find(record["slide_id"], locate(record["path"]) if record["path"] else None)
        found = _read("annotations", "Annotations", printable(f"From {path.name}."), path, self.frame, record)
        numbers = [self._numbers.setdefault(name, len(self._numbers)) for name in found.names]
        return replace(found, colours=_line_colours(numbers))


def find_annotations(config: ViewConfig, run: Run, results: list[Result], notes: list[str]) -> AnnotationFolder | None:
    """A result records the path of its annotations. A run records only that it had some."""
    frames = {
        (result.path / path).resolve(): result.facts["settings"].get("frame", "auto")
        for result in results
        for path in result.facts.get("question", {}).get("annotations") or ()
    }
    folder = Path(config.annotations).resolve() if config.annotations else next(filter(Path.exists, frames), None)
    if folder is None:
        if run.info["settings"].get("annotations") or any(
            each.facts["settings"].get("annotations") for each in results
        ):
            notes.append("The annotations that were used cannot be found; give their folder as --annotations.")
        return None
    frame: Frame = frames.get(folder) or run.info["settings"].get("frame") or "auto"
    return AnnotationFolder(SlideFiles(folder, ANNOTATION_EXTENSIONS, "annotation"), frame)


def tissue_overlay(path: Path, record: Record) -> OutlineOverlay:
    found = _read("tissue", "Tissue", "", path, "bounds", record)
    # The user may have added other classes to the file, such as areas to ignore.
    is_tissue = np.array([name == "Tissue" for name in found.names], bool)
    return replace(found, colours=np.where(is_tissue[:, None], np.array(_TISSUE_GREEN, np.uint8), found.colours))


def _read(key: str, title: str, about: str, path: Path, frame: Frame, record: Record) -> OutlineOverlay:
    annotations = read_annotations(path)
    origin = annotations.origin(frame, require_level0(record)["bounds"]) or (0, 0)
    labels = [area.classes[0] if area.classes else "unclassified" for area in annotations.areas]
    names = sorted(set(labels))
    parts, areas = shapely.get_parts(np.array([area.shape for area in annotations.areas], object), return_index=True)
    shapes, classes = shapely.transform(parts, lambda points: points + origin), np.array(list(map(names.index, labels)))
    return OutlineOverlay(
        key, title, about, shapes, classes[areas].astype(np.int64), names, _line_colours(range(len(names)))
    )


def _line_colours(numbers: Sequence[int]) -> Pixels:
    return np.vstack([_LINE_COLOURS, palette(max(_MANY_CLASSES, 1 + max(numbers, default=0)))])[list(numbers)]
