"""Slides with the directories of a large scan, and holes in the file where its pixels would be. They only open."""

import struct

import numpy as np

from tests.support.files import jpeg
from tests.support.ndpi import intervals_of
from tilestream.demo.ndpi import NdpiWriter, image_tags
from tilestream.slides.formats.ndpi.directories import Tag

_BYTES_A_PIXEL = 0.12
_BLANK = np.full((256, 256, 3), 200, np.uint8)


def aperio_images(side):
    """As in TCGA: level 0, a thumbnail, the other levels, a label and a macro image."""
    levels = [(side // factor, "Aperio Image Library|MPP = 0.25", None) for factor in (1, 4, 16, 32)]
    photographs = [(600, "Aperio\nlabel 600x600", 500_000), (1280, "Aperio\nmacro 1280x1280", 100_000)]
    return [levels[0], (1024, "Aperio Image Library", 200_000), *levels[1:], *photographs]


def halving_images(side):
    return [(side >> halvings, "", None) for halvings in range((side // 256).bit_length() + 1)]


def write_sparse_tiff(path, images):
    """Each image has a side, a description, and a length in bytes if it is not tiled. Its directory follows it."""
    tile = jpeg(_BLANK, "422")
    with path.open("wb") as file:
        link_at = file.write(b"II*\0\0\0\0\0") - 4
        for side, description, length in images:
            start, count = file.tell(), 1 if length else (-(-side // 256)) ** 2
            file.write(tile)
            at = file.seek(start + max(len(tile), length or int(_BYTES_A_PIXEL * side**2)))
            tags = {256: [side], 257: [side], 258: [8] * 3, 259: [7], 262: [6], 270: description.encode() + bytes(5)}
            tags |= {277: [3]} | ({278: [side]} if length else {322: [256], 323: [256]})
            tags |= dict(zip((273, 279) if length else (324, 325), ([start] * count, [len(tile)] * count), strict=True))
            entries, values, values_at = b"", b"", at + 6 + 12 * len(tags)
            for tag, value in sorted(tags.items()):
                kind, data = (2, value) if tag == 270 else (4, np.array(value, "<u4").tobytes())
                entries += struct.pack("<HHI", tag, kind, len(value))
                entries += data if len(data) == 4 else struct.pack("<I", values_at + len(values))
                values += data * (len(data) > 4)
            file.write(struct.pack("<H", len(tags)) + entries + bytes(4) + values)
            file.seek(link_at)
            file.write(struct.pack("<I", at))
            file.seek(0, 2)
            link_at = values_at - 4
    return path


def write_sparse_ndpi(path, side, factors):
    """Levels at these reductions, then a macro image and a map."""
    with path.open("wb") as file:
        writer = NdpiWriter(file)
        for own, lens in [*((side // factor, 40 / factor) for factor in factors), (1024, -1), (512, -2)]:
            interval = np.full((8, min(own, 2048), 3), 200, np.uint8)
            tags = image_tags(own, own, 0.25 * side / own) | writer.add_strip(*intervals_of(interval, 2048))
            file.seek(int(_BYTES_A_PIXEL * own**2), 1)
            writer.add_directory(tags | {Tag.LENS: np.array([lens], "<f4")})
    return path
