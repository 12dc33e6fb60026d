"""Writes tiles and polygons as GeoJSON for QuPath, and many rows of numbers as text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....core.arrays import Indices, Pixels
from .scales import Classes

_ROWS_AT_ONCE = 20_000
_TILE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{"objectType":"tile","color":[%d,%d,%d],"measurements":{'
)
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


def tiles_as_geojson(
    coords: Indices, side: float, colours: Pixels, measurements: Mapping[str, NDArray[np.floating]]
) -> Iterator[str]:
    template = _TILE + ",".join(json.dumps(name).replace("%", "%%") + ":%.7g" for name in measurements) + "}}}"
    corners = (coords[:, None] + _CORNERS * round(side)).reshape(-1, 10)
    return _collection(format_rows(template, ",\n", (corners, colours, *measurements.values())))


def polygons_as_geojson(polygons: NDArray[Any], numbers: NDArray[np.integer], classes: Classes) -> Iterator[str]:
    import shapely

    properties = [
        json.dumps({"objectType": "annotation", "classification": {"name": name, "color": colour}})
        for name, colour in zip(classes.names, classes.colours.tolist(), strict=True)
    ]
    features = [
        f'{{"type":"Feature","geometry":{geometry},"properties":{properties[number]}}}'
        for geometry, number in zip(shapely.to_geojson(polygons), numbers.tolist(), strict=True)
    ]
    return _collection([",\n".join(features)])


def format_rows(template: str, separator: str, columns: Sequence[NDArray[np.number]]) -> Iterator[str]:
    """Formats many rows with one `%`, which is several times as fast as encoding an object for each row."""
    for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
        cells = np.column_stack([each[start : start + _ROWS_AT_ONCE].astype(object) for each in columns])
        if start:
            yield separator
        yield separator.join([template] * len(cells)) % tuple(cells.ravel())


def _collection(features: Iterable[str]) -> Iterator[str]:
    yield '{"type":"FeatureCollection","features":[\n'
    yield from features
    yield "\n]}\n"
