"""The images of an OME-TIFF or a plain TIFF, and which of them are scenes of tissue."""

import re
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from tifffile import TiffFile, TiffPage

from ....core.errors import SlideError
from ....core.parsing import parse_number
from ...reader import PixelSize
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

_WORDS = "(label|macro|overview|thumbnail|preview|barcode)"
_CERTAIN_NAME = re.compile(rf"{_WORDS}([ _-]?(image|img)(?![a-z])|[\W\d_]*$)")
_LIKELY_NAME = re.compile(rf"(?<![a-z]){_WORDS}s?(?![a-z])")
# An image's name often begins with the name of the original file, as in "label_study.svs - 20x".
_FILE_NAME = re.compile(r"^.*?\.[a-z][a-z]\w+(?=\s+[-#\[])", re.IGNORECASE)
_FINEST_OVERVIEW_MPP = 2.0
_LONGEST_PHOTOGRAPH = 5000


@dataclass(frozen=True)
class ListedImage:
    """An image of the file, which may be a scene of tissue, a label, an overview or a reduced copy."""

    name: str
    base: TiffPage
    """The page of its first plane in this file."""
    channel_count: int
    channels: list[Channel]
    channel_pages: list[TiffPage]
    """The pages that this file has of the first three channels, in the first focal plane."""
    planes: int
    """Focal planes and time points."""
    pixel_size: PixelSize | None
    may_be_label: bool = False
    """Nothing shows whether it is tissue or a photograph. It is listed as a scene, but it is never read."""

    @property
    def size(self) -> tuple[int, int]:
        return self.base.imagewidth, self.base.imagelength


@dataclass(frozen=True)
class Scenes:
    images: list[ListedImage]
    """In the order of their numbers. It is empty if the file is not of a kind that has scenes."""
    left_out: list[str]
    """The size of each other image, with the reason. Names are not shown, because they may name a patient."""


def find_scenes(tiff: TiffFile, pages: list[TiffPage]) -> Scenes:
    """Scenes are numbered from the largest. Those that may be labels come last."""
    if tiff.is_ome:
        images = _ome_images(tiff, pages)
    elif tiff.is_philips or tiff.is_imagej or qptiff_field(pages[0], "ImageType"):
        images = []
    else:
        images = _plain_images(tiff, pages)
    if not images:
        return Scenes([], [])
    candidates = [image for image in images if not _is_named_as_photograph(image.name)]
    # A file may be named after such a word, and its images after the file.
    candidates = candidates or [image for image in images if _is_scan_despite_name(image)]
    if not candidates:
        raise SlideError("the file holds only a label, macro or overview image; export the scan of the tissue")
    finest = min((image.pixel_size.mpp for image in candidates if image.pixel_size), default=None)
    largest = max((image for image in candidates if not _is_overview(image, finest)), key=_area)
    scenes, left_out = list[ListedImage](), list[str]()
    for image in images:
        if not any(image is each for each in candidates):
            reason = "named as a label or overview"
        elif image is largest:
            reason = ""
        elif _is_overview(image, finest):
            reason = "as coarse as an overview"
        elif tiff.is_ome and scenes and _is_reduced_copy(image, scenes[-1], is_from_bioformats(tiff)):
            reason = "a reduced copy"
        elif not _is_like_scan(image) and largest.base.is_tiled and not image.base.is_tiled:
            reason = "stored like a label photograph"
        elif tiff_format(tiff) == "aperio":
            reason = "not part of the Aperio pyramid"
        else:
            reason = ""
        if reason:
            left_out.append(f"{image.size[0]} x {image.size[1]} px, {reason}")
        else:
            scenes.append(replace(image, may_be_label=_is_like_scan(largest) and not _is_like_scan(image)))
    return Scenes(sorted(scenes, key=lambda image: (image.may_be_label, -_area(image))), left_out)


def own_pages(pages: list[TiffPage], bases: list[TiffPage], base: TiffPage) -> list[TiffPage]:
    """`base` and its levels, in a plain TIFF with several scenes. A level follows the scene that it belongs to."""
    levels = []
    for position, page in enumerate(pages):
        owners = [each for each in bases if each.index < position and is_level_of(each, page)]
        if owners and page not in bases and max(owners, key=lambda each: each.index) is base:
            levels.append(page)
    # Two levels of one size mean that the file has another order, and that one of them shows another scene.
    return [base, *levels] if len({page.shape for page in levels}) == len(levels) else [base]


def _area(image: ListedImage) -> int:
    return image.size[0] * image.size[1]


def _own_name(name: str) -> str:
    """The name in lower case, without a leading file name, and with "LabelScan" as two words."""
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", _FILE_NAME.sub("", name)).lower()


def _is_named_as_photograph(name: str) -> bool:
    return bool(_CERTAIN_NAME.search(_own_name(name)) or _LIKELY_NAME.search(_own_name(name)))


def _is_scan_despite_name(image: ListedImage) -> bool:
    is_large = max(image.size) > _LONGEST_PHOTOGRAPH
    is_fine = image.pixel_size.mpp <= _FINEST_OVERVIEW_MPP if image.pixel_size else None
    if _CERTAIN_NAME.search(_own_name(image.name)):
        return bool(is_fine) and is_large
    return is_large if is_fine is None else is_fine


def _is_like_scan(image: ListedImage) -> bool:
    """An unnamed label or macro image is small, and has no pixel size and no pyramid."""
    return bool(image.pixel_size or image.base.subifds or max(image.size) > _LONGEST_PHOTOGRAPH)


def _is_overview(image: ListedImage, finest_mpp: float | None) -> bool:
    if not image.pixel_size or finest_mpp is None:
        return False
    return image.pixel_size.mpp > max(_FINEST_OVERVIEW_MPP, 2 * finest_mpp)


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
        return ListedImage(name if _is_named_as_photograph(name) else "", page, 1, [], [page], 1, size)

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
