"""Another run's or tool's tiles, for `--coords-from`."""

from pathlib import Path

from ..errors import InputError, SlideError
from ..slides.files import Fingerprint
from ..slides.reader import Indices
from ..slides.slide import Slide
from .foreign import ForeignFolder, read_tiles
from .run import NO_LEVEL0, Record, Run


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
        chunk = run.store_path(slide_id) / "coords" / "c.0.0"
        return f"{record['tile_side']} {Fingerprint.of(chunk).content if chunk.exists() else ''}"

    def __call__(self, slide: Slide) -> tuple[Indices, float]:
        """Coordinates and the tiles' side, in level-0 pixels."""
        if self._folder:
            return read_tiles(self._folder.find(slide.id)).in_pixels(slide.require_mpp())
        run, record = self._record(slide.id)
        if record["width"] and (record["width"], record["height"]) != (slide.width, slide.height):
            raise SlideError(f"{run.path} has this id from a slide of another size; check --coords-from")
        scale = record["slide_mpp"] / slide.require_mpp() if record["mpp_source"] == NO_LEVEL0 else 1
        return (run.coords(slide.id) * scale).round().astype("int64"), record["tile_side"] * scale

    def _record(self, slide_id: str) -> tuple[Run, Record]:
        assert self._run
        try:
            return self._run, self._run.usable_record(slide_id)
        except InputError as error:
            raise SlideError(f"--coords-from has no tiles for it: {error}") from error
