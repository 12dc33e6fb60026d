"""The files that make up a slide, and the ids that slides get from them."""

import os
import re
from pathlib import Path

from .dicom_series import series_files
from .urls import Location, Url, locate

StrPath = str | os.PathLike[str]

# Longest first, so that "a.ome.tif" is "a".
EXTENSIONS = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svslide", ".qptiff", ".tiff", ".tif", ".btf", ".svs", ".ndpi"),
    *(".mrxs", ".scn", ".bif", ".vms", ".vmu", ".czi", ".dcm", ".png", ".jpeg", ".jpg"),
)

_SCENE_SUFFIX = re.compile(r"\.scene-\d+$")


def slide_id(path: StrPath | Url) -> str:
    """The file's name less a known extension."""
    return without_extension(locate(path).name)


def scene_id(file_id: str, scene: int) -> str:
    """Scenes are numbered from 1, largest first. The largest has the id of its file."""
    return file_id if scene == 1 else f"{file_id}.scene-{scene}"


def without_scene(slide_id: str) -> str:
    """The id of the file that a slide is a scene of."""
    return _SCENE_SUFFIX.sub("", slide_id)


def without_extension(name: str) -> str:
    if "." not in name:
        return name
    stem = next((name[: -len(extension)] for extension in EXTENSIONS if name.lower().endswith(extension)), name)
    return stem or name


def real_name(path: Location) -> str:
    """The same through any symbolic link."""
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def companions(path: Location) -> list[Path]:
    """The other files that the slide is read from."""
    if isinstance(path, Url):
        return []
    return mirax_parts(path) or [file for file in series_files(path) if file != path]


def mirax_parts(path: Path) -> list[Path]:
    """A MIRAX file is only a preview: the slide is in the folder of the same name."""
    if path.suffix.lower() != ".mrxs":
        return []
    return sorted(part for part in path.with_suffix("").glob("*") if part.is_file())
