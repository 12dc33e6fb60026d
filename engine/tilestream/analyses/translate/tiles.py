"""The top tiles that a CycleGAN learns from, and those that it is tried on."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pandas as pd
from PIL import Image

from ...core.arrays import Pixels
from ...core.errors import InputError
from ...runs.pixels import RunPixels
from ...runs.results.reader import Result
from ..heatmap.stored import TOP_TILES

_PLACE = ["slide_id", "x", "y"]


@dataclass(frozen=True)
class TopTiles:
    """Of correctly predicted slides, each tile once, and the first class's before the second's."""

    classes: list[str]
    training: pd.DataFrame
    held_out: pd.DataFrame

    @property
    def counts(self) -> list[int]:
        return [int((self.training.label == name).sum()) for name in self.classes]


def top_tiles(heatmaps: Result, between: str | None) -> TopTiles:
    classes = _two_classes(heatmaps.facts["classes"], between)
    rows = heatmaps.table(TOP_TILES, ("label", "predicted"))
    training, held_out = (rows[rows.role == role] for role in ("training", "held-out"))
    if shared := sorted(set(training.patient_id) & set(held_out.patient_id)):
        raise InputError(
            f"{heatmaps.path} has patient {shared[0]} both in training and held out; run `tilestream heatmap` again"
        )

    def usable(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows.correct == 1].sort_values(["patient_id", "rank", *_PLACE]).drop_duplicates(_PLACE)
        by_class = pd.concat([rows[rows.label == name] for name in classes], ignore_index=True)
        return by_class[["slide_id", "patient_id", "x", "y", "label"]]

    tiles = TopTiles(classes, usable(training), usable(held_out))
    if 0 in tiles.counts:
        raise InputError(
            f"{heatmaps.path} has no training patient correctly predicted as {classes[tiles.counts.index(0)]!r}; "
            "run `tilestream heatmap` on a classifier trained on this run, with a lower --best"
        )
    if tiles.held_out.empty:
        raise InputError(
            f"{heatmaps.path} has no held-out patient correctly predicted as {' or '.join(map(repr, classes))}; "
            "run `tilestream heatmap` with a higher --best"
        )
    return tiles


def read_images(pixels: RunPixels, rows: pd.DataFrame) -> Pixels:
    return pixels.tiles(list(rows.slide_id), rows[["x", "y"]].to_numpy())


def resized(images: Pixels, side: int) -> Pixels:
    out = np.empty((len(images), side, side, 3), np.uint8)
    for at, image in enumerate(images):
        out[at] = np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    return out


def _two_classes(classes: list[str], between: str | None) -> list[str]:
    if between is None and len(classes) == 2:
        return classes

    def words(text: str) -> list[str]:
        return [word.strip().casefold() for word in text.split(",")]

    for pair in permutations(classes, 2):
        if words(",".join(pair)) == words(between or ""):
            return list(pair)
    raise InputError(f"the classes are {', '.join(classes)}; name two, as in --between '{','.join(classes[:2])}'")
