"""Makes NDPI slides of every layout."""

import numpy as np

from tests.support.files import jpeg, reduced
from tilestream.demo.ndpi import NdpiWriter, bare_scan, giant_header, image_tags
from tilestream.slides.decoding.jpeg import JpegStream
from tilestream.slides.formats.ndpi.reader import Tag


def intervals_of(pixels, width, sampling="444"):
    """The shared header and the bare scans."""
    height = 16 if sampling == "420" else 8
    streams = [
        jpeg(pixels[y : y + height, x : x + width], sampling)
        for y in range(0, pixels.shape[0], height)
        for x in range(0, pixels.shape[1], width)
    ]
    return giant_header(streams[0], pixels.shape[1], pixels.shape[0]), list(map(bare_scan, streams))


def add_image(writer, pixels, mpp, interval, sampling="444", *, lens=None, plane=0, edit=None):
    """Without an `interval` the image has no restart markers. `edit` may change its tags in place."""
    tags = image_tags(pixels.shape[1], pixels.shape[0], mpp) | {Tag.FOCAL_PLANE: np.array([plane], "<i4")}
    if interval:
        tags |= writer.add_strip(*intervals_of(pixels, interval, sampling))
    else:
        stream = jpeg(pixels, sampling)
        tags |= writer.add_strip(stream[: JpegStream.parse(stream, b"").scan_start], [bare_scan(stream)])
        del tags[Tag.INTERVAL_STARTS]
    if lens:
        tags[Tag.LENS] = np.array([lens], "<f4")
    if edit:
        edit(tags)
    writer.add_directory(tags)


def write_ndpi(path, pixels, interval=256, sampling="444", *, mpp=0.5, planes=(0,), edit=None, hole=0):
    """Levels 1, 4 and, with no markers, 16; then a macro image. Other planes than 0 are negatives."""
    with path.open("wb") as file:
        writer = NdpiWriter(file)
        file.seek(hole, 1)
        for factor, width in ((1, interval), (4, interval // 4), (16, None)):
            for plane in planes:
                level = reduced(255 - pixels if plane else pixels, factor)
                add_image(writer, level, mpp * factor, width, sampling, plane=plane, edit=edit if width else None)
        add_image(writer, np.zeros_like(reduced(pixels, 2)), 100, interval // 2, sampling, lens=-1)
    return path
