"""Picks a reader by what a file holds, whatever its name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast, get_args

from ...core.errors import InputError, SlideError, one_line
from ...storage.indexed_file import IndexedFile
from ...storage.urls import HeaderFile, Location, Url
from ..reader import Reader
from ..settings import ReaderName
from .dicom.series import only_series
from .unsupported import CHECK_OR_CONVERT, refuse_by_extension, refuse_vsi

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

    from .tiff.image import TiffImage


TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FLAT = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg"}
# Other vendors' TIFFs overlap their tiles or place several images in one frame.
_PLAIN_GRIDS = (None, "aperio", "philips", "generic-tiff")
_EMPTY = "the file is empty; download or copy it again"


def open_reader(path: Location, name: ReaderName, scene: int = 1) -> Reader:
    if name not in get_args(ReaderName):
        raise InputError(f"unknown reader {name!r}; use {', '.join(get_args(ReaderName))}")
    if isinstance(path, Url):
        return _open_object(path, name, scene)
    try:
        if path.is_dir():
            refuse_by_extension(path)
            path = only_series(path)[0]
        with path.open("rb") as file:
            magic = file.read(132)
    except OSError as error:
        raise SlideError(f"cannot open the file ({one_line(error)}); check the path") from error
    if not magic:
        refuse_by_extension(path)
        raise SlideError(_EMPTY)
    refuse_vsi(path, magic)

    import openslide

    vendor = openslide.OpenSlide.detect_format(path)
    if vendor in _PLAIN_GRIDS and magic.startswith(TIFF_MAGIC) and path.suffix.lower() != ".mrxs":
        return _open_tiff(path, name, scene)
    if scene != 1:
        raise SlideError(f"there is no scene {scene}; only OME-TIFF files are read as several scenes")
    if vendor not in _PLAIN_GRIDS or name == "openslide":
        if name == "cucim":
            raise SlideError(f"cuCIM does not read {vendor} slides; use --reader auto")
        return _open_vendors(path, vendor if name == "auto" else None, magic)
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"a MIRAX slide needs its folder {path.stem!r}, with Slidedat.ini; copy it beside the file")
    for start, format in _FLAT.items():
        if magic.startswith(start):
            from .png_jpeg import PictureReader

            return PictureReader(path, format)
    if magic.endswith(b"DICM"):
        from .dicom.reader import not_a_slide

        raise not_a_slide(path)
    refuse_by_extension(path)
    raise SlideError("unknown file format; convert it to a tiled TIFF, or see docs/slides.md for the formats")


def count_scenes(path: Location) -> int:
    """From the headers alone. A file that cannot be read counts as one scene, and opening it names the cause."""
    from tifffile import TiffFile

    from .tiff.ome import ome_scenes
    from .tiff.pyramid import check_extent, directories

    with suppress(Exception):  # damage surfaces from tifffile as almost any type
        if isinstance(path, Path) and not path.is_file():  # opening a pipe would wait for ever
            return 1
        with HeaderFile(path, path.stat().st_size) if isinstance(path, Url) else path.open("rb") as file:
            if file.read(4) in TIFF_MAGIC:
                check_extent(cast(BinaryIO, file))
                with TiffFile(cast(BinaryIO, file), offset=0) as tiff:
                    if tiff.is_ome:
                        return max(1, len(ome_scenes(tiff, directories(tiff))[0]))
    return 1


def _open_vendors(path: Path, vendor: str | None, magic: bytes) -> Reader:
    if vendor == "dicom":
        from .dicom.reader import open_dicom

        return open_dicom(path)
    if vendor == "hamamatsu" and magic.startswith(TIFF_MAGIC):
        from .ndpi.reader import NdpiReader

        return NdpiReader(path)
    from .openslide import OpenSlideReader

    return OpenSlideReader(path) if vendor else OpenSlideReader(path, "--reader openslide was given")


def _open_tiff(path: Path, name: ReaderName, scene: int) -> Reader:
    from tifffile import TiffFile

    from .tiff.image import choose_image
    from .tiff.pyramid import check_extent, directories
    from .tiff.reader import CucimReader, StripReader, TiffReader

    with _damage_named():
        file = IndexedFile.of(path)
        with path.open("rb") as handle:
            check_extent(handle)
        with TiffFile(path) as tiff:
            pages = directories(tiff)
            if tiff.is_ndpi or tiff.is_scn or tiff.is_bif:  # OpenSlide did not recognise it
                kind = "Hamamatsu NDPI" if tiff.is_ndpi else "Leica SCN" if tiff.is_scn else "Ventana BIF"
                raise SlideError(f"this {kind} file is truncated or of an unsupported kind; {CHECK_OR_CONVERT}")
            image = choose_image(tiff, pages, scene)
            if name != "auto" and _needs_own_reader(tiff, image):
                raise SlideError(f"--reader {name} would misread this file's scenes or colours; use --reader auto")
            if name == "openslide":
                return _open_vendors(path, None, b"")
            if image.pages[0].is_tiled:
                return (CucimReader if name == "cucim" else TiffReader)(file, tiff, pages, image)
            return StripReader(file, image)


def _needs_own_reader(tiff: "TiffFile", image: "TiffImage") -> bool:
    """OpenSlide and cuCIM know nothing of scenes, of channels, or of the way Bio-Formats tags colour."""
    from .tiff.metadata import is_from_bioformats
    from .tiff.pyramid import INDEXED

    page = image.pages[0]
    codec = INDEXED.get(page.compression)
    is_mistagged = is_from_bioformats(tiff) and (codec == "jpeg2000" or (codec == "jpeg" and page.shaped[0] > 1))
    return image.is_channels or is_mistagged or image.scene_count > 1 or (tiff.is_ome and page.index != 0)


def _open_object(url: Url, name: ReaderName, scene: int) -> Reader:
    """Only the tile index reads by range. The libraries want a file."""
    from tifffile import TiffFile

    from .tiff.image import choose_image
    from .tiff.pyramid import check_extent, directories
    from .tiff.reader import TiffReader

    refuse_by_extension(url)
    if name != "auto":
        raise SlideError(f"--reader {name} cannot read a URL; use --reader auto, or download the slide")
    if not (file := IndexedFile.of(url)).size:
        raise SlideError(_EMPTY)
    with _damage_named(), HeaderFile(url, file.size) as header:
        refuse_vsi(url, start := header.read(12))
        if start.startswith(TIFF_MAGIC):
            header.seek(0)
            check_extent(cast(BinaryIO, header))
            with TiffFile(cast(BinaryIO, header), offset=0) as tiff:
                if not _is_vendors(tiff.pages.first):
                    image = choose_image(tiff, pages := directories(tiff), scene)
                    if image.pages[0].is_tiled:
                        return TiffReader(file, tiff, pages, image)
    raise SlideError("only tiled TIFF (Aperio, Philips, OME, generic) is read by URL; download this slide")


def _is_vendors(first: "TiffPage") -> bool:
    """Hamamatsu, Leica, Ventana and Trestle, by the marks that OpenSlide would go by if it had the file."""
    is_ventana = first.is_bif or "iScan" in str(first.tags.valueof("XMP"))
    return first.is_ndpi or first.is_scn or is_ventana or first.software.startswith("MedScan")


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except SlideError:
        raise
    except Exception as error:  # a damaged directory surfaces from tifffile as almost any type
        raise SlideError(f"the TIFF is truncated or damaged ({one_line(error)}); download or copy it again") from error
