"""What translation does to held-out tiles: pictures, and their nuclei before and after."""

from typing import Any

import numpy as np
import pandas as pd

from ...core.arrays import Pixels
from ...runs.results.writer import Draft
from ..common.figures import chart, palette, save_picture, tile_sheet
from ..common.nuclei.measure import MEASURES, measure_tiles
from ..morphometry.compare import compare_translated
from ..morphometry.settings import TITLES, Unit
from .generators import Generators

_TILES_ON_A_SHEET = 7
_CHARTED = ("count", "area")


def write_evidence(
    draft: Draft, generators: Generators, tiles: pd.DataFrame, images: Pixels, classes: list[str], by: Unit
) -> None:
    """`tiles` has a row for each image, with its `mpp`."""
    tiles = tiles.assign(target=tiles.label.map(dict(zip(classes, classes[::-1], strict=True))))
    before, after, sheets = np.empty_like(images), np.empty_like(images), list[dict[str, Any]]()
    for label, rows in tiles.groupby("label", sort=False).indices.items():
        before[rows], after[rows] = generators.translate(images[rows], str(label))
        # Each patient's best tile, then each one's second: nothing is picked by how it turned out.
        turns = tiles.iloc[rows].groupby("patient_id").cumcount().to_numpy()
        shown = rows[np.argsort(turns, kind="stable")[:_TILES_ON_A_SHEET]]
        sheets.append({"label": label, "target": tiles.target.iloc[rows[0]], "file": f"sheet_{len(sheets)}.jpg"})
        save_picture(draft.file(sheets[-1]["file"]), tile_sheet([before[shown], after[shown]]))

    measures = {}
    for stage, pictures in (("before", before), ("after", after)):
        tiles[stage] = [f"tiles/{number}.{stage}.png" for number in range(len(tiles))]
        for name, picture in zip(tiles[stage], pictures, strict=True):
            save_picture(draft.file(name), picture)
        measures[stage] = measure_tiles(pictures, tiles.mpp.to_numpy())
    measured = pd.concat([tiles, *(table.add_suffix(f"_{stage}") for stage, table in measures.items())], axis=1)
    draft.table("tiles.csv", measured)
    draft.table("comparison.csv", compare_translated(tiles, measures["before"], measures["after"], by))
    patients = measured.groupby(["label", "patient_id"]).mean(numeric_only=True)
    draft.json("metrics.json", {"changes": [_change(patients, sheet, name) for sheet in sheets for name in MEASURES]})
    draft.facts["sheets"] = sheets
    _draw_changes(draft, patients, classes)


def write_losses(draft: Draft, losses: pd.DataFrame) -> None:
    draft.table("losses.csv", losses)
    with chart(draft.file("losses.png"), 5.5, 2.6) as figure:
        axes = figure.subplots()
        for name in losses.columns[1:][losses.any()[1:]]:
            axes.plot(losses.step, losses[name], label=name)
        axes.set(xlabel="Step", ylabel="Loss, both directions", ylim=0)
        figure.legend(loc="outside right upper")


def _change(patients: pd.DataFrame, sheet: dict[str, Any], measure: str) -> dict[str, Any]:
    """Means over patients. `toward` is None where the other class has no held-out tile to show the way."""
    means = patients.groupby("label").mean().reindex([sheet["label"], sheet["target"]])
    (before, goal), (after, _) = means[f"{measure}_before"], means[f"{measure}_after"]
    agreement = (after - before) * (goal - before)
    change = {"label": sheet["label"], "target": sheet["target"], "measure": measure, "before": before, "after": after}
    return change | {"target_mean": goal, "toward": None if np.isnan(agreement) else bool(agreement > 0)}


def _draw_changes(draft: Draft, patients: pd.DataFrame, classes: list[str]) -> None:
    with chart(draft.file("changes.png"), 7.5, 3) as figure:
        for axes, measure in zip(figure.subplots(1, len(_CHARTED)), _CHARTED, strict=True):
            for number, (name, colour) in enumerate(zip(classes, palette(2) / 255, strict=True)):
                own = patients[patients.index.get_level_values("label") == name]
                values = own[[f"{measure}_before", f"{measure}_after"]].to_numpy().T
                axes.plot([2 * number, 2 * number + 1], values, "o-", color=colour, alpha=0.6, markersize=3, lw=0.8)
            names = [text for one, other in (classes, classes[::-1]) for text in (one, f"made\n{other}")]
            axes.set_xticks(range(4), names)
            axes.set(ylabel=TITLES[measure], xlim=(-0.4, 3.4), ylim=0)
