"""A result of `heatmap`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import numpy as np

from ...core.errors import InputError
from ...core.parsing import parse_number
from ...core.settings import StrPath
from ...runs.results.reader import Result, default_output
from ...runs.run import Run
from ...tiling.settings import RegionSettings
from ..classify.result import describe_clam
from ..common.bags import describe_bags
from ..common.blocks import (
    Block,
    Caution,
    Heading,
    Legend,
    Picture,
    Section,
    Text,
    Tile,
    Tiles,
    cautions,
    collapsed,
    method_block,
)
from ..common.maps.scales import scale_colours
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

TOP_TILES = "top_tiles.csv"

_MAPS_PER_CLASS, _MOST_MAPS, _EXPANDED_MAPS, _MAP_WIDTH = 2, 6, 2, 520
_TILES_IN_A_ROW, _TILES_PER_SLIDE = 8, 4

TopTileSheet = TypedDict("TopTileSheet", {"class": str, "file": str, "slides": list[str]})
"""A picture of one class's top tiles, with a row for each of the slides."""


class HeatmapFacts(TypedDict):
    """What `heatmap` records in the result's manifest. The first five keys describe the model."""

    label: str | None
    classes: list[str]
    """It is empty if the model predicts a number."""
    clam: str | None
    tissue: str
    magnification: str
    title: NotRequired[str]
    """The model's name, which version 0.3.0 did not record."""
    folds: list[int]
    """The folds whose test slides gave the held-out top tiles."""
    random_from: str
    sheets: list[TopTileSheet]
    notes: list[str]


class HeatmapResult(AnalysisResult):
    """The attention maps and top tiles that `heatmap` wrote to the folder `path`."""

    @property
    def info(self) -> HeatmapFacts:
        """The label, the classes, the notes and the other facts in the manifest."""
        return cast(HeatmapFacts, self.facts)

    @property
    def maps(self) -> pd.DataFrame:
        """A row for each slide that has a map, with its fold and prediction."""
        return self.table("maps.csv", self._text_columns).fillna({"label": ""})

    @property
    def top_tiles(self) -> pd.DataFrame:
        """The tiles with the most attention, and random tiles, with their `role` and coordinates."""
        return self.table(TOP_TILES, self._text_columns).fillna({"label": ""})

    def summary(self) -> str:
        counts, only = self.top_tiles.role.value_counts(), self.facts["settings"].get("only")
        roles = {
            "held-out": f"have the most attention in the test slides of {self._folds}",
            "training": "have the most attention in the slides of the other patients, by the best model",
            "random": "were drawn at random from all tested slides, for comparison",
        }
        lines = [f"maps: {len(self.maps)}"]
        lines.append(f"{TOP_TILES} lists these tiles{' (--only limits the maps, not this list)' if only else ''}:")
        lines += [f'  {counts[role]:,} "{role}" tiles {text}' for role, text in roles.items() if role in counts]
        lines += [f"note: {note}" for note in self.info["notes"]]
        return "\n".join([*lines, f"wrote {self.path}"])

    def section(self) -> Section:
        info, maps = self.info, self.maps
        is_wrong = (maps.label != "") & (maps.label != maps.predicted) & bool(info["classes"])
        title = info.get("title") or describe_clam(str(info["clam"]), info["tissue"], info["magnification"])
        if info["clam"] == "mb":
            which_class = "They show the attention for the predicted class."
        elif info["classes"]:
            which_class = "They do not show which class a tile supports."
        else:
            which_class = "They do not show whether a tile raises or lowers the prediction."
        finding = (
            f"In a typical test slide (the median of {len(maps):,}), a tenth of the tiles gets "
            f"{maps.top_tenth_share.median():.0%} of the model's attention. "
            "The maps show which tissue the model used, and do not show that it is right."
        )
        method = (
            f"{title} gives each tile a weight, called attention. Tiles without colour were not used. Each map comes "
            f"from a model that was not trained on its patient. {self.path.name}/maps has all {len(maps):,} maps, and "
            "`tilestream view` shows them at any zoom."
        )
        names = "Least attention", "Median", "Most attention"
        pictures, wrong = self._pictures(maps[~is_wrong]), self._pictures(maps[is_wrong])
        more = pictures[_EXPANDED_MAPS:]
        blocks: list[Block] = [
            Caution(
                "Colours rank the tiles within one slide, so every slide has red areas. They are not probabilities. "
                + which_class,
                "general",
            ),
            *cautions(info["notes"]),
            Legend(dict(zip(names, scale_colours(np.linspace(0, 1, len(names))).tolist(), strict=True))),
            *pictures[:_EXPANDED_MAPS],
            *collapsed(f"{len(more)} more of the {len(maps):,} maps", more),
            *collapsed(f"Slides that were predicted wrongly ({len(wrong)} of {is_wrong.sum():,} shown)", wrong),
            *self._top_tile_blocks(is_checked=bool(info["classes"]) and (maps.label != "").all()),
            method_block(self, method),
        ]
        return Section("Where the model looked", finding, blocks)

    def _top_tile_blocks(self, is_checked: bool) -> list[Block]:
        tiles, best, further = self.top_tiles.query("role == 'held-out' and correct != 0"), [], []
        for sheet in self.info["sheets"]:
            rows = tiles[tiles.slide_id.isin(sheet["slides"]) & (tiles["rank"] <= _TILES_PER_SLIDE)]
            name = sheet["class"]
            if self.info["classes"]:
                rows, name = rows[rows.predicted == name], f"Predicted {name}"
            # A slide may have been tested in several folds, of which the best comes first.
            rows = rows.drop_duplicates(["slide_id", "rank"]).sort_values("rank", kind="stable")
            shown = list(map(self._top_tile, rows.itertuples()))
            best.append(Tiles(shown[:_TILES_IN_A_ROW], name))
            further += [Tiles(shown[_TILES_IN_A_ROW:], name)] if shown[_TILES_IN_A_ROW:] else []
        if not best:
            return []
        slides = "correctly predicted test slides" if is_checked else "test slides"
        about = Text(f"These tiles have the most attention in {slides} of {self._folds}.")
        return [Heading("Top tiles"), about, *best, *collapsed("More top tiles", further)]

    def _top_tile(self, row: Any) -> Tile:
        file = self.path / f"top_tiles/{row.slide_id}.fold-{row.fold}.rank-{row.rank}.jpg"
        return self._tile(file, row.slide_id, row.x, row.y, f"rank {row.rank} in its slide")

    @property
    def _text_columns(self) -> list[str]:
        return ["label", "predicted"] if self.info["classes"] else ["label"]

    @property
    def _folds(self) -> str:
        folds = self.info["folds"]
        return f"the best {'folds' if len(folds) > 1 else 'fold'} (number {', '.join(map(str, folds))})"

    def _pictures(self, maps: pd.DataFrame) -> list[Block]:
        """The first maps are of different classes, or have the lowest and the highest prediction."""
        if self.info["classes"]:
            turns = maps.groupby("predicted").cumcount()
        else:
            ranks = maps.predicted.rank(method="first")
            turns = np.minimum(ranks - 1, len(maps) - ranks)
        shown = maps.assign(turn=turns).query(f"turn < {_MAPS_PER_CLASS}").sort_values(["turn", "predicted"])
        # The legend of version 0.3.0 is too small to read if two maps share a row.
        width = _MAP_WIDTH if "title" in self.info else 2 * _MAP_WIDTH
        return [
            Picture(self.path / f"maps/{row.slide_id}.jpg", self._caption(row), width)
            for row in shown.head(_MOST_MAPS).itertuples()
        ]

    def _caption(self, row: Any) -> str:
        label = row.label
        if self.info["classes"]:
            predicted = f"{row.predicted} (probability {row.probability:.2f})"
        elif (number := parse_number(label)) is None:  # A survival model's label is an outcome.
            predicted = f"risk {row.predicted:.4g}"
        else:
            predicted, label = f"{row.predicted:.4g}", f"{number:.4g}"
        return f"{row.slide_id}: predicted {predicted}; true label: {label or 'unknown'}"


def open_heatmaps(run: Run, folder: StrPath | None) -> HeatmapResult:
    """Opens the result whose top tiles another job will use.

    It refuses a result that is out of date or shows another run. Unless `folder` names the result, it also refuses
    one whose classifier has since been replaced by that of another question.
    """
    heatmaps = HeatmapResult(Path(folder or default_output(run.path, "heatmap")), "heatmap", run=run)
    if not heatmaps.info["classes"]:
        raise InputError(
            f"{heatmaps.path} shows a model that has no classes; run `tilestream heatmap` on a result of `classify`"
        )
    if not folder and heatmaps.source_was_set_aside("classify"):
        raise InputError(
            f"`classify` was redone after `heatmap` for another question; run `tilestream heatmap` again, or give "
            f"--heatmaps {heatmaps.path} to go on with the classifier in {heatmaps.source('classify')}"
        )
    magnification = describe_bags(run, RegionSettings())["magnification"]
    if (shown := heatmaps.info.get("magnification", magnification)) != magnification:
        raise InputError(
            f"{heatmaps.path} has tiles at {shown} and {run.path} at {magnification}; give the run that it shows"
        )
    if "runs" not in heatmaps.facts and (classifier := heatmaps.source("classify")).is_dir():
        Result(classifier, "classify", run=run)  # In version 0.3.0, only the classifier recorded the run's tiles.
    return heatmaps
