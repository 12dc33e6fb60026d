"""The table of slide formats, and the choice of a reader by what a file holds.

To add a format, write a module with `open_reader(request: OpenRequest) -> Reader` and add a row to `FORMATS`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, cast, get_args

from ...core.errors import InputError, SlideError, one_line
from ...storage.indexed_file import IndexedFile
from ...storage.header_file import HeaderFile
from ...storage.urls import Location, Url
from ..reader import OpenRequest, Reader
from ..settings import ReaderName
from .dicom.series import only_series, series_of
from .unsupported import COMPRESSED, DOWNLOAD, UNSUPPORTED, refuse_by_extension, refuse_vsi

MAGIC_BYTES = 132
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Other vendors' TIFFs overlap their tiles or place several images in one frame.
_PLAIN_GRIDS = (None, "aperio", "philips", "generic-tiff")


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
    Format("dicom.reader", _is_dicom, (".dcm", ".dicom")),
    Format("ndpi.reader", _is_ndpi, (".ndpi",)),
    Format("openslide", _is_for_openslide, (".mrxs", ".scn", ".bif", ".vms", ".vmu", ".czi", ".avs", ".svslide")),
    Format("png_jpeg", _is_png_or_jpeg, (".png", ".jpeg", ".jpg")),
)
"""The first format that recognises a file reads it."""

SINGLE_SCENE_EXTENSIONS = tuple(extension for each in FORMATS for extension in each.extensions)
SCENE_EXTENSIONS = tuple(extension for each in FORMATS for extension in each.scene_extensions)
# The longest come first, so that the id of "a.ome.tif" is "a".
EXTENSIONS = tuple(sorted(SINGLE_SCENE_EXTENSIONS + SCENE_EXTENSIONS, key=len, reverse=True))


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
            raise SlideError(f"there is no scene {scene}; only TIFF files are read as several scenes")
        if isinstance(path, Url) and not (found and found.reads_urls):
            raise SlideError(DOWNLOAD)
        if name == "cucim" and request.vendor not in _PLAIN_GRIDS:
            raise SlideError(f"cuCIM does not read {request.vendor} slides; use --reader auto")
        # A format with scenes decides for itself whether OpenSlide would read the file correctly.
        if name == "openslide" and not (found and found.scene_extensions):
            from .openslide import open_as_asked

            return open_as_asked(request)
        if not found:
            raise SlideError("unknown file format; convert it to a tiled TIFF, or see docs/slides.md for the formats")
        return found.load().open_reader(request)


def scene_names(path: Location) -> list[str] | None:
    """The name of each scene in the order of their numbers, from the headers alone. A name may be empty.

    Returns None if the file cannot be read. Opening it as a slide then reports the cause.
    """
    try:
        if isinstance(path, Path) and not path.is_file():  # Opening a pipe would block.
            return None
        with _open_request(path, "auto", 1) as request:
            found = _format_of(request)
            return found.load().scene_names(request) if found and found.scene_extensions else [""]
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
    with ExitStack() as stack:
        if isinstance(path, Url):
            file = IndexedFile.of(path)
            handle = cast(BinaryIO, stack.enter_context(HeaderFile(path, file.size)))
            start, vendor = handle.read(MAGIC_BYTES), None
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
        refuse_vsi(path, start)
        yield OpenRequest(path, file, handle, start, vendor, name, scene)
