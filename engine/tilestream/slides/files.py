"""The files that make up a slide, and the ids that slides get from them."""

import os
import re
import unicodedata
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..core.settings import StrPath
from ..storage.urls import Location, Stat, Url, locate, stat_many
from .formats.dicom.series import is_idc_instance, remote_instances, series_files, series_of
from .formats.ome_zarr.store import GROUP_FILES, is_store
from .formats.table import EXTENSIONS
from .formats.vsi_files import stack_files

_SCENE_SUFFIX = re.compile(r"\.scene-\d+$")
# Names such as 000002, 3_0 and wsi-1. In a series of one file, they may be what tells it from the other slides.
_NUMBERED_DICOM_NAME = re.compile(r"0*\d{1,2}([_-]0*\d{1,2})*|(img|image|file|wsi)([ _-]?\d+)+", re.IGNORECASE)
# Names such as DCM_0, IM00001 and level-0, which exporters give to the files of every series.
_GENERIC_DICOM_NAME = re.compile(
    r"(dcm|dicom|i|im|instance|level|layer|volume|label|macro|overview|thumbnail)([ _-]?\d+)*|img|image|file|wsi",
    re.IGNORECASE,
)
_GENERIC_DICOM_FOLDERS = ("dicom", "dcm")


def slide_id(path: StrPath | Url) -> str:
    """The file's name less a known extension, or the folder's name for a DICOM series with generic file names."""
    location = locate(path)
    name = without_extension(location.name)
    folder = _dicom_folder_name(location, name) if isinstance(location, Path) else _dicom_prefix_name(location, name)
    # macOS stores an accented letter as two characters, and tables have it as one.
    return unicodedata.normalize("NFC", folder or name)


def _dicom_folder_name(path: Path, name: str) -> str:
    """Empty unless the file's name is generic. Other series in the folder have no effect, so that ids are stable."""
    if path.suffix.lower() not in ("", ".dcm", ".dicom"):
        return ""
    if _NUMBERED_DICOM_NAME.fullmatch(name):
        is_generic = len(series_files(path)) > 1
    else:
        is_generic = bool(_GENERIC_DICOM_NAME.fullmatch(name)) and series_of(path) is not None
    if not is_generic:
        return ""
    folder = Path(os.path.normpath(path.absolute())).parent
    return without_extension((folder.parent if folder.name.lower() in _GENERIC_DICOM_FOLDERS else folder).name)


def _dicom_prefix_name(url: Url, name: str) -> str:
    """`_dicom_folder_name` for a URL. It makes no request."""
    depth = len(PurePosixPath(url.key).parts) - 2
    # A row of a table names one instance, such as DCM_0, and must give the id of its series.
    is_named_as_instance = name == url.name and name[-1:].isdigit() and _GENERIC_DICOM_NAME.fullmatch(name)
    is_dicom = url.name.lower().endswith((".dcm", ".dicom")) or url.parts or is_named_as_instance
    is_generic = (_NUMBERED_DICOM_NAME.fullmatch(name) and len(url.parts) != 1) or _GENERIC_DICOM_NAME.fullmatch(name)
    if depth < 1 or not (is_idc_instance(url) or (is_dicom and is_generic)):
        return ""
    folder = replace(url, query="").parent
    return without_extension(
        (folder.parent if folder.name.lower() in _GENERIC_DICOM_FOLDERS and depth > 1 else folder).name
    )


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
    """The path with all symbolic links resolved."""
    return str(replace(path, parts=())) if isinstance(path, Url) else os.path.realpath(path)


def main_file(path: Location) -> Location:
    """What to ask for a slide's existence, size or date. For a remote OME-Zarr, which is a prefix, its metadata."""
    if not (isinstance(path, Url) and is_store(path)):
        return path
    files = [path / name for name in GROUP_FILES.values()]
    return next((file for file, stat in zip(files, stat_many(files), strict=True) if isinstance(stat, Stat)), files[0])


def companions(path: Location) -> list[Location]:
    """The other files that the slide is read from."""
    if isinstance(path, Url):
        return [each for each in remote_instances(path) if each.key != path.key]
    return [*(folder_parts(path) or (file for file in series_files(path) if file != path))]


def folder_parts(path: Path) -> list[Path]:
    """The files that hold the pixels of a MIRAX or VSI slide, whose own file is only a preview."""
    if path.suffix.lower() != ".mrxs":
        return stack_files(path)
    return sorted(part for part in path.with_suffix("").glob("*") if part.is_file())
