"""The images of an OME-Zarr store, from their NGFF metadata."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from ....core import limits
from ....core.errors import SlideError, one_line
from ....storage.urls import Location
from ...reader import Level, PixelSize
from ..scenes import Image, Scenes, is_named_as_photograph, sort_into_scenes
from ..tiff.image import rgb_order, unsupported_channels
from ..tiff.metadata import MICRONS_PER_UNIT, Channel, parse_xml
from ..tiff.scenes import ome_channel, ome_pixel_size
from .array import Chunk, ChunkedArray, unsupported
from .store import ARRAY_FILES, GROUP_FILES, attributes, read_files, read_root

_VERSIONS = (None, "0.4", "0.5")
_MICRONS = MICRONS_PER_UNIT | {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}
_OME_XML = "OME/METADATA.ome.xml"
_SCALE_TOLERANCE = 0.05


@contextmanager
def metadata_errors() -> Iterator[None]:
    try:
        yield
    except SlideError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise SlideError(f"the OME-Zarr metadata is damaged ({cause}); copy or convert the slide again") from error


class Axes(NamedTuple):
    """The positions of the axes. Any other axis, such as z or t, is read at its first position."""

    x: int
    y: int
    channel: int | None


@dataclass(frozen=True)
class Dataset:
    """One level as the metadata states it. `scale` and `translation` are for x and y."""

    path: str
    document: bytes | None
    scale: NDArray[np.float64]
    translation: NDArray[np.float64]


@dataclass(frozen=True, eq=False, kw_only=True)
class ZarrImage(Image):
    store: Location
    version: int
    axes: Axes
    datasets: list[Dataset]
    channels: list[Channel]

    def array(self, dataset: Dataset) -> ChunkedArray:
        if dataset.document is None:
            raise _lacks(f"the array {dataset.path}")
        return ChunkedArray(self.store, dataset.path, self.version, dataset.document)

    def channel_count(self, array: ChunkedArray) -> int:
        return 1 if self.axes.channel is None else array.shape[self.axes.channel]

    def plane_count(self, array: ChunkedArray) -> int:
        return math.prod(side for axis, side in enumerate(array.shape) if axis not in self.axes)

    def channel_order(self, array: ChunkedArray) -> list[int]:
        """The positions of red, green and blue, or the one position of grey."""
        if (channels := self.channel_count(array)) not in (1, 3):
            raise unsupported_channels(channels)
        if channels == 1 and self.plane_count(array) == 3:
            raise unsupported("with 3 grey planes, which may be colours or focal planes,")
        return [0] if channels == 1 else rgb_order(self.channels if len(self.channels) == 3 else [Channel()] * 3)

    def chunk_at(self, array: ChunkedArray, column: int, row: int, channel: int) -> Chunk:
        chunk = [0] * len(array.shape)
        chunk[self.axes.x], chunk[self.axes.y] = column, row
        if self.axes.channel is not None:
            chunk[self.axes.channel] = channel // array.chunk_shape[self.axes.channel]
        return tuple(chunk)

    def level(self, array: ChunkedArray, downsample: float = 1.0) -> Level:
        x, y, _ = self.axes
        return Level(array.shape[x], array.shape[y], downsample, array.chunk_shape[x], array.chunk_shape[y])

    def pyramid(self) -> list[tuple[ChunkedArray, Level]]:
        """The levels that show the same area and channels as the first, each coarser than the one before."""
        base = self.array(self.datasets[0])
        found = [(base, self.level(base))]
        for dataset in self.datasets[1:]:
            array = self.array(dataset)
            downsample = self._downsample(dataset, self.level(array))
            if downsample > found[-1][1].downsample and self.channel_count(array) == self.channel_count(base):
                found.append((array, self.level(array, downsample)))
        return found

    def _downsample(self, dataset: Dataset, level: Level) -> float:
        """It is 0 if the level is shifted, cropped or stretched."""
        base, full, size = self.datasets[0], np.array(self.size), np.array([level.width, level.height])
        # Writers move a level by up to half a pixel, because a translation gives the centre of the first pixel.
        if (abs(dataset.translation - base.translation) > dataset.scale).any():
            return 0
        stated = float((dataset.scale / base.scale).mean()) if base.scale.all() else 0
        if stated and (abs(full / stated - size) <= np.maximum(1, _SCALE_TOLERANCE * size)).all():
            return stated
        # bioformats2raw has stated factors of 2 for pyramids that it copied, whatever their true factors were.
        ratio = float(full.max() / size.max())
        return next((each for each in (max(1.0, round(ratio, 0)), ratio) if (abs(full / each - size) <= 1).all()), 0)


def find_scenes(store: Location) -> Scenes[ZarrImage]:
    return sort_into_scenes(read_images(store))


def read_images(store: Location) -> list[ZarrImage]:
    """Read all the metadata. Each step reads its files together, so a URL takes at most four round trips."""
    version, root = read_root(store)
    if "plate" in root or "well" in root:
        raise SlideError("an OME-Zarr plate or well is not supported; export each image as a slide of its own")
    if "multiscales" in root:
        groups, described = {"": root}, list[Element]()
    elif "bioformats2raw.layout" in root:
        groups, described = _read_series(store, version)
    else:
        raise SlideError("this Zarr store is not OME-Zarr, as it has no multiscales metadata; give a slide")
    paths = {
        prefix: [prefix + _checked_path(dataset["path"]) for dataset in _multiscale(group)["datasets"]]
        for prefix, group in groups.items()
    }
    every_path = [path for own in paths.values() for path in own]
    found = read_files(store, [f"{path}/{ARRAY_FILES[version]}" for path in every_path])
    documents = dict(zip(every_path, found, strict=True))
    elements = described if len(described) == len(groups) else [Element("Image")] * len(groups)
    return [
        _image(store, version, group, [(path, documents[path]) for path in paths[prefix]], element)
        for (prefix, group), element in zip(groups.items(), elements, strict=True)
    ]


def _read_series(store: Location, version: int) -> tuple[dict[str, dict[str, Any]], list[Element]]:
    """The groups that bioformats2raw writes for the images of a file, by their prefixes, and their OME-XML."""
    listing, xml = read_files(store, [f"OME/{GROUP_FILES[version]}", _OME_XML])
    described = parse_xml(xml.decode()).findall("{*}Image") if xml else []
    stated = attributes(listing, version).get("series") if listing else None
    names = list(map(_checked_path, stated or map(str, range(len(described)))))
    limits.ZARR_IMAGES.check(len(names), "the store")
    documents = read_files(store, [f"{name}/{GROUP_FILES[version]}" for name in names])
    if not names:
        for number in count():
            limits.ZARR_IMAGES.check(number, "the store")
            if (document := read_files(store, [f"{number}/{GROUP_FILES[version]}"])[0]) is None and number:
                break
            names.append(str(number))
            documents.append(document)
    groups = {}
    for name, document in zip(names, documents, strict=True):
        if document is None:
            raise _lacks(f"the image {name}")
        groups[f"{name}/"] = attributes(document, version)
    return groups, described


def _multiscale(group: dict[str, Any]) -> dict[str, Any]:
    first, *others = group["multiscales"]
    if (version := group.get("version", first.get("version"))) not in _VERSIONS:
        raise SlideError(f"OME-Zarr {str(version)[:20]} is not supported; convert it to version 0.4 or 0.5")
    if "image-label" in group:
        raise SlideError("this OME-Zarr image is a segmentation; give the image that it belongs to")
    if any(other["datasets"][0]["path"] != first["datasets"][0]["path"] for other in others):
        raise unsupported("with several multiscale images in one group")
    limits.LEVELS.check(len(first["datasets"]), "the slide")
    return first


def _image(
    store: Location, version: int, group: dict[str, Any], arrays: list[tuple[str, bytes | None]], element: Element
) -> ZarrImage:
    multiscale, (base_path, base_document) = _multiscale(group), arrays[0]
    if base_document is None:
        raise _lacks(f"the array {base_path}")
    shape = json.loads(base_document)["shape"]
    axes = _axes(multiscale["axes"], shape)
    datasets = [
        Dataset(path, document, *_transform([stated, multiscale], axes, len(shape)))
        for stated, (path, document) in zip(multiscale["datasets"], arrays, strict=True)
    ]
    units = [_MICRONS.get(multiscale["axes"][axis].get("unit"), 0) for axis in (axes.x, axes.y)]
    x, y = (datasets[0].scale * units).tolist()
    pixels = element.find("{*}Pixels")
    in_xml = None if pixels is None else ome_pixel_size(pixels)
    channels = [ome_channel(each) for each in element.iterfind("{*}Pixels/{*}Channel")]
    shown = list(map(_omero_channel, (group.get("omero") or {}).get("channels", ())))
    names = [str(multiscale.get("name") or ""), element.get("Name", "")]
    return ZarrImage(
        name=next(filter(is_named_as_photograph, names), names[0] or names[1]),
        size=(int(shape[axes.x]), int(shape[axes.y])),
        pixel_size=PixelSize(x, y, "OME-Zarr metadata") if x and y else in_xml,
        store=store,
        version=version,
        axes=axes,
        datasets=datasets,
        channels=channels if any(each.is_fluorescence for each in channels) else shown or channels,
    )


def _axes(stated: list[dict[str, Any]], shape: list[int]) -> Axes:
    names = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in stated]
    if len(names) != len(shape):
        raise ValueError(f"it names {len(names)} axes for an array of {len(shape)}")
    has_unknown = any(name not in "tczyx" and side > 1 for name, side in zip(names, shape, strict=True))
    if has_unknown or len(set(names)) < len(names) or not {"x", "y"} <= set(names):
        raise unsupported(f"with the axes {', '.join(names)[:60]}")
    return Axes(names.index("x"), names.index("y"), names.index("c") if "c" in names else None)


def _transform(
    owners: list[dict[str, Any]], axes: Axes, dimensions: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Combine the transformations of a level and of its image into one scale and one translation."""
    scale, translation = np.ones(2), np.zeros(2)
    for step in (step for owner in owners for step in owner.get("coordinateTransformations") or ()):
        if (kind := step["type"]) == "identity":
            continue
        if kind not in ("scale", "translation") or kind not in step:
            raise unsupported(f"with this kind of {str(kind)[:20]} transformation")
        values = np.array(step[kind], np.float64).reshape(dimensions)[[axes.x, axes.y]]
        scale, translation = (
            (scale * values, translation * values) if kind == "scale" else (scale, translation + values)
        )
    if not (scale >= 0).all():
        raise unsupported("with a negative scale, which mirrors the image,")
    return scale, translation


def _omero_channel(stated: dict[str, Any]) -> Channel:
    colour = tuple(bytes.fromhex((stated.get("color") or "").removeprefix("#"))[:3])
    return Channel(str(stated.get("label") or ""), colour or None)


def _checked_path(path: str) -> str:
    if not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("a path does not lie within the store")
    return path


def _lacks(what: str) -> SlideError:
    return SlideError(f"the OME-Zarr store is incomplete, as {what} is missing; download or copy it again")
