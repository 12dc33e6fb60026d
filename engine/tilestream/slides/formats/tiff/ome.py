"""The images that the metadata of an OME-TIFF lists, and which of them are scenes of tissue."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tifffile import TiffFile, TiffPage

from ....core.errors import SlideError
from ....core.parsing import parse_number
from ...reader import PixelSize
from ..unsupported import CONVERT
from .metadata import MICRONS_PER_UNIT, Channel, is_from_bioformats, parse_xml

# At the end only, because an image's name often begins with the name of the original file.
_ASSOCIATED_NAME = re.compile(r"(label|macro|overview|thumbnail|preview)([ _-]?image)?[\W\d_]*$", re.IGNORECASE)
_FINEST_OVERVIEW_MPP = 2.0


@dataclass(frozen=True)
class OmeImage:
    name: str
    base: TiffPage
    """The first of its planes in this file."""
    channel_count: int
    channels: list[Channel]
    channel_pages: list[TiffPage]
    """The pages that this file has of the first three channels, in the first focal plane."""
    planes: int
    """Focal planes and time points."""
    pixel_size: PixelSize | None

    @property
    def size(self) -> tuple[int, int]:
        return self.base.imagewidth, self.base.imagelength


def ome_scenes(tiff: TiffFile, pages: list[TiffPage]) -> tuple[list[OmeImage], list[OmeImage]]:
    """The scenes, largest first, and the images that were left out although their names give no reason."""
    images = _images(tiff, pages)
    candidates = [image for image in images if not _ASSOCIATED_NAME.search(image.name)]
    if not candidates and images:  # a file may be named after such a word, and its images after the file
        candidates = [max(images, key=_area)]
    if not candidates:
        return [], []
    finest = min((image.pixel_size.mpp for image in candidates if image.pixel_size), default=None)
    overviews = [_is_overview(image, finest) for image in candidates]
    largest = max((image for image, skip in zip(candidates, overviews, strict=True) if not skip), key=_area)
    scenes, left_out = list[OmeImage](), list[OmeImage]()
    for image, is_overview in zip(candidates, overviews, strict=True):
        is_copy = bool(scenes) and _is_reduced_copy(image, scenes[-1], is_from_bioformats(tiff))
        is_scene = image is largest or not (is_overview or is_copy or _is_photograph(image, largest))
        (scenes if is_scene else left_out).append(image)
    return sorted(scenes, key=_area, reverse=True), left_out


def _area(image: OmeImage) -> int:
    return image.size[0] * image.size[1]


def _is_overview(image: OmeImage, finest_mpp: float | None) -> bool:
    if not image.pixel_size or finest_mpp is None:
        return False
    return image.pixel_size.mpp > max(_FINEST_OVERVIEW_MPP, 2 * finest_mpp)


def _is_photograph(image: OmeImage, largest: OmeImage) -> bool:
    """An unnamed label or macro image has no pixel size and no pyramid, and in that differs from the scan."""
    if image.pixel_size or image.base.subifds:
        return False
    return bool(largest.pixel_size or largest.base.subifds or (largest.base.is_tiled and not image.base.is_tiled))


def _is_reduced_copy(image: OmeImage, scene: OmeImage, is_from_bioformats: bool) -> bool:
    """Without -noflat, bfconvert writes each level of a pyramid as an image of its own."""
    factor = max(scene.size) / max(image.size)
    if factor < 1.9 or any(abs(full / factor - side) > 2 for full, side in zip(scene.size, image.size, strict=True)):
        return False
    if image.pixel_size and scene.pixel_size and abs(image.pixel_size.mpp / scene.pixel_size.mpp / factor - 1) < 0.05:
        return True
    # Bio-Formats may omit or repeat the pixel size. Real scenes do not have exactly one shape, unless it is square.
    return is_from_bioformats and not (image.pixel_size and image.size[0] == image.size[1])


def _images(tiff: TiffFile, pages: list[TiffPage]) -> list[OmeImage]:
    root = parse_xml(tiff.pages.first.description)
    if root.find("{*}BinaryOnly") is not None and pages[0].samplesperpixel == 1:
        raise SlideError(f"an OME-TIFF whose channels are described in another file is not supported; {CONVERT}")
    files = {element.text for element in root.iterfind(".//{*}TiffData/{*}UUID")}
    images, next_page = list[OmeImage](), 0
    for element in root.iterfind("{*}Image"):
        if (pixels := element.find("{*}Pixels")) is None:
            continue
        layout = _PlaneLayout(pixels, next_page, root.get("UUID") if len(files) > 1 else None)
        next_page += layout.plane_count
        if not layout.runs:
            continue
        size = _number(pixels, "SizeX"), _number(pixels, "SizeY")
        first = min(layout.runs)[2]
        if first >= len(pages) and images:
            raise SlideError("the file is truncated, as it lacks an image that it lists; download or copy it again")
        if first >= len(pages) or (pages[first].imagewidth, pages[first].imagelength) != size:
            continue  # the metadata was copied from another file
        numbers = [layout.page_of(channel) for channel in range(min(3, layout.sizes["C"]))]
        image = OmeImage(
            name=element.get("Name", ""),
            base=pages[first],
            channel_count=_number(pixels, "SizeC", 1),
            channels=[_channel(channel) for channel in pixels.iterfind("{*}Channel")],
            channel_pages=[pages[number] for number in numbers if number is not None and number < len(pages)],
            planes=layout.sizes["Z"] * layout.sizes["T"],
            pixel_size=_pixel_size(pixels),
        )
        images.append(image)
    return images


class _PlaneLayout:
    """Which page holds each plane of an image. `own_uuid` is given if the planes are spread over several files."""

    def __init__(self, pixels: Element, default_page: int, own_uuid: str | None) -> None:
        self.sizes = {axis: max(1, _number(pixels, f"Size{axis}", 1)) for axis in "CZT"}
        if (channel := pixels.find("{*}Channel")) is not None:
            self.sizes["C"] = max(1, self.sizes["C"] // max(1, _number(channel, "SamplesPerPixel", 1)))
        self.plane_count, self._strides = 1, {}
        for axis in pixels.get("DimensionOrder", "XYCZT")[2:]:
            self._strides[axis] = self.plane_count
            self.plane_count *= self.sizes[axis]
        entries = pixels.findall("{*}TiffData")
        self.runs = [] if entries else [(0, self.plane_count, default_page)]
        """The first plane, the number of planes and the first page of each run of pages in this file."""
        for entry in entries:
            if own_uuid is None or entry.findtext("{*}UUID", own_uuid) == own_uuid:
                plane = sum(stride * _number(entry, f"First{axis}") for axis, stride in self._strides.items())
                count = _number(entry, "PlaneCount", 1 if "IFD" in entry.attrib else self.plane_count)
                self.runs.append((plane, count, _number(entry, "IFD")))

    def page_of(self, channel: int) -> int | None:
        plane = channel * self._strides["C"]
        return next((page + plane - first for first, count, page in self.runs if first <= plane < first + count), None)


def _number(element: Element, name: str, default: int = 0) -> int:
    return int(element.get(name) or default)


def _channel(element: Element) -> Channel:
    # The colour is RGBA in a signed 32-bit number, and white by default.
    colour = tuple((_number(element, "Color", -1) % (1 << 32)).to_bytes(4)[:3])
    modes = element.get("ContrastMethod", "") + element.get("IlluminationType", "")
    is_fluorescence = "fluorescence" in modes.lower() or bool(element.get("Fluor") and "Brightfield" not in modes)
    return Channel(element.get("Name", ""), colour, is_fluorescence and "Transmitted" not in modes)


def _pixel_size(pixels: Element) -> PixelSize | None:
    def microns(name: str) -> float | None:
        value, unit = parse_number(pixels.get(name)), MICRONS_PER_UNIT.get(pixels.get(f"{name}Unit", "µm"))
        return value * unit if value and unit else None

    x = microns("PhysicalSizeX")
    return PixelSize(x, microns("PhysicalSizeY") or x, "OME metadata") if x else None
