"""Turns what users give as SLIDES (files, folders, URLs, tables) into a list of slides with unique ids."""

import os
import queue
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Protocol, cast

from ..core.errors import InputError, SlideError
from ..core.parsing import parse_number
from ..core.settings import as_list
from ..slides.files import real_name, scene_id, slide_id
from ..slides.formats.dicom.remote import map_together, series_by_instance
from ..slides.formats.dicom.series import has_no_extension, may_be_dicom, series_of
from ..slides.formats.ome_zarr.store import is_ome_zarr, is_store
from ..slides.formats.table import (
    CONVERTED_EXTENSIONS,
    MAGIC_BYTES,
    SINGLE_SCENE_EXTENSIONS,
    has_slide_extension,
    scene_names,
    starts_as_slide,
)
from ..slides.formats.vsi_files import vsi_folder
from ..slides.settings import ReaderName
from ..slides.slide import Slide
from ..storage.urls import Location, StoreError, Url, fetch, locate, read_spans, stat_many
from .manifests import GDC_COLUMNS, gdc_files, is_gdc_manifest, s5cmd_urls
from .patients import patients_of_rows
from .settings import TableLike
from .tables import Table, is_frame, is_missing, is_table, read_table

_HEADER_READERS, _HEADER_TIMEOUT_S = 64, 60.0
# A request may take this long before it gives up with a cause of its own, or a server's Retry-After may hold it back.
_REMOTE_HEADER_TIMEOUT_S = 300.0

# The pictures of a run or an analysis, and a MIRAX slide's parts, are not slides.
_NO_SLIDES_BESIDE, _RUN_PICTURES = ("run.json", "tilestream-result.json", "Slidedat.ini"), ("masks", "tiles")
# Most disks have this folder at their top, and only root may look inside it.
_RECOVERED = "lost+found"


@dataclass(frozen=True)
class SlideSource:
    path: Location
    mpp: float | None = None
    """Overrides the file's pixel size."""
    refusal: str = ""
    """Why the listing refuses this slide, for example because another has its id."""
    opened_with: tuple[float | None, ReaderName, bool] = (None, "auto", False)
    """The `slide_mpp`, `reader` and `icc` of a slide that was given open. They win over a stream's."""
    patient_id: str = ""
    """The patient, if the table that listed the slide names one."""
    other_patient_id: str = ""
    """A second patient, if another row of the table disagrees."""
    scene: int = 1
    """Which scene of the file it is, counting from the largest."""
    keeps_extension: bool = False
    """Whether its id is the whole file name, because a converted copy has the usual id."""
    is_from_prefix: bool = field(default=False, compare=False, repr=False)
    """Whether the search of a prefix found it, and so found the objects beside it too."""
    scene_count: int | None = field(default=None, compare=False, repr=False)
    """How many scenes the listing found in a remote file. A run records it, so that it is read only once."""
    recorded_id: str = ""
    """The id that it has in the run, if its path would give another."""

    @cached_property
    def id(self) -> str:
        if self.recorded_id:
            return self.recorded_id
        return scene_id(self.path.name if self.keeps_extension else slide_id(self.path), self.scene)

    def open(self, slide_mpp: float | None = None, reader: ReaderName = "auto", icc: bool = False) -> Slide:
        if self.refusal:
            raise SlideError(self.refusal)
        own_mpp, own_reader, own_icc = self.opened_with
        reader = reader if own_reader == "auto" else own_reader
        slide = Slide(self.path, self.mpp, own_mpp or slide_mpp, reader, own_icc or icc, self.scene)
        slide.id = self.recorded_id or slide.id
        return slide


class Recorded(Protocol):
    """What the runs of a job already know of its slides."""

    def scene_count(self, url: Url) -> int | None: ...

    def series_id(self, source: SlideSource) -> str: ...


SlideLike = TableLike | Url | Slide | SlideSource
Slides = SlideLike | Iterable[SlideLike]


def list_slides(slides: Slides, recorded: Recorded | None = None) -> list[SlideSource]:
    """The slides in the order given, with each folder sorted by name. A file given twice counts once.

    A file with several scenes gives a slide for each. A `Slide` or a `SlideSource` stands for its own scene only.
    """
    items = [slides] if isinstance(slides, Url | Slide | SlideSource) else as_list(slides)
    listed = [(source, not isinstance(item, Slide | SlideSource)) for item in items for source in _expand(item)]
    listed = _with_remote_series(_with_local_series(listed))
    files = {source.path for source, is_whole_file in listed if is_whole_file and not source.refusal}
    scene_counts = _scene_counts(files, recorded)
    by_file: dict[tuple[str, str], SlideSource] = {}
    for whole, is_whole_file in listed:
        for source in _scenes(whole, scene_counts[whole.path]) if is_whole_file and not whole.refusal else [whole]:
            key = source.id, real_name(source.path)
            by_file[key] = _merged(by_file.get(key, source), source)
    if not by_file:
        names = ", ".join("the DataFrame" if is_frame(item) else str(locate(cast(Location, item))) for item in items)
        raise InputError(f"no slides in {names or 'an empty list'}; give slide files, folders or a table")
    sources = [
        replace(source, recorded_id=kept) if recorded and (kept := recorded.series_id(source)) else source
        for source in by_file.values()
    ]
    return _mark_clashes(_prefer_converted_copies(sources))


def _with_local_series(listed: list[tuple[SlideSource, bool]]) -> list[tuple[SlideSource, bool]]:
    """Replace the given files of one DICOM series, as from `case/*.dcm`, with the first of them by name."""
    paths = {source.path for source, is_whole_file in listed if is_whole_file and isinstance(source.path, Path)}
    by_series = defaultdict(list)
    for path in sorted(path for path in paths if may_be_dicom(path.name)):
        if series := series_of(path):
            by_series[path.parent.resolve(), series].append(path)
    first: dict[Location, Path] = {path: files[0] for files in by_series.values() for path in files[1:]}
    return [
        (replace(source, path=first[source.path]) if is_whole_file and source.path in first else source, is_whole_file)
        for source, is_whole_file in listed
    ]


def _with_remote_series(listed: list[tuple[SlideSource, bool]]) -> list[tuple[SlideSource, bool]]:
    """Replace the URL of each DICOM instance with that of its series. Several instances then count as one slide."""
    given = [
        (source.path, source.is_from_prefix)
        for source, is_whole_file in listed
        if is_whole_file and isinstance(source.path, Url) and not source.refusal and _may_be_instance(source.path)
    ]
    last = {url: url for url, _ in given}
    ambiguous = {url for url, _ in given if _differ_only_in_secrets(url, last[url])}
    # In a bucket, one instance stands for its whole series, so its folder is listed.
    folders = {url.folder for url, is_from_prefix in given if url.can_list and not is_from_prefix}
    series = series_by_instance(last.keys() - ambiguous, folders)

    def resolved(source: SlideSource) -> SlideSource:
        if not isinstance(source.path, Url) or not (found := series.get(source.path)):
            return source
        return replace(source, path=found.url, refusal=source.refusal or found.fault)

    return [(resolved(source) if is_whole_file else source, is_whole_file) for source, is_whole_file in listed]


def _may_be_instance(url: Url) -> bool:
    return not url.parts and not url.key.endswith("/") and may_be_dicom(url.name)


def _differ_only_in_secrets(first: Location, again: Location) -> bool:
    """Whether two equal URLs may be different files, as with `download?token=A` and `download?token=B`."""
    if not isinstance(first, Url) or not isinstance(again, Url) or has_slide_extension(first.name):
        return False
    return first.secrets != again.secrets


def _scene_counts(paths: set[Location], recorded: Recorded | None) -> dict[Location, int | str | None]:
    """Each file's count, or why its storage did not answer. It is None if it was not read, or the file is damaged.

    Daemon threads read, so a hang cannot block the exit.
    """
    wanted = [path for path in paths if not path.name.lower().endswith(SINGLE_SCENE_EXTENSIONS)]
    timeout = _REMOTE_HEADER_TIMEOUT_S if any(isinstance(path, Url) for path in wanted) else _HEADER_TIMEOUT_S
    hung = f"reading its header has hung for {timeout:g} s; check its storage"
    counts: dict[Location, int | str | None] = {**dict.fromkeys(paths), **dict.fromkeys(wanted, hung)}
    waiting, answers = iter(wanted), queue.SimpleQueue[tuple[Location, int | str | None]]()

    def count(path: Location) -> int | str | None:
        try:
            known = recorded.scene_count(path) if recorded and isinstance(path, Url) else None
            return known or len(scene_names(path) or []) or None
        except StoreError as error:  # If the store answered later, all scenes but the first would be left out.
            return str(error)
        except Exception:  # Opening the slide raises it again. Without an answer, it would seem to hang.
            return None

    def read_headers() -> None:
        for path in waiting:
            answers.put((path, count(path)))

    for _ in range(min(len(wanted), _HEADER_READERS)):
        threading.Thread(target=read_headers, daemon=True, name="tilestream-scenes").start()
    with suppress(queue.Empty):
        counts.update(answers.get(timeout=timeout) for _ in wanted)
    return counts


def _scenes(source: SlideSource, count: int | str | None) -> list[SlideSource]:
    if isinstance(count, str):
        return [replace(source, refusal=count)]
    if count and isinstance(source.path, Url):
        source = replace(source, scene_count=count)
    return [source, *(replace(source, scene=scene) for scene in range(2, (count or 1) + 1))]


def _merged(first: SlideSource, again: SlideSource) -> SlideSource:
    """Combine what two listings of one file say."""
    if _differ_only_in_secrets(first.path, again.path):
        cause = f"two URLs of {first.path} differ only in their signature or token, and may be different files"
        first = replace(first, refusal=f"{cause}; add #name=FILE to each")
    if first.mpp is None:
        first = replace(first, mpp=again.mpp)
    elif again.mpp not in (None, first.mpp):
        first = replace(first, refusal=f"it is listed with mpp {first.mpp:g} and {again.mpp:g}; keep one")
    if not first.patient_id:
        first = replace(first, patient_id=again.patient_id)
    elif again.patient_id.casefold() not in ("", first.patient_id.casefold()):
        first = replace(first, other_patient_id=again.patient_id)
    return first


def _expand(item: SlideLike) -> Iterable[SlideSource]:
    if isinstance(item, SlideSource):
        return [item]
    if isinstance(item, Slide):
        return [SlideSource(item.path, item.given_mpp, opened_with=item.opened_with, scene=item.scene)]
    if is_frame(item):
        return _from_table(item)
    if isinstance(path := locate(item), Url):
        return _from_url(path)
    path = path.expanduser()
    if path.is_dir():
        return map(SlideSource, _search_folder(path))
    if (prefixes := s5cmd_urls(path)) is not None:
        return [source for found in map_together(_from_manifest_line, prefixes) for source in found]
    if is_table(path):
        return _from_table(path)
    # A mistyped folder would otherwise stay in the run as a failed slide.
    if not os.path.lexists(path):
        if "*" in str(path):
            raise InputError(f"there is no {path}; give a folder or a list of files, as patterns are not expanded")
        if not has_slide_extension(path.name):
            raise InputError(f"there is no file or folder {path}; check the path")
    return [SlideSource(path)]


def _without_star(url: Url) -> Url:
    """The Imaging Data Commons names a series as `PREFIX/*`."""
    return url.folder if url.key.endswith("/*") else url


def _from_url(url: Url) -> list[SlideSource]:
    url = _without_star(url)
    return [SlideSource(each, is_from_prefix=each != url) for each in _search_url(url)]


def _from_manifest_line(url: Url) -> list[SlideSource]:
    """The slides of one line of a manifest or a table. A line that gives none is listed with the reason."""
    url = _without_star(url)
    try:
        found = _from_url(url)
    except StoreError as error:
        return [SlideSource(url, refusal=str(error))]
    return found or [SlideSource(url, refusal=f"there is no slide under {url}; check the URL")]


def _from_table(table: TableLike) -> Iterator[SlideSource]:
    """A row may name a prefix in a bucket, such as that of a DICOM series."""
    rows = list(_table_rows(table))
    urls = (row.path for row in rows if isinstance(row.path, Url))
    prefixes = [url for url in urls if url.can_list and url.key.endswith(("/", "/*"))]
    found: dict[Location, list[SlideSource]] = dict(
        zip(prefixes, map_together(_from_manifest_line, prefixes), strict=True)
    )
    for row in rows:
        yield from (replace(each, mpp=row.mpp, patient_id=row.patient_id) for each in found.get(row.path, [row]))


def _table_rows(source: TableLike) -> Iterator[SlideSource]:
    table = _read_slide_table(source)
    if "path" not in table.columns:
        yield from (SlideSource(url, refusal=refusal) for url, refusal in gdc_files(table))
        return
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


def _read_slide_table(source: TableLike) -> Table:
    """A table with a path column, or else a GDC manifest."""
    try:
        return read_table(source, ["path"])
    except InputError:
        with suppress(InputError):
            if is_gdc_manifest(table := read_table(source, GDC_COLUMNS)):
                return table
        raise


def _prefer_converted_copies(sources: list[SlideSource]) -> list[SlideSource]:
    """Version 0.3.0 read a.ome.tif and passed over a.vsi. Its runs must go on, so the two do not both fail."""

    def is_original(source: SlideSource) -> bool:
        return source.path.name.lower().endswith(CONVERTED_EXTENSIONS)

    copies = {source.id.casefold(): source.path for source in sources if not is_original(source)}

    def marked(source: SlideSource) -> SlideSource:
        if not (copy := is_original(source) and copies.get(slide_id(source.path).casefold())):
            return source
        return replace(source, keeps_extension=True, refusal=f"{copy} has the same id and is read instead; keep one")

    return [marked(source) for source in sources]


def _mark_clashes(sources: list[SlideSource]) -> list[SlideSource]:
    # Ids name files, and some file systems ignore letter case.
    by_id = defaultdict(list)
    for source in sources:
        by_id[source.id.casefold()].append(str(source.path))

    def marked(source: SlideSource) -> SlideSource:
        paths = by_id[source.id.casefold()]
        if len(paths) == 1 or source.refusal:  # The instances of a series share an id if they cannot be read.
            return source
        shown = " and ".join(paths[:3]) + (" and more" if len(paths) > 3 else "")
        is_dicom = isinstance(source.path, Path) and series_of(source.path) is not None
        remedy = "rename all but one, or give each DICOM series its own folder" if is_dicom else "rename all but one"
        remedy = "add #name=FILE to each URL" if isinstance(source.path, Url) else remedy
        return replace(source, refusal=f"{shown} have the same id; {remedy}")

    return [marked(source) for source in sources]


def _search_folder(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files that look like slides, even unsupported ones, by name. A DICOM series is given by its first file."""
    if is_ome_zarr(folder):
        yield folder
        return
    if parents and is_store(folder):
        return
    real = folder.resolve()
    if real in parents:  # A link leads back up the tree.
        return
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    skipped = {_RECOVERED, *(_RUN_PICTURES if (folder / "run.json").exists() else ())}
    skipped |= {vsi_folder(entry.name) for entry in entries if entry.suffix.lower() == ".vsi"}
    vms_stems = [entry.stem for entry in entries if entry.suffix.lower() in (".vms", ".vmu")]
    series_seen = set()
    for entry in entries:
        if entry.is_dir():
            if entry.name not in skipped and not any((entry / name).exists() for name in _NO_SLIDES_BESIDE):
                yield from _search_folder(entry, parents | {real})
        elif _is_slide_file(entry) and not _is_vms_part(entry.name, vms_stems):
            series = series_of(entry) if may_be_dicom(entry.name) else None
            if series is None or series not in series_seen:
                yield entry
            series_seen.add(series)


def _search_url(url: Url) -> list[Url]:
    """The object, or those under the prefix that `_search_folder` would take from a folder."""
    is_prefix = url.key.endswith("/") or "/" not in url.key
    if is_store(url) or (not is_prefix and has_slide_extension(url.name)):
        return [url]
    if is_table(Path(url.name)):
        raise InputError(f"{url} is a table, which is not read by URL; download it, and keep URLs in its path column")
    if not (url.can_list or url.key.endswith("/")):
        return [url]
    try:
        found = url.below()
    except StoreError:
        if is_prefix:
            raise
        found = {}  # Opening it as a slide will report the cause.
    if not found and not is_prefix:
        return [url]
    skipped = {name.parent for name in found if name.name in _NO_SLIDES_BESIDE and len(name.parts) > 1}
    skipped |= {*map(PurePosixPath, _RUN_PICTURES)} if PurePosixPath("run.json") in found else set()
    skipped |= {name.with_name(vsi_folder(name.name)) for name in found if name.suffix.lower() == ".vsi"}
    stores = {folder for name in found for folder in name.parents if folder.suffix.lower() == ".zarr"}
    skipped |= stores
    outermost = {store: url / str(store) for store in stores if stores.isdisjoint(store.parents)}
    found |= {store: each for store, each in outermost.items() if is_ome_zarr(each)}
    visible = [
        found[name]
        for name in sorted(found)
        if not any(part.startswith(".") for part in name.parts) and skipped.isdisjoint(name.parents)
    ]
    by_content = _may_be_slides([each for each in visible if has_no_extension(each.name)])
    return [each for each in visible if each in by_content or has_slide_extension(each.name)]


def _may_be_slides(urls: list[Url]) -> set[Url]:
    """An object that cannot be read is kept, because a DICOM series would open without it at a lower resolution."""
    starts = dict(zip(urls, fetch([(each, (0, MAGIC_BYTES)) for each in urls]), strict=True))
    found = {url for url, start in starts.items() if isinstance(start, memoryview) and starts_as_slide(bytes(start))}
    unread = [url for url, start in starts.items() if isinstance(start, StoreError)]
    stats = zip(unread, stat_many(unread), strict=True)
    return found | {url for url, stat in stats if isinstance(stat, StoreError) or stat.st_size >= MAGIC_BYTES}


def _is_slide_file(path: Path) -> bool:
    if has_slide_extension(path.name):
        return True
    with suppress(OSError):
        if has_no_extension(path.name) and path.is_file():  # Opening a pipe would block.
            return starts_as_slide(read_spans(path, [(0, MAGIC_BYTES)])[0])
    return False


def _is_vms_part(name: str, vms_stems: list[str]) -> bool:
    """A Hamamatsu VMS slide keeps its pixels, its map and its macro image in JPEG files named after it."""
    return any(re.fullmatch(rf"{re.escape(stem)}(\([\d,-]+\)|_macro|_map\d*)?\.jpg", name) for stem in vms_stems)
