"""What a job must know to resume a run of version 0.3.0: that version's slide ids, and its wrong results."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffFile

from ..cohorts.slide_list import SlideSource
from ..core.errors import SlideError, one_line
from ..runs.run import Record, Run
from ..slides.formats.tiff.image import choose_image
from ..slides.formats.tiff.metadata import is_aperio, is_from_bioformats
from ..slides.formats.tiff.pyramid import directories
from ..storage.header_file import HeaderFile
from ..storage.urls import locate

VERIFIED = "verified"
"""The field that marks an old record as checked, so that its slide is opened only once."""

_EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svslide", ".qptiff", ".tiff", ".tif", ".btf", ".svs", ".ndpi"),
    *(".mrxs", ".scn", ".bif", ".vms", ".vmu", ".czi", ".dcm", ".png", ".jpeg", ".jpg"),
)


def old_ids(source: SlideSource) -> set[str]:
    """Return the other ids that the slide may have had: its file name, with accents composed or not."""
    if source.scene > 1:
        return set()
    name = source.path.name
    stem = next((name[: -len(each)] for each in _EXTENSIONS if name.lower().endswith(each)), name) or name
    return {stem, unicodedata.normalize("NFD", stem)} - {source.id}


def record_under_old_id(run: Run, source: SlideSource, content: str | None) -> Record | None:
    """Return the record that the same file has under an old id. `content` is the file's fingerprint now."""
    for record in filter(None, map(run.record, sorted(old_ids(source)))):
        # Another DICOM series may have had the same generic id.
        is_same_file = content is not None and (record["source"] or {}).get("content") == content
        if is_same_file or (record["path"] and locate(record["path"]) == source.path.absolute()):
            return record
    return None


def needs_check(record: Record) -> bool:
    """Whether version 0.3.0 or an earlier one wrote the record, and no job has checked it since."""
    return "checksum" not in record and VERIFIED not in record


def has_same_file(record: Record, source: SlideSource, content: str) -> bool:
    """Version 0.3.0 read and fingerprinted only the preview of a VSI slide, so that result is wrong in any case."""
    is_preview = source.path.name.lower().endswith(".vsi") and record["path"] == str(source.path.absolute())
    return is_preview or (record["source"] or {}).get("content") == content


def known_fault(record: Record, source: SlideSource, selected: Run) -> str:
    """Return what was wrong with an old result, or "". The slide's file and its outlines must be unchanged.

    `selected` is the run, as seen through the job's masks and annotations. Raises if the storage fails.
    """
    try:
        with source.open(reader="openslide" if record["decoder"] == "openslide" else "auto") as slide:
            size, is_tiff = (slide.width, slide.height), slide.reader.name == "tiff"
    except SlideError as error:
        if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
            raise
        return f"version 0.3.0 misread its file ({one_line(error)})"
    if size != (record["width"], record["height"]):
        return "version 0.3.0 read another image of its file"
    return (_colour_fault(source) if is_tiff else "") or _outline_fault(record, selected)


def _colour_fault(source: SlideSource) -> str:
    path = source.path
    with (
        path.open("rb") if isinstance(path, Path) else HeaderFile.open(path) as file,
        TiffFile(cast(BinaryIO, file), offset=0) as tiff,
    ):
        pages = choose_image(tiff, directories(tiff), source.scene).pages
        if len(pages) > 1:
            return "version 0.3.0 read only one of its three channels"
        page, is_tagged_ycbcr = pages[0], pages[0].photometric == PHOTOMETRIC.YCBCR
        is_aperio_codec = page.compression == COMPRESSION.APERIO_JP2000_YCBC
        if page.planarconfig == PLANARCONFIG.SEPARATE and is_from_bioformats(tiff):
            was_converted_wrongly = is_tagged_ycbcr or is_aperio_codec
        else:
            was_converted_wrongly = is_aperio_codec and not is_tagged_ycbcr and not is_aperio(tiff)
        if was_converted_wrongly and page.samplesperpixel >= 3:
            return "version 0.3.0 read its colours wrongly, as magenta and green"
    return ""


def _outline_fault(record: Record, selected: Run) -> str:
    # HALO's polygons were counted as points or lines, which left no polygon at all.
    found_no_polygon = "(it has no classes)" in record["reason"] or "covers no tile's centre" in record["reason"]
    if record["status"] == "empty" and found_no_polygon and "points or lines ignored" in record["notes"]:
        return "version 0.3.0 found no polygon in its annotation file"
    with suppress(SlideError):  # Outlines that cannot be read say nothing about the stored tiles.
        if record["tiles"] and len(selected.coords(record["slide_id"])) < record["tiles"]:
            return "version 0.3.0 kept tiles that its annotations exclude"
    return ""
