"""Makes DICOM slides of every layout."""

import struct

from pydicom import uid

from tests.support.files import jpeg, reduced, tiles_of
from tilestream.demo.dicom import FRAME, PIXEL_DATA, items, level_header, offset_tables
from tilestream.slides.formats.dicom.reader import END_OF_ITEMS, ITEM

SERIES = "1.2.3"
EMPTY_TABLE = PIXEL_DATA + ITEM + bytes(4)


def frames_of(pixels, sampling="422", side=FRAME):
    return [jpeg(tile, sampling) for tile in tiles_of(pixels, side)]


def write_instance(
    path, pixels, frames=None, *, mpp=0.5, series=SERIES, table="basic", places=None, syntax=None, fragments=1, **values
):
    """`places` make it sparse: each frame's x, y, and perhaps focus and optical path. `values` go in the header."""
    frames = frames or frames_of(pixels, side=values.get("Rows", FRAME))
    header = level_header(series, pixels.shape[1], pixels.shape[0], mpp, len(frames))
    header.file_meta.TransferSyntaxUID = syntax or uid.JPEGBaseline8Bit
    header.update(({"DimensionOrganizationType": "TILED_SPARSE"} if places else {}) | values)
    header.save_as(path, enforce_file_format=True)
    with path.open("ab") as file:
        if places:
            file.write(_sequence(0x5200, 0x9230, [_frame_groups(*place) for place in places]))
        if syntax == uid.ExplicitVRLittleEndian:
            file.writelines([PIXEL_DATA[:8], struct.pack("<I", sum(map(len, frames))), *frames])
            return path
        file.write(EMPTY_TABLE if table == "empty" else offset_tables(frames, extended=table == "extended"))
        file.writelines(items(frames if fragments == 1 else [p for f in frames for p in (f[:100], f[100:])]))
    return path


def write_series(folder, pixels, name="a", factors=(1, 4), **options):
    """Returns the file of level 0."""
    folder.mkdir(exist_ok=True)
    paths = [write_instance(folder / f"{name}{n}.dcm", reduced(pixels, n), mpp=0.5 * n, **options) for n in factors]
    return paths[0]


def _element(group, number, kind, value):
    value += b" " * (len(value) % 2)
    return struct.pack("<HH2sH", group, number, kind, len(value)) + value


def _sequence(group, number, contents):
    """Of undefined length, as are its items."""
    entries = b"".join(ITEM + b"\xff" * 4 + content + b"\xfe\xff\x0d\xe0" + bytes(4) for content in contents)
    return struct.pack("<HH4si", group, number, b"SQ", -1) + entries + END_OF_ITEMS


def _frame_groups(x, y, focus=0, optical_path="1"):
    position = _element(0x40, 0x74A, b"DS", str(focus).encode())
    position += _element(0x48, 0x21E, b"SL", struct.pack("<i", x + 1))
    position += _element(0x48, 0x21F, b"SL", struct.pack("<i", y + 1))
    path = _element(0x48, 0x106, b"SH", optical_path.encode())
    return _sequence(0x48, 0x207, [path]) + _sequence(0x48, 0x21A, [position])
