"""Makes DICOM slides of every layout."""

import io
import struct
from itertools import accumulate
from uuid import UUID

from pydicom import uid

from tests.support.files import jpeg, reduced, tiles_of
from tilestream.demo.dicom import FRAME, PIXEL_DATA, items, level_header, offset_tables
from tilestream.slides.formats.dicom.reader import END_OF_ITEMS, ITEM
from tilestream.slides.formats.dicom.series import read_header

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


def make_dual(path, frames, bigtiff=False, edit=None):
    """Make a file with no offset table a TIFF too, as the Imaging Data Commons does: the TIFF header goes into the
    preamble, and the directory into the trailing padding. `edit` may change the list of offsets in place."""
    data, header = path.read_bytes(), read_header(io.BytesIO(path.read_bytes()), 0x5200_9229)[0]
    lengths = [len(item) for item in items(frames)][:-1]
    offsets = list(accumulate(lengths[:-1], initial=data.index(EMPTY_TABLE) + len(EMPTY_TABLE) + 8))
    if edit:
        edit(offsets)
    sizes = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows
    tags = {258: [8], 259: [7], 262: [6], 277: [3], 324: offsets, 325: [*map(len, frames)]}
    tags |= {tag: [size] for tag, size in zip((256, 257, 322, 323), sizes, strict=True)}
    word, kind, tally = ("Q", 16, "Q") if bigtiff else ("I", 4, "H")
    at, entries, arrays = len(data) + 12, b"", b""
    arrays_at = at + struct.calcsize(f"<{tally}{f'HH{word}{word}' * len(tags)}{word}")
    for tag, values in sorted(tags.items()):
        value = values[0] if len(values) == 1 else arrays_at + len(arrays)
        entries += struct.pack(f"<HH{word}{word}", tag, kind, len(values), value)
        arrays += struct.pack(f"<{len(values)}{word}", *values) * (len(values) > 1)
    padding = struct.pack(f"<{tally}", len(tags)) + entries + struct.pack(f"<{word}", 0) + arrays
    start = struct.pack("<4sHHQ", b"II+\0", 8, 0, at) if bigtiff else struct.pack("<4sI", b"II*\0", at)
    path.write_bytes(start + data[len(start) :] + b"\xfc\xff\xfc\xffOB\0\0" + struct.pack("<I", len(padding)) + padding)
    return path


def write_idc_series(root, pixels, number=1, factors=(1, 2, 4), **options):
    """A folder as the Imaging Data Commons has it. Returns a black label, which sorts first, and the levels."""
    (folder := root / str(UUID(int=number))).mkdir(parents=True)
    paths = [folder / f"{UUID(int=number << 8 | n)}.dcm" for n in range(1 + len(factors))]
    options |= {"series": f"1.{number}", "table": "empty"}
    write_instance(paths[0], 0 * pixels[:256, :256], ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"], **options)
    for path, factor in zip(paths[1:], factors, strict=True):
        frames = frames_of(level := reduced(pixels, factor))
        make_dual(write_instance(path, level, frames, mpp=0.5 * factor, **options), frames, bigtiff=factor == 1)
    return paths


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
