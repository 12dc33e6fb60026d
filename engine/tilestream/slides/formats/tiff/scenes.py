"""The images of an OME-TIFF or a plain TIFF, and which of them are scenes of tissue."""

from dataclasses import dataclass
from functools import partial
from xml.etree.ElementTree import Element

from tifffile import TiffFile, TiffPage

from ....core.errors import SlideError
from ....core.parsing import parse_number
from ...reader import PixelSize
from ..scenes import Image, Scenes, is_named_as_photograph, sort_into_scenes
from ..unsupported import CONVERT
from .metadata import (
    MICRONS_PER_UNIT,
    Channel,
    is_from_bioformats,
    parse_xml,
    pixel_sizes,
    qptiff_field,
    stated_axes,
    tiff_format,
)
from .pyramid import base_directory, is_associated, is_level_of, same_size_pages


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedImage(Image):
    base: TiffPage
    """The page of its first plane in this file."""
    channel_count: int
    channels: list[Channel]
    channel_pages: list[TiffPage]
    """The pages that this file has of the first three channels, in the first focal plane."""
    planes: int
    """Focal planes and time points."""


def find_scenes(tiff: TiffFile, pages: list[TiffPage]) -> Scenes[ListedImage]:
    """The result is empty if the file is not of a kind that has scenes."""
    if tiff.is_ome:
        images = _ome_images(tiff, pages)
    elif tiff.is_philips or tiff.is_imagej or qptiff_field(pages[0], "ImageType"):
        images = []
    else:
        images = _plain_images(tiff, pages)
    return sort_into_scenes(images, partial(_reason_to_leave_out, tiff)) if images else Scenes([], [])


def _reason_to_leave_out(tiff: TiffFile, image: ListedImage, largest: ListedImage, scenes: list[ListedImage]) -> str:
    if tiff.is_ome and scenes and _is_reduced_copy(image, scenes[-1], is_from_bioformats(tiff)):
        return "a reduced copy"
    if not image.is_like_scan and largest.base.is_tiled and not image.base.is_tiled:
        return "stored like a label photograph"
    return "not part of the Aperio pyramid" if tiff_format(tiff) == "aperio" else ""


def own_pages(pages: list[TiffPage], bases: list[TiffPage], base: TiffPage) -> list[TiffPage]:
    """`base` and its levels, in a plain TIFF with several scenes. A level follows the scene that it belongs to."""
    levels = []
    for position, page in enumerate(pages):
        owners = [each for each in bases if each.index < position and is_level_of(each, page)]
        if owners and page not in bases and max(owners, key=lambda each: each.index) is base:
            levels.append(page)
    # Two levels of one size mean that the file has another order, and that one of them shows another scene.
    return [base, *levels] if len({page.shape for page in levels}) == len(levels) else [base]


def _is_reduced_copy(image: ListedImage, scene: ListedImage, is_from_bioformats: bool) -> bool:
    """Without -noflat, bfconvert writes each level of a pyramid as an image of its own."""
    factor = max(scene.size) / max(image.size)
    if factor < 1.9 or any(abs(full / factor - side) > 2 for full, side in zip(scene.size, image.size, strict=True)):
        return False
    if image.pixel_size and scene.pixel_size and abs(image.pixel_size.mpp / scene.pixel_size.mpp / factor - 1) < 0.05:
        return True
    # Bio-Formats may omit or repeat the pixel size. Real scenes do not have exactly one shape, unless it is square.
    return is_from_bioformats and not (image.pixel_size and image.size[0] == image.size[1])


def _plain_images(tiff: TiffFile, pages: list[TiffPage]) -> list[ListedImage]:
    """The largest page, and each other page that is not one of its levels, channels or focal planes."""
    base, is_aperio = base_directory(pages), tiff_format(tiff) == "aperio"

    def listed(page: TiffPage) -> ListedImage:
        believable = (size for size in pixel_sizes(tiff, page) if not size.fault(max(page.shape)))
        # A writer may give every page the same resolution, so that of a page in strips beside tiles proves nothing.
        size = next(believable, None) if page.is_tiled or not base.is_tiled else None
        name = "" if page is base else f"{page.tags.valueof('PageName', '')} {page.description[:120]}"
        return ListedImage(
            name=name if is_named_as_photograph(name) else "",
            size=(page.imagewidth, page.imagelength),
            pixel_size=size,
            has_scan_pyramid=bool(page.subifds),
            base=page,
            channel_count=1,
            channels=[],
            channel_pages=[page],
            planes=1,
        )

    has_planes = is_aperio or base.samplesperpixel == 1 or stated_axes(base).startswith(("Z", "T"))
    planes = same_size_pages(pages, base) if has_planes else [base]
    images = [listed(base)]
    for page in sorted(pages, key=lambda page: -page.imagewidth * page.imagelength):
        if page in planes or page.is_reduced or is_associated(page) or (is_aperio and not page.is_tiled):
            continue
        image = listed(page)
        if not any(_is_plain_level(image, larger) for larger in images):
            images.append(image)
    return images


def _is_plain_level(image: ListedImage, larger: ListedImage) -> bool:
    """All square images have one shape, so a square level must also have a whole factor or a coarser pixel size."""
    if image.size == (image.base.tilewidth, image.base.tilelength) != larger.size:
        return True  # The last levels of a pyramid may be padded to one tile.
    if not is_level_of(larger.base, image.base):
        return False
    if larger.size[0] != larger.size[1] or image.pixel_size != larger.pixel_size:
        return True
    is_thumbnail = larger.base.is_tiled and not image.base.is_tiled
    return is_thumbnail or abs(larger.size[0] / round(larger.size[0] / image.size[0]) - image.size[0]) <= 1


def _ome_images(tiff: TiffFile, pages: list[TiffPage]) -> list[ListedImage]:
    root = parse_xml(tiff.pages.first.description)
    if root.find("{*}BinaryOnly") is not None and pages[0].samplesperpixel == 1:
        raise SlideError(f"an OME-TIFF whose channels are described in another file is not supported; {CONVERT}")
    files = {element.text for element in root.iterfind(".//{*}TiffData/{*}UUID")}
    images, next_page = list[ListedImage](), 0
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
        image = ListedImage(
            name=element.get("Name", ""),
            size=size,
            has_scan_pyramid=bool(pages[first].subifds),
            base=pages[first],
            channel_count=_number(pixels, "SizeC", 1),
            channels=[ome_channel(channel) for channel in pixels.iterfind("{*}Channel")],
            channel_pages=[pages[number] for number in numbers if number is not None and number < len(pages)],
            planes=layout.sizes["Z"] * layout.sizes["T"],
            pixel_size=ome_pixel_size(pixels),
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


def ome_channel(element: Element) -> Channel:
    # The colour is RGBA in a signed 32-bit number, and white by default.
    colour = tuple((_number(element, "Color", -1) % (1 << 32)).to_bytes(4)[:3])
    modes = element.get("ContrastMethod", "") + element.get("IlluminationType", "")
    is_fluorescence = "fluorescence" in modes.lower() or bool(element.get("Fluor") and "Brightfield" not in modes)
    return Channel(element.get("Name", ""), colour, is_fluorescence and "Transmitted" not in modes)


def ome_pixel_size(pixels: Element) -> PixelSize | None:
    def microns(name: str) -> float | None:
        value, unit = parse_number(pixels.get(name)), MICRONS_PER_UNIT.get(pixels.get(f"{name}Unit", "µm"))
        return value * unit if value and unit else None

    x = microns("PhysicalSizeX")
    return PixelSize(x, microns("PhysicalSizeY") or x, "OME metadata") if x else None
