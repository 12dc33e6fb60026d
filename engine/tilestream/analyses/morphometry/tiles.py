"""Reads each tile once, measures its nuclei, and writes its overlay and its picture for the raters."""

import math
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from ...core.arrays import Pixels
from ...core.errors import SlideError, one_line
from ...core.prefetch import prefetch
from ...core.threads import core_count
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ...runs.run import Run
from ..common.figures import save_picture
from ..common.nuclei.measure import MEASURES, summarise
from ..common.nuclei.segment import COARSEST_MPP, MPP, Labels, segment_nuclei
from ..common.run_tiles import SLIDES_AT_ONCE
from .ratings import blind_name

_OUTLINE = (0, 255, 60)
_MIN_OVERLAY_SIZE = 384
_POSITION = ["slide_id", "x", "y"]
# All pictures get one date, because sorting them by date would otherwise group them by slide.
_FIXED_DATE = (1e9, 1e9)


class TileMeasurer:
    """Writes the pictures of tiles into a result, and collects their measures by picture name."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.errors: dict[str, str] = {}
        """The reason for each slide whose tiles cannot be read."""
        self._names: dict[str, str] = {}
        """Each picture's name by the hash of its pixels, so that nobody rates the same picture twice."""
        self._rows: dict[str, dict[str, Any]] = {}

    def measures(self, pictures: Sequence[str] | pd.Series) -> pd.DataFrame:
        """Returns a row for each picture name. The row is NaN if the tile could not be read."""
        rows = [self._rows.get(name, {}) | {"picture": name} for name in pictures]
        return pd.DataFrame(rows, columns=["picture", "side_um", *MEASURES])

    def add_slides(self, tiles: pd.DataFrame, pixels: RunPixels) -> list[str]:
        """Reads the tiles from their slides, and returns the name of each tile's picture."""
        grids = {slide_id: _grid_identity(pixels.run, slide_id) for slide_id in tiles.slide_id.unique()}
        names = [blind_name(f"{grids[slide_id]} {x} {y}".encode()) for slide_id, x, y in tiles[_POSITION].to_numpy()]
        slides = tiles.assign(picture=names).drop_duplicates("picture").groupby("slide_id")
        at_once = min(SLIDES_AT_ONCE, core_count())
        with closing(prefetch(lambda _, slide: self._add_slide(pixels, *slide), iter(slides), at_once)) as errors:
            self.errors = {slide_id: error for slide_id, error in errors if error}
        return names

    def add_translated(self, folder: Path, files: pd.Series, mpps: pd.Series) -> list[str]:
        """Returns names that depend on the pixels, because the pictures of another generator need new ratings."""
        names = []
        for file, mpp in zip(files, mpps, strict=True):
            with Image.open(folder / file) as opened:
                image = np.asarray(opened.convert("RGB"))
            pixel_hash = blind_name(image.tobytes())
            if pixel_hash not in self._names:
                self._add(pixel_hash, image, mpp)
            names.append(self._names[pixel_hash])
        return names

    def _add_slide(self, pixels: RunPixels, slide_id: str, tiles: pd.DataFrame) -> tuple[str, str]:
        try:
            pixels.source(slide_id)  # This also raises an error if the pixel size is unknown.
            record = pixels.run.usable_record(slide_id)
            if record["slide_mpp"] > COARSEST_MPP:
                raise SlideError(f"{slide_id} has pixels of {record['slide_mpp']:.3g} µm, too coarse to show nuclei")
            size, side_um = pixels.run.info["settings"]["size"], record["tile_side"] * record["slide_mpp"]
            size *= max(1, round(side_um / size / max(MPP, record["slide_mpp"])))
            images = pixels.tiles(tiles.slide_id.tolist(), tiles[["x", "y"]].to_numpy(), size)
        except SlideError as error:
            return slide_id, one_line(error)
        for name, image in zip(tiles.picture, images, strict=True):
            self._add(name, image, side_um / size)
        return slide_id, ""

    def _add(self, name: str, image: Pixels, mpp: float) -> None:
        labels, pixel_hash = segment_nuclei(image, mpp), blind_name(image.tobytes())
        self._rows[name] = {"side_um": len(image) * mpp} | summarise(labels, mpp)
        self._names[pixel_hash] = name
        save_picture(self.draft.file(f"overlays/{name}.jpg"), _outlined(image, labels))
        # Pictures from coarse translations and slides would otherwise stand out by their size.
        enlarged = _enlarged(image, max(1, round(mpp / MPP)))
        picture = self.draft.file(f"rating/pictures/{name}.jpg")
        save_picture(picture, enlarged)
        os.utime(picture, _FIXED_DATE)


def _grid_identity(run: Run, slide_id: str) -> str:
    """Identifies a slide's tile grid. Other magnifications have the same corners, and other cohorts the same ids."""
    record = run.record(slide_id) or {}
    return repr((slide_id, (record.get("source") or {}).get("content"), record.get("tile_side")))


def _outlined(image: Pixels, labels: Labels) -> Pixels:
    """Draws the outlines of the nuclei. A small tile is enlarged first, so that the lines hide little of it."""
    zoom = math.ceil(_MIN_OVERLAY_SIZE / len(image))
    picture = _enlarged(image, zoom)
    large = labels.astype(np.float32).repeat(zoom, axis=0).repeat(zoom, axis=1)
    neighbours = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    picture[cv2.morphologyEx(large, cv2.MORPH_GRADIENT, neighbours) > 0] = _OUTLINE
    return picture


def _enlarged(image: Pixels, zoom: int) -> Pixels:
    return np.asarray(cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC), np.uint8)
