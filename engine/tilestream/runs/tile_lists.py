"""Another run's or tool's tiles, for `--coords-from`."""

from pathlib import Path

from ..core.arrays import Indices
from ..core.errors import InputError, SlideError
from ..slides.fingerprint import Fingerprint
from ..slides.slide import Slide
from .exchange.importers import ForeignFolder, read_tiles
from .run import NO_LEVEL0, Record, Run
from .store import chunk_path


def check_extent(origin: Path, stated: Record, slide: Slide) -> None:
    width, height = stated.get("width"), stated.get("height")
    if width and (width, height) != (slide.width, slide.height):
        raise SlideError(
            f"{origin} is of a {width} x {height} px scan, not {slide.width} x {slide.height}; give that scan"
        )


class TileLists:
    def __init__(self, path: Path) -> None:
        self._run = Run(path) if (path / "run.json").exists() else None
        self._folder = None if self._run else ForeignFolder(path, with_features=False)

    def size(self) -> int | None:
        """Pixels a side of the tiles, where the source says."""
        if self._run:
            return self._run.info["settings"].get("size")
        for path in self._folder.files.values() if self._folder else ():
            try:
                return read_tiles(path).size
            except SlideError:  # reported with its own slide
                continue
        return None

    def fingerprint(self, slide_id: str) -> str:
        if self._folder:
            return Fingerprint.of(self._folder.find(slide_id)).content
        run, record = self._record(slide_id)
        chunk = chunk_path(run.store_path(slide_id), "coords")
        return f"{record['tile_side']} {Fingerprint.of(chunk).content if chunk.exists() else ''}"

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        """Coordinates and the tiles' side, in level-0 pixels."""
        if self._folder:
            tiles = self._folder.tiles(self._folder.find(slide.id))
            check_extent(tiles.path, tiles.known, slide)
            return tiles.in_pixels(slide.require_mpp())
        run, record = self._record(slide.id)
        check_extent(run.path, record, slide)
        scale = record["slide_mpp"] / slide.require_mpp() if record["mpp_source"] == NO_LEVEL0 else 1
        return (run.coords(slide.id) * scale).round().astype("int64"), record["tile_side"] * scale

    def _record(self, slide_id: str) -> tuple[Run, Record]:
        assert self._run
        try:
            return self._run, self._run.usable_record(slide_id)
        except InputError as error:
            raise SlideError(f"--coords-from has no tiles for it: {error}") from error
