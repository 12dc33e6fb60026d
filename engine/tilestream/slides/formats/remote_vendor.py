"""Recognises a remote file's vendor, because OpenSlide cannot be asked about a URL."""

from typing import BinaryIO

from ...storage.urls import Url
from .headers import read_at


def remote_vendor(url: Url, handle: BinaryIO, size: int) -> str | None:
    """OpenSlide's name for the format, if it is DICOM or NDPI. Both may also be valid TIFF."""
    start = read_at(handle, 0, 132)
    # OpenSlide too reads a file that is both as a TIFF if it is named so.
    if start[128:] == b"DICM" and not url.name.lower().endswith((".tif", ".tiff")):
        return "dicom"
    if not start.startswith(b"II*\0"):
        return None
    from .ndpi.directories import is_ndpi

    return "hamamatsu" if is_ndpi(handle, size) else None
