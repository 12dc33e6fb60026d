"""Everything that the page of one slide shows: its pixels, its tiles and its overlays."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ...analyses.common.maps.scales import ATTENTION_RANKS, Classes, ColourScale, percentiles
from ...analyses.common.maps.tile_map import ClassGrid, TileMap
from ...analyses.maps import result_map, tile_map
from ...core.arrays import Floats
from ...core.errors import InputError
from ...runs.run import digest_of, missing_focus
from ...runs.slide_vectors import tile_spacing
from ...stream.settings import BLUR_THRESHOLD
from ...tiling.regions.tile_lists import tile_keys
from .cache import LruCache
from .geometry import recorded_size
from .outlines import tissue_overlay
from .overlays import Overlay, TileOverlay
from .pyramid import Pyramid
from .results import ShownResult, require_unchanged
from .snapshot import Snapshot
from .text import noted_if_unreadable, printable

_SLOW_OVERVIEW_PIXELS = 10**8
_ABOUT_FOCUS = f"A tile with a score below {BLUR_THRESHOLD} is blurred."
_ABOUT_ATTENTION = "A percentile within this slide, not a probability."


class SlideView:
    def __init__(self, snapshot: Snapshot, shown_id: str, cache: LruCache[bytes]) -> None:
        self.snapshot, self.id, self.record = snapshot, shown_id, snapshot.record(shown_id)
        self.version = secrets.token_hex(4)
        self._slide_id, run = self.record["slide_id"], snapshot.run
        self.is_usable = self.record["status"] != "failed" and run.is_whole(self.record)
        self.coords = run.coords(self._slide_id) if self.is_usable else np.empty((0, 2), np.int64)
        self.side = float(self.record["tile_side"] or 1)
        spacing = tile_spacing(run, self._slide_id) if len(self.coords) else self.side
        self.grid = ClassGrid.of(self.coords, np.arange(len(self.coords)), self.side, spacing)

        self.pyramid: Pyramid | None = None
        self.fault = ""
        """Why the slide's pixels cannot be shown."""
        self.size = self.mask_size = recorded_size(self.record, self.coords)
        try:
            slide = snapshot.pixels.open(self._slide_id)
            self.pyramid = Pyramid(slide, cache, (self._slide_id, digest_of(self.record), str(slide.path)))
            self.size = slide.width, slide.height
        except (InputError, OSError) as error:
            self.fault = printable(f"The slide cannot be shown: {error}.")

        self.notes: list[str] = []
        """Why an overlay is missing."""
        self.overlays = {overlay.key: overlay for overlay in self._read_overlays()} if self.is_usable else {}

    @property
    def has_quick_overview(self) -> bool:
        """If not, the picture of the mask stands in for pixels that are missing, or that take long to read."""
        coarsest = self.pyramid.slide.levels[-1] if self.pyramid else None
        return coarsest is not None and coarsest.width * coarsest.height <= _SLOW_OVERVIEW_PIXELS

    def row_of(self, corner: tuple[int, int]) -> int | None:
        """The row of the tile that has this top left corner."""
        return next(iter(np.flatnonzero((self.coords == corner).all(axis=1)).tolist()), None)

    def _read_overlays(self) -> Iterator[Overlay]:
        snapshot, notes = self.snapshot, self.notes
        with noted_if_unreadable("The tissue", notes):
            if (path := snapshot.mask_file(self.id, ".geojson")).is_file():
                yield tissue_overlay(path, self.record)
        with noted_if_unreadable("The annotation file", notes):
            if snapshot.annotations and (annotations := snapshot.annotations.overlay(self.record)):
                yield annotations
        if not len(self.coords):
            return
        yield self._overlay("tiles", "Tiles", np.zeros(len(self.coords)), Classes(["in the run"]))
        with noted_if_unreadable("The focus", notes):
            if fault := missing_focus(self.record):
                raise InputError(f"this slide {fault}")
            focus = self._from_map("focus", "Focus", tile_map(snapshot.run, self._slide_id, "focus"))
            yield replace(focus, about=_ABOUT_FOCUS, ranking="Most blurred", lowest_first=True)
        titles = set()
        if without := [each.name for each in snapshot.results if self._slide_id in each.result.rejected]:
            notes.append(f"These results left this slide out, because it was rejected: {', '.join(without)}.")
        for shown in (each for each in snapshot.results if each.name not in without):
            with noted_if_unreadable(f"The result in {shown.name}", notes):
                for overlay in self._result_overlays(shown):
                    suffix = f" ({shown.name})" if overlay.title in titles else ""
                    titles.add(overlay.title)
                    ranking = overlay.ranking and printable(overlay.ranking + suffix)
                    yield replace(overlay, title=printable(overlay.title + suffix), ranking=ranking)

    def _result_overlays(self, shown: ShownResult) -> Iterator[TileOverlay]:
        result, pixels, slide_id = shown.result, self.snapshot.pixels, self._slide_id
        if result.kind == "filter":
            score = self._from_map(shown.name, "Filter score", result_map(pixels, slide_id, result, "score"))
            yield replace(score, ranking="Highest filter score")
            yield self._from_map(f"{shown.name}/keep", "Filter", result_map(pixels, slide_id, result, "keep"))
        elif result.kind == "cluster":
            yield self._from_map(shown.name, "Clusters", result_map(pixels, slide_id, result))
        elif shown.models and slide_id in shown.tested:
            fold = shown.tested[slide_id]["fold"]
            kept, scores = shown.models.attention(pixels.run, slide_id)
            values = np.full(len(self.coords), np.nan)
            values[kept] = percentiles(scores[fold], scores[fold])
            about = f"{_ABOUT_ATTENTION} The model of fold {fold} was not trained on this patient."
            yield self._attention(shown.name, shown.models.target, values, about)
        elif result.kind in ("heatmap", "predict") and (file := f"maps/{slide_id}.csv") in result.facts["files"]:
            require_unchanged(result, file)
            overlay = self._from_map(shown.name, "Risk", result_map(pixels, slide_id, result))
            if result.facts.get("tile_value") == "risk":
                largest = float(np.nanmax(np.abs(overlay.values)))
                about = "Each tile's log hazard ratio. Red tiles raise the risk."
                yield replace(overlay, about=about, scale=ColourScale(-largest, largest), ranking="Highest risk")
            else:
                target = result.facts.get("target") or result.facts.get("label")
                yield self._attention(shown.name, target, overlay.values, _ABOUT_ATTENTION)

    def _attention(self, key: str, target: str | None, values: Floats, about: str) -> TileOverlay:
        suffix = f" for {target}" if target else ""
        return TileOverlay(
            key, f"Attention{suffix}", about, self.grid, values, ATTENTION_RANKS, f"Most attention{suffix}"
        )

    def _from_map(self, key: str, title: str, drawn: TileMap) -> TileOverlay:
        """A map holds only the tiles that have a value."""
        values = pd.Series(drawn.values, tile_keys(drawn.coords), np.float64)
        values = values[~values.index.duplicated()].reindex(tile_keys(self.coords))
        return self._overlay(key, title, values.to_numpy(), drawn.scale)

    def _overlay(self, key: str, title: str, values: Floats, scale: Classes | ColourScale) -> TileOverlay:
        return TileOverlay(key, title, "", self.grid, values, scale)
