"""Slide formats that are recognised but not read, and the advice for converting them."""

import struct
from contextlib import suppress
from pathlib import Path

from ...core.errors import SlideError
from ...storage.urls import Location

CONVERT = "convert it to an 8-bit RGB OME-TIFF, for example with QuPath or Bio-Formats' bfconvert"
CHECK_OR_CONVERT = f"check that it is complete, and if it is, {CONVERT}"
DOWNLOAD = "only tiled TIFF (Aperio, Philips, OME, generic) is read by URL; download this slide"
_EXPORT = "export it as SVS or tiled TIFF with the scanner's software"
_BIOFORMATS2RAW = "convert it to OME-TIFF with raw2ometiff --rgb"

# For each extension, the name of the format and the remedy.
UNSUPPORTED = {
    ".vsi": ("Olympus VSI", CONVERT),
    ".ets": ("Olympus ETS", f"find the .vsi file that it belongs to, and {CONVERT}"),
    ".isyntax": ("Philips iSyntax", _EXPORT),
    ".i2syntax": ("Philips iSyntax", _EXPORT),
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
    ".zarr": ("OME-Zarr", _BIOFORMATS2RAW),
}
COMPRESSED = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zip": "ZIP"}

# A VSI file is a TIFF of previews, with Olympus' own header directly after the TIFF header.
_VSI_HEADER, _VSI_HEADER_AT = b"\x18\x00IS", 8
_ETS_HEADER_AT, _ETS_16_BIT = 64, 4
_ZARR_ATTRIBUTES, _OME_ZARR_KEYS = (".zattrs", "zarr.json"), (b'"multiscales"', b'"bioformats2raw.layout"', b'"plate"')


def is_ome_zarr(folder: Path) -> bool:
    """Other Zarr stores, such as features, are not slides."""
    name = folder.name.lower()
    if not name.endswith(".zarr"):
        return False
    for file in (folder / each for each in _ZARR_ATTRIBUTES):
        with suppress(OSError):
            if file.is_file() and any(key in file.read_bytes() for key in _OME_ZARR_KEYS):
                return True
    return name.endswith(".ome.zarr")


def vsi_folder(name: str) -> str:
    """The name of the folder that holds the pixels of the VSI file `name`."""
    return f"_{Path(name).stem}_"


def refuse_vsi(path: Location, start: bytes) -> None:
    """Raise if a TIFF that begins with `start` is a VSI file under any name."""
    if start.startswith(_VSI_HEADER, _VSI_HEADER_AT) or path.name.lower().endswith(".vsi"):
        name, remedy = UNSUPPORTED[".vsi"]
        detail = ", and this file holds 16-bit channels" if isinstance(path, Path) and _is_16_bit_vsi(path) else ""
        raise SlideError(f"the {name} format is not supported{detail}; {remedy}")


def refuse_by_extension(path: Location) -> None:
    """Raise if the extension is that of a format that is not read."""
    refuse_vsi(path, b"")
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


def _is_16_bit_vsi(path: Path) -> bool:
    with suppress(OSError, ValueError, struct.error):
        stacks = (file for file in path.with_name(vsi_folder(path.name)).glob("*/*.ets") if file.is_file())
        with max(stacks, key=lambda file: file.stat().st_size).open("rb") as file:
            return struct.unpack_from("<4s4xI", file.read(128), _ETS_HEADER_AT) == (b"ETS\0", _ETS_16_BIT)
    return False
