"""Writes the smallest iSyntax file that fastslide opens. It has one tile, whose wavelet coefficients are all zero."""

import base64
import struct

_BLOCKS = [(colour, is_detail) for colour in range(3) for is_detail in (1, 0)]
_BLOCK_BYTES = 8


def write_isyntax(path, mpp=0.25):
    """Returns the path."""
    scale = _attribute("UFS_IMAGE_DIMENSION_SCALE_FACTOR", 0x2007, mpp) if mpp else ""
    general = _array("UFS_IMAGE_DIMENSIONS", 0x2003, "UFSImageDimension", _ranges(255, 2, scale))
    sides = _array("UFS_IMAGE_DIMENSION_RANGES", 0x200A, "UFSImageDimensionRange", _ranges(127, 0))
    template = sides + _attribute("UFS_IMAGE_BLOCK_COMPRESSION_METHOD", 0x200F, 16)
    table = b"".join(
        _item(_tag(0x200E, struct.pack("<5I", 2, 2, colour, 0, is_detail)) + _tag(0x2012, bytes(4)))
        for colour, is_detail in _BLOCKS
    )
    image = (
        _attribute("PIM_DP_IMAGE_TYPE", 0x1004, "WSI")
        + _array("UFS_IMAGE_GENERAL_HEADERS", 0x2000, "UFSImageGeneralHeader", [general])
        + _array("UFS_IMAGE_BLOCK_HEADER_TEMPLATES", 0x2009, "UFSImageBlockHeaderTemplate", [template])
        + _attribute("UFS_IMAGE_BLOCK_HEADER_TABLE", 0x2014, base64.b64encode(_sized(table)).decode())
    )
    images = _array("PIM_DP_SCANNED_IMAGES", 0x1003, "DPScannedImage", [image])
    xml = f'<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    header = xml.encode() + b"\r\n\x04"
    start = len(header) + 8 + 40 * len(_BLOCKS)
    places = b"".join(
        _item(_tag(0x2010, struct.pack("<Q", start + _BLOCK_BYTES * n)) + _tag(0x2011, struct.pack("<Q", _BLOCK_BYTES)))
        for n in range(len(_BLOCKS))
    )
    path.write_bytes(header + _tag(0x2015, places) + bytes(_BLOCK_BYTES * len(_BLOCKS)))
    return path


def cluster_table(clusters):
    """The XML attribute of newer files. Each cluster is its offset, and the offset and length of each of its blocks."""
    table = b""
    for start, blocks in clusters:
        lists = [struct.pack(f"<{len(blocks)}I", *column) for column in zip(*blocks, strict=True)]
        values = [bytes(12), bytes(4), struct.pack("<Q", start), bytes(8), *lists]
        table += _item(b"".join(_tag(0, value) for value in values))
    return _attribute("UFS_IMAGE_CLUSTER_HEADER_TABLE", 0x201F, base64.b64encode(_sized(table)).decode())


def _attribute(name, element, value, kind="IString"):
    return f'<Attribute Name="{name}" Group="0x301D" Element="0x{element:04X}" PMSVR="{kind}">{value}</Attribute>'


def _array(name, element, kind, contents):
    objects = "".join(f'<DataObject ObjectType="{kind}">{each}</DataObject>' for each in contents)
    return _attribute(name, element, f"\n<Array>{objects}</Array>", "IDataObjectArray")


def _ranges(last_pixel, last_colour, more=""):
    """The ranges of x, y, the colours, the levels and the wavelet bands."""
    lasts = (last_pixel, last_pixel, last_colour, 0, 3)
    return [_attribute("UFS_IMAGE_DIMENSION_RANGE", 0x200B, f"0 1 {last}") + more for last in lasts]


def _sized(content):
    return struct.pack("<I", len(content)) + content


def _tag(element, content):
    return struct.pack("<HH", 0x301D, element) + _sized(content)


def _item(content):
    return b"\xfe\xff\x00\xe0" + _sized(content)
