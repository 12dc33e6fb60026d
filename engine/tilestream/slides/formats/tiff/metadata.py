"""Pixel size and objective, from wherever each kind of TIFF keeps them."""

import io
import json
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from tifffile import TiffFile, TiffPage

from ....core.errors import SlideError
from ....core.parsing import InternalDtdError, parse_number, scan_xml
from ...reader import RESOLUTION_TAG, PixelSize

_MICRONS_PER_RESOLUTION_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1000.0, 5: 1.0}
# As OME and ImageJ write them.
MICRONS_PER_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    ("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1.0
)
_PHILIPS_SCAN = ".//DataObject[@ObjectType='DPScannedImage']/Attribute[@Name='PIM_DP_IMAGE_TYPE'][.='WSI']/.."
_PHILIPS_SPACING = "Attribute[@Name='DICOM_PIXEL_SPACING']"


@dataclass(frozen=True)
class Channel:
    name: str = ""
    colour: tuple[int, ...] | None = None
    """The RGB colour in which the file asks for it to be shown."""
    is_fluorescence: bool = False


def is_aperio(tiff: TiffFile) -> bool:
    return tiff.pages.first.description.startswith("Aperio")


def is_from_bioformats(tiff: TiffFile) -> bool:
    first = tiff.pages.first
    return "Bio-Formats" in first.software or 'Creator="OME Bio-Formats' in first.description[:2048]


def qptiff_field(page: TiffPage, name: str) -> str:
    """From the description that each page of a QPTIFF has. Empty for any other page."""
    if "PerkinElmer-QPI" not in page.description[:200]:
        return ""
    found = re.search(f"<{name}>([^<]*)<", page.description)
    return found[1].strip() if found else ""


def stated_axes(page: TiffPage) -> str:
    """The axes, such as "ZYX", that tifffile wrote into the description. Empty for any other page."""
    return json.loads(page.description).get("axes", "") if page.description.startswith('{"shape"') else ""


def tiff_format(tiff: TiffFile) -> str:
    if is_aperio(tiff):
        return "aperio"
    return "philips" if tiff.is_philips else "ome-tiff" if tiff.is_ome else "tiff"


def pixel_sizes(tiff: TiffFile, base: TiffPage) -> list[PixelSize]:
    found, description = [], tiff.pages.first.description
    if (mpp := aperio_number(description, "MPP")) is not None:
        found.append(PixelSize(mpp, mpp, "Aperio description"))
    if tiff.is_philips:
        found += _philips_spacings(description, _PHILIPS_SPACING) + philips_level_spacings(description)[:1]
    unit, source = _MICRONS_PER_RESOLUTION_UNIT.get(base.tags.valueof("ResolutionUnit", 2)), RESOLUTION_TAG
    if tiff.is_imagej and (stated := MICRONS_PER_UNIT.get(str((tiff.imagej_metadata or {}).get("unit")))):
        unit, source = stated, "ImageJ metadata"
    resolutions = [base.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"]
    if unit and all(pixels and per for pixels, per in resolutions):
        x, y = (unit * per / pixels for pixels, per in resolutions)
        found.append(PixelSize(x, y, source))
    return found


def aperio_number(description: str, key: str) -> float | None:
    match = re.search(rf"\|\s*{key}\s*=([^|;\r\n]*)", description)
    return parse_number(match[1]) if match else None


def philips_level_spacings(description: str) -> list[PixelSize]:
    return _philips_spacings(description, f".//DataObject[@ObjectType='PixelDataRepresentation']/{_PHILIPS_SPACING}")


def _philips_spacings(description: str, path: str) -> list[PixelSize]:
    """Philips gives millimetres, the spacing of rows first."""
    spacings = []
    for element in parse_xml(description).iterfind(f"{_PHILIPS_SCAN}/{path}"):
        y, x = (1000 * float(number) for number in (element.text or "").replace('"', " ").split())
        spacings.append(PixelSize(x, y, "Philips metadata"))
    return spacings


def parse_xml(xml: str) -> ElementTree.Element:
    try:
        scan_xml(io.BytesIO(xml.encode()))
        return ElementTree.fromstring(xml)
    except (ElementTree.ParseError, InternalDtdError) as error:
        raise SlideError(f"the file's XML metadata is damaged ({error}); export the slide again") from error
