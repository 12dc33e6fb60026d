"""The files of an Olympus VSI slide."""

from pathlib import Path

# A VSI file is a TIFF of previews, with Olympus' own header directly after the TIFF header.
_HEADER, _HEADER_AT = b"\x18\x00IS", 8


def is_vsi(name: str, start: bytes) -> bool:
    return name.lower().endswith(".vsi") or start.startswith(_HEADER, _HEADER_AT)


def vsi_folder(name: str) -> str:
    """The name of the folder that holds the pixels of the VSI file `name`."""
    return f"_{Path(name).stem}_"


def stack_files(path: Path) -> list[Path]:
    """The files that hold the images, in the order in which fastslide reads them."""
    if path.suffix.lower() != ".vsi":
        return []
    return sorted(file for file in path.with_name(vsi_folder(path.name)).glob("stack*/frame_*.ets") if file.is_file())
