"""Reads outlines from QuPath's GeoJSON and from the XML of ASAP, ImageScope and HALO."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely import affinity

from ...core import limits
from ...core.errors import SlideError, one_line
from ...core.parsing import count_characters, scan_xml
from ...slides.reader import Bounds

ANNOTATION_EXTENSIONS = (".geojson", ".json", ".xml", ".annotations")

_DETECTIONS = {"detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject"}
_QUPATH_PROPERTIES = {"objectType", "object_type", "isLocked", "classification"}
# What the XML of a slide without any outline holds.
_TAGS_WITHOUT_GEOMETRY = {
    *("ASAP_Annotations", "AnnotationGroups", "Group", "Annotations", "Annotation", "Attributes", "Attribute"),
    *("Regions", "RegionAttributeHeaders", "AttributeHeader", "Plots", "Comments"),
}
# ImageScope numbers the types of its regions, and HALO names them.
_RECTANGLE_TYPES, _ELLIPSE_TYPES, _LINE_TYPES = ("1", "rectangle"), ("2", "ellipse"), ("ruler", "pin")
_EDGE_PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Area:
    shape: shapely.Geometry
    classes: tuple[str, ...]
    """Its class, followed by the parents of that class. This is empty if the area is unclassified."""


@dataclass
class Annotations:
    areas: list[Area] = field(default_factory=list)
    is_from_qupath: bool = False
    """QuPath counts from the corner of the scanned area, and the others from the slide's."""
    remarks: Counter[str] = field(default_factory=Counter)
    area_gained: float = 0.0
    """The area that repairs added, in square pixels."""

    def origin(self, frame: str, bounds: Bounds | None) -> tuple[int, int] | None:
        """The corner of the scanned area if the coordinates are counted from it, as the option `frame` decides."""
        from_bounds = frame == "bounds" or (frame == "auto" and self.is_from_qupath)
        return (bounds[0], bounds[1]) if from_bounds and bounds else None

    def valid(self, shape: shapely.Geometry | None) -> shapely.Geometry | None:
        """A valid area, or None for a point or a line."""
        if shape is not None and shape.is_empty:
            return None
        if shape is not None and not np.isfinite(shapely.get_coordinates(shape)).all():
            raise ValueError("a coordinate is not a number")
        if shape is not None and shapely.get_dimensions(shape) == 2 and not shape.is_valid:
            repaired = shapely.make_valid(_repairable(shape), method="structure", keep_collapsed=False)
            self.remarks["self-crossing polygons repaired"] += not repaired.is_empty
            self.area_gained += repaired.area - shape.area
            shape = repaired
        if shape is None or not shape.area:
            self.remarks["points or lines ignored"] += 1
            return None
        return shape

    def add(self, shape: shapely.Geometry | None, *classes: str | None) -> None:
        if (area := self.valid(shape)) is not None:
            self.areas.append(
                Area(area, tuple(dict.fromkeys(name.strip() for name in classes if name and name.strip())))
            )


def read_annotations(path: Path) -> Annotations:
    annotations = Annotations()
    try:
        is_xml = path.suffix.lower() in (".xml", ".annotations")
        limits.ANNOTATION_BYTES.check(path.stat().st_size, path)
        # Each vertex opens a bracket, as does whatever else the parser makes an object of.
        limits.ANNOTATION_VERTICES.check(count_characters(path, "<" if is_xml else "[{").total(), path)
        if is_xml:
            is_blank = _read_xml(_parse_xml(path.read_bytes().lstrip()), annotations)
        else:
            _read_geojson(json.loads(path.read_bytes()), annotations)
            is_blank = not +annotations.remarks
    except SlideError:
        raise
    except KeyError as error:
        raise SlideError(f"an object in {path} has no {error}; export the annotations again") from error
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        SyntaxError,
        RecursionError,
        shapely.errors.ShapelyError,
    ) as error:
        raise SlideError(f"cannot read {path} ({one_line(error)}); export the annotations again") from error
    if not annotations.areas and not is_blank:
        raise SlideError(
            f"{path} has no polygon, only points, lines, negative regions or shapes of an unknown kind; "
            "outline areas, and export them as GeoJSON or as the XML of ASAP, ImageScope or HALO"
        )
    return annotations


def _read_xml(root: ElementTree.Element, annotations: Annotations) -> bool:
    """Returns whether nothing at all was drawn."""
    if root.tag == "ASAP_Annotations":
        _read_asap(root, annotations)
    elif root.tag == "Annotations":
        _read_layers(root, annotations)
    else:
        raise ValueError(f"<{root.tag}> is not the XML of ASAP, ImageScope or HALO")
    return not +annotations.remarks and all(element.tag in _TAGS_WITHOUT_GEOMETRY for element in root.iter())


def _parse_xml(text: bytes) -> ElementTree.Element:
    scan_xml(io.BytesIO(text))
    return ElementTree.fromstring(text)


def _repairable(shape: shapely.Geometry) -> shapely.Geometry:
    """A repair makes a vertex of each crossing, and their number can grow as the square of the edges'."""
    if shapely.get_num_coordinates(shape) ** 2 <= 2 * limits.ANNOTATION_CROSSINGS.most:
        return shape
    points, ring_of = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(shape)), return_index=True)
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[ring_of[:-1] == ring_of[1:]])
    tree, crossed, step = shapely.STRtree(edges), 0, max(1, _EDGE_PAIRS_AT_ONCE // max(1, len(edges)))
    for start in range(0, len(edges), step):
        crossed += tree.query(edges[start : start + step], "crosses").shape[1]
        limits.ANNOTATION_CROSSINGS.check(crossed // 2, "an outline")
    return shape


def _read_geojson(document: Any, annotations: Annotations) -> None:
    drawn, detected = list[Any](), list[Any]()
    for feature in _features(document):
        properties = feature.get("properties") or {}
        kinds = {str(each) for each in (feature.get("id"), properties.get("objectType"), properties.get("object_type"))}
        annotations.is_from_qupath |= not _QUPATH_PROPERTIES.isdisjoint(properties)
        (drawn if _DETECTIONS.isdisjoint(kinds) else detected).append(
            (feature["geometry"], _qupath_classes(properties))
        )
    for geometry, classes in drawn:
        annotations.add(_geojson_shape(geometry), *classes)
    # Cells exported along with the regions would scatter tiles all over the slide.
    if annotations.areas:
        annotations.remarks["detections ignored"] += len(detected)
    else:
        for geometry, classes in detected:
            annotations.add(_geojson_shape(geometry), *classes)


def _features(node: Any) -> Iterator[Any]:
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for child in node if isinstance(node, list) else node["features"]:
            yield from _features(child)
    else:
        yield node if node["type"] == "Feature" else {"geometry": node}


def _qupath_classes(properties: dict[str, Any]) -> list[str]:
    """A derived class such as "Tumor: Positive" also counts as its parent, "Tumor"."""
    stated = properties.get("classification") or ""
    if isinstance(stated, dict):
        stated = stated.get("name") or stated.get("names") or ""
    names = [name.strip() for name in (stated if isinstance(stated, list) else str(stated).split(":"))]
    limits.CLASS_DEPTH.check(len(names), "an outline")
    return [": ".join(names[:count]) for count in range(len(names), 0, -1)]


def _geojson_shape(geometry: Any) -> shapely.Geometry | None:
    kind = geometry["type"] if geometry else "Point"
    if kind == "GeometryCollection":
        parts = filter(None, map(_geojson_shape, geometry["geometries"]))
        return shapely.union_all([shapely.make_valid(_repairable(part)) for part in parts]) or None
    if kind in ("Point", "MultiPoint", "LineString", "MultiLineString"):
        return None
    if kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"{kind!r} is not a GeoJSON geometry")
    polygons = [
        _polygon(*rings)
        for rings in ([geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"])
        if rings
    ]
    found = [polygon for polygon in polygons if polygon is not None]
    if polygons and not found:
        return None
    return found[0] if len(found) == 1 else shapely.MultiPolygon(found)


def _polygon(outline: Any, *holes: Any) -> shapely.Polygon | None:
    if len(outline) < 3:
        return None
    shell, *inner = (shapely.linearrings(np.array(ring, float)[:, :2]) for ring in (outline, *holes) if len(ring) >= 3)
    return shapely.polygons(shell, inner or None)


def _points(vertices: list[ElementTree.Element]) -> list[list[float]]:
    # These programs write the decimal comma of the computer that they run on.
    return [[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices]


def _read_asap(root: ElementTree.Element, annotations: Annotations) -> None:
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iter("Group")}
    # CAMELYON16 numbers its groups: _0 and _1 are tumour, and _2 is normal tissue to cut out of it.
    if {element.get("PartOfGroup") for element in root.iter("Annotation")} <= {"_0", "_1", "_2"}:
        parents["_2"] = "Exclusion"
    for element in root.iter("Annotation"):
        groups, group = list[str](), element.get("PartOfGroup")
        while group and group != "None" and group not in groups:
            groups.append(group)
            limits.CLASS_DEPTH.check(len(groups), "an outline")
            group = parents.get(group)
        is_area = element.get("Type", "Polygon").lower() in ("polygon", "spline", "rectangle")
        vertices = sorted(element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        annotations.add(_polygon(_points(vertices)) if is_area else None, *groups)


def _read_layers(root: ElementTree.Element, annotations: Annotations) -> None:
    """ImageScope and HALO. A region's class is its text or its layer's name. Negative regions cut holes in a layer."""
    for layer in root.iter("Annotation"):
        attributes = [(each.get("Name"), each.get("Value")) for each in layer.iterfind("Attributes/Attribute")]
        names = [layer.get("Name"), *(value or (name if name != "Description" else None) for name, value in attributes)]
        regions = [(each, shape) for each in layer.iter("Region") if (shape := annotations.valid(_region(each)))]
        holes = shapely.STRtree([shape for region, shape in regions if _is_set(region, "NegativeROA")])
        for region, shape in regions:
            if not _is_set(region, "NegativeROA"):
                # A region drawn inside a hole is an island.
                cutting = [hole for hole in holes.geometries[holes.query(shape)] if not hole.covers(shape)]
                annotations.add(
                    shape.difference(shapely.union_all(cutting)) if cutting else shape, region.get("Text"), *names
                )


def _is_set(element: ElementTree.Element, flag: str) -> bool:
    return element.get(flag, "").strip().lower() in ("1", "true")


def _region(region: ElementTree.Element) -> shapely.Geometry | None:
    kind = region.get("Type", "").strip().lower()
    # HALO gives end caps to an outline that was left open.
    if kind in _LINE_TYPES or _is_set(region, "HasEndcaps"):
        return None
    points = _points([*region.iter("Vertex"), *region.iter("V")])
    if len(points) != 2 or kind not in _RECTANGLE_TYPES + _ELLIPSE_TYPES:
        return _polygon(points)
    (left, top), (right, bottom) = points
    if kind in _RECTANGLE_TYPES:
        return shapely.box(left, top, right, bottom)
    circle = shapely.Point((left + right) / 2, (top + bottom) / 2).buffer(1, quad_segs=32)
    return affinity.scale(circle, abs(right - left) / 2, abs(bottom - top) / 2)
