"""Chooses the pages that hold a scene at full resolution: one page, or one each for red, green and blue."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from ....core.arrays import Indices, Pixels
from ....core.errors import SlideError
from ...reader import PixelSize
from ..scenes import check_scene_number
from ..unsupported import CONVERT
from .metadata import Channel, pixel_sizes, qptiff_field, stated_axes
from .pyramid import base_directory, check_samples, same_size_pages
from .scenes import find_scenes, own_pages

_REMEDY = "only brightfield images are read, so export it as 8-bit RGB, for example with QuPath or Fiji"
_PRIMARIES = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
_PRIMARY_NAMES = [re.compile(rf"(?<![a-z]){name[0]}({name[1:]})?(?![a-z])") for name in ("red", "green", "blue")]
# Names that a writer gives when it knows nothing about a channel, or knows that it is transmitted light.
_NEUTRAL_NAME = re.compile(r"^(c|ch|channel)?[\W\d_]*$|^c:\d|bright|transm|rgb|\b(bf|tl|h&?e)\b")
_DYE_NAME = re.compile(r"dapi|hoechst|fitc|tritc|texas|alexa|opal|[gr]fp|\bcy ?\d|\baf ?\d")
# Even densely stained tissue is brighter than this, and the background of fluorescence is far darker.
_DARKEST_MEDIAN = 90
_SAMPLES = 12


def unsupported_channels(count: int, detail: str = "") -> SlideError:
    return SlideError(f"images of {count} separate channels{detail} are not supported; {_REMEDY}")


def rgb_order(channels: Sequence[Channel]) -> list[int]:
    """The positions of red, green and blue among three channels. Raises if the metadata says that they are not."""
    names = [channel.name.strip().lower() for channel in channels]
    listed = f" ({', '.join(' '.join(channel.name.split())[:30] for channel in channels)})" if all(names) else ""
    if any(channel.is_fluorescence for channel in channels) or any(map(_DYE_NAME.search, names)):
        raise unsupported_channels(3, f" of fluorescence{listed}")
    if by_name := _positions_by_name(names):
        return by_name
    colours = [channel.colour for channel in channels]
    if len(set(names)) == 1 or all(map(_NEUTRAL_NAME.search, names)):
        if set(colours) == set(_PRIMARIES):
            return [colours.index(primary) for primary in _PRIMARIES]
        if len(set(colours)) == 1:
            return [0, 1, 2]
    raise unsupported_channels(3, f" other than red, green and blue{listed}")


def _positions_by_name(names: Sequence[str]) -> list[int]:
    """The positions of the names that mean red, green and blue. It is empty unless there is one of each."""
    found = [at for pattern in _PRIMARY_NAMES for at, name in enumerate(names) if pattern.search(name.lower())]
    return found if sorted(found) == [0, 1, 2] else []


def evenly_sampled(parts: Indices) -> Indices:
    """Choose a few of an image's tiles or strips, from all over it."""
    return parts[np.unique(np.linspace(0, len(parts) - 1, min(len(parts), _SAMPLES)).astype(np.int64))]


def require_brightfield(samples: Iterable[Pixels]) -> None:
    """Check parts of the image, because viewers also label fluorescence channels as red, green and blue."""
    # Some scanners fill what they did not scan with zeros, which tells nothing.
    brightness = [sample[::4, ::4].mean(axis=2).ravel() for sample in samples]
    scanned = [part for part in brightness if part.any()] or brightness
    if scanned and np.median(np.concatenate(scanned)) < _DARKEST_MEDIAN:
        raise unsupported_channels(3, " with a dark background, as in fluorescence,")


@dataclass(frozen=True)
class TiffImage:
    pages: list[TiffPage]
    level_candidates: list[TiffPage]
    """The top-level pages among which its levels are looked for."""
    pixel_sizes: list[PixelSize]
    is_channels: bool
    """Whether its colours are stored as three channels. The pixels must then show that it is brightfield."""
    scene_count: int
    notes: list[str]


@dataclass
class _Stack:
    """What a file's metadata says about the pages of one image."""

    pages: list[TiffPage]
    """Those of the first focal plane, in the order of the channels."""
    channel_count: int = 1
    channels: list[Channel] = field(default_factory=list)
    planes: int = 1


def choose_image(tiff: TiffFile, pages: list[TiffPage], scene: int) -> TiffImage:
    scenes = find_scenes(tiff, pages)
    count, stated_sizes = max(1, len(scenes.images)), []
    check_scene_number(scene, count)
    image, notes = scenes.choose(scene) if scenes.images else (None, [])
    base = image.base if image else base_directory(pages)
    if image and tiff.is_ome:
        stated_sizes = [image.pixel_size] if image.pixel_size else []
        stack = _Stack(image.channel_pages, image.channel_count, image.channels, image.planes)
    else:
        bases = [each.base for each in scenes.images]
        stack = _stack(tiff, [page for page in same_size_pages(pages, base) if page is base or page not in bases])
        if count > 1 and len(stack.pages) == 1:
            pages = own_pages(pages, bases, base)
    if stack.planes == 3 and stack.channel_count == base.samplesperpixel == 1:
        raise _ambiguous_pages(3)
    if stack.planes > 1:
        notes.append(f"reading the first of {stack.planes} planes")

    is_channels = stack.channel_count > base.samplesperpixel or _has_channels_as_samples(base)
    chosen = _rgb_pages(base, stack) if is_channels else [base]
    for page in chosen:
        check_samples(tiff, page)
    return TiffImage(chosen, pages, stated_sizes + pixel_sizes(tiff, base), is_channels, count, notes)


def _has_channels_as_samples(page: TiffPage) -> bool:
    """Grey with a second sample is taken for grey with alpha, unless the file says that it is something else."""
    if page.photometric != PHOTOMETRIC.MINISBLACK:
        return page.samplesperpixel > 4
    return page.samplesperpixel > 2 or EXTRASAMPLE.UNSPECIFIED in page.extrasamples


def _rgb_pages(base: TiffPage, stack: _Stack) -> list[TiffPage]:
    count = max(stack.channel_count, base.samplesperpixel)
    if base.bitspersample != 8:
        raise unsupported_channels(count, f" of {base.bitspersample}-bit samples")
    if count != 3 or base.samplesperpixel not in (1, 3) or base.photometric == PHOTOMETRIC.MINISWHITE:
        raise unsupported_channels(count)
    order = rgb_order(stack.channels if len(stack.channels) == 3 else [Channel()] * 3)
    if base.samplesperpixel == 3:
        if order != [0, 1, 2]:
            raise unsupported_channels(3, " in one page and not in the order red, green, blue")
        return [base]
    if len(stack.pages) < 3:
        raise SlideError(f"3 channels are not supported unless each has a page in this file; {CONVERT}")
    if len({(page.shape, page.chunks, page.compression) for page in stack.pages[:3]}) > 1:
        raise unsupported_channels(3, " that differ in size or compression")
    return [stack.pages[position] for position in order]


def _stack(tiff: TiffFile, pages: list[TiffPage]) -> _Stack:
    """Describe the equally large pages of a TIFF that has no OME metadata."""
    if tiff.is_philips:
        return _Stack(pages)
    if tiff.is_imagej:
        return _imagej_stack(tiff, pages)
    if len(pages) == 1 or pages[0].samplesperpixel > 1:
        return _Stack(pages, planes=len(pages))
    if qptiff_field(pages[0], "ImageType"):
        return _Stack(pages, len(pages), [_qptiff_channel(page) for page in pages])
    axes = stated_axes(pages[0])
    if axes == "CYX":
        return _Stack(pages, len(pages))
    if axes in ("ZYX", "TYX"):
        return _Stack(pages, planes=len(pages))
    raise _ambiguous_pages(len(pages))


def _ambiguous_pages(count: int) -> SlideError:
    return SlideError(f"{count} grey pages that may be separate channels or focal planes are not supported; {_REMEDY}")


def _imagej_stack(tiff: TiffFile, pages: list[TiffPage]) -> _Stack:
    """ImageJ stores all the channels of one plane before the next plane."""
    metadata = tiff.imagej_metadata or {}
    count, is_grey = int(metadata.get("channels", 1)), pages[0].samplesperpixel == 1
    labels, tables = metadata.get("Labels"), metadata.get("LUTs")
    names = labels[:3] if isinstance(labels, list) and len(labels) >= 3 else [""] * 3
    # Over 4 GB, ImageJ writes a directory for the first image only.
    images = max(len(pages), int(metadata.get("images", 1)))
    if is_grey and count == 1 and images > 1:
        # ImageJ calls the pages of any plain stack slices, so only their labels can tell what they are.
        if images != 3 or not _positions_by_name(names):
            raise _ambiguous_pages(images)
        count = 3
    stack = _Stack(pages, count, planes=max(1, images // count) if is_grey else images)
    if count == 3:
        has_tables = isinstance(tables, list) and len(tables) == 3
        colours = [tuple(np.asarray(table)[:, -1].tolist()) for table in tables or ()] if has_tables else [None] * 3
        stack.channels = [Channel(name, colour) for name, colour in zip(names, colours, strict=True)]
    return stack


def _qptiff_channel(page: TiffPage) -> Channel:
    colour = tuple(map(int, re.findall(r"\d+", qptiff_field(page, "Color"))))
    return Channel(qptiff_field(page, "Name"), colour or None)
