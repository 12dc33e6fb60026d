"""Turns what users give as SLIDES (files, folders, URLs, tables) into a list of slides with unique ids."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ..errors import InputError, SlideError
from ..numerals import parse_number
from ..slides.dicom_series import series_of
from ..slides.files import EXTENSIONS, StrPath, real_name, scene_id, slide_id
from ..slides.settings import ReaderName
from ..slides.slide import Slide, open_slide
from ..slides.urls import Location, StoreError, Url, locate
from .ids import PATIENT_COLUMNS, patient_name
from .tables import is_missing, is_no_id, is_table, read_table

# The pictures of a run or an analysis, and a MIRAX slide's parts, are not slides.
_NO_SLIDES_BESIDE, _RUN_PICTURES = ("run.json", "tilestream-result.json", "Slidedat.ini"), ("masks", "tiles")
# At the top of most disks, and only root may look inside.
_RECOVERED = "lost+found"


@dataclass(frozen=True)
class SlideSource:
    path: Location
    mpp: float | None = None
    """Overrides the file's pixel size."""
    clash: str = ""
    """Why this slide cannot be told from another in the list."""
    opened_with: tuple[float | None, ReaderName, bool] = (None, "auto", False)
    """The `slide_mpp`, `reader` and `icc` of a slide that was given open. They win over a stream's."""
    patient_id: str = ""
    """Where the table that listed it says."""
    other_patient_id: str = ""
    """Where another row says otherwise."""
    scene: int = 1
    """Which scene of the file it is, counting from the largest."""

    @property
    def id(self) -> str:
        return scene_id(slide_id(self.path), self.scene)

    def open(self, slide_mpp: float | None = None, reader: ReaderName = "auto", icc: bool = False) -> Slide:
        if self.clash:
            raise SlideError(self.clash)
        own_mpp, own_reader, own_icc = self.opened_with
        reader = reader if own_reader == "auto" else own_reader
        return open_slide(self.path, self.mpp, slide_mpp=own_mpp or slide_mpp, reader=reader, icc=own_icc or icc)


SlideLike = StrPath | Url | Slide | SlideSource
Slides = SlideLike | Iterable[SlideLike]


def list_slides(slides: Slides) -> list[SlideSource]:
    """In the order given, folders sorted. A file given twice counts once."""
    items = [slides] if isinstance(slides, str | os.PathLike | Url | Slide | SlideSource) else list(slides)
    by_file: dict[tuple[str, str], SlideSource] = {}
    for item in items:
        for source in _expand(item):
            first = by_file.setdefault(key := (source.id, real_name(source.path)), source)
            by_file[key] = _merged(first, source)
    if not by_file:
        raise InputError(
            f"no slides in {', '.join(map(str, items)) or 'an empty list'}; give slide files, folders or a table"
        )
    return _mark_clashes(list(by_file.values()))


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
        return [SlideSource(item.path, item.given_mpp, opened_with=item.opened_with)]
    if isinstance(path := locate(item), Url):
        return map(SlideSource, _objects(path))
    path = path.expanduser()
    if path.is_dir():
        return map(SlideSource, _walk(path))
    return _from_table(path) if is_table(path) else [SlideSource(path)]


def _walk(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:  # a link back up the tree
        return
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    passed_over = (_RECOVERED, *(_RUN_PICTURES if (folder / "run.json").exists() else ()))
    series_seen = set()
    for entry in entries:
        if entry.is_dir():
            if entry.name not in passed_over and not any((entry / name).exists() for name in _NO_SLIDES_BESIDE):
                yield from _walk(entry, parents | {real})
        elif entry.name.lower().endswith(EXTENSIONS):
            series = series_of(entry) if entry.suffix.lower() == ".dcm" else None
            if series is None or series not in series_seen:
                yield entry
            series_seen.add(series)


def _objects(url: Url) -> list[Url]:
    """The object, or those under the prefix that `_walk` would take from a folder."""
    is_prefix = url.key.endswith("/") or "/" not in url.key
    if not is_prefix and url.name.lower().endswith(EXTENSIONS):
        return [url]
    if is_table(Path(url.name)):
        raise InputError(f"{url} is a table, which is not read by URL; download it, and keep URLs in its path column")
    try:
        found = url.below()
    except StoreError:
        if is_prefix:
            raise
        found = {}  # opening it as a slide will name the cause
    if not found and not is_prefix:
        return [url]
    passed_over = {name.parent for name in found if name.name in _NO_SLIDES_BESIDE and len(name.parts) > 1}
    passed_over |= {*map(PurePosixPath, _RUN_PICTURES)} if PurePosixPath("run.json") in found else set()
    return [
        found[name]
        for name in sorted(found)
        if name.name.lower().endswith(EXTENSIONS)
        and not any(part.startswith(".") for part in name.parts)
        and passed_over.isdisjoint(name.parents)
    ]


def _from_table(file: Path) -> Iterator[SlideSource]:
    table = read_table(file, ["path"])
    patients = table.columns.get(table.first_of(PATIENT_COLUMNS) or "")
    for row, name in enumerate(table.columns["path"]):
        stated = table.columns["mpp"][row] if "mpp" in table.columns else ""
        mpp = None if is_missing(stated) else parse_number(stated)
        if not name:
            raise InputError(f"{table.place('path', [row])} is empty; fill it in or remove the row")
        if mpp is None and not is_missing(stated):
            raise InputError(f"{table.place('mpp', [row])}: {stated!r} is not a number; write it as 0.25")
        if isinstance(path := locate(name), Path):
            path = path.expanduser()
            beside_table = file.parent / path
            path = path if path.exists() and not beside_table.exists() else beside_table
        patient_id = patient_name(patients[row]) if patients and not is_no_id(patients[row]) else ""
        yield SlideSource(path, mpp, patient_id=patient_id)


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
