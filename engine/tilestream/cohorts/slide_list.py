"""Turns what users give as SLIDES (files, folders, URLs, tables) into a list of slides with unique ids."""

import queue
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..core.errors import InputError, SlideError
from ..core.parsing import parse_number
from ..core.settings import as_list
from ..slides.files import real_name, scene_id, slide_id
from ..slides.formats.table import count_scenes
from ..slides.settings import ReaderName
from ..slides.slide import Slide, open_slide
from ..storage.urls import Location, Url, locate
from .patients import patients_of_rows
from .settings import TableLike
from .slide_search import search_folder, search_url
from .tables import is_frame, is_missing, is_table, read_table

# Files with these extensions are never OME-TIFF, so listing them reads nothing.
_SINGLE_SCENE = (
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".czi", ".avs", ".svslide", ".qptiff", ".vsi", ".zarr"),
    *(".dcm", ".dicom", ".png", ".jpeg", ".jpg"),
)
_HEADER_READERS, _HEADER_TIMEOUT_S = 16, 60.0


@dataclass(frozen=True)
class SlideSource:
    path: Location
    mpp: float | None = None
    """Overrides the file's pixel size."""
    clash: str = ""
    """Why the listing refuses this slide, for example because another has its id."""
    opened_with: tuple[float | None, ReaderName, bool] = (None, "auto", False)
    """The `slide_mpp`, `reader` and `icc` of a slide that was given open. They win over a stream's."""
    patient_id: str = ""
    """Where the table that listed it says."""
    other_patient_id: str = ""
    """Where another row says otherwise."""
    scene: int = 1
    """Which scene of the file it is, counting from the largest."""

    @cached_property
    def id(self) -> str:
        return scene_id(slide_id(self.path), self.scene)

    def open(self, slide_mpp: float | None = None, reader: ReaderName = "auto", icc: bool = False) -> Slide:
        if self.clash:
            raise SlideError(self.clash)
        own_mpp, own_reader, own_icc = self.opened_with
        reader = reader if own_reader == "auto" else own_reader
        return open_slide(
            self.path, self.mpp, slide_mpp=own_mpp or slide_mpp, reader=reader, icc=own_icc or icc, scene=self.scene
        )


SlideLike = TableLike | Url | Slide | SlideSource
Slides = SlideLike | Iterable[SlideLike]


def list_slides(slides: Slides) -> list[SlideSource]:
    """In the order given, folders sorted. A file given twice counts once.

    A file with several scenes gives a slide for each. A `Slide` or a `SlideSource` stands for its own scene only.
    """
    items = [slides] if isinstance(slides, Url | Slide | SlideSource) else as_list(slides)
    listed = [(source, not isinstance(item, Slide | SlideSource)) for item in items for source in _expand(item)]
    scene_counts = _scene_counts({source.path for source, is_whole_file in listed if is_whole_file})
    by_file: dict[tuple[str, str], SlideSource] = {}
    for whole, is_whole_file in listed:
        for source in _scenes(whole, scene_counts[whole.path]) if is_whole_file else [whole]:
            first = by_file.setdefault(key := (source.id, real_name(source.path)), source)
            by_file[key] = _merged(first, source)
    if not by_file:
        names = ", ".join("the DataFrame" if is_frame(item) else str(item) for item in items)
        raise InputError(f"no slides in {names or 'an empty list'}; give slide files, folders or a table")
    return _mark_clashes(list(by_file.values()))


def _scene_counts(paths: set[Location]) -> dict[Location, int | None]:
    """None for a file whose storage does not answer. Its thread is left behind, and does not delay the exit."""
    wanted = [path for path in paths if not path.name.lower().endswith(_SINGLE_SCENE)]
    counts: dict[Location, int | None] = {**dict.fromkeys(paths, 1), **dict.fromkeys(wanted)}
    waiting, answers = iter(wanted), queue.SimpleQueue[tuple[Location, int]]()

    def read_headers() -> None:
        for path in waiting:
            answers.put((path, count_scenes(path)))

    for _ in range(min(len(wanted), _HEADER_READERS)):
        threading.Thread(target=read_headers, daemon=True, name="tilestream-scenes").start()
    with suppress(queue.Empty):
        counts.update(answers.get(timeout=_HEADER_TIMEOUT_S) for _ in wanted)
    return counts


def _scenes(source: SlideSource, count: int | None) -> list[SlideSource]:
    if count is None:
        return [replace(source, clash=f"reading its header has hung for {_HEADER_TIMEOUT_S:g} s; check its storage")]
    return [source, *(replace(source, scene=scene) for scene in range(2, count + 1))]


def _merged(first: SlideSource, again: SlideSource) -> SlideSource:
    """What two listings of one file say together."""
    for name in ("mpp", "patient_id"):
        was, now = getattr(first, name), getattr(again, name)
        if was in (None, ""):
            first = replace(first, **{name: now})
        elif name == "mpp" and now not in (None, was):
            first = replace(first, clash=f"it is listed with mpp {was:g} and {now:g}; keep one")
        elif name == "patient_id" and now.casefold() not in ("", was.casefold()):
            first = replace(first, other_patient_id=now)
    return first


def _expand(item: SlideLike) -> Iterable[SlideSource]:
    if isinstance(item, SlideSource):
        return [item]
    if isinstance(item, Slide):
        return [SlideSource(item.path, item.given_mpp, opened_with=item.opened_with, scene=item.scene)]
    if is_frame(item):
        return _from_table(item)
    if isinstance(path := locate(item), Url):
        return map(SlideSource, search_url(path))
    path = path.expanduser()
    if path.is_dir():
        return map(SlideSource, search_folder(path))
    return _from_table(path) if is_table(path) else [SlideSource(path)]


def _from_table(source: TableLike) -> Iterator[SlideSource]:
    table = read_table(source, ["path"])
    patients = patients_of_rows(table, "path")
    for row, name in enumerate(table.columns["path"]):
        stated = table.columns["mpp"][row] if "mpp" in table.columns else ""
        mpp = None if is_missing(stated) else parse_number(stated)
        if not name:
            raise InputError(f"{table.place('path', [row])} is empty; fill it in or remove the row")
        if mpp is None and not is_missing(stated):
            raise InputError(f"{table.place('mpp', [row])}: {stated!r} is not a number; write it as 0.25")
        if isinstance(path := locate(name), Path):
            path = path.expanduser()
            beside_table = table.path.parent / path
            path = path if path.exists() and not beside_table.exists() else beside_table
        yield SlideSource(path, mpp, patient_id=patients[row])


def _mark_clashes(sources: list[SlideSource]) -> list[SlideSource]:
    # Ids name files, and some file systems ignore letter case.
    by_id = defaultdict(list)
    for source in sources:
        by_id[source.id.casefold()].append(str(source.path))

    def marked(source: SlideSource) -> SlideSource:
        paths = by_id[source.id.casefold()]
        if len(paths) == 1:
            return source
        shown = " and ".join(paths[:3]) + (" and more" if len(paths) > 3 else "")
        return replace(source, clash=f"{shown} have the same id; rename all but one")

    return [marked(source) for source in sources]
