"""Finds the files that look like slides in a folder or under a URL's prefix, including those that are not read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..core.errors import InputError
from ..slides.files import EXTENSIONS
from ..slides.formats.dicom.series import series_of
from ..slides.formats.table import TIFF_MAGIC
from ..slides.formats.unsupported import UNSUPPORTED, is_ome_zarr, vsi_folder
from ..storage.fetch import fetch, read_spans
from ..storage.urls import StoreError, Url
from .tables import is_table

_SLIDE_EXTENSIONS = (*EXTENSIONS, *UNSUPPORTED)
# The pictures of a run or an analysis, and a MIRAX slide's parts, are not slides.
_NO_SLIDES_BESIDE, _RUN_PICTURES = ("run.json", "tilestream-result.json", "Slidedat.ini"), ("masks", "tiles")
# At the top of most disks, and only root may look inside.
_RECOVERED = "lost+found"
_MAGIC_BYTES = 132


def search_folder(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order of name. A DICOM series is given by its first file."""
    if folder.name.lower().endswith(".zarr") and (parents or is_ome_zarr(folder)):
        if is_ome_zarr(folder):
            yield folder
        return
    real = folder.resolve()
    if real in parents:  # a link back up the tree
        return
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    passed_over = {_RECOVERED, *(_RUN_PICTURES if (folder / "run.json").exists() else ())}
    passed_over |= {vsi_folder(entry.name) for entry in entries if entry.suffix.lower() == ".vsi"}
    vms_stems = [entry.stem for entry in entries if entry.suffix.lower() in (".vms", ".vmu")]
    series_seen = set()
    for entry in entries:
        if entry.is_dir():
            if entry.name not in passed_over and not any((entry / name).exists() for name in _NO_SLIDES_BESIDE):
                yield from search_folder(entry, parents | {real})
        elif _is_slide_file(entry) and not _is_vms_part(entry.name, vms_stems):
            may_be_dicom = entry.suffix.lower() in (".dcm", ".dicom") or _has_no_extension(entry.name)
            series = series_of(entry) if may_be_dicom else None
            if series is None or series not in series_seen:
                yield entry
            series_seen.add(series)


def search_url(url: Url) -> list[Url]:
    """The object, or those under the prefix that `search_folder` would take from a folder."""
    is_prefix = url.key.endswith("/") or "/" not in url.key
    if url.name.lower().endswith(".ome.zarr") or (not is_prefix and url.name.lower().endswith(_SLIDE_EXTENSIONS)):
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
    passed_over |= {name.with_name(vsi_folder(name.name)) for name in found if name.suffix.lower() == ".vsi"}
    stores = {folder for name in found for folder in name.parents if folder.suffix.lower() == ".zarr"}
    passed_over |= stores
    found |= {
        store: Url(url.scheme, f"{url.key.rstrip('/')}/{store}")
        for store in stores
        if store.name.lower().endswith(".ome.zarr")
    }
    visible = [
        found[name]
        for name in sorted(found)
        if not any(part.startswith(".") for part in name.parts) and passed_over.isdisjoint(name.parents)
    ]
    unnamed = [each for each in visible if _has_no_extension(each.name)]
    starts = fetch([(each, (0, _MAGIC_BYTES)) for each in unnamed])
    by_content = {
        each
        for each, start in zip(unnamed, starts, strict=True)
        if isinstance(start, memoryview) and _starts_as_slide(bytes(start))
    }
    return [each for each in visible if each in by_content or each.name.lower().endswith(_SLIDE_EXTENSIONS)]


def _is_slide_file(path: Path) -> bool:
    if path.name.lower().endswith(_SLIDE_EXTENSIONS):
        return True
    with suppress(OSError):
        if _has_no_extension(path.name) and path.is_file():  # opening a pipe would wait for ever
            return _starts_as_slide(read_spans(path, [(0, _MAGIC_BYTES)])[0])
    return False


def _has_no_extension(name: str) -> bool:
    """DICOM files are often named by a UID, whose last number is not an extension. DICOMDIR is only an index."""
    return name.upper() != "DICOMDIR" and ("." not in name or name.rpartition(".")[2].isdigit())


def _starts_as_slide(start: bytes) -> bool:
    return start.startswith(TIFF_MAGIC) or start[128:] == b"DICM"


def _is_vms_part(name: str, vms_stems: list[str]) -> bool:
    """A Hamamatsu VMS slide keeps its pixels, its map and its macro image in JPEG files named after it."""
    return any(re.fullmatch(rf"{re.escape(stem)}(\([\d,-]+\)|_macro|_map\d*)?\.jpg", name) for stem in vms_stems)
