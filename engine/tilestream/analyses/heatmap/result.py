"""A result of `heatmap`: its files and their types, the terminal summary and the report section."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from ...core.errors import InputError
from ...core.settings import StrPath
from ...runs.results.reader import Result, default_output
from ...runs.run import Run
from ...tiling.settings import RegionSettings
from ..classify.result import describe_clam
from ..common.bags import describe_bags
from ..common.blocks import Block, Caution, Collapsed, Heading, Picture, Section, Text
from ..common.result import AnalysisResult

if TYPE_CHECKING:
    import pandas as pd

TOP_TILES = "top_tiles.csv"

_MAPS_PER_CLASS, _MOST_MAPS, _MAP_WIDTH, _SHEET_WIDTH = 2, 6, 520, 420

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
        blocks: list[Block] = [
            Text(
                f"{title} gives each tile a weight, "
                "called attention. Red tiles have the most attention and blue tiles the least. Tiles without colour "
                "were not used. Each map comes from a model that was not trained on its patient. These are a few of "
                f"the {len(maps)} maps in {self.path.name}/maps."
            ),
            Caution(
                "Colours rank the tiles within one slide, so every slide has red areas. They are not probabilities. "
                + which_class
            ),
            *map(Caution, info["notes"]),
            *self._pictures(maps[~is_wrong]),
        ]
        if is_wrong.any():
            title = f"Slides that were predicted wrongly ({is_wrong.sum()})"
            blocks.append(Collapsed(title, self._pictures(maps[is_wrong])))
        if info["sheets"]:
            slides = (
                "correctly predicted test slides" if info["classes"] and (maps.label != "").all() else "test slides"
            )
            blocks += [Heading("Top tiles"), Text(f"These tiles have the most attention in {slides} of {self._folds}.")]
        for sheet in info["sheets"]:
            caption = f"{sheet['class']}. The rows show {', '.join(sheet['slides'])}, with the top tile at the left."
            blocks.append(Picture(self.path / sheet["file"], caption, _SHEET_WIDTH))
        return Section("Where the model looked", blocks)

    @property
    def _text_columns(self) -> list[str]:
        return ["label", "predicted"] if self.info["classes"] else ["label"]

    @property
    def _folds(self) -> str:
        folds = self.info["folds"]
        return f"the best {'folds' if len(folds) > 1 else 'fold'} (number {', '.join(map(str, folds))})"

    def _pictures(self, maps: pd.DataFrame) -> list[Block]:
        if self.info["classes"]:
            shown = maps.groupby("predicted").head(_MAPS_PER_CLASS).head(_MOST_MAPS)
            shown = shown.sort_values("predicted", kind="stable")
        else:
            ordered = maps.sort_values("predicted", ignore_index=True)
            shown = ordered.drop(ordered.index[_MAPS_PER_CLASS:-_MAPS_PER_CLASS])
            shown = shown.assign(predicted=shown.predicted.map("{:.4g}".format))
        return [
            Picture(self.path / f"maps/{row.slide_id}.jpg", f"{row.slide_id}: predicted {row.predicted}", _MAP_WIDTH)
            for row in shown.itertuples()
        ]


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
