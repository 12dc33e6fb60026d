"""Reads each tile once, for its measures, its overlay and its picture on the rating sheet."""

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
from ..common.nuclei.outlines import MPP
from ..common.nuclei.segment import COARSEST_MPP, Labels, segment_nuclei
from .ratings import blind_name

_OUTLINE = (0, 255, 60)
_LEAST_OVERLAY_SIDE = 384
_MOST_SLIDES_AT_ONCE = 4
_PLACE = ["slide_id", "x", "y"]
# Sorted by their dates, the pictures would fall back into slides.
_ONE_DATE = (1e9, 1e9)


class Gallery:
    """Writes pictures into a result, and gathers their measures."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.faults: dict[str, str] = {}
        """Why, for each slide whose tiles cannot be had."""
        self._names: dict[str, str] = {}
        """By the pixels' own name, so that nobody rates a picture twice."""
        self._rows: dict[str, dict[str, Any]] = {}

    def measures(self, pictures: Sequence[str] | pd.Series) -> pd.DataFrame:
        """A row for each, of NaN where it could not be read."""
        rows = [self._rows.get(name, {}) | {"picture": name} for name in pictures]
        return pd.DataFrame(rows, columns=["picture", "side_um", *MEASURES])

    def add_slides(self, tiles: pd.DataFrame, pixels: RunPixels) -> list[str]:
        """Each tile's picture, read from its slide."""
        grids = {slide_id: _grid(pixels.run, slide_id) for slide_id in tiles.slide_id.unique()}
        names = [blind_name(f"{grids[slide_id]} {x} {y}".encode()) for slide_id, x, y in tiles[_PLACE].to_numpy()]
        slides = tiles.assign(picture=names).drop_duplicates("picture").groupby("slide_id")
        at_once = min(_MOST_SLIDES_AT_ONCE, core_count())
        with closing(prefetch(lambda _, slide: self._add_slide(pixels, *slide), iter(slides), at_once)) as faults:
            self.faults = {slide_id: fault for slide_id, fault in faults if fault}
        return names

    def add_translated(self, folder: Path, files: pd.Series, mpps: pd.Series) -> list[str]:
        """Named by their pixels, as another generator's pictures need other ratings."""
        names = []
        for file, mpp in zip(files, mpps, strict=True):
            with Image.open(folder / file) as opened:
                image = np.asarray(opened.convert("RGB"))
            own_name = blind_name(image.tobytes())
            if own_name not in self._names:
                self._add(own_name, image, mpp)
            names.append(self._names[own_name])
        return names

    def _add_slide(self, pixels: RunPixels, slide_id: str, tiles: pd.DataFrame) -> tuple[str, str]:
        try:
            pixels.source(slide_id)  # which also makes sure that the pixel size is known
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
        labels, own_name = segment_nuclei(image, mpp), blind_name(image.tobytes())
        self._rows[name] = {"side_um": len(image) * mpp} | summarise(labels, mpp)
        self._names[own_name] = name
        save_picture(self.draft.file(f"overlays/{name}.jpg"), outlined(image, labels))
        # Coarse translations and slides would otherwise stand out by their size.
        enlarged = _enlarged(image, max(1, round(mpp / MPP)))
        save_picture(picture := self.draft.file(f"rating/pictures/{name}.jpg"), enlarged)
        os.utime(picture, _ONE_DATE)


def _grid(run: Run, slide_id: str) -> str:
    """What makes a corner one tile: other magnifications share corners, and other cohorts share ids."""
    record = run.record(slide_id) or {}
    return repr((slide_id, (record.get("source") or {}).get("content"), record.get("tile_side")))


def outlined(image: Pixels, labels: Labels) -> Pixels:
    """Enlarged, if it is small, so that the lines hide little."""
    zoom = -(-_LEAST_OVERLAY_SIDE // len(image))
    picture = _enlarged(image, zoom)
    large = labels.astype(np.float32).repeat(zoom, axis=0).repeat(zoom, axis=1)
    neighbours = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    picture[cv2.morphologyEx(large, cv2.MORPH_GRADIENT, neighbours) > 0] = _OUTLINE
    return picture


def _enlarged(image: Pixels, zoom: int) -> Pixels:
    return np.asarray(cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC), np.uint8)
