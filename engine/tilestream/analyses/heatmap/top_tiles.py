"""The tiles that the best models weighed most, and random ones to set beside them."""

import zlib
from typing import Any

import numpy as np
import pandas as pd

from ...core.arrays import BoolArray, Indices, Pixels
from ...runs.pixels import RunPixels
from ...runs.results.writer import Draft
from ..common.figures import save_picture, tile_sheet
from .attention import Attention

_ROWS_ON_A_SHEET, _COLUMNS_ON_A_SHEET = 6, 8


def top_rows(attention: Attention, role: str, count: int) -> pd.DataFrame:
    return _rows(attention, role, np.argsort(-attention.scores, kind="stable")[:count], attention.prediction)


def random_rows(
    attention: Attention, allowed: BoolArray, patient: dict[str, Any], count: int, seed: int
) -> pd.DataFrame:
    """Each slide has its own draw, whatever other slides there are."""
    rng = np.random.default_rng([seed, zlib.crc32(attention.prediction["slide_id"].encode(errors="replace"))])
    return _rows(attention, "random", rng.permutation(np.flatnonzero(allowed))[:count], patient)


def _rows(attention: Attention, role: str, tiles: Indices, call: dict[str, Any]) -> pd.DataFrame:
    source = {name: attention.prediction[name] for name in ("slide_id", "patient_id", "fold")}
    correct = int(call["label"] == call["predicted"]) if call["label"] else ""
    verdict = {"role": role, "label": call["label"], "predicted": call["predicted"], "correct": correct}
    x, y = attention.coords[tiles].T
    values = {"attention": attention.scores[tiles], "percentile": attention.percentiles[tiles].round(3)}
    return pd.DataFrame(source | verdict | {"rank": np.arange(len(tiles)) + 1, "x": x, "y": y} | values)


def save_tiles(draft: Draft, tiles: pd.DataFrame, pixels: RunPixels, classes: list[str]) -> list[dict[str, Any]]:
    """Pictures of the held-out tiles that were not predicted wrongly, and a sheet for each class. Lists the sheets."""
    shown, sheets = tiles[(tiles.role == "held-out") & (tiles.correct != 0)], []
    for number, name in enumerate(classes):
        rows, on_sheet = list[Pixels](), dict[str, str]()
        for (slide_id, fold), own in shown[shown.predicted == name].groupby(["slide_id", "fold"], sort=False):
            images = pixels.tiles(list(own.slide_id), own[["x", "y"]].to_numpy())
            for rank, image in enumerate(images, 1):
                save_picture(draft.file(f"top_tiles/{slide_id}.fold-{fold}.rank-{rank}.jpg"), image)
            if len(rows) < _ROWS_ON_A_SHEET and (patient := own.patient_id.iloc[0]) not in on_sheet:
                on_sheet[patient] = slide_id
                rows.append(images[:_COLUMNS_ON_A_SHEET])
        if rows:
            save_picture(draft.file(file := f"top_tiles_{number}.jpg"), tile_sheet(rows))
            sheets.append({"class": name, "file": file, "slides": list(on_sheet.values())})
    return sheets
