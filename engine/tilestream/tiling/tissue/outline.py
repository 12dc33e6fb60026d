"""A tissue mask as GeoJSON that QuPath opens."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from ...core.arrays import Pixels
from ...slides.reader import Bounds
from .detection import Tissue

_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue", "color": [0, 150, 0]}}


@dataclass(frozen=True)
class TissueOutline:
    """Packed, as many slides may wait."""

    bits: Pixels
    width: int
    downsample: float
    bounds: Bounds | None

    @classmethod
    def of(cls, tissue: Tissue, bounds: Bounds | None) -> "TissueOutline":
        return cls(np.packbits(tissue.mask, axis=1), tissue.mask.shape[1], tissue.overview.downsample, bounds)

    def geojson(self) -> bytes:
        """Valid polygons with their holes, in level-0 pixels from the corner of the scanned area, as QuPath counts."""
        # A contour runs through pixel centres. On the grid of pixel corners it runs along their edges.
        mask = np.pad(np.unpackbits(self.bits, axis=1, count=self.width), ((0, 1), (0, 1)))
        corners = cv2.dilate(mask, np.ones((2, 2), np.uint8))
        contours, hierarchy = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings: dict[int, list[shapely.LinearRing]] = {}
        for number, contour in enumerate(contours):
            parent = int(hierarchy[0, number, 3])
            points = np.rint(contour[:, 0] * self.downsample) - (self.bounds or (0, 0))[:2]
            rings.setdefault(number if parent < 0 else parent, []).append(shapely.linearrings(points))
        shapes = [shapely.polygons(outline, holes or None) for outline, *holes in rings.values()]
        features = [
            {"type": "Feature", "geometry": json.loads(shapely.to_geojson(shape)), "properties": _PROPERTIES}
            for shape in shapely.make_valid(np.array(shapes, object), method="structure", keep_collapsed=False)
        ]
        return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")).encode()
