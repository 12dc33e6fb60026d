"""What the header of one file of a DICOM slide says."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import Dataset, uid

from ....core.errors import SlideError, one_line
from ....core.parsing import parse_number
from ....storage.indexed_file import IndexedFile
from ....storage.urls import Location
from ...pixel_size import PixelSize
from ...reader import Level
from ...tile_index import Codec
from .series import read_header

# The per-frame groups come next, and pydicom would make a dozen objects of each frame's.
_SHARED_GROUPS = 0x5200_9229
_CODECS: dict[str, Codec] = {uid.JPEGBaseline8Bit: "jpeg", uid.JPEG2000Lossless: "jpeg2000", uid.JPEG2000: "jpeg2000"}
# Uncompressed frames are read by OpenSlide.
_TRANSFER_SYNTAXES = {*_CODECS, uid.ExplicitVRLittleEndian}
_SOP_CLASS = 0x0008_0016
_COLOUR_MODELS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_SAMPLE_FORMAT = {"SamplesPerPixel": 3, "BitsAllocated": 8, "BitsStored": 8, "PixelRepresentation": 0}


@dataclass(frozen=True)
class Instance:
    """A level of the slide, or one plane or part of a level."""

    file: IndexedFile
    uid: str
    number: int
    grid: Level
    """Its downsample is left at 1."""
    frames: int
    focal_planes: int
    optical_paths: int
    codec: Codec | None
    colour_model: str
    unsupported: str
    """What no reader can decode, if anything."""
    unindexed: str
    """Why the frames are left to OpenSlide, if they are."""
    header_end: int
    pixel_sizes: list[PixelSize]
    objective: float | None
    icc_profile: bytes | None


def damaged(path: Location, cause: str) -> SlideError:
    return SlideError(f"the DICOM file {path.name} is truncated or damaged ({cause}); download or copy it again")


def not_a_slide(path: Path) -> SlideError:
    """The error for a DICOM file that OpenSlide does not recognise."""
    with suppress(Exception):
        header = read_header(path, _SOP_CLASS)[0]
        if (kind := header.SOPClassUID) != uid.VLWholeSlideMicroscopyImageStorage:
            return SlideError(
                f"this DICOM file is not a whole-slide image but {kind.name}, which is not supported; "
                "move it out of the folder, or export it as a TIFF"
            )
    return damaged(path, "its header is incomplete")


def read_level(path: Path) -> Instance | None:
    """None for a label, an overview, a thumbnail, and whatever else a series may hold."""
    try:
        file = IndexedFile.of(path)
        header, end = read_header(path, _SHARED_GROUPS)
        is_slide = header.file_meta.MediaStorageSOPClassUID == uid.VLWholeSlideMicroscopyImageStorage
        return _describe(file, header, end) if is_slide and header.ImageType[2].strip() == "VOLUME" else None
    except SlideError:
        raise
    except Exception as error:  # pydicom parses a value when it is asked for, and fails with almost any type
        raise damaged(path, one_line(error)) from error


def _describe(file: IndexedFile, header: Dataset, end: int) -> Instance:
    width, height = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
    grid = Level(width, height, 1.0, int(header.Columns), int(header.Rows))
    frames = int(header.get("NumberOfFrames", 1))
    if min(width, height, grid.tile_width, grid.tile_height, frames) < 1:
        raise ValueError("its size is absurd")
    grid.check_limits()
    optical_path = _first(header, "OpticalPathSequence")
    measures = _first(_first(header, "SharedFunctionalGroupsSequence"), "PixelMeasuresSequence")
    codec, profile = _CODECS.get(header.file_meta.TransferSyntaxUID), optical_path.get("ICCProfile")
    return Instance(
        file=file,
        uid=str(header.get("SOPInstanceUID")),
        number=int(next(iter(_numbers(header, "InstanceNumber")), 0)),
        grid=grid,
        frames=frames,
        focal_planes=int(header.get("TotalPixelMatrixFocalPlanes") or 1),
        optical_paths=int(header.get("NumberOfOpticalPaths") or 1),
        codec=codec,
        colour_model=str(header.PhotometricInterpretation),
        unsupported=_why_unsupported(header),
        unindexed=_why_unindexed(header, codec),
        header_end=end,
        pixel_sizes=_pixel_sizes(_numbers(measures, "PixelSpacing")),
        objective=next(iter(_numbers(optical_path, "ObjectiveLensPower")), None),
        icc_profile=profile if profile and isinstance(profile, bytes) else None,
    )


def _why_unsupported(header: Dataset) -> str:
    if (syntax := header.file_meta.TransferSyntaxUID) not in _TRANSFER_SYNTAXES:
        return f"the codec {syntax.name}"
    bits, model = int(header.BitsAllocated), str(header.PhotometricInterpretation)
    return f"{bits}-bit {model} samples" if bits != 8 or int(header.SamplesPerPixel) != 3 else ""


def _why_unindexed(header: Dataset, codec: Codec | None) -> str:
    if header.get("ConcatenationUID"):
        return "its frames are split over several files"
    if not codec:
        return "its frames are neither baseline JPEG nor JPEG 2000"
    is_8_bit = all(header.get(name) == value for name, value in _SAMPLE_FORMAT.items())
    if not is_8_bit or header.PhotometricInterpretation not in _COLOUR_MODELS:
        return "its samples are not 8-bit colour"
    return ""


def _pixel_sizes(spacing: list[float]) -> list[PixelSize]:
    """DICOM gives millimetres, the spacing of rows first."""
    return [PixelSize(1000 * spacing[1], 1000 * spacing[0], "dicom metadata")] if len(spacing) == 2 else []


def _first(dataset: Dataset, sequence: str) -> Dataset:
    return next(iter(dataset.get(sequence) or ()), Dataset())


def _numbers(dataset: Dataset, name: str) -> list[float]:
    """From the element's text, as pydicom would fail the slide for a number that it can do without."""
    text: Any = dataset.get_item(name).value if name in dataset else None
    parts = text.decode("latin-1").rstrip("\0").split("\\") if isinstance(text, bytes) else []
    return [number for number in map(parse_number, parts) if number is not None]
