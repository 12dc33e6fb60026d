"""Writes OME-Zarr stores with zarr, in the layouts of the common writers."""

import json

import numpy as np
import zarr

_TYPES = {"t": "time", "c": "channel"}


def arranged(pixels, axes):
    """[height, width, channels] as an array with these axes."""
    own = "yxc"[: pixels.ndim]
    added = [axis for axis in axes if axis not in own]
    return np.expand_dims(pixels, list(range(len(added)))).transpose([[*added, *own].index(axis) for axis in axes])


def write_zarr(
    path, pixels, version=2, axes="cyx", factors=(1, 4), mpp=0.5, unit="micrometer", name="", extra=(), **options
):
    """`chunks` and `shards` give the sides by axis. The other options go to `zarr.create_array`. Returns the path."""
    group, datasets = zarr.open_group(path, mode="w", zarr_format=version), []
    sides = {"chunks": {"y": 256, "x": 256} | options.pop("chunks", {}), "shards": options.pop("shards", None)}
    options |= {key: tuple(own.get(axis, 1) for axis in axes) for key, own in sides.items() if own}
    for number, factor in enumerate(factors):
        level = arranged(pixels[::factor, ::factor], axes)
        group.create_array(str(number), shape=level.shape, dtype=level.dtype, **options)[...] = level
        scale = [(mpp or 1) * factor if axis in "yx" else 1 for axis in axes]
        datasets.append({"path": str(number), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    described = [
        {"name": axis, "type": _TYPES.get(axis, "space")} | ({"unit": unit} if mpp and axis in "yx" else {})
        for axis in axes
    ]
    multiscale = {"name": name, "axes": described, "datasets": datasets} | ({"version": "0.4"} if version == 2 else {})
    _describe(group, {"multiscales": [multiscale], **dict(extra)})
    return path


def write_series(path, images, version=2, has_xml=True):
    """The layout of bioformats2raw. Each image is a name, its pixels and its pixel size. Only the XML has names."""
    _describe(root := zarr.open_group(path, mode="w", zarr_format=version), {"bioformats2raw.layout": 3})
    options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}} if version == 2 else {}
    for number, (_, pixels, mpp) in enumerate(images):
        write_zarr(path / str(number), pixels, version, "tczyx", mpp=mpp, **options)
    if has_xml:
        _describe(root.create_group("OME"), {"series": [str(number) for number in range(len(images))]})
        listed = "".join(f'<Image Name="{name}"><Pixels/></Image>' for name, _, _ in images)
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{listed}</OME>'
        (path / "OME" / "METADATA.ome.xml").write_text(xml)
    return path


def omero(*channels):
    """Each channel is a label and a colour."""
    return {"omero": {"channels": [{"label": label, "color": colour} for label, colour in channels]}}


def edit_multiscale(path, change):
    attributes = json.loads((path / ".zattrs").read_text())
    change(attributes["multiscales"][0])
    (path / ".zattrs").write_text(json.dumps(attributes))
    return path


def _describe(group, attributes):
    group.attrs.update(attributes if group.metadata.zarr_format == 2 else {"ome": {"version": "0.5"} | attributes})
