"""Writes CZI files as slide scanners do, with JPEG XR and a pyramid. pylibCZIrw writes neither, but reads both."""

import struct
import uuid
from dataclasses import dataclass, field

import cv2
import imagecodecs
import numpy as np

CODECS = {"none": 0, "jpeg": 1, "lzw": 2, "jpegxr": 4, "zstd0": 5, "zstd1": 6}
_BGR_TAG, _RGB_TAG = (uuid.UUID(f"6fddc324-4e03-4bfe-b185-3d77768dc90{last}").bytes_le for last in "cd")
_PIXEL_TYPES = {(1, "uint8"): 0, (1, "uint16"): 1, (3, "uint8"): 3, (3, "uint16"): 4}


@dataclass
class Subblock:
    pixels: np.ndarray
    """RGB or grey."""
    x: int
    y: int
    downsample: int = 1
    dimensions: dict = field(default_factory=dict)


def mosaic(pixels, x=0, y=0, side=256, overlap=0, downsamples=(1,), skip=(), **dimensions):
    """The subblocks of one scene. `skip` numbers those of level 0 to leave out, and they are white further up."""
    blocks, step, pixels = [], side - overlap, pixels.copy()
    height, width = pixels.shape[:2]
    corners = [(left, top) for top in range(0, height - overlap, step) for left in range(0, width - overlap, step)]
    for number, (left, top) in enumerate(corners):
        if number in skip:
            pixels[top : top + side, left : left + side] = 255
        else:
            part = pixels[top : top + side, left : left + side].copy()
            blocks.append(Subblock(part, x + left, y + top, 1, {"C": 0, "M": len(blocks)} | dimensions))
    for factor in downsamples[1:]:
        level = cv2.resize(pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
        for top in range(0, len(level), side):
            for left in range(0, level.shape[1], side):
                part = level[top : top + side, left : left + side]
                blocks.append(Subblock(part, x + left * factor, y + top * factor, factor, {"C": 0} | dimensions))
    return blocks


def write_czi(path, blocks, codec="zstd1", mpp=0.5, quality=1.0, names=()):
    """Returns the path. JPEG XR is lossless at a `quality` of 1."""
    entries, encoded = [], {}
    with path.open("wb") as file:
        file.seek(32 + 512)
        for block in blocks:
            entries.append(_entry(block, file.tell(), codec))
            if id(block.pixels) not in encoded:  # The benchmarks repeat a few arrays.
                encoded[id(block.pixels)] = _encode(block.pixels, codec, quality)
            data, tags = encoded[id(block.pixels)], b"<METADATA/>"
            head = struct.pack("<iiq", len(tags), 0, len(data)) + entries[-1]
            file.write(_segment("ZISRAWSUBBLOCK", head.ljust(256, b"\0") + tags + data))
        directory = file.tell()
        file.write(_segment("ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries)))
        metadata, xml = file.tell(), _xml(blocks, mpp, names)
        file.write(_segment("ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml))
        attachments = file.tell()
        file.write(_segment("ZISRAWATTDIR", bytes(256)))
        guid = uuid.uuid5(uuid.NAMESPACE_OID, path.name).bytes
        file.seek(0)
        header = struct.pack("<ii8x16s16siqqiq", 1, 0, guid, guid, 0, directory, metadata, 0, attachments)
        file.write(_segment("ZISRAWFILE", header.ljust(512, b"\0")))
    return path


def _segment(name, content):
    allocated = -(-len(content) // 32) * 32
    return struct.pack("<16sqq", name.encode(), allocated, len(content)) + content.ljust(allocated, b"\0")


def _entry(block, position, codec):
    (height, width, samples), factor = np.atleast_3d(block.pixels).shape, block.downsample
    dimensions = [("X", block.x, width * factor, width), ("Y", block.y, height * factor, height)]
    dimensions += [(name, start, 1, 1) for name, start in block.dimensions.items()]
    pixel_type = _PIXEL_TYPES[samples, block.pixels.dtype.name]
    head = struct.pack("<2siqiiB5xi", b"DV", pixel_type, position, 0, CODECS[codec], 2 * (factor > 1), len(dimensions))
    return head + b"".join(struct.pack("<4sii4xi", name.encode(), *values) for name, *values in dimensions)


def _encode(pixels, codec, quality):
    if codec == "jpegxr":
        # The coded stream is the same for both orders of channels, and Zeiss' reader accepts only this tag.
        return imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels), level=quality).replace(_RGB_TAG, _BGR_TAG, 1)
    if codec == "jpeg":
        return imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=95)
    bgr = np.atleast_3d(pixels)[..., ::-1].tobytes()
    return (b"\x03\x01\x00" * (codec == "zstd1") + imagecodecs.zstd_encode(bgr, 1)) if "zstd" in codec else bgr


def _xml(blocks, mpp, names):
    full = [block for block in blocks if block.downsample == 1]
    width = max(each.x + each.pixels.shape[1] for each in full) - min(each.x for each in full)
    height = max(each.y + each.pixels.shape[0] for each in full) - min(each.y for each in full)
    scenes = "".join(f'<Scene Index="{number}" Name="{name}"/>' for number, name in enumerate(names))
    distances = "".join(f'<Distance Id="{axis}"><Value>{(mpp or 0) * 1e-6}</Value></Distance>' for axis in "XY")
    return f"""<ImageDocument><Metadata><Information>
        <Image><SizeX>{width}</SizeX><SizeY>{height}</SizeY>
            <SizeS>{len({block.dimensions.get("S") for block in blocks})}</SizeS>
            <Dimensions><Channels><Channel Id="Channel:0"/></Channels>
                <S><Scenes>{scenes}</Scenes></S></Dimensions>
            <ObjectiveSettings><ObjectiveRef Id="Objective:1"/></ObjectiveSettings></Image>
        <Instrument><Objectives><Objective Id="Objective:1"><NominalMagnification>20</NominalMagnification>
        </Objective></Objectives></Instrument>
    </Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>""".encode()
