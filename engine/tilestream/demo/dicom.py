"""Writes DICOM slides as scanners do: a file for each level, of 256 px YCbCr JPEG frames."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from ..core.arrays import Pixels
from ..slides.formats.dicom.reader import END_OF_ITEMS, EXTENDED_OFFSETS, ITEM
from .slides import DOWNSAMPLES, Quilt

FRAME = 256
PIXEL_DATA = b"\xe0\x7f\x10\x00OB\0\0\xff\xff\xff\xff"

_QUALITY = 80
_EXTENDED_LENGTHS = b"\xe0\x7f\x02\x00OV\0\0"


def write_large_dicom(folder: Path, side: int, mpp: float = 0.5, margin: int = 1) -> Path:
    """A series like `write_large_slide`'s slide. Returns the file of level 0, which is named after the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    quilt, series = Quilt(side, mpp, margin, FRAME * DOWNSAMPLES[-1]), uid.generate_uid(entropy_srcs=[folder.name])
    # Level 0 comes last, so that the series is whole once it is there.
    for downsample in reversed(DOWNSAMPLES):
        path = folder / (f"{folder.name}.dcm" if downsample == 1 else f"{folder.name}_{downsample}.dcm")
        frames = list(quilt.tiles(downsample, FRAME, FRAME, _encode))
        header = level_header(series, quilt.side // downsample, quilt.side // downsample, mpp * downsample, len(frames))
        unfinished = path.with_name(f".{path.name}")
        header.save_as(unfinished, enforce_file_format=True)
        with unfinished.open("ab") as file:
            file.write(offset_tables(frames, extended=sum(map(len, frames)) > 4e9))
            file.writelines(items(frames))
        unfinished.replace(path)
    return path


def level_header(series: str, width: int, height: int, mpp: float, frames: int) -> Dataset:
    header, measures, groups = Dataset(), Dataset(), Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    header.SOPClassUID, header.Modality = uid.VLWholeSlideMicroscopyImageStorage, "SM"
    header.SeriesInstanceUID, header.SOPInstanceUID = series, uid.generate_uid(entropy_srcs=[series, str(width)])
    header.ImageType, header.DimensionOrganizationType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "TILED_FULL"
    header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows = width, height
    header.Columns, header.Rows, header.NumberOfFrames = FRAME, FRAME, frames
    header.SamplesPerPixel, header.PhotometricInterpretation, header.PlanarConfiguration = 3, "YBR_FULL_422", 0
    header.BitsAllocated, header.BitsStored, header.HighBit, header.PixelRepresentation = 8, 8, 7, 0
    measures.PixelSpacing = [f"{mpp / 1000:.8g}"] * 2
    groups.PixelMeasuresSequence, header.SharedFunctionalGroupsSequence = [measures], [groups]
    return header


def offset_tables(frames: Sequence[bytes], extended: bool) -> bytes:
    """All that comes between the header and the first frame's item."""
    lengths = np.array([len(frame) + len(frame) % 2 for frame in frames], "<u8")
    offsets = np.cumsum(lengths + 8) - (lengths + 8)
    if not extended:
        return PIXEL_DATA + _sized(ITEM, offsets.astype("<u4").tobytes())
    tables = _sized(EXTENDED_OFFSETS, offsets.tobytes()) + _sized(_EXTENDED_LENGTHS, lengths.tobytes())
    return tables + PIXEL_DATA + _sized(ITEM, b"")


def items(frames: Sequence[bytes]) -> Iterator[bytes]:
    yield from (_sized(ITEM, frame + bytes(len(frame) % 2)) for frame in frames)
    yield END_OF_ITEMS


def _sized(tag: bytes, value: bytes) -> bytes:
    return tag + struct.pack("<I", len(value)) + value


def _encode(pixels: Pixels) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), _QUALITY, subsampling="422", optimize=False))
