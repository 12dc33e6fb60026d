"""Where the classifier looked."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runs.results.reader import Result
from ..classify.result import setting_name
from ..common.blocks import Block, Caution, Collapsed, Heading, Picture, Section, Text
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

_MAPS_A_CLASS, _MOST_MAPS, _MAP_WIDTH, _SHEET_WIDTH = 2, 6, 520, 420


def summary(result: Result) -> str:
    """For the terminal."""
    roles = result.table("top_tiles.csv").role.value_counts()
    tiles = ", ".join(f"{count} {role}" for role, count in sorted(roles.items()))
    lines = [f"maps: {len(result.table('maps.csv'))}", f"top tiles, by {_folds(result)}: {tiles}"]
    return "\n".join([*lines, *(f"note: {note}" for note in result.facts["notes"]), f"wrote {result.path}"])


def section(result: Result) -> Section:
    facts, maps = result.facts, result.table("maps.csv", ["label", "predicted"]).fillna({"label": ""})
    is_wrong = (maps.label != "") & (maps.label != maps.predicted)
    branch = (
        "They are for the class that was predicted." if facts["clam"] == "mb" else "Nor do they say for which class."
    )
    blocks: list[Block] = [
        Text(
            f"{setting_name(facts)} weighs each tile before it makes a call. Red tiles weighed most, and blue ones "
            f"least; those without colour were not used. No map comes from a model that was trained on its patient. "
            f"Here are a few of the {len(maps)} in {result.path.name}/maps."
        ),
        Caution(
            f"Colours rank the tiles of one slide, so every slide has red areas. They are not probabilities. {branch}"
        ),
        *map(Caution, facts["notes"]),
        *_maps(result, maps[~is_wrong]),
    ]
    if is_wrong.any():
        blocks.append(
            Collapsed(f"Slides that were predicted wrongly ({is_wrong.sum()})", _maps(result, maps[is_wrong]))
        )
    if facts["sheets"]:
        which = "correctly predicted test slides" if (maps.label != "").all() else "test slides"
        blocks += [Heading("Top tiles"), Text(f"The tiles that weighed most in {which}, by {_folds(result)}.")]
    for sheet in facts["sheets"]:
        caption = f"{sheet['class']}. A row for each of {', '.join(sheet['slides'])}, with the top tile at the left."
        blocks.append(Picture(result.path / sheet["file"], caption, _SHEET_WIDTH))
    return Section("Where the model looked", blocks)


def _folds(result: Result) -> str:
    folds = result.facts["folds"]
    return f"fold{'s' * (len(folds) > 1)} {', '.join(map(str, folds))}"


def _maps(result: Result, maps: pd.DataFrame) -> list[Block]:
    shown = maps.groupby("predicted").head(_MAPS_A_CLASS).head(_MOST_MAPS).sort_values("predicted", kind="stable")
    return [
        Picture(result.path / f"maps/{row.slide_id}.jpg", f"{row.slide_id}: predicted {row.predicted}", _MAP_WIDTH)
        for row in shown.itertuples()
    ]


class HeatmapResult(AnalysisResult):
    def summary(self) -> str:
        return summary(self)

    def section(self) -> Section:
        return section(self)
