"""The table of slide formats, and the choice of a reader by what a file holds.

To add a format, write a module with `open_reader(request: OpenRequest) -> Reader` and add a row to `FORMATS`.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import get_args

from ...core.errors import InputError, SlideError, one_line
from ...storage.errors import web_page_error
from ...storage.indexed_file import IndexedFile
from ...storage.urls import Location, StoreError, Url
from ..reader import OpenRequest, Reader
from ..settings import ReaderName
from .dicom.remote import first_instance
from .dicom.series import only_series, series_of
from .headers import opened_as_is
from .ome_zarr.store import is_store
from .remote_vendor import remote_vendor
from .unsupported import CHECK_OR_CONVERT, COMPRESSED, DOWNLOAD, UNSUPPORTED, refuse_by_extension
from .vsi_files import is_vsi

MAGIC_BYTES = 132
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HTML_STARTS = (b"<!doctype html", b"<html")
# Other vendors' TIFFs overlap their tiles or place several images in one frame.
_PLAIN_GRIDS = (None, "aperio", "philips", "generic-tiff")
_UNKNOWN_TO_OPENSLIDE = _OME_ZARR, _OLYMPUS, _ISYNTAX = "OME-Zarr", "Olympus VSI", "Philips iSyntax"
_ISYNTAX_EXTENSIONS = (".isyntax", ".i2syntax")


@dataclass(frozen=True)
class Format:
    module: str
    """The module that has `open_reader`, relative to this package. It is imported when it is first needed."""
    recognises: Callable[[OpenRequest], bool]
    extensions: tuple[str, ...]
    """A folder search lists the files with these extensions, and a slide's id leaves them out."""
    scene_extensions: tuple[str, ...] = ()
    """More extensions, of files that may hold several scenes. The module then also has `scene_names(request)`."""
    reads_urls: bool = False

    def load(self) -> ModuleType:
        return import_module(f".{self.module}", __package__)


def _is_from(vendor: str) -> Callable[[OpenRequest], bool]:
    return lambda request: request.vendor == vendor


def _is_mirax(request: OpenRequest) -> bool:
    """By its name, because a MIRAX file without its folder is a picture that shows only a preview."""
    return request.path.name.lower().endswith(".mrxs")


def _is_plain_tiff(request: OpenRequest) -> bool:
    return request.start.startswith(_TIFF_MAGIC) and request.vendor in _PLAIN_GRIDS and not _is_mirax(request)


def _is_dicom(request: OpenRequest) -> bool:
    return request.vendor == "dicom" or (request.vendor is None and request.start[128:] == b"DICM")


def _is_ndpi(request: OpenRequest) -> bool:
    return request.vendor == "hamamatsu" and request.start.startswith(_TIFF_MAGIC)


def _is_for_openslide(request: OpenRequest) -> bool:
    return request.vendor not in _PLAIN_GRIDS or _is_mirax(request)


def _is_png_or_jpeg(request: OpenRequest) -> bool:
    return request.start.startswith((b"\x89PNG", b"\xff\xd8\xff"))


_TIFF_EXTENSIONS = tuple(prefix + each for prefix in (".ome", "") for each in (".tif", ".tiff", ".btf", ".tf2", ".tf8"))

FORMATS = (
    Format("tiff.reader", _is_plain_tiff, (".svs", ".qptiff"), _TIFF_EXTENSIONS, reads_urls=True),
    Format("dicom.reader", _is_dicom, (".dcm", ".dicom"), reads_urls=True),
    Format("ndpi.reader", _is_ndpi, (".ndpi",), reads_urls=True),
    Format("ome_zarr.reader", _is_from(_OME_ZARR), (), (".ome.zarr", ".zarr"), reads_urls=True),
    Format("czi", _is_from("zeiss"), (), (".czi",)),
    Format("vsi", _is_from(_OLYMPUS), (), (".vsi",)),
    Format("isyntax", _is_from(_ISYNTAX), _ISYNTAX_EXTENSIONS),
    Format("openslide", _is_for_openslide, (".mrxs", ".scn", ".bif", ".vms", ".vmu", ".avs", ".svslide")),
    Format("png_jpeg", _is_png_or_jpeg, (".png", ".jpeg", ".jpg")),
)
"""The first format that recognises a file reads it."""

SINGLE_SCENE_EXTENSIONS = tuple(extension for each in FORMATS for extension in each.extensions)
SCENE_EXTENSIONS = tuple(extension for each in FORMATS for extension in each.scene_extensions)
# The longest come first, so that the id of "a.ome.tif" is "a".
EXTENSIONS = tuple(sorted(SINGLE_SCENE_EXTENSIONS + SCENE_EXTENSIONS, key=len, reverse=True))
CONVERTED_EXTENSIONS = (".vsi", ".zarr", *_ISYNTAX_EXTENSIONS)
"""The formats that version 0.3.0 did not read, so that its users keep a converted copy beside them."""


def has_slide_extension(name: str) -> bool:
    """Whether a file is named as a slide, even in a format that is not read, or as a compressed copy of one."""
    stem, dot, suffix = name.lower().rpartition(".")
    return (stem if dot + suffix in COMPRESSED else name.lower()).endswith((*EXTENSIONS, *UNSUPPORTED))


def starts_as_slide(start: bytes) -> bool:
    """Whether a file without an extension is taken for a slide, given its first `MAGIC_BYTES`."""
    return start.startswith(_TIFF_MAGIC) or start[128:] == b"DICM"


def open_reader(path: Location, name: ReaderName, scene: int = 1) -> Reader:
    if name not in get_args(ReaderName):
        raise InputError(f"unknown reader {name!r}; use {', '.join(get_args(ReaderName))}")
    if isinstance(path, Url) and name != "auto":
        raise SlideError(f"--reader {name} cannot read a URL; use --reader auto, or download the slide")
    with _open_request(path, name, scene) as request:
        found = _format_of(request)
        if scene != 1 and not (found and found.scene_extensions):
            raise SlideError(f"there is no scene {scene}; only TIFF, OME-Zarr, CZI and VSI have several scenes")
        if isinstance(path, Url) and not (found and found.reads_urls):
            raise SlideError(DOWNLOAD)
        if name == "cucim" and request.vendor not in _PLAIN_GRIDS:
            raise SlideError(f"cuCIM does not read {request.vendor} slides; use --reader auto")
        if name == "openslide" and request.vendor in _UNKNOWN_TO_OPENSLIDE:
            raise SlideError(f"OpenSlide does not read {request.vendor} slides; use --reader auto")
        # A format with scenes decides for itself whether OpenSlide would read the file correctly.
        if name == "openslide" and not (found and found.scene_extensions):
            from .openslide import open_as_asked

            return open_as_asked(request)
        if not found:
            raise SlideError(f"unknown file format; if it is a slide, {CHECK_OR_CONVERT}")
        return found.load().open_reader(request)


def scene_names(path: Location) -> list[str] | None:
    """The name of each scene in the order of their numbers, from the headers alone. A name may be empty.

    Returns None if the file cannot be read. Opening it as a slide then reports the cause. A `StoreError` is raised,
    because the next request may succeed.
    """
    try:
        if isinstance(path, Path) and not (path.is_file() or is_store(path)):  # Opening a pipe would block.
            return None
        with _open_request(path, "auto", 1) as request:
            found = _format_of(request)
            if found and found.scene_extensions and (found.reads_urls or isinstance(path, Path)):
                return found.load().scene_names(request)
            return [""]
    except StoreError:
        raise
    except (SlideError, OSError):
        return None


def _first_file_of_series(folder: Path) -> Path:
    """A folder of slides must not open as the one DICOM series among them. A picture beside a series is allowed."""
    first = only_series(folder)[0]
    others = tuple(each for each in EXTENSIONS if each not in (".dcm", ".dicom", ".png", ".jpeg", ".jpg"))
    if any(file.name.lower().endswith(others) and not series_of(file) for file in folder.iterdir()):
        raise SlideError("it is a folder of several slides; name a file in it")
    return first


def _format_of(request: OpenRequest) -> Format | None:
    return next((each for each in FORMATS if each.recognises(request)), None)


@contextmanager
def _open_request(path: Location, name: ReaderName, scene: int) -> Iterator[OpenRequest]:
    refuse_by_extension(path)
    if is_store(path):
        yield OpenRequest(path, IndexedFile(path.absolute(), 0, 0), io.BytesIO(), b"", _OME_ZARR, name, scene)
        return
    with ExitStack() as stack:
        if isinstance(path, Url):
            path = first_instance(path) if path.key.endswith("/") and path.can_list else path
            file, handle = stack.enter_context(opened_as_is(path))
            if (start := handle.read(MAGIC_BYTES)).lstrip().lower().startswith(_HTML_STARTS):
                raise web_page_error(path)
            vendor = remote_vendor(path, handle, file.size)
        else:
            import openslide

            try:
                path = _first_file_of_series(path) if path.is_dir() else path
                file, handle = IndexedFile.of(path), stack.enter_context(path.open("rb"))
                start = handle.read(MAGIC_BYTES)
            except OSError as error:
                raise SlideError(f"cannot open the file ({one_line(error)}); check the path") from error
            vendor = openslide.OpenSlide.detect_format(path)
        if not start:
            raise SlideError("the file is empty; download or copy it again")
        yield OpenRequest(path, file, handle, start, _own_vendor(path.name, start) or vendor, name, scene)


def _own_vendor(name: str, start: bytes) -> str | None:
    """OpenSlide would take a VSI file for a TIFF and read its preview, and it cannot be asked about a URL."""
    if is_vsi(name, start):
        return _OLYMPUS
    if start.startswith(b"ZISRAWFILE"):
        return "zeiss"
    return _ISYNTAX if name.lower().endswith(_ISYNTAX_EXTENSIONS) else None
