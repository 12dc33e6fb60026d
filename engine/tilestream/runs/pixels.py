"""The pixels behind a run's tiles, read again from its slides."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..cohorts.ids import SlideIndex
from ..cohorts.slide_list import Slides, SlideSource, list_slides
from ..core.arrays import Floats, Indices, Pixels
from ..core.devices import CPU
from ..core.errors import SlideError, one_line
from ..slides.files import main_file
from ..slides.fingerprint import Fingerprint
from ..slides.reader import WHITE, to_level
from ..slides.slide import Slide
from ..stain.vahadane import StainFits, StainTarget, normalise_each, recolour, transforms
from ..storage.urls import locate
from ..stream.windows import CropSpec, Windows, render
from ..tiling.grid import choose_geometry
from ..tiling.settings import TileSettings
from ..tiling.tissue.overview import read_overview
from .run import Record, Run, require_level0
from .tile_lists import check_extent

_SOURCE_PIXELS_AT_ONCE = 1 << 26
_BACKDROP_SIDE = 1200


class RunPixels:
    """Reads a run's tiles from its slides, or raises `SlideError`. `slides` says where moved files are now."""

    def __init__(self, run: Run, slides: Slides | None = None) -> None:
        self.run = run
        self._given = {source.id: source for source in list_slides(slides)} if slides is not None else {}
        self._index = SlideIndex(self._given)
        self._sources: dict[str, SlideSource] = {}

    def source(self, slide_id: str) -> SlideSource:
        """The file that the run read, with the pixel size that it used."""
        if slide_id not in self._sources:
            record = require_level0(self.run.usable_record(slide_id))
            found = [self._given[name] for name in self._index.find(slide_id)]
            if not found and record["path"] and "imported_from" not in record:
                found = self._with_same_content(record)
            path = found[0].path if found else record["path"] and locate(record["path"])
            if not path or not main_file(path).exists():
                where = f"is no longer at {path}" if path else "is not known to the run"
                raise SlideError(f"the slide {slide_id} {where}; give its folder as --slides")
            if "imported_from" not in record and Fingerprint.of(path).content != record["source"]["content"]:
                raise SlideError(f"{path} is not the file that the run read; give that one as --slides")
            # Imported features say nothing of a scene, so the slide that has their id decides.
            scene = found[0].scene if found and "imported_from" in record else record.get("scene", 1)
            self._sources[slide_id] = SlideSource(path, record["slide_mpp"], scene=scene)
        return self._sources[slide_id]

    def _with_same_content(self, record: Record) -> list[SlideSource]:
        """The given files with the record's file name and content. Their id differs if it comes from their folder."""
        name = locate(record["path"]).name
        named = (each for each in self._given.values() if each.path.name == name and main_file(each.path).exists())
        return [source for source in named if Fingerprint.of(source.path).content == record["source"]["content"]]

    def faults(self, slide_ids: Iterable[str]) -> dict[str, str]:
        """Return the reason for each of these slides that cannot be read."""
        found = {}
        for slide_id in dict.fromkeys(slide_ids):
            try:
                self.source(slide_id)
            except SlideError as error:
                found[slide_id] = one_line(error)
        return found

    def open(self, slide_id: str) -> Slide:
        slide = self.source(slide_id).open(icc=bool(self.run.info["settings"].get("icc")))
        check_extent(self.run.path, self.run.usable_record(slide_id), slide)
        return slide

    def tiles(
        self, slide_ids: Sequence[str], coords: Indices, size: int | None = None, normalised: bool = False
    ) -> Pixels:
        """[N, size, size, 3], one for each id and top left. `normalised` gives the stain that the encoder saw."""
        size = size or self.run.info["settings"]["size"]
        images, ids = np.empty((len(coords), size, size, 3), np.uint8), np.array(slide_ids, object)
        for slide_id in dict.fromkeys(slide_ids):
            rows = np.flatnonzero(ids == slide_id)
            record = self.run.usable_record(slide_id)
            with self.open(slide_id) as slide:
                geometry = choose_geometry(slide, TileSettings(size=size, upsample=True), record["tile_side"])
                crop = CropSpec(slide.layer(geometry.level), geometry.span, (WHITE,) * 3)
                for part in np.array_split(
                    rows, min(len(rows), 1 + len(rows) * geometry.span**2 // _SOURCE_PIXELS_AT_ONCE)
                ):
                    windows = Windows.join([(crop, to_level(np.asarray(coords)[part], geometry.downsample))])
                    rendered = render(windows, size, "bilinear", CPU)
                    if rendered.errors:
                        raise SlideError(f"{slide_id}: {rendered.errors[0]}")
                    if normalised:
                        self._normalise(rendered.images, record)
                    images[part] = rendered.images.numpy()
        return images

    def backdrop(self, slide_id: str) -> tuple[Pixels, float]:
        """The whole slide in about a megapixel, and its downsample. It is blank if the slide cannot be read."""
        try:
            with self.open(slide_id) as slide:
                overview = read_overview(
                    slide, CPU, slide.require_mpp() * max(slide.width, slide.height) / _BACKDROP_SIDE
                )
            return overview.pixels, overview.downsample
        except SlideError:
            record = self.run.usable_record(slide_id)
            reach = self.run.coords(slide_id).max(axis=0, initial=0) + (record["tile_side"] or 1)
            width, height = (record["width"], record["height"]) if record["width"] else reach
            downsample = max(width, height) / _BACKDROP_SIDE
            shape = max(1, round(height / downsample)), max(1, round(width / downsample)), 3
            return np.full(shape, WHITE, np.uint8), downsample

    def _normalise(self, images: torch.Tensor, record: Record) -> None:
        settings, background = self.run.info["settings"], background_colour_of(record).repeat(len(images), axis=0)
        if settings.get("stain") == "vahadane-per-tile":
            normalise_each(images, background, StainTarget(**settings["stain_target"]), CPU)
        elif fit := stain_fit_of(record):
            recolour(images, transforms(fit, StainTarget(**settings["stain_target"])).repeat(len(images), axis=0), CPU)


def stain_fit_of(record: Record) -> StainFits | None:
    """Return the stain fit that a run stored for a slide, if it has one."""
    if not record["stains"]:
        return None
    stains, peaks, flags = (np.array([record[name]]) for name in ("stains", "stain_peaks", "stain_flag"))
    return StainFits(stains, peaks, background_colour_of(record), flags)


def background_colour_of(record: Record) -> Floats:
    """Return the slide's background colour as [1, 3]."""
    return np.array([record["glass"] or (WHITE,) * 3], np.float64)
