"""Slide formats that are recognised but not read, and the advice for converting them."""

from pathlib import Path

from ...core.errors import SlideError
from ...storage.urls import Location

CONVERT = "convert it to an 8-bit RGB OME-TIFF, for example with QuPath or Bio-Formats' bfconvert"
CHECK_OR_CONVERT = f"check that it is complete, and if it is, {CONVERT}"
DOWNLOAD = (
    "only tiled TIFF (Aperio, Philips, OME, generic), DICOM, NDPI and OME-Zarr are read by URL; download this slide"
)
_EXPORT = "export it as SVS or tiled TIFF with the scanner's software"

# For each extension, the name of the format and the remedy.
UNSUPPORTED = {
    ".ets": ("Olympus ETS", "give the .vsi file that it belongs to"),
    ".kfb": ("KFBIO KFB", _EXPORT),
    ".sdpc": ("Sqray SDPC", _EXPORT),
    ".tmap": ("UNIC TMAP", _EXPORT),
    ".mds": ("Motic MDS", _EXPORT),
    ".mdsx": ("Motic MDSX", _EXPORT),
    ".zvi": ("Zeiss ZVI", CONVERT),
    ".lif": ("Leica LIF", CONVERT),
    ".nd2": ("Nikon ND2", CONVERT),
    ".oir": ("Olympus OIR", CONVERT),
    ".jp2": ("JPEG 2000 (JP2)", CONVERT),
    ".jpx": ("JPEG 2000 (JPX)", CONVERT),
    ".ims": ("Imaris IMS", CONVERT),
    ".vmic": ("PreciPoint VMIC", _EXPORT),
    ".zif": ("Zoomify ZIF", _EXPORT),
    ".ibl": ("IBL", _EXPORT),
    ".csp": ("CSP", _EXPORT),
}
COMPRESSED = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "ZIP"}


def refuse_by_extension(path: Location) -> None:
    """Raise if the extension is that of a format that is not read."""
    suffix = Path(path.name).suffix.lower()
    if suffix in COMPRESSED:
        raise SlideError(f"the {COMPRESSED[suffix]} format is not supported; unpack the slide first")
    if known := UNSUPPORTED.get(suffix):
        raise SlideError(f"the {known[0]} format is not supported; {known[1]}")


def refuse_turned(orientation: int, kind: str) -> None:
    """Viewers disagree on whether to apply this tag, so no choice here would match everyone's annotations."""
    if orientation in range(2, 9):
        raise SlideError(
            f"a turned or mirrored image ({kind} Orientation {int(orientation)}) is not supported; "
            "store it upright, for example with: vips autorot IN 'OUT.tif[tile,pyramid]'"
        )
