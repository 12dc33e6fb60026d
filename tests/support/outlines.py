"""QuPath's GeoJSON."""

import json


def ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def feature(*rings, name=None, kind="Polygon", **properties):
    properties = {"objectType": "annotation"} | ({"classification": {"name": name}} if name else {}) | properties
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": list(rings)}, "properties": properties}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        content
        if isinstance(content, bytes)
        else (content if isinstance(content, str) else json.dumps(content)).encode()
    )
    return path.parent
