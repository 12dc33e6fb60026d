"""The sources of `--coords-from`: another run, another tool's output folder, or a table of coordinates."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..cohorts.settings import TableLike
from ..cohorts.tables import is_frame, is_table
from ..core.arrays import Indices
from ..core.errors import InputError, SlideError
from ..slides.fingerprint import Fingerprint
from ..slides.slide import Slide
from ..tiling.grid import choose_geometry
from ..tiling.regions.tile_lists import KeepList
from ..tiling.settings import TileSettings
from .exchange.importers import ToolFolder, read_tiles
from .run import NO_LEVEL0, Record, Run
from .store import chunk_path


class TileLists(ABC):
    """The tiles to read from each slide. An instance can be given to a stream as `tiles_of`."""

    @abstractmethod
    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        """Return the coordinates and the tiles' side, in level-0 pixels."""

    @abstractmethod
    def fingerprint(self, slide_id: str) -> str:
        """Return a text that changes when the slide's tiles do, or raise `SlideError` if it has no list."""

    def size(self) -> int | None:
        """Return the tile size in pixels, if the source states it."""
        return None

    def seen_by_filter(self, slide_id: str) -> bool:
        """Whether the source says that a filter which learnt from this slide's patient chose the tiles."""
        return False


def open_tile_lists(source: TableLike, settings: TileSettings) -> TileLists:
    if is_tile_table(source):
        return TableTileLists(source, settings)
    path = Path(source)
    return _RunTileLists(Run(path)) if (path / "run.json").exists() else _ToolTileLists(path)


def is_tile_table(source: TableLike) -> bool:
    return is_frame(source) or (is_table(Path(source)) and not Path(source).is_dir())


def check_extent(origin: Path, stated: Record, slide: Slide) -> None:
    """Refuse a slide whose size differs from the one that the tiles were listed for."""
    width, height = stated.get("width"), stated.get("height")
    if width and (width, height) != (slide.width, slide.height):
        raise SlideError(
            f"{origin} is of a {width} x {height} px scan, not {slide.width} x {slide.height}; give that scan"
        )


class TableTileLists(TileLists):
    """A table of slide_id, x and y. It does not state the tiles' side, so `size` and `mpp` decide that."""

    def __init__(self, source: TableLike, settings: TileSettings) -> None:
        self._table, self._settings = KeepList(source), settings

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        return self._coords(slide.id), choose_geometry(slide, self._settings).side

    def fingerprint(self, slide_id: str) -> str:
        return hashlib.sha256(self._coords(slide_id).tobytes()).hexdigest()[:32]

    def unused(self, slide_ids: Iterable[str]) -> list[str]:
        """Return the table's slides that are not among these."""
        return self._table.unused(slide_ids)

    def _coords(self, slide_id: str) -> Indices:
        """Return the rows in the table's order, so that the tiles line up with its other columns."""
        if (found := self._table.rows(slide_id)) is None:
            raise SlideError(f"{self._table.path} has no row for this slide; add its tiles, or leave the slide out")
        return found


class _RunTileLists(TileLists):
    def __init__(self, run: Run) -> None:
        self._run = run

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        record = self._record(slide.id)
        check_extent(self._run.path, record, slide)
        scale = record["slide_mpp"] / slide.require_mpp() if record["mpp_source"] == NO_LEVEL0 else 1
        return (self._run.coords(record["slide_id"]) * scale).round().astype("int64"), record["tile_side"] * scale

    def fingerprint(self, slide_id: str) -> str:
        record = self._record(slide_id)
        chunk = chunk_path(self._run.store_path(record["slide_id"]), "coords")
        return f"{record['tile_side']} {Fingerprint.of(chunk).content if chunk.exists() else ''}"

    def size(self) -> int | None:
        return self._run.info["settings"].get("size")

    def seen_by_filter(self, slide_id: str) -> bool:
        return self._run.seen_by_filter(self._record(slide_id)["slide_id"])

    def _record(self, slide_id: str) -> Record:
        # Version 0.3.0 kept the decomposed form of accented names.
        decomposed = unicodedata.normalize("NFD", slide_id)
        try:
            return self._run.usable_record(decomposed if self._run.record(decomposed) else slide_id)
        except InputError as error:
            raise SlideError(f"--coords-from has no tiles for it: {error}") from error


class _ToolTileLists(TileLists):
    def __init__(self, path: Path) -> None:
        self._folder = ToolFolder(path, with_features=False)

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        tiles = self._folder.tiles(self._folder.find(slide.id))
        check_extent(tiles.path, tiles.known, slide)
        return tiles.in_pixels(slide.require_mpp())

    def fingerprint(self, slide_id: str) -> str:
        return Fingerprint.of(self._folder.find(slide_id)).content

    def seen_by_filter(self, slide_id: str) -> bool:
        return bool(self._folder.tiles(self._folder.find(slide_id)).known.get("seen_by_filter"))

    def size(self) -> int | None:
        for path in self._folder.files.values():
            with suppress(SlideError):  # The error is reported with its own slide.
                return read_tiles(path).size
        return None
